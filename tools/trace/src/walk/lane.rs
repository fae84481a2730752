// SPDX-License-Identifier: MIT OR Apache-2.0

//! A walk's position in one stream.

use std::sync::Arc;

use super::event::Gap;
use crate::Trace;
use crate::code::View;
use crate::flow::Batch;
use crate::recording::Stream;

#[derive(Clone)]
pub(super) struct Lane<'t> {
    pub stream: &'t Stream,
    pub index: usize,
    /// `None` after the last.
    pub batch: Option<Arc<Batch>>,
    /// The next step and the next stride, and the step at which the slice ends at the latest.
    pub position: usize,
    pub stride: usize,
    pub stop: usize,
    pub time: u64,
    /// The time of its next step.
    pub next: u64,
    /// Whether the last slice ended while it was this lane's turn.
    pub is_midway: bool,
    pub is_done: bool,
    pub view: View,
    pub thread: u32,
    /// The thread that the records suggest. In the kernel, `__switch_to` knows better.
    pub suggested: u32,
    /// That thread's address space.
    pub space: u32,
    /// The thread's turn on the CPU, and whether the switch to it was seen.
    pub turn: (usize, bool),
    pub running: bool,
    /// A gap whose end is not known yet, with its start.
    pub gap: Option<(Gap, u64)>,
}

impl<'t> Lane<'t> {
    pub fn new(trace: &Trace, stream: &'t Stream, index: usize) -> Self {
        let thread = trace.tasks.running(stream, 0);
        Self {
            stream,
            index,
            batch: None,
            position: 0,
            stride: 0,
            stop: 0,
            time: 0,
            next: 0,
            is_midway: false,
            is_done: false,
            view: View::default(),
            thread,
            suggested: thread,
            space: 0,
            turn: (0, false),
            running: false,
            gap: None,
        }
    }

    /// The order of the lanes' turns. At the same time, a thread leaves one CPU before it reaches another.
    pub fn rank(&self) -> (u64, bool, bool, usize) {
        (self.next, !self.is_midway, !self.running, self.index)
    }

    /// Makes up to `count` more steps available, if it has none left.
    pub fn refill(&mut self, count: usize, next: impl FnOnce() -> Option<Arc<Batch>>) {
        if self.position < self.stop {
            return;
        }
        if self
            .batch
            .as_ref()
            .is_none_or(|batch| self.position == batch.steps.len())
        {
            // Its memory can then be used for the next.
            self.batch = None;
            (self.batch, self.position, self.stride) = (next(), 0, 0);
        }
        self.stop = self
            .batch
            .as_ref()
            .map_or(0, |batch| batch.steps.len().min(self.position + count));
    }

    /// The time at which it will run out of steps.
    pub fn horizon(&self) -> u64 {
        self.batch
            .as_ref()
            .map_or(0, |batch| batch.time_at(self.stop))
            .max(self.next)
    }
}
