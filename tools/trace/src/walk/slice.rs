// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts a walk into slices, which any thread can replay.
//!
//! The planner is a stitcher without a visitor, that skips over strides. For each slice it keeps what
//! the threads and lanes that take part were like before.

use std::io;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::Visit;
use super::event::{Context, Event, Run};
use super::lane::Lane;
use super::stitch::Stitcher;
use super::thread::{Common, ThreadState};
use crate::flow::{Batch, Step, Stride};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Opening,
    Running,
    Closing,
}

pub(super) struct Slice<'t> {
    phase: Phase,
    /// No event of it is later than this.
    pub end: u64,
    lanes: Vec<Lane<'t>>,
    threads: Vec<(u32, ThreadState<'t>)>,
    common: Common<'t>,
}

impl Slice<'_> {
    /// About how many bytes it keeps in use.
    pub fn weight(&self) -> usize {
        let frames = self
            .threads
            .iter()
            .map(|(_, state)| size_of_val(&*state.stack.frames));
        let steps = self
            .lanes
            .iter()
            .map(|lane| (lane.stop - lane.position) * size_of::<Step>());
        size_of::<Self>() + frames.chain(steps).sum::<usize>()
    }
}

/// What the planner remembers during a slice.
#[derive(Default)]
pub(super) struct Journal<'t> {
    before: Vec<(u32, ThreadState<'t>)>,
    touched: HashSet<u32>,
    /// The lane whose turn it is, and its time.
    actor: (Option<usize>, u64),
    /// The thread that it has touched last at that time.
    checked: Option<u32>,
    /// For threads that a stride has taken ahead of the other lanes: its lane, and how far.
    ahead: HashMap<u32, (Option<usize>, u64)>,
    /// Whether another lane then came to such a thread, so that the order was wrong.
    is_spoilt: bool,
    /// Strides must end before this time. `None` rules out all.
    horizon: Option<u64>,
}

impl<'t> Journal<'t> {
    #[inline]
    pub fn act(&mut self, lane: Option<usize>, time: u64) {
        self.checked
            .take_if(|_| lane != self.actor.0 || lane.is_none());
        self.actor = (lane, time);
    }

    #[inline]
    pub fn touch(&mut self, thread: u32, state: &ThreadState<'t>) {
        if self.checked.replace(thread) == Some(thread) {
            return;
        }
        if self.touched.insert(thread) {
            self.before.push((thread, state.clone()));
        }
        let (actor, now) = self.actor;
        self.is_spoilt |= self
            .ahead
            .get(&thread)
            .is_some_and(|&(lane, until)| lane != actor && until >= now);
    }
}

pub(super) struct Planner;

impl<'t> Visit<'t> for Planner {
    const PLANS: bool = true;

    #[inline(always)]
    fn visit(&mut self, _: &Context<'_, 't>, _: &Event<'t>) -> io::Result<()> {
        Ok(())
    }
}

impl<'t, V: Visit<'t>> Stitcher<'_, 't, V> {
    pub fn perform(&mut self, phase: Phase, lanes: &mut [Lane<'t>]) -> io::Result<()> {
        match phase {
            Phase::Opening => self.open(),
            Phase::Running => self.run(lanes),
            Phase::Closing => self.close(),
        }?;
        self.visit.end_slice()
    }

    /// Does to the state what the steps of `stride` would, if that is certain.
    fn skip(&mut self, lane: &mut Lane<'t>, stride: &Stride, steps: &[Step]) -> io::Result<bool> {
        let (code, moves_on) = (&self.trace.code, stride.time > lane.time);
        if !(lane.running
            && self
                .journal
                .horizon
                .is_some_and(|horizon| !moves_on || stride.time < horizon))
        {
            return Ok(false);
        }
        let (stack, mut out) = self.thread(lane.thread);
        if !stack.can_skip(stride.function.map(|function| code.function(function))) {
            return Ok(false);
        }
        // For the filter, which opens its window at the first event.
        out.event(&stack.frames, Event::Run(Run::counted(0)))?;
        if let Some(Step::Nest { nesting, .. }) = stride.nest.map(|index| steps[index as usize]) {
            stack.nest(&mut out, nesting)?;
        }
        out.status.serial = out
            .status
            .serial
            .wrapping_add(stride.transfers[1] - stride.transfers[0]);
        lane.position = stride.end as usize;
        if moves_on {
            lane.time = stride.time;
            out.account(&stack.frames, lane.time)?;
            self.journal
                .ahead
                .insert(lane.thread, (Some(lane.index), lane.time));
        }
        Ok(true)
    }

    /// As [`Self::drive`], but by strides wherever it can.
    pub fn stride(
        &mut self,
        lane: &mut Lane<'t>,
        batch: &Batch,
        limit: u64,
    ) -> io::Result<Option<u64>> {
        while let Some(stride) = batch
            .strides
            .get(lane.stride)
            .filter(|it| it.end as usize <= lane.stop)
        {
            if let Some(time) = self.drive(lane, &batch.steps[..stride.start as usize], limit)? {
                return Ok(Some(time));
            }
            lane.stride += 1;
            let before = lane.time;
            if self.skip(lane, stride, &batch.steps)? && lane.time > limit.max(before) {
                return Ok(Some(lane.time));
            }
        }
        self.drive(lane, &batch.steps[..lane.stop], limit)
    }

    /// Shows the visitor the events of a slice.
    pub fn replay(&mut self, slice: &Slice<'t>) -> io::Result<()> {
        self.restore(slice);
        self.each_stack(slice, V::resume);
        self.perform(slice.phase, &mut slice.lanes.clone())?;
        self.each_stack(slice, V::suspend);
        for (index, _) in &slice.threads {
            self.threads[*index as usize] = None;
        }
        self.common = Common::default();
        Ok(())
    }

    fn restore(&mut self, slice: &Slice<'t>) {
        self.common = slice.common.clone();
        for (index, state) in &slice.threads {
            self.threads[*index as usize] = Some(Box::new(state.clone()));
        }
    }

    /// Shows the visitor the frames of each thread that it has been told of.
    fn each_stack(&mut self, slice: &Slice<'t>, show: fn(&mut V, &Context<'_, 't>)) {
        for &(index, _) in &slice.threads {
            let (stack, out) = self.thread(index);
            let shown = if out.filter.is_some() {
                out.status.window.shown.clone()
            } else {
                0..stack.frames.len()
            };
            let context = out.context(if shown.is_empty() {
                &[]
            } else {
                &stack.frames[shown]
            });
            show(out.visit, &context);
        }
    }
}

impl<'t> Stitcher<'_, 't, Planner> {
    /// Goes through the next slice, in a walk that selects the time `window`.
    pub fn plan(
        &mut self,
        phase: Phase,
        lanes: &mut [Lane<'t>],
        window: &Range<u64>,
    ) -> io::Result<Slice<'t>> {
        let end = lanes.iter().map(Lane::horizon).min().unwrap_or(u64::MAX);
        let begin = lanes.iter().map(|lane| lane.time).min().unwrap_or(0);
        let part_takers = lanes
            .iter()
            .filter(|lane| lane.next <= end)
            .cloned()
            .collect();
        let mut slice = Slice {
            phase,
            end,
            lanes: part_takers,
            threads: Vec::new(),
            common: self.common.clone(),
        };
        // The filter's state changes at each end of the window.
        let edge = if begin < window.start && window.start <= end {
            window.start
        } else {
            window.end
        };
        for horizon in [Some(end.min(edge)), None] {
            self.journal = Journal {
                horizon,
                ..Journal::default()
            };
            self.perform(phase, lanes)?;
            slice.threads = std::mem::take(&mut self.journal.before);
            if !self.journal.is_spoilt {
                break;
            }
            self.restore(&slice);
            for before in &slice.lanes {
                let slot = lanes.partition_point(|lane| lane.index < before.index);
                lanes[slot] = before.clone();
            }
        }
        Ok(slice)
    }
}
