// SPDX-License-Identifier: MIT OR Apache-2.0

//! Line and function coverage, as an lcov trace file.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use hypertrace_trace::SourceLine;

use super::lines::{self, Coverage, InlinedCalls};
use crate::reading::Reading;
use crate::terminal;

/// How many of the things left out a warning names.
const NAMED: usize = 5;

fn real_path(file: &str) -> PathBuf {
    SourceLine {
        file: file.into(),
        line: 1,
    }
    .path()
}

/// The coverage of one source file.
#[derive(Default)]
struct Record<'t> {
    /// The first line and the calls, by symbol.
    functions: BTreeMap<&'t str, (u32, u64)>,
    lines: BTreeMap<u32, u64>,
}

impl Record<'_> {
    fn write(&self, path: &str, out: &mut impl Write) -> io::Result<()> {
        out.write_all(b"TN:\nSF:")?;
        for chunk in real_path(path).as_os_str().as_bytes().utf8_chunks() {
            out.write_all(terminal::escape(chunk.valid()).as_bytes())?;
            out.write_all(chunk.invalid())?;
        }
        writeln!(out)?;
        // A comma would end the name.
        let name = |symbol| terminal::escape(symbol).replace(',', "_");
        for (symbol, (line, _)) in &self.functions {
            writeln!(out, "FN:{line},{}", name(symbol))?;
        }
        for (symbol, (_, calls)) in &self.functions {
            writeln!(out, "FNDA:{calls},{}", name(symbol))?;
        }
        let called = self
            .functions
            .values()
            .filter(|(_, calls)| *calls > 0)
            .count();
        writeln!(out, "FNF:{}\nFNH:{called}", self.functions.len())?;
        for (line, count) in &self.lines {
            writeln!(out, "DA:{line},{count}")?;
        }
        let hit = self.lines.values().filter(|&&count| count > 0).count();
        writeln!(out, "LF:{}\nLH:{hit}\nend_of_record", self.lines.len())
    }
}

/// Adds the inlined functions that ran. A line that calls one ran at least as often as that did.
fn add_inlined<'t>(records: &mut BTreeMap<&'t str, Record<'t>>, inlined: InlinedCalls<'t>) {
    let mut sites = BTreeMap::<_, u64>::new();
    for ((name, first, site), calls) in inlined {
        if let Some(record) = records.get_mut(&*first.file) {
            let function = record.functions.entry(name).or_insert((first.line, 0));
            *function = (function.0.min(first.line), function.1 + calls);
        }
        site.into_iter()
            .for_each(|site| *sites.entry((site, name)).or_default() += calls);
    }
    for ((site, _), calls) in sites {
        if let Some(record) = records.get_mut(&*site.file) {
            let count = record.lines.entry(site.line).or_default();
            *count = calls.max(*count);
        }
    }
}

pub fn write(
    reading: &Reading,
    wanted: &[String],
    all_sources: bool,
    out: &mut impl Write,
) -> Result<()> {
    let Coverage {
        index,
        counts,
        mut calls,
        inlined,
    } = lines::count(reading, wanted, all_sources)?;
    for (module, rows) in index.modules.finish()? {
        ensure!(
            wanted.is_empty() || !rows.is_empty() || index.left_out.contains(&module.name()),
            "{} has no line information: build it with -g, or give its debug file with --debug-dir",
            module.name()
        );
    }

    let mut records = BTreeMap::<&str, Record>::new();
    for (file, lines) in &index.lines {
        records.entry(file).or_default().lines = lines
            .iter()
            .map(|(&number, &line)| (number, counts[line as usize]))
            .collect();
    }
    for (function, source) in &index.functions {
        let functions = &mut records.entry(&source.file).or_default().functions;
        let entry = functions
            .entry(function.symbol().unwrap_or(function.name()))
            .or_insert((source.line, 0));
        *entry = (
            entry.0.min(source.line),
            entry.1 + *calls.get(function.index(), || 0),
        );
    }
    add_inlined(&mut records, inlined);
    // genhtml stops at the first source file that it cannot read.
    let mut left_out = index.left_out;
    left_out.sort_unstable();
    left_out.extend(
        records
            .keys()
            .filter(|path| !all_sources && !real_path(path).is_file()),
    );
    records.retain(|path, _| !left_out.contains(path));
    if !left_out.is_empty() {
        let more = if left_out.len() > NAMED {
            " and more"
        } else {
            ""
        };
        left_out.truncate(NAMED);
        terminal::warn(format_args!(
            "left out {}{more}, whose source is not on this machine; --all-sources keeps it",
            terminal::escape(&left_out.join(", "))
        ));
    }
    ensure!(
        !records.is_empty(),
        "no code that ran has line information and source: build it with -g, or give its debug file with --debug-dir"
    );
    Ok(records
        .iter()
        .try_for_each(|(path, record)| record.write(path, out))?)
}
