// SPDX-License-Identifier: MIT OR Apache-2.0

//! LBR samples.

use foldhash::HashMap;
use hypertrace_perfdata::read::{self, Branch, Origin, Reader, Record};

use super::{Thread, Trace};
use crate::Selection;
use crate::code::View;

/// The last branches that a CPU took before some moment.
#[non_exhaustive]
pub struct Sample<'t> {
    /// The position among the file's samples, from 1.
    pub number: usize,
    /// The thread that was running.
    pub thread: &'t Thread,
    /// The CPU.
    pub cpu: Option<u32>,
    /// The time.
    pub time: Option<u64>,
    /// For [`Trace::locate`].
    pub view: View,
    /// Newest first. An unused slot of the stack leads from zero to zero.
    pub branches: Vec<Branch>,
}

impl Trace {
    fn sample_records(&self) -> impl Iterator<Item = (Origin, read::Sample<'_>)> {
        let reader = self
            .sampled
            .as_ref()
            .and_then(|file| Reader::new(file).ok());
        reader
            .into_iter()
            .flatten()
            .filter_map(|entry| match entry {
                Ok((origin, Record::Sample(sample))) if sample.branches().next().is_some() => {
                    Some((origin, sample))
                }
                _ => None,
            })
    }

    pub(super) fn first_sample_time(&self) -> Option<u64> {
        self.sample_records()
            .map(|(origin, _)| origin.time)
            .filter(|&time| time != 0)
            .min()
    }

    /// The LBR samples, in the order of the file.
    ///
    /// Of the selection, the threads, CPUs and time apply, and the function keeps the branches
    /// from or to it. In a file without snapshots of Intel PT, each sample counts as one.
    pub fn samples<'t>(&'t self, selection: &'t Selection) -> impl Iterator<Item = Sample<'t>> {
        let threads = self.threads();
        let by_tid: HashMap<_, _> = threads.iter().map(|thread| (thread.tid, thread)).collect();
        self.sample_records()
            .zip(1..)
            .filter_map(move |((origin, sample), number)| {
                let thread = by_tid
                    .get(&origin.tid)
                    .or(by_tid.get(&origin.pid))
                    .copied()
                    .unwrap_or(&threads[0]);
                let numbered = !self.snapshots.is_empty()
                    || selection.snapshot.is_none_or(|wanted| wanted == number);
                if !(numbered
                    && selection.has_thread(thread)
                    && selection.has_cpu(origin.cpu)
                    && selection.has_time(origin.time))
                {
                    return None;
                }
                let newest = sample.branches().next()?.from;
                let view = View {
                    space: self
                        .tasks
                        .space(&self.code, thread.index, origin.time, newest),
                    pokes: 0,
                };
                let is_in = |address, name| {
                    self.locate(view, address)
                        .function
                        .is_some_and(|function| function.is_called(name))
                };
                let branches: Vec<_> = sample
                    .branches()
                    .filter(|branch| {
                        selection
                            .function
                            .as_ref()
                            .is_none_or(|name| is_in(branch.from, name) || is_in(branch.to, name))
                    })
                    .collect();
                let time = Some(origin.time).filter(|&time| time != 0);
                (!branches.is_empty()).then_some(Sample {
                    number,
                    thread,
                    cpu: origin.cpu,
                    time,
                    view,
                    branches,
                })
            })
    }
}
