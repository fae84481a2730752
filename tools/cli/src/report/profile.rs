// SPDX-License-Identifier: MIT OR Apache-2.0

//! Adds a walk's events up, by function and by thread.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hypertrace_trace::{Cause, Context, Entry, Event, Fold, Function, State, Thread};

use super::cost::{Cost, Meter};
use super::durations::Durations;
use crate::labels::ByIndex;

/// One call that returned.
#[derive(Clone, Copy)]
pub struct Call<'t> {
    pub duration: u64,
    pub start: u64,
    pub on_cpu: u64,
    /// The thread on which it ended.
    pub thread: &'t Thread,
}

impl Call<'_> {
    /// Of equally slow calls the first counts, whichever visitor has seen it.
    fn rank(&self) -> impl Ord + use<> {
        (
            self.duration,
            Reverse((self.start, self.thread.index(), self.on_cpu)),
        )
    }

    pub fn cost(&self) -> Cost {
        let away = self.duration.saturating_sub(self.on_cpu);
        let held = self
            .thread
            .absence(self.start..self.start + self.duration, State::Held)
            .min(away);
        Cost {
            instructions: 0,
            on_cpu: self.on_cpu,
            descheduled: away - held,
            held,
        }
    }
}

pub struct FunctionProfile<'t> {
    pub function: &'t Function,
    pub calls: u64,
    pub own: Cost,
    /// With all that it calls. Recursion counts once.
    pub total: Cost,
    pub slowest: Option<Call<'t>>,
    durations: Durations,
}

impl<'t> FunctionProfile<'t> {
    pub fn new(function: &'t Function) -> Self {
        Self {
            function,
            calls: 0,
            own: Cost::default(),
            total: Cost::default(),
            slowest: None,
            durations: Durations::default(),
        }
    }

    /// The duration that `percent` of the timed calls do not exceed.
    pub fn percentile(&self, percent: usize) -> Option<u64> {
        Some(
            self.durations
                .percentile(percent)?
                .min(self.slowest?.duration),
        )
    }

    #[inline(never)]
    fn consider(&mut self, call: Call<'t>) {
        if self
            .slowest
            .is_none_or(|slowest| call.rank() > slowest.rank())
        {
            self.slowest = Some(call);
        }
    }

    #[inline(always)]
    pub fn add_duration(&mut self, context: &Context<'_, 't>, duration: u64) {
        self.durations.add(duration);
        let start = context.time.unwrap_or(0).saturating_sub(duration);
        if self
            .slowest
            .is_none_or(|it| it.duration < duration || it.duration == duration && start <= it.start)
        {
            self.consider(Call {
                duration,
                start,
                on_cpu: context.on_cpu(),
                thread: context.thread,
            });
        }
    }

    pub fn merge(&mut self, other: Self) {
        (self.calls, self.own, self.total) = (
            self.calls + other.calls,
            self.own.plus(other.own),
            self.total.plus(other.total),
        );
        other
            .slowest
            .into_iter()
            .for_each(|call| self.consider(call));
        self.durations.merge(other.durations);
    }
}

#[derive(Default)]
pub struct GapTotals {
    pub count: u64,
    pub bytes: u64,
    pub duration: u64,
}

impl GapTotals {
    fn add(&mut self, count: u64, bytes: u64, duration: u64) {
        self.count += count;
        self.bytes = self.bytes.saturating_add(bytes);
        self.duration = self.duration.saturating_add(duration);
    }
}

#[derive(Default)]
pub struct Profile<'t> {
    functions: ByIndex<FunctionProfile<'t>>,
    threads: ByIndex<(&'t Thread, Meter)>,
    /// By cause, and by module where that is known.
    pub gaps: BTreeMap<(Cause, Option<&'t str>), GapTotals>,
}

#[inline(always)]
fn row<'f, 't>(
    functions: &'f mut ByIndex<FunctionProfile<'t>>,
    context: &Context<'_, 't>,
    index: usize,
) -> &'f mut FunctionProfile<'t> {
    functions.get(index, || FunctionProfile::new(context.function(index)))
}

impl<'t> Fold<'t> for Profile<'t> {
    type Part = ();
    const SUMS: bool = true;

    #[inline(always)]
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        if let Event::Gap(gap) = event {
            let module = gap
                .address
                .map(|address| context.locate(address).module.name());
            let totals = self.gaps.entry((gap.cause, module)).or_default();
            totals.add(1, gap.bytes.unwrap_or(0), gap.duration.unwrap_or(0));
        }
        let Some(frame) = context.stack.last() else {
            return;
        };
        let (_, meter) = self.threads.get(context.thread.index(), || {
            (context.thread, Meter::default())
        });
        let functions = &mut self.functions;
        match *event {
            Event::Enter(entry) => {
                row(functions, context, frame.index()).calls += u64::from(entry != Entry::Ongoing);
                meter.enter(Some(frame.index()));
            }
            Event::Unframed(index) => row(functions, context, index).calls += 1,
            Event::Leave { duration } => {
                let profile = row(functions, context, frame.index());
                if let Some(cost) = meter.leave() {
                    profile.total = profile.total.plus(cost);
                }
                if let Some(duration) = duration {
                    profile.add_duration(context, duration);
                }
            }
            _ => {
                meter.cost.add(event);
                let mut innermost = frame.index();
                for &index in context.unframed {
                    innermost = index as usize;
                    if !meter.is_counting(innermost) {
                        row(functions, context, innermost).total.add(event);
                    }
                }
                row(functions, context, innermost).own.add(event);
            }
        }
    }

    fn part(&mut self) {}
}

impl<'t> Profile<'t> {
    pub fn merge(mut self, other: Self) -> Self {
        self.functions
            .merge(other.functions, FunctionProfile::merge);
        self.threads.merge(other.threads, |(_, own), (_, other)| {
            own.cost = own.cost.plus(other.cost)
        });
        for (
            key,
            GapTotals {
                count,
                bytes,
                duration,
            },
        ) in other.gaps
        {
            self.gaps
                .entry(key)
                .or_default()
                .add(count, bytes, duration);
        }
        self
    }

    /// The functions, in no particular order.
    pub fn functions(&self) -> Vec<&FunctionProfile<'t>> {
        self.functions.values().collect()
    }

    /// The threads that ran.
    pub fn threads(&self) -> impl Iterator<Item = (&'t Thread, Cost)> {
        self.threads
            .values()
            .map(|(thread, meter)| (*thread, meter.cost))
    }

    pub fn cost(&self) -> Cost {
        self.threads()
            .fold(Cost::default(), |sum, (_, cost)| sum.plus(cost))
    }

    pub fn gap_count(&self) -> u64 {
        self.gaps.values().map(|totals| totals.count).sum()
    }
}
