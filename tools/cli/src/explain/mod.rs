// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace explain`: the cause of a crash, a slow call or a failed call, on one screen.

mod calls;
mod crash;
mod failure;
mod slow;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use hypertrace_trace::{Selection, Snapshot, Thread};
use serde_json::json;

use crate::reading::{self, Reading};
use crate::story::{Sites, Story};

#[derive(clap::Args)]
pub struct Args {
    /// Write JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: reading::Args,
}

const NOTHING: &str = "\
the selection has no crash and no snapshot by a trigger. `--function NAME` explains the slowest call of \
a function. To record something to explain:
  a crash:        hypertrace record --mode ring -- COMMAND
  a slow call:    hypertrace record --trigger FUNCTION --slower-than 1ms -- COMMAND
  a failed call:  hypertrace record --trigger FUNCTION --returning error -- COMMAND";

fn sites(reading: &Reading) -> Sites<'_> {
    Sites::new(&reading.trace, reading.inline != Some(false))
}

fn begin(kind: &str, thread: &Thread) -> Story {
    let mut story = Story::new(kind);
    story.json["thread"] = json!({"pid": thread.pid, "tid": thread.tid, "name": thread.name});
    story
}

/// The user's selection, within one thread.
fn within(reading: &Reading, thread: &Thread, snapshot: Option<&Snapshot>) -> Selection {
    let mut selection = reading.selection.clone();
    selection.threads = vec![thread.index()];
    selection.snapshot = snapshot.map(|it| it.number).or(selection.snapshot);
    selection
}

/// The function that a trigger was on, as `--function` takes it.
fn function_of(snapshot: &Snapshot) -> String {
    match snapshot.reason.rsplit_once('+') {
        Some((module, offset))
            if u64::from_str_radix(offset.trim_start_matches("0x"), 16).is_ok() =>
        {
            format!("sub_{}@{module}", offset.trim_start_matches("0x"))
        }
        _ => snapshot.reason.clone(),
    }
}

fn explain(reading: &Reading) -> Result<Story> {
    let (trace, selection) = (&reading.trace, &reading.selection);
    if trace.size() == 0 {
        bail!(
            "the file has only LBR samples, which `hypertrace lbr dump` shows; `hypertrace record` makes a trace to explain"
        );
    }
    // The chosen snapshot, or else the slowest, or else the first.
    let snapshots = trace
        .snapshots()
        .iter()
        .rev()
        .filter(|it| selection.snapshot.is_none_or(|wanted| wanted == it.number));
    let triggered = snapshots.filter_map(|snapshot| Some((snapshot, reading.thread_of(snapshot)?)));
    let triggered = triggered.filter(|(_, thread)| selection.has_thread(thread));
    let snapshot = triggered.max_by_key(|(it, _)| it.duration.filter(|_| it.result.is_none()));
    let is_call = |it: &Snapshot| it.result.is_some() || it.duration.is_some();
    match (&selection.function, snapshot, crash::signals(reading)) {
        (Some(function), ..) => slow::explain(reading, function, None),
        (None, Some((snapshot, thread)), _) if snapshot.result.is_some() => {
            failure::explain(reading, snapshot, thread)
        }
        (None, Some((snapshot, _)), _) if is_call(snapshot) => {
            slow::explain(reading, &function_of(snapshot), Some(snapshot))
        }
        (None, Some((snapshot, thread)), signals)
            if signals.is_none() || !snapshot.reason.to_lowercase().starts_with("sig") =>
        {
            crash::explain_snapshot(reading, snapshot, thread)
        }
        (None, _, signals) => crash::explain_signals(reading, signals.context(NOTHING)?),
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let reading = args.reading.open()?;
    let mut story = explain(&reading)?;
    let mut out = io::stdout().lock();
    if args.json {
        story.json["warnings"] = json!(reading.trace.warnings());
        crate::report::json::write(&mut out, &story.json)?;
    } else {
        story
            .lines
            .iter()
            .try_for_each(|line| writeln!(out, "{line}"))?;
    }
    reading.warn();
    Ok(ExitCode::SUCCESS)
}
