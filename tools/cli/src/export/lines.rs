// SPDX-License-Identifier: MIT OR Apache-2.0

//! Counts how often source lines and functions ran.
//!
//! As in gcov, a line runs once each time that a call arrives in it from another line, and once
//! more for each lap of a loop that lies within it.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use foldhash::HashMap;
use hypertrace_trace::{
    Context, Entry, Event, Fold, Function, Location, Run, SourceLine, Sources, View,
};

use super::modules::Modules;
use crate::labels::ByIndex;
use crate::reading::{Needs, Reading};

/// An index of [`Coverage::counts`].
type Line = u32;

/// The module offsets of each stretch of code that has a line, in order.
pub type Rows = Arc<[(Range<u64>, Line)]>;

/// The line that a call was last in, and the address of the last block there.
type Position = (Line, u64);

/// What is known of the source of the modules that ran.
pub struct Index<'t> {
    all_sources: bool,
    /// The modules whose source is elsewhere.
    pub left_out: Vec<&'t str>,
    pub modules: Modules<'t, Rows>,
    /// By file and line number.
    pub lines: HashMap<String, HashMap<u32, Line>>,
    count: Line,
    /// Every function that has a line, with its first.
    pub functions: Vec<(&'t Function, SourceLine)>,
}

impl<'t> Index<'t> {
    fn rows(
        &mut self,
        context: &Context<'_, 't>,
        Location {
            module,
            address,
            offset,
            ..
        }: Location<'t>,
    ) -> Option<Rows> {
        let read = || {
            let (lines, base) = (
                Sources::default().lines(module),
                address.wrapping_sub(offset),
            );
            let mut functions = Vec::from_iter(lines.iter().filter_map(|(range, source)| {
                let function = context.locate(base.wrapping_add(range.start)).function?;
                (function.offset() == range.start).then(|| (function, source.clone()))
            }));
            // Several rows may start at an entry.
            functions.dedup_by_key(|(function, _)| function.index());
            // Otherwise a library with debug information would leave its system headers.
            let has_source = |(_, source): &(_, SourceLine)| source.path().is_file();
            if !(self.all_sources || functions.is_empty() || functions.iter().any(has_source)) {
                self.left_out.push(module.name());
                return Rows::default();
            }
            self.functions.extend(functions);
            let mut rows = Vec::from_iter(lines.into_iter().map(|(range, source)| {
                let line = self
                    .lines
                    .entry(source.file)
                    .or_default()
                    .entry(source.line);
                (
                    range,
                    *line.or_insert_with(|| {
                        self.count += 1;
                        self.count - 1
                    }),
                )
            }));
            rows.sort_by_key(|(range, _)| range.start);
            rows.into()
        };
        self.modules
            .get(module, read)
            .filter(|rows| !rows.is_empty())
            .cloned()
    }
}

fn goes_on(before: Option<Position>, (line, address): Position) -> bool {
    before.is_some_and(|before| before.0 == line && before.1 < address)
}

#[derive(Clone, Copy, Default)]
struct Call {
    position: Option<Position>,
    /// Whether it began in an earlier slice and has not run in this one, so that its position is unknown.
    is_inherited: bool,
}

/// What joins a slice to those before and after it, for one thread.
#[derive(Default)]
struct Seam {
    thread: usize,
    /// The depth of each inherited call that ran, and where it did first.
    arrivals: Vec<(usize, Position)>,
    calls: Vec<Call>,
}

/// How often an inlined function was called, by its name, its first line and the calling line.
pub type InlinedCalls<'t> = HashMap<(&'t str, &'t SourceLine, Option<&'t SourceLine>), u64>;

struct Counter<'a, 't> {
    index: &'a Mutex<Index<'t>>,
    rows: ByIndex<Option<Rows>>,
    /// The lines that each block goes through.
    blocks: HashMap<(View, u64, u8), Box<[Line]>>,
    counts: Vec<u64>,
    calls: ByIndex<u64>,
    inlined: InlinedCalls<'t>,
    threads: ByIndex<Seam>,
    seams: Vec<Seam>,
}

impl<'t> Counter<'_, 't> {
    #[inline]
    fn run(&mut self, context: &Context<'_, 't>, function: &'t Function, run: &Run) -> Option<()> {
        let read = || {
            let location = Some(context.locate(run.address))
                .filter(|it| std::ptr::eq(it.module, function.module()));
            self.index
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .rows(context, location?)
        };
        let rows = self.rows.get(function.index(), read).as_ref()?;
        let lines = self
            .blocks
            .entry((context.view, run.address, run.size))
            .or_insert_with(|| {
                let location = context.locate(run.address);
                let size = if std::ptr::eq(location.module, function.module()) {
                    run.size
                } else {
                    0
                };
                let (first, end) = (
                    rows.partition_point(|(range, _)| range.end <= location.offset),
                    location.offset.saturating_add(size.into()),
                );
                let inside = rows[first..]
                    .iter()
                    .take_while(|(range, _)| size > 0 && range.start < end);
                let mut lines = Vec::from_iter(inside.map(|(_, line)| *line));
                lines.dedup();
                let needed = lines.iter().max().map_or(0, |&line| line as usize + 1);
                self.counts.resize(self.counts.len().max(needed), 0);
                lines.into()
            });
        let seam = self.threads.get(context.thread.index(), Seam::default);
        let (depth, arrival) = (
            seam.calls.len().checked_sub(1)?,
            (*lines.first()?, run.address),
        );
        let call = &mut seam.calls[depth];
        if std::mem::take(&mut call.is_inherited) {
            seam.arrivals.push((depth, arrival));
        }
        lines[goes_on(call.position, arrival).into()..]
            .iter()
            .for_each(|&line| self.counts[line as usize] += 1);
        call.position = Some((*lines.last()?, run.address));
        Some(())
    }
}

impl<'t> Fold<'t> for Counter<'_, 't> {
    type Part = Vec<Seam>;

    #[inline(always)]
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        let Some(top) = context.stack.last() else {
            return;
        };
        let (function, thread) = (top.function, context.thread.index());
        match event {
            Event::Run(run) => _ = self.run(context, function, run),
            Event::Enter(Entry::Inlined) => {
                if let [call, Some(first)] = context.inlined_lines(top) {
                    *self
                        .inlined
                        .entry((function.name(), first, call))
                        .or_default() += 1;
                }
            }
            // An inlined function's lines are those of the real call, unless that is not selected.
            _ if function.is_inlined() && context.stack.len() > 1 => {}
            Event::Enter(entry) => {
                *self.calls.get(function.index(), || 0) += u64::from(*entry != Entry::Ongoing);
                self.threads
                    .get(thread, Seam::default)
                    .calls
                    .push(Call::default());
            }
            Event::Leave { .. } => _ = self.threads.get(thread, Seam::default).calls.pop(),
            _ => {}
        }
        if matches!(event, Event::Enter(Entry::Inlined)) && context.stack.len() == 1 {
            self.threads
                .get(thread, Seam::default)
                .calls
                .push(Call::default());
        }
    }

    fn resume(&mut self, context: &Context<'_, 't>) {
        let real = context
            .stack
            .iter()
            .enumerate()
            .filter(|(depth, it)| *depth == 0 || !it.function.is_inlined());
        let calls = vec![
            Call {
                position: None,
                is_inherited: true
            };
            real.count()
        ];
        let thread = context.thread.index();
        *self.threads.get(thread, Seam::default) = Seam {
            thread,
            arrivals: Vec::new(),
            calls,
        };
    }

    fn suspend(&mut self, context: &Context<'_, 't>) {
        self.seams.push(std::mem::take(
            self.threads.get(context.thread.index(), Seam::default),
        ));
    }

    fn part(&mut self) -> Vec<Seam> {
        std::mem::take(&mut self.seams)
    }
}

pub struct Coverage<'t> {
    pub index: Index<'t>,
    pub counts: Vec<u64>,
    /// By the function's index.
    pub calls: ByIndex<u64>,
    pub inlined: InlinedCalls<'t>,
}

pub fn count<'t>(
    reading: &'t Reading,
    wanted: &'t [String],
    all_sources: bool,
) -> Result<Coverage<'t>> {
    let index = Mutex::new(Index {
        all_sources,
        left_out: Vec::new(),
        modules: Modules::new(wanted),
        lines: HashMap::default(),
        count: 0,
        functions: Vec::new(),
    });
    let counter = || Counter {
        index: &index,
        rows: ByIndex::default(),
        blocks: HashMap::default(),
        counts: Vec::new(),
        calls: ByIndex::default(),
        inlined: HashMap::default(),
        threads: ByIndex::default(),
        seams: Vec::new(),
    };
    // The lines that were counted again only because a slice began in them.
    let (mut stacks, mut repeated) = (
        ByIndex::<Vec<Option<Position>>>::default(),
        HashMap::<Line, u64>::default(),
    );
    let join = |seams: Vec<Seam>| {
        for Seam {
            thread,
            arrivals,
            calls,
        } in seams
        {
            let stack = stacks.get(thread, Vec::new);
            let before = |depth: usize| stack.get(depth).copied().flatten();
            for (_, (line, _)) in arrivals
                .into_iter()
                .filter(|&(depth, arrival)| goes_on(before(depth), arrival))
            {
                *repeated.entry(line).or_default() += 1;
            }
            *stack = calls
                .iter()
                .enumerate()
                .map(|(depth, call)| {
                    if call.is_inherited {
                        before(depth)
                    } else {
                        call.position
                    }
                })
                .collect();
        }
        Ok(())
    };
    let counters = reading.fold(
        Needs {
            stacks: true,
            warning_of_gaps: true,
            ..Needs::BLOCKS
        },
        counter,
        join,
    )?;
    let (mut calls, mut inlined) = (ByIndex::default(), InlinedCalls::default());
    let mut counts = vec![0; index.lock().unwrap_or_else(PoisonError::into_inner).count as usize];
    for counter in counters {
        counts
            .iter_mut()
            .zip(counter.counts)
            .for_each(|(sum, count)| *sum += count);
        calls.merge(counter.calls, |sum, count| *sum += count);
        counter
            .inlined
            .into_iter()
            .for_each(|(key, count)| *inlined.entry(key).or_default() += count);
    }
    repeated
        .into_iter()
        .for_each(|(line, count)| counts[line as usize] -= count);
    Ok(Coverage {
        index: index.into_inner().unwrap_or_else(PoisonError::into_inner),
        counts,
        calls,
        inlined,
    })
}
