// SPDX-License-Identifier: MIT OR Apache-2.0

//! Adds a walk's events up, by function and by thread.

use std::collections::BTreeMap;

use hypertrace_trace::{Cause, Context, Entry, Event, Function, State, Thread};

use super::durations::Durations;

/// Instructions, and nanoseconds in each state.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub instructions: u64,
    pub on_cpu: u64,
    pub descheduled: u64,
    pub held: u64,
}

impl Cost {
    #[inline]
    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            instructions: combine(self.instructions, other.instructions),
            on_cpu: combine(self.on_cpu, other.on_cpu),
            descheduled: combine(self.descheduled, other.descheduled),
            held: combine(self.held, other.held),
        }
    }

    #[inline]
    pub fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

/// One call that returned.
#[derive(Clone, Copy)]
pub struct Call {
    pub duration: u64,
    pub start: Option<u64>,
    pub tid: Option<u32>,
    pub cost: Cost,
}

pub struct FunctionProfile<'t> {
    pub function: &'t Function,
    pub calls: u64,
    pub own: Cost,
    /// With all that it calls. Recursion counts once.
    pub total: Cost,
    pub slowest: Option<Call>,
    durations: Durations,
}

impl FunctionProfile<'_> {
    /// The duration that `percent` of the timed calls do not exceed.
    pub fn percentile(&self, percent: usize) -> Option<u64> {
        Some(
            self.durations
                .percentile(percent)?
                .min(self.slowest?.duration),
        )
    }

    #[inline]
    fn add_call(&mut self, call: Call) {
        self.durations.add(call.duration);
        if self
            .slowest
            .is_none_or(|slowest| call.duration > slowest.duration)
        {
            self.slowest = Some(call);
        }
    }
}

pub struct ThreadProfile<'t> {
    pub thread: &'t Thread,
    pub cost: Cost,
    /// For each frame, the thread's cost at its start, and whether it is its function's outermost.
    frames: Vec<(Cost, bool)>,
    /// A bit for each function that is on the stack.
    active: Vec<u64>,
}

#[derive(Default)]
pub struct GapTotals {
    pub count: u64,
    pub bytes: u64,
    pub duration: u64,
}

#[derive(Default)]
pub struct Profile<'t> {
    functions: Vec<Option<FunctionProfile<'t>>>,
    threads: Vec<Option<ThreadProfile<'t>>>,

    /// By cause, and by module where that is known.
    pub gaps: BTreeMap<(Cause, Option<&'t str>), GapTotals>,
}

#[inline]
fn slot<T: Default>(slots: &mut Vec<T>, index: usize) -> &mut T {
    if slots.len() <= index {
        slots.resize_with(index + 1, T::default);
    }
    &mut slots[index]
}

impl<'t> Profile<'t> {
    #[inline]
    pub fn add(&mut self, context: &Context<'_, 't>, event: &Event) {
        if let Event::Gap(gap) = event {
            let module = gap
                .address
                .map(|address| context.locate(address).module.name());
            let totals = self.gaps.entry((gap.cause, module)).or_default();
            totals.count += 1;
            totals.bytes = totals.bytes.saturating_add(gap.bytes.unwrap_or(0));
            totals.duration = totals.duration.saturating_add(gap.duration.unwrap_or(0));
        }
        let Some(function) = context.stack.last().map(|frame| frame.function) else {
            return;
        };
        let (word, bit) = (function.index() / 64, 1 << (function.index() % 64));
        let thread =
            slot(&mut self.threads, context.thread.index()).get_or_insert_with(|| ThreadProfile {
                thread: context.thread,
                cost: Cost::default(),
                frames: Vec::new(),
                active: Vec::new(),
            });
        let profile =
            slot(&mut self.functions, function.index()).get_or_insert_with(|| FunctionProfile {
                function,
                calls: 0,
                own: Cost::default(),
                total: Cost::default(),
                slowest: None,
                durations: Durations::default(),
            });
        let mut spend = |amount: u64, field: fn(&mut Cost) -> &mut u64| {
            for total in [field(&mut thread.cost), field(&mut profile.own)] {
                *total = total.saturating_add(amount);
            }
        };
        match *event {
            Event::Run(run) => spend(run.instructions.into(), |cost| &mut cost.instructions),
            Event::Elapsed(ns, State::OnCpu) => spend(ns, |cost| &mut cost.on_cpu),
            Event::Elapsed(ns, State::Descheduled) => spend(ns, |cost| &mut cost.descheduled),
            Event::Elapsed(ns, State::Held) => spend(ns, |cost| &mut cost.held),
            Event::Enter(entry) => {
                profile.calls += u64::from(entry != Entry::Ongoing);
                let active = slot(&mut thread.active, word);
                thread.frames.push((thread.cost, *active & bit == 0));
                *active |= bit;
            }
            Event::Leave { duration } => {
                let (before, outermost) = thread.frames.pop().unwrap_or_default();
                let cost = thread.cost.zip(before, u64::saturating_sub);
                if outermost {
                    thread.active[word] &= !bit;
                    profile.total = profile.total.plus(cost);
                }
                if let Some(duration) = duration {
                    let start = context.time.map(|end| end - duration);
                    profile.add_call(Call {
                        duration,
                        start,
                        tid: context.thread.tid,
                        cost,
                    });
                }
            }
            _ => {}
        }
    }

    /// The functions, in no particular order.
    pub fn functions(&self) -> Vec<&FunctionProfile<'t>> {
        self.functions.iter().flatten().collect()
    }

    /// The threads that ran.
    pub fn threads(&self) -> impl Iterator<Item = &ThreadProfile<'t>> {
        self.threads.iter().flatten()
    }

    pub fn cost(&self) -> Cost {
        self.threads()
            .fold(Cost::default(), |sum, thread| sum.plus(thread.cost))
    }

    pub fn gap_count(&self) -> u64 {
        self.gaps.values().map(|totals| totals.count).sum()
    }
}
