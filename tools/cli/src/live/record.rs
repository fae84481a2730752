// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace record`: traces a target with Intel PT.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use hypertrace_device::{Action, PtMode, RangeKind};
use hypertrace_record::{Options, Place, Summary};

use super::options::{Mode, PacketArgs, ScopeArgs};
use super::perf_line::{PerfLine, offering};
use super::{DEFAULT_OUTPUT, count, exit_code, note};
use crate::{parse, terminal};

pub const PLACES: &str = "\
A PLACE is a function (parse, parse@libxml2, vfs_read@kernel), a program, library or kernel module \
(libz, ext4), an offset or offsets in either (libz+0x4a10, libz+0x4a10-0x4aff), or addresses \
(0x401000-0x401fff). A trigger may also be a signal (SIGUSR1, signal:fatal).

The exit status is the command's, or 1 if the recording failed.";

#[derive(clap::Args)]
#[command(after_help = PLACES)]
pub struct Args {
    /// The trace file, or - for standard output. One that exists is renamed to FILE.old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_OUTPUT)]
    output: PathBuf,
    /// Do not copy the binaries to perf's build-id cache, ~/.debug
    #[arg(long)]
    no_cache: bool,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    packets: PacketArgs,
    /// What to do when a buffer is full [default: stream, or ring with --trigger]
    #[arg(short, long, value_enum, ignore_case = true)]
    mode: Option<Mode>,
    /// Trace the kernel too
    #[arg(short, long)]
    kernel: bool,
    /// Trace the kernel alone
    #[arg(long)]
    kernel_only: bool,

    /// Trace only the code of this place, and not what it calls
    #[arg(
        short,
        long,
        value_name = "PLACE",
        help_heading = "Filters and triggers"
    )]
    filter: Vec<Place>,
    /// End the recording when execution gets here
    #[arg(long, value_name = "PLACE", help_heading = "Filters and triggers")]
    stop: Vec<Place>,
    /// Begin paused, and trace from each time execution gets here
    #[arg(long, value_name = "PLACE", help_heading = "Filters and triggers")]
    start_at: Vec<Place>,
    /// Pause each time execution gets here
    #[arg(long, value_name = "PLACE", help_heading = "Filters and triggers")]
    pause_at: Vec<Place>,
    /// Keep the history just before execution gets here
    #[arg(long, value_name = "PLACE", help_heading = "Filters and triggers")]
    trigger: Vec<Place>,
    /// Trigger only as a call returns that took this long, such as 200us
    #[arg(long, value_name = "TIME", value_parser = parse::duration, requires = "trigger", help_heading = "Filters and triggers")]
    slower_than: Option<Duration>,
    /// Trigger only as a call returns this: error (-4095 to -1), null, a number, or FIRST..LAST
    #[arg(long, value_name = "RESULT", value_parser = results, allow_hyphen_values = true, requires = "trigger", help_heading = "Filters and triggers")]
    returning: Option<RangeInclusive<i64>>,
    /// Note which coroutine runs. This function's first two arguments are the one left and the next
    #[arg(long, value_name = "FUNCTION", help_heading = "Coroutines")]
    switch: Option<Place>,
    /// Do not note which goroutine runs, which costs a debug exception at each switch
    #[arg(long, help_heading = "Coroutines")]
    no_goroutines: bool,
    /// Re-arm the trigger until there are this many snapshots [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), requires = "trigger", help_heading = "Filters and triggers")]
    snapshots: Option<u32>,
}

fn results(text: &str) -> Result<RangeInclusive<i64>, String> {
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16)
            .ok()
            .map(|value| value as i64),
        None => text.parse().ok(),
    };
    let text = text.trim().to_lowercase();
    let range = match &*text {
        "error" => Some(-4095..=-1),
        "null" => Some(0..=0),
        text => {
            let (first, last) = text.split_once("..").unwrap_or((text, text));
            number(first)
                .zip(number(last))
                .map(|(first, last)| first..=last)
        }
    };
    range
        .filter(|range| !range.is_empty())
        .ok_or("expected error, null, a number such as -2, or FIRST..LAST".into())
}

fn each<T: Copy>(places: Vec<Place>, purpose: T) -> impl Iterator<Item = (Place, T)> {
    places.into_iter().map(move |place| (place, purpose))
}

pub fn run(args: Args) -> Result<ExitCode> {
    let wants_snapshots = !args.trigger.is_empty();
    let mut options = Options::new(args.scope.scope()?, args.output);
    options.cache = !args.no_cache;
    options.mode = args.mode.map(Into::into);
    options.buffer_size = args.packets.buffer.unwrap_or(0);
    options.packets = args
        .packets
        .options(!args.kernel_only, args.kernel || args.kernel_only);
    options.timing = args.packets.timing();
    options.ranges = each(args.filter, RangeKind::Filter)
        .chain(each(args.stop, RangeKind::Stop))
        .collect();
    let switches = each(args.start_at, Action::Start).chain(each(args.pause_at, Action::Pause));
    options.triggers = each(args.trigger, Action::Snapshot)
        .chain(switches)
        .collect();
    options.slower_than = args.slower_than.unwrap_or_default();
    (options.returning, options.switch) = (args.returning, args.switch);
    options.goroutines = !args.no_goroutines;
    options.snapshots = args.snapshots.unwrap_or(1);

    let summary = hypertrace_record::record(&options, &note);
    let summary = offering(|| PerfLine::for_pt(&options), summary)?;
    warn_of_losses(&summary);
    if let Some(failure) = summary.failure {
        return Err(failure);
    }
    if wants_snapshots && summary.snapshots == 0 {
        terminal::warn("the trigger never fired, so the file holds the end of the run");
    } else if summary.trace.bytes == 0 {
        terminal::warn(
            "the trace is empty: the target did not run, or not in the code and on the CPUs that were traced",
        );
    }
    if !args.quiet {
        terminal::message("recorded", describe(&options, &summary));
    }
    Ok(exit_code(summary.status).into())
}

fn nanoseconds(duration: Duration) -> String {
    terminal::duration(duration.as_nanos() as u64)
}

fn describe(options: &Options, summary: &Summary) -> String {
    let mut text = format!(
        "{} of trace in {}",
        terminal::size(summary.trace.bytes),
        options.output.display()
    );
    if summary.has_sparse_timing {
        text += ", with sparse timing";
    }
    if summary.snapshots > 0 {
        text += &format!(", {}", count(summary.snapshots, "snapshot"));
    }
    if summary.missed_hits > 0 {
        text += &format!(", {} missed", count(summary.missed_hits, "hit"));
    }
    if summary.trace.stopped {
        text += ", ended by --stop";
    }
    if summary.holds > 0 {
        text += &format!(
            "; the target was held {}, for {}",
            count(summary.holds, "time"),
            nanoseconds(summary.held)
        );
    }
    text
}

fn warn_of_losses(summary: &Summary) {
    match summary.trace.losses {
        0 => {}
        _ if summary.mode == Some(PtMode::Stop) => terminal::warn(
            "a buffer filled up, so the end of the trace is missing; use a larger --buffer or another --mode",
        ),
        losses => terminal::warn(format!(
            "trace was lost {}, as a buffer filled up; use a larger --buffer",
            count(losses, "time")
        )),
    }
    if summary.missed_hits > 0 {
        let hits = count(summary.missed_hits, "hit");
        terminal::warn(format!(
            "the trigger missed {hits}, which came while a snapshot was being taken"
        ));
    }
    if summary.trace.errors > 0 {
        terminal::warn(format!(
            "the trace of {} ended in an error; see the kernel log",
            count(summary.trace.errors, "CPU")
        ));
    }
    if !summary.elsewhere.is_zero() {
        terminal::warn(format!(
            "the target ran for {} on CPUs that were not traced",
            nanoseconds(summary.elsewhere)
        ));
    }
    if summary.lost_records > 0 {
        let lost = count(summary.lost_records, "record");
        terminal::warn(format!(
            "the kernel dropped {lost} of mappings, context switches or hits, so parts may not decode"
        ));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn results_are_read_as_people_write_them() {
        let read = ["Error", "NULL", "-2", "0xFF", "-5..3", "3..1", "x"]
            .map(|text| super::results(text).ok());
        assert_eq!(
            read,
            [
                Some(-4095..=-1),
                Some(0..=0),
                Some(-2..=-2),
                Some(255..=255),
                Some(-5..=3),
                None,
                None
            ]
        );
    }
}
