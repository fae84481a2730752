// SPDX-License-Identifier: MIT OR Apache-2.0

//! Which thread ran where and when, and in which address space.

use std::ops::Range;

use foldhash::HashMap;
use rangemap::RangeMap;

use super::stream::Stream;
use crate::code::{Code, is_kernel};
use crate::{Cause, State};

/// More context switches than fit between two MTC packets.
const MOST_IN_QUESTION: usize = 32;

/// A thread. The first of every trace stands for code that cannot be attributed.
#[derive(Debug, Default)]
pub struct Thread {
    /// The process id.
    pub pid: Option<u32>,
    /// The thread id.
    pub tid: Option<u32>,
    /// The last name that it had, or nothing.
    pub name: String,
    pub(crate) index: u32,
    pub(super) process: usize,
    pub(crate) exit: Option<u64>,
    /// When it was not running, and why.
    pub(crate) absences: RangeMap<u64, State>,
    /// In the order of time.
    pub(crate) switches: Vec<Switch>,
}

/// A switch between coroutines, with their identities as far as the recorder noted them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Switch {
    pub time: u64,
    pub from: Option<u64>,
    pub to: Option<u64>,
}

impl Thread {
    /// The position in [`Trace::threads`](crate::Trace::threads).
    #[inline]
    pub fn index(&self) -> usize {
        self.index as usize
    }

    /// For how much of `time` it was in `state`, which is not [`State::OnCpu`].
    pub fn absence(&self, time: Range<u64>, state: State) -> u64 {
        let absences = self
            .absences
            .overlapping(&time)
            .filter(|(_, it)| **it == state);
        absences
            .map(|(part, _)| part.end.min(time.end) - part.start.max(time.start))
            .sum()
    }
}

#[derive(Default)]
pub(super) struct Process {
    /// The address spaces of its programs, each with the time from which it holds.
    pub spaces: Vec<(u64, u32)>,
}

/// The time that one thread spent on a CPU.
pub(super) struct Slot {
    pub time: Range<u64>,
    pub thread: u32,
}

/// A time during which a thread ran, and of which there is no trace.
pub(crate) struct Untraced {
    pub thread: u32,
    pub time: Range<u64>,
    /// `None` if a gap in the trace data tells of it already.
    pub cause: Option<Cause>,
    /// The only snapshot that lacks it.
    pub snapshot: Option<usize>,
}

pub(crate) struct Tasks {
    /// In the order of time.
    pub untraced: Vec<Untraced>,
    pub threads: Vec<Thread>,
    pub(super) processes: Vec<Process>,
    pub(super) slots: HashMap<u32, Vec<Slot>>,
    /// The best guess at who ran, when no record tells.
    pub(super) main: u32,
    /// Whether each turn on a CPU begins with a PSB and its time stamp.
    pub(super) has_stamped_turns: bool,
}

impl Default for Tasks {
    fn default() -> Self {
        Self {
            threads: vec![Thread::default()],
            processes: vec![Process::default()],
            untraced: Vec::new(),
            slots: HashMap::default(),
            main: 0,
            has_stamped_turns: false,
        }
    }
}

impl Tasks {
    pub(super) fn slots(&self, stream: &Stream) -> &[Slot] {
        stream
            .cpu
            .and_then(|cpu| self.slots.get(&cpu))
            .map_or(&[], |slots| slots)
    }

    /// The turn on the stream's CPU that includes `time`, or else the next. Tracing starts a
    /// little before the record of a switch is written.
    pub fn turn(&self, stream: &Stream, time: u64) -> usize {
        self.slots(stream)
            .partition_point(|slot| slot.time.end <= time)
    }

    /// The thread whose turn this is, and since when.
    pub fn owner(&self, stream: &Stream, turn: usize) -> Option<(u32, u64)> {
        self.slots(stream)
            .get(turn)
            .map(|slot| (slot.thread, slot.time.start))
    }

    /// The thread that a stream shows at `time`.
    pub fn running(&self, stream: &Stream, time: u64) -> u32 {
        let slots = self.slots(stream);
        let slot = slots.get(self.turn(stream, time)).or(slots.last());
        slot.map(|slot| slot.thread)
            .or(stream.thread)
            .unwrap_or(self.main)
    }

    /// The thread that a stream shows at `time`, which may be behind by `lag`. Switches may have
    /// happened meanwhile, so it is the first of those in question that `has_code`.
    pub fn arriving(
        &self,
        stream: &Stream,
        time: u64,
        lag: u64,
        has_code: impl Fn(u32) -> bool,
    ) -> u32 {
        let slots = &self.slots(stream)[self.turn(stream, time)..];
        let in_question = |slot: &&Slot| slot.time.start <= time.saturating_add(lag);
        let found = match slots {
            [_, next, ..] if in_question(&next) => slots
                .iter()
                .take_while(in_question)
                .take(MOST_IN_QUESTION)
                .find(|slot| has_code(slot.thread)),
            _ => None,
        };
        found
            .or(slots.first())
            .map_or_else(|| self.running(stream, time), |slot| slot.thread)
    }

    /// Whether the process of `thread` is known to be older than the recording.
    pub fn was_running(&self, thread: &Thread) -> bool {
        matches!(self.processes[thread.process].spaces[..], [(0, _)])
    }

    /// The latest that code can have run on the stream's CPU, between two time stamps.
    pub fn horizon(&self, stream: &Stream, since: Option<u64>, stamp: Option<u64>) -> u64 {
        let (slots, stamp) = (self.slots(stream), stamp.unwrap_or(u64::MAX));
        let own = since
            .filter(|_| self.has_stamped_turns)
            .and_then(|it| slots.get(self.turn(stream, it)));
        if let Some(own) = own {
            return own.time.end.min(stamp);
        }
        if stamp == u64::MAX {
            return stamp;
        }
        let begun = &slots[..slots.partition_point(|slot| slot.time.start < stamp)];
        begun.last().map_or(stamp, |last| last.time.end.min(stamp))
    }

    /// The address spaces of `thread` from `time` on, each with the time from which it holds.
    pub fn spaces_from(&self, thread: u32, time: u64) -> &[(u64, u32)] {
        let spaces = &self.processes[self.threads[thread as usize].process].spaces;
        &spaces[spaces
            .partition_point(|space| space.0 <= time)
            .saturating_sub(1)..]
    }

    /// The address space in which `thread` reaches `address`. A time of zero is unknown.
    pub fn space(&self, code: &Code, thread: u32, time: u64, address: u64) -> u32 {
        let spaces = self.spaces_from(thread, time);
        let has_code = |space: &&(u64, u32)| is_kernel(address) || code.is_mapped(space.1, address);
        let found = match time {
            0 => spaces.iter().rev().find(has_code).or(spaces.last()),
            // The trace's time lags, so an `exec` may have happened already.
            _ => spaces.iter().take(3).find(has_code).or(spaces.first()),
        };
        found.map_or(0, |space| space.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lagging_time_finds_the_first_thread_that_has_the_code() {
        let slots = [(0..100, 1), (100..110, 2), (110..120, 3), (120..200, 4)];
        let slots = slots.map(|(time, thread)| Slot { time, thread });
        let tasks = Tasks {
            slots: HashMap::from_iter([(0, slots.into())]),
            ..Tasks::default()
        };
        let stream = Stream {
            cpu: Some(0),
            ..Stream::default()
        };
        for (time, owners, expected) in [
            (95, [1, 2], 1),
            (95, [3, 4], 3),
            (95, [4, 4], 1),
            (50, [2, 2], 1),
            (300, [1, 1], 4),
        ] {
            let found = tasks.arriving(&stream, time, 20, |thread| owners.contains(&thread));
            assert_eq!(found, expected, "at {time}, with {owners:?}");
        }
    }
}
