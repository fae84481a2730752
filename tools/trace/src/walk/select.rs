// SPDX-License-Identifier: MIT OR Apache-2.0

//! The part of a trace that is wanted.

use std::ops::Range;

use crate::Thread;
use crate::recording::Stream;

/// The end of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Last {
    /// This many instructions.
    Instructions(u64),
    /// From this many calls before the end.
    Calls(u64),
    /// This many packets besides padding, for [`Trace::packets`](crate::Trace::packets) alone.
    Packets(u64),
}

/// A part of a trace. Everything that is set must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Selection {
    /// Only these threads, by [`Thread::index`].
    pub threads: Vec<usize>,
    /// Only these CPUs.
    pub cpus: Vec<u32>,
    /// Only this time.
    pub time: Option<Range<u64>>,
    /// Only this snapshot, by number.
    pub snapshot: Option<usize>,
    /// Only the calls of this function, with all that they call.
    pub function: Option<String>,
    /// Only the slowest call of `function`, or of any function.
    pub slowest: bool,
    /// Only the end of what the rest selects.
    pub last: Option<Last>,
    /// Leave out the frames of hypertrace_rs, and of the probes that lead into it.
    pub without_tracer: bool,
}

impl Selection {
    /// How many times a walk reads the trace: the slowest call must be found first.
    pub fn passes(&self) -> u64 {
        1 + u64::from(self.slowest)
    }

    /// Whether what it selects depends on the calls that are open.
    pub(super) fn needs_stacks(&self) -> bool {
        self.function.is_some() || self.slowest || self.without_tracer
    }

    pub(crate) fn window(&self) -> Range<u64> {
        self.time.clone().unwrap_or(0..u64::MAX)
    }

    /// Whether it selects this thread.
    pub fn has_thread(&self, thread: &Thread) -> bool {
        self.threads.is_empty() || self.threads.contains(&thread.index())
    }

    pub(crate) fn has_cpu(&self, cpu: Option<u32>) -> bool {
        self.cpus.is_empty() || cpu.is_some_and(|cpu| self.cpus.contains(&cpu))
    }

    pub(crate) fn has_time(&self, time: u64) -> bool {
        self.time
            .as_ref()
            .is_none_or(|window| window.contains(&time))
    }

    pub(super) fn has_snapshot(&self, stream: &Stream) -> bool {
        self.snapshot
            .is_none_or(|snapshot| snapshot == stream.snapshot)
    }

    pub(crate) fn has_stream(&self, stream: &Stream) -> bool {
        self.has_snapshot(stream) && self.has_cpu(stream.cpu)
    }
}
