// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace selftest`: runs the kselftests here, and prints a report in Markdown.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Seek, SeekFrom, Write};
use std::iter;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use hypertrace_device::Session;
use hypertrace_record::cpuid;

use super::info::Survey;
use crate::terminal::escape;

/// The leaves that describe the processor, its counters, PT and LBR.
const LEAVES: [u32; 8] = [1, 7, 0xa, 0x14, 0x15, 0x1a, 0x1c, 0x8000_0022];
const MOST_LOG_LINES: usize = 200;

#[derive(clap::Args)]
#[command(
    after_help = "The tests need root, and CPUs 0 and 1 free of other tracers. They take CPU 1 offline for moments."
)]
pub struct Args {
    /// The folder that `make selftests` built [default: beside this command's bin/, or else
    /// built in the cache on first use]
    #[arg(long, value_name = "FOLDER")]
    tests: Option<PathBuf>,
    /// Run only these programs, such as lbr_test
    programs: Vec<String>,
}

fn runner(folder: Option<PathBuf>) -> Result<PathBuf> {
    let runner = folder
        .map_or_else(hypertrace_vm::selftests, Ok)?
        .join("run");
    ensure!(
        runner.is_file(),
        "there is no {}: --tests takes the build/selftests that `make selftests` writes",
        runner.display()
    );
    Ok(runner)
}

/// The kernel log from now on.
fn follow_log() -> io::Result<File> {
    let mut log = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/kmsg")?;
    log.seek(SeekFrom::End(0))?;
    Ok(log)
}

/// The messages since, of the level of a warning or worse.
fn warnings(mut log: File) -> Vec<String> {
    let mut record = [0; 8192];
    let records = iter::from_fn(|| match log.read(&mut record) {
        // Some have been overwritten.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Some(String::new()),
        size => Some(
            String::from_utf8_lossy(&record[..size.ok().filter(|&size| size > 0)?]).into_owned(),
        ),
    });
    let warning = |record: String| {
        let (head, text) = record.lines().next()?.split_once(';')?;
        (head.split(',').next()?.parse::<u32>().ok()? & 7 <= 4).then(|| text.to_owned())
    };
    records.filter_map(warning).take(MOST_LOG_LINES).collect()
}

fn section(
    out: &mut impl Write,
    title: &str,
    lines: impl IntoIterator<Item = String>,
) -> io::Result<()> {
    let lines: Vec<_> = lines
        .into_iter()
        .map(|line| format!("    {}\n", escape(&line.replace('\t', " "))))
        .collect();
    write!(
        out,
        "\n### {title}\n\n{}",
        if lines.is_empty() {
            "None.\n".into()
        } else {
            lines.concat()
        }
    )
}

fn machine() -> Result<Vec<String>> {
    let mut survey = Vec::new();
    Survey::new()?.write(&mut survey)?;
    let mut lines: Vec<_> = String::from_utf8_lossy(&survey)
        .lines()
        .map(String::from)
        .collect();
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    lines.extend(
        cpuinfo
            .lines()
            .find(|line| line.starts_with("microcode"))
            .map(String::from),
    );
    lines.push(format!(
        "tainted: {}",
        fs::read_to_string("/proc/sys/kernel/tainted")?.trim()
    ));
    lines.extend(LEAVES.map(|leaf| format!("CPUID {leaf:#x}: {:08x?}", cpuid(leaf))));
    Ok(lines)
}

pub fn run(args: Args) -> Result<ExitCode> {
    Session::open()?;
    let (runner, log, mut out) = (runner(args.tests)?, follow_log(), io::stdout());
    // First, in case a test takes the machine down.
    writeln!(out, "## hypertrace {} selftest", env!("CARGO_PKG_VERSION"))?;
    section(&mut out, "Machine", machine()?)?;

    let mut tests = Command::new(&runner)
        .args(args.programs)
        .stdout(Stdio::piped())
        .spawn()
        .with_context(|| runner.display().to_string())?;
    let (mut failures, mut skips, mut remarks, mut totals) =
        (Vec::new(), Vec::new(), Vec::new(), String::new());
    for line in BufReader::new(tests.stdout.take().context("no pipe")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        if io::stderr().is_terminal() && !line.starts_with('#') {
            writeln!(io::stderr(), "{}", escape(&line))?;
        }
        match line.split(' ').next() {
            Some("#") => remarks.push(line),
            Some("not") => failures.extend(remarks.drain(..).chain([line])),
            Some("ok") => {
                remarks.clear();
                skips.extend(
                    line.split_once("# SKIP")
                        .map(|(_, reason)| reason.trim().to_owned()),
                );
            }
            _ => totals = line,
        }
    }
    let passed = tests.wait()?.success();
    skips.sort();
    section(&mut out, "Failures", failures)?;
    section(
        &mut out,
        "Skipped",
        skips
            .chunk_by(|a, b| a == b)
            .map(|same| format!("{} x {}", same.len(), same[0])),
    )?;
    section(
        &mut out,
        "Kernel warnings",
        log.map_or_else(|error| vec![format!("/dev/kmsg: {error}")], warnings),
    )?;
    section(&mut out, "Result", [totals])?;
    Ok(u8::from(!passed).into())
}
