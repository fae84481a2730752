// SPDX-License-Identifier: MIT OR Apache-2.0

//! The report as text.

use std::io::{self, Write};

use hypertrace_trace::Function;

use super::profile::{Cost, FunctionProfile, Profile};
use crate::reading::{self, Reading};
use crate::terminal::{duration, escape, size};

/// A heading, and the cell for each row, if it has one.
pub type Column<'a, T> = (&'a str, &'a dyn Fn(&T) -> Option<String>);

/// Writes the columns that are not empty. The last is text, and the others are figures.
pub fn write_columns<T>(out: &mut impl Write, columns: &[Column<T>], rows: &[T]) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let mut lines = vec![String::new(); rows.len() + 1];
    for (index, (heading, cell)) in columns.iter().enumerate() {
        let cells: Vec<_> = rows.iter().map(cell).collect();
        let Some(widest) = cells.iter().flatten().map(String::len).max() else {
            continue;
        };
        let width = if index + 1 == columns.len() {
            0
        } else {
            widest.max(heading.len())
        };
        let texts = [*heading]
            .into_iter()
            .chain(cells.iter().map(|cell| cell.as_deref().unwrap_or("-")));
        for (line, text) in lines.iter_mut().zip(texts) {
            line.push_str(&format!("{:>width$}  ", escape(text)));
        }
    }
    lines
        .iter()
        .try_for_each(|line| writeln!(out, "{}", line.trim_end()))
}

pub fn label(function: &Function) -> Option<String> {
    Some(format!(
        "{} ({})",
        function.name(),
        function.module().name()
    ))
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

pub fn write(
    out: &mut impl Write,
    reading: &Reading,
    profile: &Profile,
    functions: &[&FunctionProfile],
) -> io::Result<()> {
    let time = |ns| reading.start.map(|_| duration(ns));
    let columns: [Column<&FunctionProfile>; 10] = [
        ("calls", &|row| Some(row.calls.to_string())),
        ("instructions", &|row| {
            Some(row.own.instructions.to_string())
        }),
        ("self", &|row| time(row.own.on_cpu)),
        ("total", &|row| time(row.total.on_cpu)),
        ("descheduled", &|row| nonzero(row.total.descheduled)),
        ("held", &|row| nonzero(row.total.held)),
        ("median", &|row| row.percentile(50).map(duration)),
        ("p99", &|row| row.percentile(99).map(duration)),
        ("slowest", &|row| {
            row.slowest.map(|call| duration(call.duration))
        }),
        ("function", &|row| label(row.function)),
    ];
    write_columns(out, &columns, functions)?;
    write_omitted(out, functions.len(), profile.functions().len())?;

    let threads: Vec<_> = profile
        .threads()
        .map(|profile| (profile.thread, profile.cost))
        .collect();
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
