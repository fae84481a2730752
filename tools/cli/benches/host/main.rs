// SPDX-License-Identifier: MIT OR Apache-2.0

//! `report` and `decode` beside libipt and `perf script`, in wall time, with the results compared.

mod peer;
mod workloads;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use hypertrace_testing::stdout_of;
use serde_json::Value;
use workloads::{command, trace};

const SMALLEST_TRACE: u64 = 25_000_000;
const ROUNDS: usize = 3;
const SCREEN_LINES: usize = 50;

fn hypertrace(arguments: &str, file: &Path) -> Command {
    let mut command = command("hypertrace");
    command.args(arguments.split(' ')).arg(file);
    command
}

fn seconds<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64(), result)
}

/// The shortest of several runs.
fn best<T>(mut work: impl FnMut() -> T) -> (f64, T) {
    let runs = (0..ROUNDS).map(|_| seconds(&mut work));
    runs.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap()
}

fn report(arguments: &str, file: &Path) -> (f64, Value) {
    let (time, text) = best(|| stdout_of(&mut hypertrace(arguments, file)));
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(
        report["gaps"],
        0,
        "{}: {}",
        file.display(),
        report["gap_causes"]
    );
    (time, report)
}

/// Shows `line` up to `limit` lines of output, and then hangs up.
fn read_lines(command: &mut Command, limit: usize, mut line: impl FnMut(&[u8])) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let (mut output, mut text) = (
        BufReader::with_capacity(1 << 16, child.stdout.take().unwrap()),
        Vec::new(),
    );
    for _ in 0..limit {
        text.clear();
        if output.read_until(b'\n', &mut text).unwrap() == 0 {
            break;
        }
        line(text.trim_ascii());
    }
    drop(output);
    assert!(child.wait().unwrap().success(), "{command:?}");
}

fn count_lines(command: &mut Command, counts: impl Fn(&[u8]) -> bool) -> u64 {
    let mut count = 0;
    read_lines(command, usize::MAX, |line| count += u64::from(counts(line)));
    count
}

/// The call instructions that our listing shows. One through a stub appears again, as a call of
/// what the stub leads to, and the program's entry point has none.
fn our_calls(file: &Path) -> u64 {
    let is_stub = |line: &str| line.contains("@plt (") || line.contains(" _dl_runtime_resolve");
    let is_call = |line: &[u8]| {
        line.ends_with(b")") && !line.starts_with(b"#") && !is_stub(&String::from_utf8_lossy(line))
    };
    count_lines(&mut hypertrace("decode --show calls", file), is_call) - 1
}

/// The most memory, in MiB, that is not a mapped file.
fn peak_memory(command: &mut Command) -> f64 {
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    let mut peak = 0.0;
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let kibibytes = status.lines().find_map(|line| {
            line.strip_prefix("RssAnon:")?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        });
        peak = f64::max(peak, kibibytes.unwrap_or(0.0) / 1024.0);
        thread::sleep(Duration::from_millis(2));
    }
    peak
}

fn row(work: &str, ours: &str, peer: &str, result: &str, target: &str, met: bool) {
    println!(
        "{work:<43} {ours:>9} {peer:>9} {result:>14}  {target}{}",
        if met { "" } else { "  MISSED" }
    );
}

fn race(work: &str, ours: f64, peer: f64, target: f64) {
    let (ratio, time) = (peer / ours, |time| format!("{time:.2} s"));
    row(
        work,
        &time(ours),
        &time(peer),
        &format!("{ratio:.1}x faster"),
        &format!("{target}x"),
        ratio >= target,
    );
}

fn compare(name: &str) {
    let file = trace(name);
    let (ours, results) = report("report --json", &file);
    let size = results["trace_bytes"].as_u64().unwrap();
    assert!(
        size >= SMALLEST_TRACE,
        "{} has only {size} bytes",
        file.display()
    );
    let label = format!("{name}, {} MB", size / 1_000_000);

    let recording = peer::Recording::read(&file, &workloads::folder().join(".debug"));
    let (libipt, instructions) = best(|| recording.instructions());
    assert_eq!(
        results["instructions"], instructions,
        "{name}: instructions"
    );
    race(&format!("report, libipt: {label}"), ours, libipt, 1.5);
    let (alone, same) = report("report --json --jobs 1", &file);
    assert!(same == results, "{name}: the threads change the report");
    race("  the same on one thread", alone, libipt, 1.5);

    // Both listings go through a pipe to a reader that only counts.
    let (ours, _) = best(|| count_lines(&mut hypertrace("decode --show calls", &file), |_| true));
    let mut script = command("perf");
    script
        .args(["script", "-f", "--itrace=c", "-F", "ip,sym,addr", "-i"])
        .arg(&file);
    // perf also lists the ways out of user mode, whose destination is 0.
    let (perf, calls) =
        seconds(|| count_lines(&mut script, |line| !line.ends_with(b" 0 [unknown]")));
    assert_eq!(our_calls(&file), calls, "{name}: calls");
    race(&format!("calls, perf script: {label}"), ours, perf, 4.0);
}

fn scale() {
    let (small, large) = (trace("gzip"), trace("gzip-x10"));
    let [(short, few), (long, many)] = [&small, &large].map(|file| report("report --json", file));
    let [few, many] = [few, many].map(|report| report["trace_bytes"].as_f64().unwrap());
    // The traces are not exactly as 1 to 10.
    let growth = long / short * 10.0 * few / many;
    let work = format!("report, {:.0} MB against {:.0} MB", many / 1e6, few / 1e6);
    row(
        &work,
        &format!("{long:.2} s"),
        &format!("{short:.2} s"),
        &format!("{growth:.1}x the time"),
        "11x",
        growth <= 11.0,
    );

    let files = [large, trace("perl"), trace("cc1")];
    let worst =
        |measure: &dyn Fn(&Path) -> f64| files.iter().map(|file| measure(file)).fold(0.0, f64::max);
    for arguments in ["report", "decode --show calls"] {
        let peak = worst(&|file| peak_memory(&mut hypertrace(arguments, file)));
        row(
            &format!("memory of {arguments}, worst"),
            &format!("{peak:.0} MiB"),
            "",
            "",
            "256 MiB",
            peak < 256.0,
        );
    }
    for listing in ["packets", "calls", "instructions"] {
        let arguments = format!("decode --show {listing}");
        let time = worst(&|file| {
            best(|| read_lines(&mut hypertrace(&arguments, file), SCREEN_LINES, |_| ())).0
        });
        row(
            &format!("first screen of {listing}, worst"),
            &format!("{time:.3} s"),
            "",
            "",
            "0.3 s",
            time < 0.3,
        );
    }
}

fn main() {
    let programs = ["gzip", "perl", "cc1"];
    for name in programs.into_iter().chain(["gzip-x10"]) {
        trace(name);
    }
    println!();
    row("Host tools", "Ours", "Peer", "Result", "Target", true);
    programs.into_iter().for_each(compare);
    scale();
}
