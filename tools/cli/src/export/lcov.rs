// SPDX-License-Identifier: MIT OR Apache-2.0

//! Line and function coverage, as an lcov trace file.
//!
//! As in gcov, a line runs once each time that a call arrives in it from another line, and once
//! more for each lap of a loop that lies within it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use hypertrace_trace::{Context, Entry, Event, Function, Location, Run, SourceLine, Sources, View};

use super::modules::Modules;
use super::walk_noting_gaps;
use crate::reading::Reading;
use crate::terminal;

/// How many of the things left out a warning names.
const NAMED: usize = 5;

/// An index of [`Coverage::counts`].
type Line = usize;

/// The module offsets of each stretch of code that has a line, in order.
type Rows = Vec<(Range<u64>, Line)>;

/// The line that a call was last in, and the address of the last block there.
type Position = Option<(Line, u64)>;

struct Coverage<'t> {
    sources: Sources,
    all_sources: bool,
    /// The modules whose source is elsewhere.
    left_out: Vec<&'t str>,
    modules: Modules<'t, Rows>,
    lines: BTreeMap<SourceLine, Line>,
    counts: Vec<u64>,
    /// Every function that has a line, with its first.
    functions: Vec<(&'t Function, SourceLine)>,
    /// By the function's index.
    calls: HashMap<usize, u64>,
    /// The lines that each block goes through.
    blocks: HashMap<(View, u64, u8), Vec<Line>>,
    /// For each thread, the position of each of its calls.
    stacks: Vec<Vec<Position>>,
}

impl<'t> Coverage<'t> {
    fn lines_of(&mut self, context: &Context<'_, 't>, run: &Run) -> Vec<Line> {
        let Location { module, offset, .. } = context.locate(run.address);
        let read_rows = || {
            let (lines, base) = (self.sources.lines(module), run.address.wrapping_sub(offset));
            let mut functions: Vec<_> = lines
                .iter()
                .filter_map(|(range, source)| {
                    let function = context.locate(base.wrapping_add(range.start)).function?;
                    (function.offset() == range.start).then(|| (function, source.clone()))
                })
                .collect();
            // Several rows may start at an entry.
            functions.dedup_by_key(|(function, _)| function.index());
            // Otherwise a library with debug information would leave its system headers.
            let has_source = |(_, source): &(_, SourceLine)| source.path().is_file();
            if !(self.all_sources || functions.is_empty() || functions.iter().any(has_source)) {
                self.left_out.push(module.name());
                return Rows::new();
            }
            self.functions.extend(functions);
            let mut rows = Rows::new();
            for (range, source) in lines {
                let new = self.lines.len();
                rows.push((range, *self.lines.entry(source).or_insert(new)));
            }
            self.counts.resize(self.lines.len(), 0);
            rows.sort_by_key(|(range, _)| range.start);
            rows
        };
        let Some(rows) = self.modules.get(module, read_rows) else {
            return Vec::new();
        };
        let first = rows.partition_point(|(range, _)| range.end <= offset);
        let end = offset.saturating_add(run.size.into());
        let inside = rows[first..]
            .iter()
            .take_while(|(range, _)| range.start < end);
        let mut lines: Vec<_> = inside.map(|(_, line)| *line).collect();
        lines.dedup();
        lines
    }

    fn add(&mut self, context: &Context<'_, 't>, event: &Event) {
        let thread = context.thread.index();
        match (event, context.stack.last()) {
            (Event::Enter(entry), Some(frame)) => {
                *self.calls.entry(frame.function.index()).or_default() +=
                    u64::from(*entry != Entry::Ongoing);
                self.stacks[thread].push(None);
            }
            (Event::Leave { .. }, _) => _ = self.stacks[thread].pop(),
            (Event::Run(run), _) => {
                let key = (context.view, run.address, run.size);
                let lines = match self.blocks.get(&key) {
                    Some(lines) => lines,
                    None => {
                        let lines = self.lines_of(context, run);
                        self.blocks.entry(key).or_insert(lines)
                    }
                };
                let (Some(position), Some(&last)) = (self.stacks[thread].last_mut(), lines.last())
                else {
                    return;
                };
                let goes_on = position
                    .is_some_and(|(line, address)| line == lines[0] && address < run.address);
                lines[goes_on.into()..]
                    .iter()
                    .for_each(|&line| self.counts[line] += 1);
                *position = Some((last, run.address));
            }
            _ => {}
        }
    }
}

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

pub fn write(
    reading: &Reading,
    wanted: &[String],
    all_sources: bool,
    out: &mut impl Write,
) -> Result<()> {
    let mut coverage = Coverage {
        sources: Sources::default(),
        all_sources,
        left_out: Vec::new(),
        modules: Modules::new(wanted),
        lines: BTreeMap::new(),
        counts: Vec::new(),
        functions: Vec::new(),
        calls: HashMap::default(),
        blocks: HashMap::default(),
        stacks: vec![Vec::new(); reading.trace.threads().len()],
    };
    walk_noting_gaps(reading, true, |context, event| coverage.add(context, event))?;
    for (module, rows) in coverage.modules.finish()? {
        ensure!(
            wanted.is_empty() || !rows.is_empty() || coverage.left_out.contains(&module.name()),
            "{} has no line information: build it with -g, or give its debug file with --debug-dir",
            module.name()
        );
    }

    let mut records = BTreeMap::<&str, Record>::new();
    for (source, &line) in &coverage.lines {
        records
            .entry(&source.file)
            .or_default()
            .lines
            .insert(source.line, coverage.counts[line]);
    }

    for (function, source) in &coverage.functions {
        let functions = &mut records.entry(&source.file).or_default().functions;
        let (_, calls) = functions
            .entry(function.symbol().unwrap_or(function.name()))
            .or_insert((source.line, 0));
        *calls += coverage.calls.get(&function.index()).unwrap_or(&0);
    }

    // genhtml stops at the first source file that it cannot read.
    let mut left_out = coverage.left_out;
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
