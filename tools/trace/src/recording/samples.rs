// SPDX-License-Identifier: MIT OR Apache-2.0

//! LBR samples.

use foldhash::HashMap;
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::{self, Branch, Origin, Record};

use super::{Thread, Trace};
use crate::Selection;
use crate::code::{Span, View};

/// Why our recorder took a sample, in the terms of `hypertrace_lbr_snapshot`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the fields are those of the driver's structure"
)]
pub struct LbrOccasion {
    pub cause: u32,
    pub signal: u32,
    pub filter: u32,
    pub conditions: u32,
    /// The thread's name at that moment.
    pub name: String,
}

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
    /// Newest first.
    pub branches: Vec<Branch>,
    /// `None` for a sample of perf's.
    pub occasion: Option<LbrOccasion>,
}

impl Trace {
    fn sample_records(
        &self,
    ) -> impl Iterator<Item = (Origin, read::Sample<'_>, Option<LbrOccasion>)> {
        let reader = self.sampled.as_ref().and_then(|file| file.reader().ok());
        let mut occasion = None;
        reader
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(move |(origin, record)| {
                match record {
                    Record::Sample(sample)
                        if occasion.is_some() || sample.branches().next().is_some() =>
                    {
                        return Some((origin, sample, occasion.take()));
                    }
                    Record::Other { kind, body, .. } => {
                        if let Extra::Lbr {
                            cause,
                            signal,
                            filter,
                            conditions,
                            name,
                        } = Extra::parse(kind, body)?
                        {
                            let name = String::from_utf8_lossy(name).into();
                            occasion = Some(LbrOccasion {
                                cause,
                                signal,
                                filter,
                                conditions,
                                name,
                            });
                        }
                    }
                    _ => {}
                }
                None
            })
    }

    /// The code that `thread` had at the very moment `time`, or at the end if that is zero.
    pub(crate) fn view_at(&self, thread: u32, time: u64) -> View {
        let time = if time == 0 { u64::MAX } else { time };
        let space = self
            .tasks
            .spaces_from(thread, time)
            .first()
            .map_or(0, |space| space.1);
        self.code.view(space, Span::at(time)).0
    }

    /// The code that `thread` had at `time`, or at the end.
    pub fn view(&self, thread: &Thread, time: Option<u64>) -> View {
        self.view_at(thread.index, time.unwrap_or(0))
    }

    pub(super) fn first_sample_time(&self) -> Option<u64> {
        self.sample_records()
            .map(|(origin, ..)| origin.time)
            .filter(|&time| time != 0)
            .min()
    }

    /// The LBR samples, in the order of the file.
    ///
    /// Of the selection, the threads, CPUs and time apply, and the function keeps the branches
    /// from or to it. In a file without snapshots of Intel PT, each sample counts as one.
    pub fn samples<'t>(&'t self, selection: &'t Selection) -> impl Iterator<Item = Sample<'t>> {
        self.all_samples(selection)
            .filter(|sample| !sample.branches.is_empty())
    }

    /// The same, with those that our recorder took although there was no branch.
    pub fn all_samples<'t>(&'t self, selection: &'t Selection) -> impl Iterator<Item = Sample<'t>> {
        let mut by_tid = HashMap::<_, Vec<_>>::default();
        for thread in self.threads() {
            by_tid.entry(thread.tid).or_default().push(thread);
        }
        self.sample_records()
            .zip(1..)
            .filter_map(move |((origin, sample, occasion), number)| {
                // An id may have been used again.
                let namesakes = by_tid.get(&origin.tid).or(by_tid.get(&origin.pid));
                let namesakes = namesakes.map_or(&[][..], |threads| threads);
                let lives = |thread: &&&Thread| thread.exit.is_none_or(|exit| exit >= origin.time);
                let thread = namesakes.iter().find(lives).or(namesakes.last());
                let thread = thread.copied().unwrap_or(&self.threads()[0]);
                let numbered = !self.snapshots.is_empty()
                    || selection.snapshot.is_none_or(|wanted| wanted == number);
                if !(numbered
                    && selection.has_thread(thread)
                    && selection.has_cpu(origin.cpu)
                    && selection.has_time(origin.time))
                {
                    return None;
                }
                let view = self.view_at(thread.index, origin.time);
                let mut branches = Vec::from_iter(sample.branches());
                if let Some(name) = &selection.function {
                    let is_in = |at| {
                        self.locate(view, at)
                            .function
                            .is_some_and(|it| it.is_called(name))
                    };
                    branches.retain(|branch| is_in(branch.from) || is_in(branch.to));
                    branches.first()?;
                }
                let time = Some(origin.time).filter(|&time| time != 0);
                Some(Sample {
                    number,
                    thread,
                    cpu: origin.cpu,
                    time,
                    view,
                    branches,
                    occasion,
                })
            })
    }
}
