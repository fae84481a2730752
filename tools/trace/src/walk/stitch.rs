// SPDX-License-Identifier: MIT OR Apache-2.0

//! Merges the steps of all streams by time, and gives each to its thread.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::sync::atomic::Ordering;

use super::Visitor;
use super::event::{Cause, Context, Event, Frame, Gap, Run, State};
use super::stack::{Observer, Stack, Target};
use crate::code::{Lack, Role, View, is_kernel};
use crate::flow::{Branch, Feed, Pool, Step};
use crate::recording::{Stream, Untraced};
use crate::{Options, Trace};

#[derive(Default)]
struct ThreadState<'t> {
    stack: Stack<'t>,
    /// Up to when its time has been accounted for. Zero if unknown.
    time: u64,
    /// Until when it is known to stay on its CPU.
    running_until: u64,
    /// Until when it runs without a trace, so that its time goes to no function.
    unseen_until: u64,
    /// Its address space, which only `exec` changes.
    space: u32,
    cpu: Option<u32>,
    view: View,
}

/// The position in one stream.
struct Lane<'t> {
    stream: &'t Stream,
    feed: Feed<'t>,
    steps: std::vec::IntoIter<Step>,
    time: u64,
    view: View,
    thread: u32,
    /// The thread that the records suggest. In the kernel, `__switch_to` knows better.
    suggested: u32,
    /// That thread's address space.
    space: u32,
    /// The thread's turn on the CPU, and whether the switch to it was seen.
    turn: (usize, bool),
    running: bool,
    /// A gap whose end is not known yet, with its start.
    gap: Option<(Gap, u64)>,
}

/// Passes the events of one thread on.
struct Out<'a, 't> {
    context: Context<'a, 't>,
    visit: &'a mut Visitor<'a, 't>,
}

impl<'t> Observer<'t> for Out<'_, 't> {
    fn time(&self) -> u64 {
        self.context.time.unwrap_or(0)
    }

    #[inline]
    fn event(&mut self, stack: &[Frame<'t>], event: Event<'t>) -> io::Result<()> {
        (self.visit)(
            &Context {
                stack,
                ..self.context
            },
            &event,
        )
    }
}

pub(super) struct Stitcher<'a, 't> {
    trace: &'t Trace,
    threads: Vec<ThreadState<'t>>,
    visit: &'a mut Visitor<'a, 't>,
    progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

impl<'a, 't> Stitcher<'a, 't> {
    pub fn new(
        trace: &'t Trace,
        visit: &'a mut Visitor<'a, 't>,
        progress: Option<&'a (dyn Fn(u64) + Sync)>,
    ) -> Self {
        Self {
            trace,
            threads: Vec::new(),
            visit,
            progress,
        }
    }

    #[inline]
    fn thread(&mut self, index: u32) -> (&mut Stack<'t>, Out<'_, 't>) {
        let ThreadState {
            stack,
            time,
            cpu,
            view,
            ..
        } = &mut self.threads[index as usize];
        let (trace, time) = (self.trace, Some(*time).filter(|&time| time != 0));
        let context = Context {
            thread: &trace.threads()[index as usize],
            cpu: *cpu,
            time,
            stack: &[],
            view: *view,
            trace,
        };
        (
            stack,
            Out {
                context,
                visit: self.visit,
            },
        )
    }

    #[inline]
    fn emit(&mut self, thread: u32, event: Event<'t>) -> io::Result<()> {
        let (stack, mut out) = self.thread(thread);
        out.event(&stack.frames, event)
    }

    /// Walks the streams of one snapshot, up to the time `until`.
    pub fn walk(
        &mut self,
        pool: &mut Pool<'t>,
        streams: &[&'t Stream],
        options: &Options<'static>,
        until: u64,
    ) -> io::Result<()> {
        self.threads.clear();
        self.threads
            .resize_with(self.trace.threads().len(), ThreadState::default);
        if let Some(snapshot) = streams
            .first()
            .and_then(|stream| self.trace.snapshots().get(stream.snapshot.checked_sub(1)?))
        {
            self.emit(0, Event::Snapshot(snapshot))?;
        }
        let lane = |&stream| Lane {
            stream,
            feed: Feed::new(self.trace, stream, *options, streams.len()),
            steps: Default::default(),
            time: 0,
            view: View::default(),
            thread: self.trace.tasks.running(stream, 0),
            suggested: self.trace.tasks.running(stream, 0),
            space: 0,
            turn: (0, false),
            running: false,
            gap: None,
        };
        let mut cut = false;
        let mut lanes: Vec<_> = streams.iter().map(lane).collect();
        let mut queue: BinaryHeap<_> = (0..lanes.len()).map(|index| Reverse((0, index))).collect();
        let in_snapshot = streams.iter().any(|stream| stream.snapshot != 0);
        let begin = streams
            .iter()
            .filter_map(|stream| self.trace.first_time(stream))
            .min()
            .filter(|_| in_snapshot);
        let untraced = self.trace.tasks.untraced.iter();
        let mut untraced = untraced
            .filter(|gap| Some(gap.time.start) >= begin && gap.time.start < until)
            .filter(|gap| gap.snapshot.is_none_or(|only| only == streams[0].snapshot))
            .peekable();
        while let Some(Reverse((time, index))) = queue.pop() {
            while let Some(gap) = untraced.next_if(|gap| gap.time.start < time) {
                self.untraced(gap)?;
            }
            let next_gap = untraced.peek().map_or(until, |gap| gap.time.start);
            let lane = &mut lanes[index];
            cut |= time > until;
            let limit = queue
                .peek()
                .map_or(u64::MAX, |Reverse((time, _))| *time)
                .min(next_gap);
            self.pass_time(lane, time)?;
            let next = if time <= until {
                self.drive(lane, pool, limit)?
            } else {
                None
            };
            match next {
                Some(time) => queue.push(Reverse((time, index))),
                None => self.close_gap(lane, false)?,
            }
        }
        let mut rest = untraced.filter(|gap| !in_snapshot || gap.snapshot.is_some());
        rest.try_for_each(|gap| self.untraced(gap))?;
        (0..self.threads.len() as u32).try_for_each(|thread| {
            // The threads that wait in the kernel have not been told the time yet.
            if cut
                && self.trace.threads()[thread as usize]
                    .exit
                    .is_none_or(|exit| exit > until)
                && !self.threads[thread as usize].stack.frames.is_empty()
            {
                self.account(thread, until)?;
            }
            let (stack, mut out) = self.thread(thread);
            stack.unwind(&mut out, 0, false)
        })
    }

    /// Takes steps until the time is to move beyond `limit`, and returns that time.
    fn drive(
        &mut self,
        lane: &mut Lane<'t>,
        pool: &mut Pool<'t>,
        limit: u64,
    ) -> io::Result<Option<u64>> {
        loop {
            while let Some(step) = lane.steps.next() {
                match step {
                    Step::Time(time) if time > limit => return Ok(Some(time)),
                    step => self.step(lane, step)?,
                }
            }
            let Some((steps, bytes)) = lane.feed.next(pool) else {
                return Ok(None);
            };
            lane.steps = steps.into_iter();
            self.progress.inspect(|progress| progress(bytes));
        }
    }

    #[inline(always)]
    fn step(&mut self, lane: &mut Lane<'t>, step: Step) -> io::Result<()> {
        let trace = self.trace;
        let target = |address, function, is_entry| {
            let function = trace.code.function(function);
            function.module().note_shown();
            Target {
                address,
                function,
                is_entry,
            }
        };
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
                branch,
                from,
                length,
                to,
                function,
                is_entry,
            } => {
                let to = target(to, function, is_entry);
                if is_kernel(from) {
                    self.follow_switch(lane, branch, to)?;
                }
                let (stack, mut out) = self.thread(lane.thread);
                stack.transfer(&mut out, branch, from, from.wrapping_add(length.into()), to)
            }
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
                    self.threads[lane.thread as usize].view = view;
                }
                Ok(())
            }
            Step::Gap {
                cause,
                address,
                bytes,
            } => self.open_gap(lane, cause, address, bytes),
            Step::Ptwrite { address, payload } => self.emit(
                lane.thread,
                Event::Ptwrite {
                    address: Some(address).filter(|&address| address != 0),
                    payload,
                },
            ),
        }
    }

    #[inline]
    fn pass_time(&mut self, lane: &mut Lane<'t>, time: u64) -> io::Result<()> {
        lane.time = lane.time.max(time);
        if lane.running {
            self.account(lane.thread, lane.time)
        } else {
            Ok(())
        }
    }

    /// Accounts for a thread's time up to `now`.
    fn account(&mut self, thread: u32, now: u64) -> io::Result<()> {
        let absences = &self.trace.threads()[thread as usize].absences;
        loop {
            let state = &mut self.threads[thread as usize];
            if state.time == 0 {
                state.time = now;
            }
            state.time = state.time.max(state.unseen_until.min(now));
            let since = state.time;
            if since >= now {
                return Ok(());
            }
            let (until, doing) = match since < state.running_until {
                true => (state.running_until, State::OnCpu),
                false => match absences.overlapping(since..u64::MAX).next() {
                    Some((absence, &why)) if absence.start <= since => (absence.end, why),
                    next => {
                        state.running_until = next.map_or(u64::MAX, |(absence, _)| absence.start);
                        (state.running_until, State::OnCpu)
                    }
                },
            };
            state.time = until.min(now);
            self.emit(thread, Event::Elapsed(until.min(now) - since, doing))?;
        }
    }

    /// Gives the lane to `thread`.
    fn assign(&mut self, lane: &mut Lane<'t>, thread: u32) -> io::Result<()> {
        lane.thread = thread;
        let state = &mut self.threads[thread as usize];
        (state.cpu, state.view) = (lane.stream.cpu, lane.view);
        self.account(thread, lane.time)
    }

    /// Gives the lane to the thread that the records suggest, for code at `address`.
    fn adopt(&mut self, lane: &mut Lane<'t>, address: u64) -> io::Result<()> {
        lane.turn = (self.trace.tasks.turn(lane.stream, lane.time), false);
        self.assign(lane, lane.suggested)?;
        let space = &mut self.threads[lane.thread as usize].space;
        if !is_kernel(address) && std::mem::replace(space, lane.space) != lane.space {
            // Nothing survives an `exec`.
            let (stack, mut out) = self.thread(lane.thread);
            stack.unwind(&mut out, 0, false)?;
            *stack = Stack::default();
        }
        Ok(())
    }

    /// Changes the thread if a branch in the kernel does.
    #[inline]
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
        self.threads[lane.thread as usize].stack.gap(matches!(
            cause,
            Cause::MissingCode | Cause::UncertainCode | Cause::VirtualMachine
        ));
        let gap = Gap {
            cause,
            address: Some(address).filter(|&address| address != 0),
            bytes,
            duration: None,
        };
        lane.gap = Some((gap, lane.time));
        Ok(())
    }

    fn untraced(&mut self, gap: &Untraced) -> io::Result<()> {
        // The history of a thread may simply begin after a ring's oldest trace.
        if gap.cause == Some(Cause::Overwritten) && self.threads[gap.thread as usize].time == 0 {
            return Ok(());
        }
        self.account(gap.thread, gap.time.start)?;
        let state = &mut self.threads[gap.thread as usize];
        state.unseen_until = gap.time.end;
        let Some(cause) = gap.cause else {
            return Ok(());
        };
        state.stack.gap(false);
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
        self.threads[lane.thread as usize].cpu = lane.stream.cpu;
        self.emit(lane.thread, Event::Gap(Gap { duration, ..gap }))
    }
}
