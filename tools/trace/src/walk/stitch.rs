// SPDX-License-Identifier: MIT OR Apache-2.0

//! Merges the steps of all streams by time, and gives each to its thread.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::sync::atomic::Ordering;

use super::event::{Cause, Event, Gap, Run};
use super::filter::Filter;
use super::lane::Lane;
use super::slice::Journal;
use super::stack::{Stack, Target};
use super::thread::{Common, Out, ThreadState};
use super::{Visit, Walk};
use crate::Trace;
use crate::code::{Lack, Role, is_kernel};
use crate::flow::{Branch, Step};
use crate::recording::Untraced;

pub(super) struct Stitcher<'a, 't, V> {
    pub trace: &'t Trace,
    pub threads: Vec<Option<Box<ThreadState<'t>>>>,
    pub common: Common<'t>,
    /// The end of the selected time.
    until: u64,
    pub filter: Option<Filter<'a>>,
    pub journal: Journal<'t>,
    pub visit: V,
}

impl<'a, 't, V: Visit<'t>> Stitcher<'a, 't, V> {
    pub fn new(walk: &'a Walk<'_, 't>, visit: V) -> Self {
        Self {
            trace: walk.trace,
            threads: vec![None; walk.trace.threads().len()],
            common: Common::default(),
            until: walk.selection.window().end,
            filter: Filter::new(&walk.selection, walk.call),
            journal: Journal::default(),
            visit,
        }
    }

    #[inline]
    pub fn thread(&mut self, index: u32) -> (&mut Stack<'t>, Out<'_, 'a, 't, V>) {
        let state = self.threads[index as usize].get_or_insert_with(|| {
            let mut state = Box::<ThreadState>::default();
            // Far apart, for different threads and snapshots.
            state.status.serial = (index ^ (self.common.snapshot as u32).reverse_bits() >> 8)
                .wrapping_mul(0x9e37_79b9);
            state
        });
        if V::PLANS {
            self.journal.touch(index, state);
        }
        let out = Out {
            trace: self.trace,
            thread: &self.trace.threads()[index as usize],
            status: &mut state.status,
            common: &mut self.common,
            filter: self.filter.as_mut(),
            visit: &mut self.visit,
            unframed: Default::default(),
        };
        (&mut state.stack, out)
    }

    fn emit(&mut self, thread: u32, event: Event<'t>) -> io::Result<()> {
        let (stack, mut out) = self.thread(thread);
        out.event(&stack.frames, event)
    }

    fn account(&mut self, thread: u32, now: u64) -> io::Result<()> {
        let (stack, mut out) = self.thread(thread);
        out.account(&stack.frames, now)
    }

    pub fn open(&mut self) -> io::Result<()> {
        let snapshot = self
            .common
            .snapshot
            .checked_sub(1)
            .and_then(|index| self.trace.snapshots().get(index));
        snapshot.map_or(Ok(()), |snapshot| self.emit(0, Event::Snapshot(snapshot)))
    }

    /// Takes the lanes' steps in the order of time, until one lane runs out.
    pub fn run(&mut self, lanes: &mut [Lane<'t>]) -> io::Result<()> {
        let ranks = lanes
            .iter()
            .enumerate()
            .map(|(slot, lane)| Reverse((lane.rank(), slot)));
        let mut queue = BinaryHeap::from_iter(ranks);
        while let Some(Reverse(((time, ..), slot))) = queue.pop() {
            while let Some(gap) = self.next_untraced().filter(|gap| gap.time.start < time) {
                self.untraced(gap)?;
            }
            let lane = &mut lanes[slot];
            self.journal.act(Some(lane.index), time);
            self.pass_time(lane, time)?;
            self.common.is_cut |= time > self.until;
            let Some(batch) = lane.batch.take().filter(|_| time <= self.until) else {
                lane.is_done = true;
                return self.close_gap(lane, false);
            };
            let rival = queue
                .peek()
                .map_or(u64::MAX, |Reverse(((time, ..), _))| time.saturating_sub(1));
            let limit = self
                .next_untraced()
                .map_or(self.until, |gap| gap.time.start)
                .min(rival);
            let next = match V::PLANS {
                true => self.stride(lane, &batch, limit)?,
                false => self.drive(lane, &batch.steps[..lane.stop], limit)?,
            };
            (lane.batch, lane.next, lane.is_midway) =
                (Some(batch), next.unwrap_or(lane.time), next.is_none());
            if lane.is_midway {
                break;
            }
            queue.push(Reverse((lane.rank(), slot)));
        }
        Ok(())
    }

    /// Ends a snapshot, once all its lanes are done.
    pub fn close(&mut self) -> io::Result<()> {
        while let Some(gap) = self.next_untraced() {
            if self.common.snapshot == 0 || gap.snapshot.is_some() {
                self.untraced(gap)?;
            } else {
                self.common.untraced += 1;
            }
        }
        for index in 0..self.threads.len() {
            if self.threads[index]
                .as_ref()
                .is_none_or(|state| state.stack.frames.is_empty())
            {
                continue;
            }
            // The threads that wait in the kernel have not been told the time yet.
            if self.common.is_cut
                && self.trace.threads()[index]
                    .exit
                    .is_none_or(|exit| exit > self.until)
            {
                self.account(index as u32, self.until)?;
            }
            let (stack, mut out) = self.thread(index as u32);
            stack.unwind(&mut out, 0, false)?;
        }
        Ok(())
    }

    /// Takes steps until the time is to move beyond `limit`, and returns that time.
    pub fn drive(
        &mut self,
        lane: &mut Lane<'t>,
        steps: &[Step],
        limit: u64,
    ) -> io::Result<Option<u64>> {
        loop {
            if lane.running {
                lane.position += self.stay(lane, &steps[lane.position..], limit)?;
            }
            let Some(&step) = steps.get(lane.position) else {
                return Ok(None);
            };
            lane.position += 1;
            match step {
                Step::Time(time) if time > limit.max(lane.time) => return Ok(Some(time)),
                step => self.step(lane, step)?,
            }
        }
    }

    /// The hot loop. Takes steps while they concern the lane's thread alone, and tells how many.
    #[inline(always)]
    fn stay(&mut self, lane: &mut Lane<'t>, steps: &[Step], limit: u64) -> io::Result<usize> {
        let code = &self.trace.code;
        let (stack, mut out) = self.thread(lane.thread);
        for (taken, step) in steps.iter().enumerate() {
            match *step {
                Step::Run {
                    address,
                    size,
                    bits,
                    instructions,
                } => out.event(
                    &stack.frames,
                    Event::Run(Run {
                        instructions,
                        address,
                        size,
                        bits,
                    }),
                )?,
                Step::Transfer {
                    before,
                    branch,
                    next,
                    to,
                    function,
                    is_entry,
                } if !is_kernel(next)
                    || is_kernel(to) && code.function(function).role != Role::TaskSwitch =>
                {
                    if before > 0 {
                        out.event(&stack.frames, Event::Run(Run::counted(before.into())))?;
                    }
                    stack.transfer(&mut out, branch, [next, to], function, is_entry)?
                }
                Step::Nest { before, nesting } => {
                    // A function without a frame must be shown, even if nothing ran in it.
                    if before > 0 || !out.unframed.functions.is_empty() {
                        out.event(&stack.frames, Event::Run(Run::counted(before)))?;
                    }
                    stack.move_inlined(&mut out, nesting)?
                }
                Step::Time(time) if time <= limit => {
                    lane.time = lane.time.max(time);
                    out.account(&stack.frames, lane.time)?
                }
                _ => return stack.frame_inlined(&mut out).map(|()| taken),
            }
        }
        stack.frame_inlined(&mut out).map(|()| steps.len())
    }

    #[inline(never)]
    fn step(&mut self, lane: &mut Lane<'t>, step: Step) -> io::Result<()> {
        let code = &self.trace.code;
        let target = |address, function, is_entry| Target {
            address,
            function: code.function(function),
            is_entry,
        };
        self.journal.act(Some(lane.index), lane.time);
        match step {
            Step::Time(time) => self.pass_time(lane, time),
            Step::Run {
                address,
                size,
                bits,
                instructions,
            } => self.emit(
                lane.thread,
                Event::Run(Run {
                    instructions,
                    address,
                    size,
                    bits,
                }),
            ),
            Step::Transfer {
                before,
                branch,
                next,
                to,
                function,
                is_entry,
            } => {
                if before > 0 {
                    self.emit(lane.thread, Event::Run(Run::counted(before.into())))?;
                }
                if is_kernel(next) {
                    self.follow_switch(lane, branch, target(to, function, is_entry))?;
                }
                let (stack, mut out) = self.thread(lane.thread);
                stack.transfer(&mut out, branch, [next, to], function, is_entry)
            }
            Step::Nest { before: 0, .. } | Step::Fence => Ok(()),
            Step::Nest { before, .. } => self.emit(lane.thread, Event::Run(Run::counted(before))),
            Step::Start {
                arrived,
                to,
                function,
                is_entry,
            } => self.start(lane, arrived, target(to, function, is_entry)),
            Step::Stop { branch, next } => {
                lane.running = false;
                let (stack, mut out) = self.thread(lane.thread);
                stack.stop(&mut out, branch, next)
            }
            Step::Thread { thread, space } => {
                (lane.suggested, lane.space) = (thread, space);
                Ok(())
            }
            Step::Uncounted(address) => {
                let (cause, address) = (Cause::UncountedLoop, Some(address));
                self.emit(
                    lane.thread,
                    Event::Gap(Gap {
                        cause,
                        address,
                        bytes: None,
                        duration: None,
                    }),
                )
            }
            Step::View(view) => {
                lane.view = view;
                if lane.running {
                    self.thread(lane.thread).1.status.view = view;
                }
                Ok(())
            }
            Step::Gap {
                cause,
                address,
                bytes,
            } => self.open_gap(lane, cause, address, bytes),
            Step::Ptwrite { address, payload } => {
                let address = Some(address).filter(|&address| address != 0);
                self.emit(lane.thread, Event::Ptwrite { address, payload })
            }
        }
    }

    fn pass_time(&mut self, lane: &mut Lane<'t>, time: u64) -> io::Result<()> {
        lane.time = lane.time.max(time);
        if lane.running {
            self.account(lane.thread, lane.time)
        } else {
            Ok(())
        }
    }

    /// Gives the lane to `thread`.
    fn assign(&mut self, lane: &mut Lane<'t>, thread: u32) -> io::Result<()> {
        lane.thread = thread;
        let (stack, mut out) = self.thread(thread);
        (out.status.cpu, out.status.view) = (lane.stream.cpu, lane.view);
        out.account(&stack.frames, lane.time)
    }

    /// Gives the lane to the thread that the records suggest, for code at `address`.
    fn adopt(&mut self, lane: &mut Lane<'t>, address: u64) -> io::Result<()> {
        lane.turn = (self.trace.tasks.turn(lane.stream, lane.time), false);
        self.assign(lane, lane.suggested)?;
        let (stack, mut out) = self.thread(lane.thread);
        if !is_kernel(address) && std::mem::replace(&mut out.status.space, lane.space) != lane.space
        {
            // Nothing survives an `exec`.
            stack.unwind(&mut out, 0, false)?;
            *stack = Stack::default();
        }
        Ok(())
    }

    /// Changes the thread if a branch in the kernel does.
    fn follow_switch(&mut self, lane: &mut Lane<'t>, branch: Branch, to: Target) -> io::Result<()> {
        if !is_kernel(to.address) {
            return self.adopt(lane, to.address);
        }
        if to.function.role != Role::TaskSwitch || !to.is_entry || branch == Branch::FarReturn {
            return Ok(());
        }
        let (tasks, (turn, seen)) = (&self.trace.tasks, lane.turn);
        // Tracing that starts during a switch is attributed to the arriving thread already.
        let arrived = seen
            || tasks
                .owner(lane.stream, turn)
                .is_none_or(|(_, since)| since <= lane.time);
        lane.turn = (
            (turn + usize::from(arrived)).max(tasks.turn(lane.stream, lane.time)),
            true,
        );
        match tasks.owner(lane.stream, lane.turn.0) {
            Some((thread, _)) => self.assign(lane, thread),
            None => Ok(()),
        }
    }

    fn start(&mut self, lane: &mut Lane<'t>, arrived: bool, to: Target<'t>) -> io::Result<()> {
        // One segment goes on where the one before ended.
        if lane.running && !arrived && (is_kernel(to.address) || lane.thread == lane.suggested) {
            return Ok(());
        }
        self.close_gap(lane, true)?;
        self.adopt(lane, to.address)?;
        lane.running = true;
        let (stack, mut out) = self.thread(lane.thread);
        stack.start(&mut out, arrived, to)
    }

    fn open_gap(
        &mut self,
        lane: &mut Lane<'t>,
        cause: Cause,
        address: u64,
        bytes: u64,
    ) -> io::Result<()> {
        let is_uncertain = || self.trace.code.lack(lane.view, address) == Lack::Uncertain;
        let cause = match cause {
            Cause::MissingCode if is_uncertain() => Cause::UncertainCode,
            cause => cause,
        };
        if cause == Cause::MissingCode {
            self.trace.locate(lane.view, address).module.note_shown();
            self.trace
                .lacks_kernel
                .fetch_or(is_kernel(address), Ordering::Relaxed);
        }
        let bytes = Some(bytes).filter(|&bytes| bytes != 0);
        let (was_running, same_thread) = (
            std::mem::take(&mut lane.running),
            lane.thread == lane.suggested,
        );
        if let Some((gap, _)) = lane
            .gap
            .as_mut()
            .filter(|(gap, _)| gap.cause == cause && same_thread)
        {
            gap.bytes = gap
                .bytes
                .into_iter()
                .chain(bytes)
                .reduce(u64::saturating_add);
            return Ok(());
        }
        self.close_gap(lane, true)?;
        if !was_running && address != 0 {
            self.adopt(lane, address)?;
        }
        let (stack, mut out) = self.thread(lane.thread);
        stack.gap(
            &mut out,
            matches!(
                cause,
                Cause::MissingCode | Cause::UncertainCode | Cause::VirtualMachine
            ),
        );
        let gap = Gap {
            cause,
            address: Some(address).filter(|&address| address != 0),
            bytes,
            duration: None,
        };
        lane.gap = Some((gap, lane.time));
        Ok(())
    }

    fn next_untraced(&mut self) -> Option<&'t Untraced> {
        loop {
            let gap = self.trace.tasks.untraced.get(self.common.untraced)?;
            if gap.snapshot.is_none_or(|only| only == self.common.snapshot) {
                return (gap.time.start < self.until).then_some(gap);
            }
            self.common.untraced += 1;
        }
    }

    fn untraced(&mut self, gap: &Untraced) -> io::Result<()> {
        self.common.untraced += 1;
        self.journal.act(None, gap.time.start);
        let (stack, mut out) = self.thread(gap.thread);
        // The history of a thread may simply begin after a ring's oldest trace.
        if gap.cause == Some(Cause::Overwritten) && out.status.time == 0 {
            return Ok(());
        }
        out.account(&stack.frames, gap.time.start)?;
        out.status.unseen_until = gap.time.end;
        let Some(cause) = gap.cause else {
            return Ok(());
        };
        stack.gap(&mut out, false);
        let duration = gap.time.end.checked_sub(gap.time.start);
        let duration = duration.filter(|&duration| duration != 0 && gap.time.end != u64::MAX);
        self.emit(
            gap.thread,
            Event::Gap(Gap {
                cause,
                address: None,
                bytes: None,
                duration,
            }),
        )
    }

    fn close_gap(&mut self, lane: &mut Lane<'t>, resumed: bool) -> io::Result<()> {
        let Some((gap, since)) = lane.gap.take() else {
            return Ok(());
        };
        let duration =
            Some(lane.time - since).filter(|&duration| resumed && since != 0 && duration != 0);
        self.thread(lane.thread).1.status.cpu = lane.stream.cpu;
        self.emit(lane.thread, Event::Gap(Gap { duration, ..gap }))
    }
}
