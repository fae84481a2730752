// SPDX-License-Identifier: MIT OR Apache-2.0

//! Lists LBR snapshots, as text or as one JSON object each.

use std::io::{self, Write};

use anyhow::Result;
use hypertrace_device::{LbrCause, LbrConditions};
use hypertrace_record::lbr::{Branch, Occasion, Site, Snapshot};
use hypertrace_record::signal_name;
use serde_json::{Value, json};

use crate::terminal::{self, escape};

const INLINED_WIDTH: usize = 40;

/// What comes first in each line.
#[derive(Clone, Copy, PartialEq)]
pub enum Lead {
    /// The record's index.
    Index,
    /// Columns for scripts: both addresses, the prediction and the cycles.
    Columns,
}

#[derive(Clone, Copy)]
pub struct Style {
    pub lead: Lead,
    /// Whether the branches of hypertrace_rs and its probes are listed.
    pub own_frames: bool,
    /// Whether inlined functions are named.
    pub inline: bool,
}

pub fn heading(occasion: &Occasion) -> String {
    let stamp = occasion.stamp;
    let what = match occasion.cause {
        Some(LbrCause::Signal) => format!("was killed by {}", signal_name(occasion.signal)),
        Some(LbrCause::Exit) => "exited".into(),
        Some(LbrCause::Switch) => "left the CPU".into(),
        Some(LbrCause::Trigger) if occasion.signal != 0 => {
            format!("got {}, which it handled", signal_name(occasion.signal))
        }
        Some(LbrCause::Trigger) => format!(
            "reached {}",
            occasion.trigger.as_deref().unwrap_or("a trigger")
        ),
        Some(LbrCause::Crash) => "was running as the kernel crashed".into(),
        _ => "was running".into(),
    };
    let name = if occasion.name.is_empty() {
        "a task"
    } else {
        &occasion.name
    };
    let mut text = format!("{name} (pid {}, tid {}", stamp.pid as i32, stamp.tid as i32);
    if stamp.cpu != u32::MAX {
        text += &format!(", CPU {}", stamp.cpu);
    }
    text += &format!(") {what}");
    if let Some(age) = occasion.age {
        text += &format!(", {} ago", terminal::duration(age.as_nanos() as u64));
    }
    text
}

fn site(site: &Site, style: Style) -> String {
    if site.is_hidden() {
        return "(hidden)".into();
    }
    let mut text = site
        .location
        .clone()
        .unwrap_or_else(|| format!("{:#x}", site.address));
    if let Some(source) = &site.source {
        text += &format!(
            " {}:{}",
            source.file.rsplit('/').next().unwrap_or_default(),
            source.line
        );
    }
    if let Some(innermost) = site.inlined.last().filter(|_| style.inline) {
        let path = match &site.inlined[..] {
            [_] => String::new(),
            [outermost, _] => terminal::shorten(outermost, INLINED_WIDTH) + " > ",
            more => terminal::shorten(&more[0], INLINED_WIDTH) + " > … > ",
        };
        text += &format!(" {{{path}{}}}", terminal::shorten(innermost, INLINED_WIDTH));
    }
    escape(&text).into_owned()
}

/// Whether the branch at `index` is the tracer's. On the way into a trigger, so are all later ones.
fn is_own(snapshot: &Snapshot, index: usize) -> bool {
    let is_trigger = matches!(
        snapshot.occasion.cause,
        Some(LbrCause::Trigger | LbrCause::Crash)
    );
    let mut earlier =
        snapshot.branches[index..]
            .iter()
            .take(if is_trigger { usize::MAX } else { 1 });
    earlier.any(|branch| branch.from.is_tracer || branch.to.is_tracer)
}

fn write_text(out: &mut impl Write, snapshot: &Snapshot, own_frames: bool) -> io::Result<()> {
    let summary = if snapshot.branches.is_empty() {
        "No branches were recorded."
    } else {
        "Its last branches, newest first:"
    };
    writeln!(out, "{}. {summary}", escape(&heading(&snapshot.occasion)))?;
    write_branches(
        out,
        snapshot,
        Style {
            lead: Lead::Index,
            own_frames,
            inline: true,
        },
    )?;
    writeln!(out)
}

/// Writes the reasons to doubt a snapshot, and a line for each branch.
pub fn write_branches(out: &mut impl Write, snapshot: &Snapshot, style: Style) -> io::Result<()> {
    let lead = style.lead;
    let (branches, remark) = (
        &snapshot.branches,
        if lead == Lead::Columns { "# " } else { "" },
    );
    for (condition, doubt) in [
        (
            LbrConditions::STOPPED,
            "recording had been switched off, so they may be old",
        ),
        (
            LbrConditions::DISTURBED,
            "perf or another user had changed the settings",
        ),
        (
            LbrConditions::WIPED,
            "some have vanished, as they do in deep idle",
        ),
    ] {
        if snapshot.occasion.conditions.contains(condition) {
            writeln!(out, "{remark}Beware: {doubt}.")?;
        }
    }
    let (own, shown): (Vec<_>, Vec<_>) =
        (0..branches.len()).partition(|&index| !style.own_frames && is_own(snapshot, index));
    if !own.is_empty() {
        writeln!(
            out,
            "{remark}Left out: {} of hypertrace's own, which --own-frames shows.",
            own.len()
        )?;
    }
    let sources = Vec::from_iter(
        shown
            .iter()
            .map(|&index| site(&branches[index].from, style)),
    );
    let width = sources
        .iter()
        .map(|text| text.chars().count())
        .max()
        .unwrap_or(0)
        .min(60);
    for (index, from) in shown.into_iter().zip(sources) {
        let branch = &branches[index];
        let mut remarks = Vec::from_iter(branch.kind.map(|kind| kind.name().replace('_', " ")));
        let cycles = branch.cycles.map(|cycles| terminal::count(cycles, "cycle"));
        let prediction = branch
            .mispredicted
            .map(|wrong| if wrong { "mispredicted" } else { "predicted" });
        if lead == Lead::Index {
            write!(out, "{index:3}")?;
            remarks.extend(cycles);
            remarks.extend(
                prediction
                    .filter(|_| branch.mispredicted == Some(true))
                    .map(String::from),
            );
        } else {
            let address = |site: &Site| {
                if site.is_hidden() {
                    "-".into()
                } else {
                    format!("{:x}", site.address)
                }
            };
            let (from, to, cycles) = (
                address(&branch.from),
                address(&branch.to),
                cycles.unwrap_or("-".into()),
            );
            write!(
                out,
                "{from:<16} {to:<16} {:<12} {cycles:>12}",
                prediction.unwrap_or("-")
            )?;
        }
        let remarks = if remarks.is_empty() {
            String::new()
        } else {
            format!("  [{}]", remarks.join(", "))
        };
        writeln!(
            out,
            "  {from:width$} -> {}{remarks}",
            site(&branch.to, style)
        )?;
    }
    Ok(())
}

pub fn to_json(
    Snapshot {
        occasion, branches, ..
    }: &Snapshot,
) -> Value {
    let site = |site: &Site| {
        json!({
            "address": (!site.is_hidden()).then(|| format!("{:#x}", site.address)),
            "location": site.location,
            "function": site.function,
            "file": site.source.as_ref().map(|source| &source.file),
            "line": site.source.as_ref().map(|source| source.line),
            "inlined": site.inlined,
        })
    };
    let branch = |branch: &Branch| {
        json!({
            "from": site(&branch.from),
            "to": site(&branch.to),
            "type": branch.kind.map(|kind| kind.name()),
            "cycles": branch.cycles,
            "mispredicted": branch.mispredicted,
        })
    };
    let known = |id| (id != u32::MAX).then_some(id);
    json!({
        "pid": known(occasion.stamp.pid),
        "tid": known(occasion.stamp.tid),
        "name": occasion.name,
        "cpu": known(occasion.stamp.cpu),
        "time_ns": occasion.stamp.time,
        "age_ns": occasion.age.map(|age| age.as_nanos() as u64),
        "cause": occasion.cause.map_or("sample", LbrCause::name),
        "signal": (occasion.signal != 0).then(|| signal_name(occasion.signal)),
        "trigger": occasion.trigger,
        "filter": occasion.filter.names(),
        "conditions": occasion.conditions.names(),
        "branches": branches.iter().map(branch).collect::<Vec<_>>(),
    })
}

/// Prints a snapshot in one piece, since the target may share standard output.
pub fn print(snapshot: &Snapshot, json: bool, own_frames: bool) -> Result<()> {
    let mut text = Vec::new();
    if json {
        writeln!(text, "{}", to_json(snapshot))?;
    } else {
        write_text(&mut text, snapshot, own_frames)?;
    }
    Ok(io::stdout().write_all(&text)?)
}
