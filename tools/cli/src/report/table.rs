// SPDX-License-Identifier: MIT OR Apache-2.0

//! The report as text.

use std::io::{self, Write};

use hypertrace_trace::Function;

use super::cost::Cost;
use super::profile::{FunctionProfile, Profile};
use super::relatives::Relation;
use crate::reading::{self, Reading};
use crate::terminal::{self, duration, escape, size};

/// A heading, and the cell for each row, if it has one.
pub type Column<'a, T> = (&'a str, &'a dyn Fn(&T) -> Option<String>);

/// Shortens a label to `room`, as far as it stays of use.
fn fit(label: &str, room: Option<usize>) -> String {
    const LEAST_NAME: usize = 24;
    let (name, module) = label.split_at(label.rfind(" (").unwrap_or(label.len()));
    let width = room.map_or(usize::MAX, |room| {
        room.saturating_sub(module.chars().count()).max(LEAST_NAME)
    });
    terminal::shorten(name, width) + &escape(module)
}

/// Writes the columns that are not empty. The last is text, and the others are figures.
pub fn write_columns<T>(out: &mut impl Write, columns: &[Column<T>], rows: &[T]) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let room = terminal::width();
    let mut lines = vec![String::new(); rows.len() + 1];
    for (index, (heading, cell)) in columns.iter().enumerate() {
        let cells: Vec<_> = rows.iter().map(cell).collect();
        let Some(widest) = cells.iter().flatten().map(String::len).max() else {
            continue;
        };
        let texts = [*heading]
            .into_iter()
            .chain(cells.iter().map(|cell| cell.as_deref().unwrap_or("-")));
        for (line, text) in lines.iter_mut().zip(texts) {
            *line += &match index + 1 == columns.len() {
                true => fit(text, room.map(|room| room.saturating_sub(line.len()))),
                false => format!("{:>1$}  ", escape(text), widest.max(heading.len())),
            };
        }
    }
    lines
        .iter()
        .try_for_each(|line| writeln!(out, "{}", line.trim_end()))
}

pub fn label(function: &Function) -> String {
    crate::labels::label(function)
        + if function.is_inlined() {
            " [inlined]"
        } else {
            ""
        }
}

pub fn write_omitted(out: &mut impl Write, shown: usize, all: usize) -> io::Result<()> {
    if shown < all {
        writeln!(out, "... and {} more; --top 0 shows all", all - shown)
    } else {
        Ok(())
    }
}

fn nonzero(ns: u64) -> Option<String> {
    (ns != 0).then(|| duration(ns))
}

/// With a relation, the figures are those of the calls between two functions.
fn write_functions(
    out: &mut impl Write,
    reading: &Reading,
    relation: Option<Relation>,
    rows: &[&FunctionProfile],
) -> io::Result<()> {
    let time = |ns| reading.start.map(|_| duration(ns));
    let heading = match relation {
        None => "function",
        Some(Relation::Callers) => "caller",
        Some(Relation::Callees) => "callee",
    };
    let columns: [Column<&FunctionProfile>; 10] = [
        ("calls", &|row| Some(row.calls.to_string())),
        ("instructions", &|row| {
            Some(
                relation
                    .map_or(row.own, |_| row.total)
                    .instructions
                    .to_string(),
            )
        }),
        ("self", &|row| {
            time(row.own.on_cpu).filter(|_| relation.is_none())
        }),
        ("total", &|row| time(row.total.on_cpu)),
        ("descheduled", &|row| nonzero(row.total.descheduled)),
        ("held", &|row| nonzero(row.total.held)),
        ("median", &|row| row.percentile(50).map(duration)),
        ("p99", &|row| row.percentile(99).map(duration)),
        ("slowest", &|row| {
            row.slowest.map(|call| duration(call.duration))
        }),
        (heading, &|row| Some(label(row.function))),
    ];
    write_columns(out, &columns, rows)
}

pub fn write_relatives(
    out: &mut impl Write,
    reading: &Reading,
    relation: Relation,
    rows: &[&FunctionProfile],
    all: usize,
) -> io::Result<()> {
    if all == 0 {
        return writeln!(out, "The selection shows none.");
    }
    write_functions(out, reading, Some(relation), rows)?;
    write_omitted(out, rows.len(), all)
}

pub fn write(
    out: &mut impl Write,
    reading: &Reading,
    profile: &Profile,
    functions: &[&FunctionProfile],
) -> io::Result<()> {
    let time = |ns| reading.start.map(|_| duration(ns));
    write_functions(out, reading, None, functions)?;
    write_omitted(out, functions.len(), profile.functions().len())?;

    let threads = Vec::from_iter(profile.threads());
    let columns: [Column<(&hypertrace_trace::Thread, Cost)>; 7] = [
        ("pid", &|(thread, _)| thread.pid.map(|pid| pid.to_string())),
        ("tid", &|(thread, _)| thread.tid.map(|tid| tid.to_string())),
        ("instructions", &|(_, cost)| {
            Some(cost.instructions.to_string())
        }),
        ("on CPU", &|(_, cost)| time(cost.on_cpu)),
        ("descheduled", &|(_, cost)| nonzero(cost.descheduled)),
        ("held", &|(_, cost)| nonzero(cost.held)),
        ("thread", &|(thread, _)| {
            Some(thread.name.clone()).filter(|name| !name.is_empty())
        }),
    ];
    if !threads.is_empty() {
        writeln!(out)?;
        write_columns(out, &columns, &threads)?;
        writeln!(out)?;
    }

    for snapshot in reading.trace.snapshots() {
        let when = reading
            .since_start(snapshot.time)
            .map(|time| format!(", at {}", duration(time)));
        writeln!(
            out,
            "{}{}",
            reading::describe(snapshot),
            when.unwrap_or_default()
        )?;
    }
    for (_, death) in reading.deaths() {
        writeln!(out, "{death}")?;
    }
    let (instructions, bytes, gaps) = (
        profile.cost().instructions,
        size(reading.trace.size()),
        profile.gap_count(),
    );
    writeln!(
        out,
        "{instructions} instructions from {bytes} of trace, {gaps} gap{}",
        if gaps == 1 { "" } else { "s" }
    )?;
    for ((cause, module), totals) in &profile.gaps {
        let place = module
            .map(|module| format!(" in {}", escape(module)))
            .unwrap_or_default();
        let sizes = [
            (totals.bytes != 0).then(|| size(totals.bytes)),
            nonzero(totals.duration),
        ];
        let sizes: String = sizes
            .into_iter()
            .flatten()
            .map(|size| format!(", {size}"))
            .collect();
        writeln!(out, "  {} x {cause}{place}{sizes}", totals.count)?;
    }
    Ok(())
}
