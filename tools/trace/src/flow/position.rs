// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds places in a stream by the times in its PSB packets, without decoding.

use super::clock::Timing;
use super::segment::{Segment, find_psb};
use crate::recording::{Stream, Stretch};

/// A place in a stream. The default is its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub stretch: usize,
    pub offset: u64,
}

impl Position {
    /// The last PSB from before `time`, or else the start.
    pub fn before_time(stream: &Stream, timing: Timing, time: u64) -> Self {
        let is_before = |stretch: &Stretch, offset| {
            let psb = find_psb(stretch, offset..u64::MAX);
            psb.and_then(|psb| Segment::at(stretch, psb).time(timing))
                .is_some_and(|it| it < time)
        };
        let Some(index) = stream.stretches.iter().rposition(|it| is_before(it, 0)) else {
            return Self::default();
        };
        let stretch = &stream.stretches[index];
        let (mut before, mut after) = (0, stretch.size());
        while after - before > 1 {
            let middle = before.midpoint(after);
            *if is_before(stretch, middle) {
                &mut before
            } else {
                &mut after
            } = middle;
        }
        Self {
            stretch: index,
            offset: find_psb(stretch, before..u64::MAX).unwrap_or(0),
        }
    }

    /// A PSB at least `distance` bytes before `end`, a time, if the stream is that long.
    pub fn back_from(stream: &Stream, timing: Timing, end: u64, mut distance: u64) -> Option<Self> {
        let last = match end {
            u64::MAX => Self {
                stretch: stream.stretches.len().checked_sub(1)?,
                offset: u64::MAX,
            },
            time => Self::before_time(stream, timing, time),
        };
        let mut limit = last.offset;
        for (index, stretch) in stream
            .stretches
            .get(..=last.stretch)?
            .iter()
            .enumerate()
            .rev()
        {
            let size = stretch.size().min(std::mem::replace(&mut limit, u64::MAX));
            if let Some(segment) = Segment::before(stretch, size.saturating_sub(distance)) {
                return Some(Self {
                    stretch: index,
                    offset: segment.start,
                });
            }
            distance = distance.saturating_sub(size);
        }
        None
    }

    /// The time of the PSB that is here.
    pub fn time(self, stream: &Stream, timing: Timing) -> Option<u64> {
        Segment::at(&stream.stretches[self.stretch], self.offset).time(timing)
    }
}
