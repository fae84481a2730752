// SPDX-License-Identifier: MIT OR Apache-2.0

//! Counts the taken branches of one binary, and the straight runs between them, for optimisers.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, bail};
use foldhash::HashMap;
use hypertrace_device::LbrFilter;
use hypertrace_trace::{Binary, Entry, Event, Exit, Module, Run, Trace, View};

use super::modules::Modules;
use crate::labels::ByIndex;
use crate::reading::{Needs, Reading};

/// How many distinct runs wait, by their run-time addresses, before they are looked up.
const MOST_WAITING: usize = 1 << 18;

/// One module's counts, by link-time addresses. `None` is any address outside it.
#[derive(Default)]
struct Counts {
    /// Each with how often it was taken, and mispredicted.
    branches: BTreeMap<[Option<u64>; 2], [u64; 2]>,
    /// From the first instruction to the last.
    ranges: BTreeMap<[u64; 2], u64>,
}

struct Tally<'t> {
    trace: &'t Trace,
    modules: Modules<'t, Counts>,
}

impl<'t> Tally<'t> {
    fn place(&self, view: View, address: u64) -> (&'t Module, Option<u64>) {
        let location = self.trace.locate(view, address);
        (
            location.module,
            location
                .module
                .binary()
                .map(|binary| binary.base().wrapping_add(location.offset)),
        )
    }

    fn branch(&mut self, view: View, ends: [u64; 2], amounts: [u64; 2]) {
        let ends = ends.map(|address| self.place(view, address));
        for (module, _) in &ends[usize::from(std::ptr::eq(ends[0].0, ends[1].0))..] {
            let key = ends.map(|(own, address)| address.filter(|_| std::ptr::eq(own, *module)));
            if let Some(counts) = self.modules.get(module, Counts::default) {
                let sums = counts.branches.entry(key).or_default();
                *sums = [sums[0] + amounts[0], sums[1] + amounts[1]];
            }
        }
    }

    fn range(&mut self, view: View, ends: [u64; 2], count: u64) {
        if let [(module, Some(first)), (other, Some(last))] =
            ends.map(|address| self.place(view, address))
            && std::ptr::eq(module, other)
            && first <= last
            && let Some(counts) = self.modules.get(module, Counts::default)
        {
            *counts.ranges.entry([first, last]).or_default() += count;
        }
    }

    /// Adds a straight run, after which the flow was next seen at `next`, if at all.
    fn add(&mut self, Straight { view, start, last }: Straight, next: Option<u64>, count: u64) {
        let Some((end, exit)) = self.trace.exit(view, &last) else {
            return;
        };
        self.range(view, [start, end], count);
        // Under an address filter, what is seen next need not be the target.
        let target = match exit {
            Exit::Conditional(target) | Exit::Jump(Some(target)) | Exit::Call(Some(target)) => {
                next.map(|_| target)
            }
            Exit::Jump(None) | Exit::Call(None) | Exit::Return => next,
            _ => None,
        };
        target
            .into_iter()
            .for_each(|target| self.branch(view, [end, target], [count, 0]));
    }

    fn add_flow(&mut self, reading: &'t Reading) -> Result<()> {
        let mut waiting = HashMap::<_, (Straight, u64)>::default();
        let mut note = |tally: &mut Self, run: Option<Straight>, next: Option<u64>| {
            if let Some(run) = run {
                waiting
                    .entry((run.view, run.start, run.last.address, run.last.size, next))
                    .or_insert((run, 0))
                    .1 += 1;
            }
            if waiting.len() >= MOST_WAITING {
                waiting
                    .drain()
                    .for_each(|(key, (run, count))| tally.add(run, key.4, count));
            }
        };
        let mut threads = ByIndex::<Flow>::default();
        reading.walk(
            &reading.selection,
            Needs {
                warning_of_gaps: true,
                ..Needs::BLOCKS
            },
            |context, event| {
                let (flow, depth) = (
                    threads.get(context.thread.index(), Flow::default),
                    context.stack.len(),
                );
                match *event {
                    Event::Run(last) => match &mut flow.present {
                        Some(run) if run.last.end() == last.address => run.last = last,
                        present => note(
                            self,
                            present.replace(Straight {
                                view: context.view,
                                start: last.address,
                                last,
                            }),
                            Some(last.address),
                        ),
                    },
                    Event::Enter(Entry::Interrupt) => {
                        flow.interrupted.push((depth, flow.present.take()))
                    }
                    Event::Leave { .. } => {
                        if let Some((_, before)) = flow.interrupted.pop_if(|(at, _)| *at == depth) {
                            note(self, std::mem::replace(&mut flow.present, before), None);
                        } else if depth == 1 && reading.selection.function.is_some() {
                            note(self, flow.present.take(), None);
                        }
                    }
                    Event::Gap(_) => note(self, flow.present.take(), None),
                    Event::Snapshot(_) => std::mem::take(&mut threads)
                        .into_values()
                        .for_each(|flow| note(self, flow.present, None)),
                    _ => {}
                }
                Ok(())
            },
        )?;
        threads
            .into_values()
            .for_each(|flow| note(self, flow.present, None));
        waiting
            .into_iter()
            .for_each(|(key, (run, count))| self.add(run, key.4, count));
        Ok(())
    }

    fn add_samples(&mut self, reading: &'t Reading) -> Result<()> {
        let rings = LbrFilter::HIDE_KERNEL | LbrFilter::HIDE_USER;
        for sample in reading.samples()? {
            for branch in &sample.branches {
                self.branch(
                    sample.view,
                    [branch.from, branch.to],
                    [1, (branch.mispredicted == Some(true)).into()],
                );
            }
            // Unless every branch is there, the code between two of them may not have run straight.
            let filter = LbrFilter::from_bits_retain(sample.occasion.map_or(0, |it| it.filter));
            if (filter - rings).is_empty() && reading.selection.function.is_none() {
                sample
                    .branches
                    .windows(2)
                    .for_each(|pair| self.range(sample.view, [pair[1].to, pair[0].from], 1));
            }
        }
        Ok(())
    }
}

/// Blocks that ran one after the other in memory.
#[derive(Clone, Copy)]
struct Straight {
    view: View,
    start: u64,
    last: Run,
}

#[derive(Default)]
struct Flow {
    present: Option<Straight>,
    /// What each handler on the stack has interrupted, with the handler's depth.
    interrupted: Vec<(usize, Option<Straight>)>,
}

/// The counts of the one module that is `wanted`, or else of the program.
fn count<'t>(reading: &'t Reading, wanted: &'t [String]) -> Result<(&'t Binary, Counts)> {
    let mut tally = Tally {
        trace: &reading.trace,
        modules: Modules::new(wanted),
    };
    match reading.trace.size() {
        0 => tally.add_samples(reading),
        _ => tally.add_flow(reading),
    }?;
    let mut modules = tally.modules.finish()?;
    modules.sort_by_key(|(module, _)| module.name());
    let names = Vec::from_iter(modules.iter().map(|(module, _)| module.name())).join(", ");
    modules.retain(|(module, _)| !wanted.is_empty() || module.is_program());
    match (modules.pop(), modules.is_empty()) {
        (Some((module, counts)), true) => match module.binary() {
            Some(binary) => Ok((binary, counts)),
            None => bail!("{} has no file that could be optimised", module.name()),
        },
        _ => bail!("a profile is of one binary: choose it with --module, from {names}"),
    }
}

/// Writes what `perf2bolt --pa` reads.
pub fn write_bolt(reading: &Reading, wanted: &[String], out: &mut impl Write) -> Result<()> {
    let (_, counts) = count(reading, wanted)?;
    for (ends, [taken, mispredicted]) in counts.branches {
        let [from, to] = ends.map(|end| end.map_or("X:0".into(), |address| format!("{address:x}")));
        writeln!(out, "B {from} {to} {taken} {mispredicted}")?;
    }
    Ok(counts
        .ranges
        .into_iter()
        .try_for_each(|([first, last], count)| writeln!(out, "F {first:x} {last:x} {count}"))?)
}

/// Writes what `llvm-profgen --unsymbolized-profile` reads.
pub fn write_llvm(reading: &Reading, wanted: &[String], out: &mut impl Write) -> Result<()> {
    /// What llvm-profgen takes for an address outside the binary.
    const EXTERNAL: u64 = 1;
    let (binary, mut counts) = count(reading, wanted)?;
    let offset =
        |address: Option<u64>| address.unwrap_or(EXTERNAL).wrapping_sub(binary.code_base());
    writeln!(out, "{}", counts.ranges.len())?;
    for ([first, last], count) in counts.ranges {
        writeln!(
            out,
            "{:x}-{:x}:{count}",
            offset(Some(first)),
            offset(Some(last))
        )?;
    }
    counts.branches.retain(|[_, to], _| to.is_some());
    writeln!(out, "{}", counts.branches.len())?;
    let line = |([from, to], [taken, _]): ([_; 2], [u64; 2])| {
        writeln!(out, "{:x}->{:x}:{taken}", offset(from), offset(to))
    };
    Ok(counts.branches.into_iter().try_for_each(line)?)
}
