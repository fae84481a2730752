// SPDX-License-Identifier: MIT OR Apache-2.0

//! `report` and `decode` beside libipt and `perf script`, in wall time, with the results compared.

mod peer;
mod scaling;
mod usage;
mod workloads;

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use hypertrace_testing::stdout_of;
use serde_json::Value;
use workloads::{command, trace};

const SMALLEST_TRACE: u64 = 25_000_000;
const ROUNDS: usize = 3;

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

/// Shows `chunk` the output for as long as it wants more, and then hangs up.
fn read_chunks(command: &mut Command, mut chunk: impl FnMut(&[u8]) -> bool) {
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut output, mut buffer) = (child.stdout.take().unwrap(), vec![0; 1 << 18]);
    while let size @ 1.. = output.read(&mut buffer).unwrap()
        && chunk(&buffer[..size])
    {}
    drop(output);
    assert!(child.wait().unwrap().success(), "{command:?}");
}

fn count_lines(command: &mut Command, counts: impl Fn(&[u8]) -> bool) -> u64 {
    let (mut count, mut text) = (0, Vec::new());
    read_chunks(command, |chunk| {
        text.extend_from_slice(chunk);
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &text) {
            count += u64::from(counts(&text[start..end]));
            start = end + 1;
        }
        text.drain(..start);
        true
    });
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

fn compare(name: &str, target: Option<f64>) {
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
    race(
        &format!("report, libipt: {label}"),
        ours,
        libipt,
        target.unwrap_or(1.5),
    );
    // Both listings go through a pipe to a reader that only counts.
    let (ours, _) = best(|| {
        let mut lines = 0;
        read_chunks(&mut hypertrace("decode --show calls", &file), |chunk| {
            lines += memchr::memchr_iter(b'\n', chunk).count();
            true
        });
        assert!(lines > 0);
    });
    let mut script = command("perf");
    script
        .args(["script", "-f", "--itrace=c", "-F", "ip,sym,addr", "-i"])
        .arg(&file);
    // perf also lists the ways out of user mode, whose destination is 0.
    let (perf, calls) =
        seconds(|| count_lines(&mut script, |line| !line.ends_with(b" 0 [unknown]")));
    assert_eq!(our_calls(&file), calls, "{name}: calls");
    race(&format!("calls, perf script: {label}"), ours, perf, 20.0);
}

fn peers() {
    compare("gzip", Some(8.0));
    compare("perl", None);
    compare("cc1", Some(4.0));
}

/// Arguments pick parts of the table.
fn main() {
    workloads::NAMES
        .into_iter()
        .for_each(|name| drop(trace(name)));
    let chosen = Vec::from_iter(
        std::env::args()
            .skip(1)
            .filter(|word| !word.starts_with('-')),
    );
    println!();
    row("Host tools", "Ours", "Peer", "Result", "Target", true);
    for (name, run) in [
        ("peers", peers as fn()),
        ("threads", scaling::threads),
        ("seeking", scaling::seeking),
        ("screen", scaling::first_screen),
        ("pictures", scaling::pictures),
        ("inlining", scaling::inlining),
    ] {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            run();
        }
    }
}
