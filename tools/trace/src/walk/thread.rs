// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a walk knows of one thread, and the way by which its events leave.

use std::io;
use std::sync::Arc;

use super::Visit;
use super::coroutines::Suspended;
use super::event::{Context, Event, Frame, State};
use super::filter::{Filter, Window};
use super::inlined::Unframed;
use super::stack::Stack;
use crate::code::View;
use crate::recording::Switch;
use crate::{Thread, Trace};

#[derive(Clone, Default)]
pub(super) struct Status {
    /// Up to when its time has been accounted for. Zero if unknown.
    pub time: u64,
    /// How much of that it has spent on a CPU.
    pub clock: u64,
    /// Until when it is known to stay on its CPU.
    running_until: u64,
    /// Until when it runs without a trace, so that its time goes to no function.
    pub unseen_until: u64,
    /// Its address space, which only `exec` changes.
    pub space: u32,
    pub cpu: Option<u32>,
    pub view: View,
    pub in_untraced_kernel: bool,
    pub window: Window,
    /// Counts its transfers, from a number of its own.
    pub serial: u32,
    /// How many of the recorder's notes of its switches are in the past.
    switches: usize,
}

#[derive(Clone, Default)]
pub(super) struct ThreadState<'t> {
    pub stack: Stack<'t>,
    pub status: Status,
}

/// What the threads of one snapshot have in common.
#[derive(Clone, Default)]
pub(super) struct Common<'t> {
    pub snapshot: usize,
    /// The time at which the walk began, if it has left out what came before.
    pub origin: Option<u64>,
    /// Copied on write, since few slices change it.
    pub suspended: Arc<Suspended<'t>>,
    /// How often trace has been lost.
    pub losses: u32,
    /// Whether some ring has overwritten its oldest trace.
    pub has_wrapped: bool,
    /// How many of the untraced times are in the past.
    pub untraced: usize,
    /// Whether some stream goes on beyond the selected time.
    pub is_cut: bool,
}

/// Passes the events of one thread on.
pub(super) struct Out<'a, 's, 't, V> {
    pub trace: &'t Trace,
    pub thread: &'t Thread,
    pub status: &'a mut Status,
    pub common: &'a mut Common<'t>,
    pub filter: Option<&'a mut Filter<'s>>,
    pub visit: &'a mut V,
    /// The inlined function that the flow is in, while that has no frame.
    pub unframed: Unframed<'t>,
}

impl<'t, V: Visit<'t>> Out<'_, '_, 't, V> {
    #[inline(always)]
    pub fn context<'c>(&self, stack: &'c [Frame<'t>]) -> Context<'c, 't> {
        let Status {
            time,
            clock,
            cpu,
            view,
            in_untraced_kernel,
            ..
        } = *self.status;
        Context {
            thread: self.thread,
            cpu,
            time: Some(time).filter(|&time| time != 0),
            stack,
            unframed: self.unframed.functions,
            view,
            in_untraced_kernel,
            trace: self.trace,
            clock,
        }
    }

    #[inline(always)]
    pub fn event(&mut self, stack: &[Frame<'t>], event: Event<'t>) -> io::Result<()> {
        if self.filter.is_some() {
            self.filtered(stack, event)
        } else {
            self.visit.visit(&self.context(stack), &event)
        }
    }

    #[inline(never)]
    fn filtered(&mut self, stack: &[Frame<'t>], event: Event<'t>) -> io::Result<()> {
        let context = self.context(stack);
        let filter = self.filter.as_mut().expect("the caller has checked");
        filter.event(&mut self.status.window, context, event, self.visit)
    }

    /// Accounts for the thread's time up to `now`.
    #[inline(always)]
    pub fn account(&mut self, stack: &[Frame<'t>], now: u64) -> io::Result<()> {
        let status = &mut *self.status;
        if !(status.unseen_until <= status.time && status.time < now && now <= status.running_until)
        {
            return self.account_slowly(stack, now);
        }
        let elapsed = now - status.time;
        (status.time, status.clock) = (now, status.clock + elapsed);
        self.event(stack, Event::Elapsed(elapsed, State::OnCpu))
    }

    #[inline(never)]
    fn account_slowly(&mut self, stack: &[Frame<'t>], now: u64) -> io::Result<()> {
        let absences = &self.thread.absences;
        loop {
            let status = &mut *self.status;
            if status.time == 0 {
                let asleep = self
                    .common
                    .origin
                    .filter(|origin| absences.contains_key(origin));
                status.time = asleep.map_or(now, |since| since.min(now));
            }
            status.time = status.time.max(status.unseen_until.min(now));
            let since = status.time;
            if since >= now {
                return Ok(());
            }
            let (until, doing) = match since < status.running_until {
                true => (status.running_until, State::OnCpu),
                false => match absences.overlapping(since..u64::MAX).next() {
                    Some((absence, &why)) if absence.start <= since => (absence.end, why),
                    next => {
                        status.running_until = next.map_or(u64::MAX, |(absence, _)| absence.start);
                        (status.running_until, State::OnCpu)
                    }
                },
            };
            status.time = until.min(now);
            let elapsed = status.time - since;
            status.clock += if doing == State::OnCpu { elapsed } else { 0 };
            self.event(stack, Event::Elapsed(elapsed, doing))?;
        }
    }

    /// What the recorder noted of a switch of coroutines that began at `since` and ends now.
    pub fn switch(&mut self, since: u64) -> Switch {
        let (timing, notes) = (
            self.trace.timing,
            &self.thread.switches[self.status.switches..],
        );
        let stale = notes.partition_point(|note| note.time < since);
        let latest = match timing.mtc_period() {
            lag @ 1.. if timing.has_mtc => self.status.time.saturating_add(2 * lag),
            _ => u64::MAX,
        };
        let note = notes
            .get(stale)
            .filter(|note| since != 0 && note.time <= latest);
        self.status.switches += stale + usize::from(note.is_some());
        note.copied().unwrap_or_default()
    }
}
