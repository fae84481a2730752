// SPDX-License-Identifier: MIT OR Apache-2.0

//! A share of the decoding that one thread does at a time.

use std::mem;
use std::ops::Range;

use super::cache::Blocks;
use super::errata::Errata;
use super::follower::{Follower, Pause};
use super::libipt;
use super::position::Position;
use super::segment::{Segment, find_psb};
use super::step::{Step, Writer};
use crate::recording::{Stream, Stretch};
use crate::{Engine, Options, Trace};

/// A job pauses at the first PSB after this many steps.
const BATCH_STEPS: usize = 192 << 10;
/// A segment with more steps than this is cut into several batches.
const SEGMENT_STEPS: usize = 128 << 10;
/// libipt cannot be interrupted, so this bounds the memory that a second opinion takes.
const MAX_SECOND_OPINION: usize = 128 << 10;

/// The segments that begin in one range of a stretch.
pub(crate) struct Job<'t> {
    trace: &'t Trace,
    stream: &'t Stream,
    stretch: &'t Stretch,
    range: Range<u64>,
    interrupted: Option<Box<Follower<'t>>>,
}

impl<'t> Job<'t> {
    /// The job of `size` bytes at `position`, and the position after it. Nothing is read yet.
    pub fn at(
        trace: &'t Trace,
        stream: &'t Stream,
        position: Position,
        size: u64,
    ) -> Option<(Self, Position)> {
        let stretch = stream.stretches.get(position.stretch)?;
        let range = position.offset..(position.offset + size).min(stretch.size());
        let next = match range.end < stretch.size() {
            true => Position {
                offset: range.end,
                ..position
            },
            false => Position {
                stretch: position.stretch + 1,
                offset: 0,
            },
        };
        Some((
            Self {
                trace,
                stream,
                stretch,
                range,
                interrupted: None,
            },
            next,
        ))
    }

    pub fn size(&self) -> u64 {
        self.range.end.saturating_sub(self.range.start)
    }

    /// Adds to `steps`, and gives what is left of the job.
    pub fn work(
        mut self,
        blocks: &mut Blocks,
        options: &Options,
        steps: &mut Vec<Step>,
    ) -> Option<Self> {
        blocks.renew();
        if let Some(follower) = self.interrupted.take() {
            self.interrupted = self.follow(follower, blocks, steps, None);
        } else if self.range.start == 0 {
            steps.extend(self.stretch.opening_gap().map(|(cause, bytes)| Step::Gap {
                cause,
                address: 0,
                bytes,
            }));
        }
        while self.interrupted.is_none() && steps.len() < BATCH_STEPS {
            let start = find_psb(self.stretch, self.range.clone())?;
            let segment = Segment::at(self.stretch, start);
            self.range.start = start + segment.size as u64;
            let follower = self.follower(segment, options);
            if options.engine == Engine::Libipt {
                steps.append(&mut libipt::follow(follower, blocks).0);
            } else {
                self.interrupted = self.follow(Box::new(follower), blocks, steps, Some(options));
            }
        }
        let unfinished = self.interrupted.is_some() || self.size() > 0;
        unfinished.then_some(self)
    }

    fn follower(&self, segment: Segment, options: &Options) -> Follower<'t> {
        let clock = segment.clock(self.stretch, self.trace.timing);
        let writer = Writer::new(self.trace, self.stream, &segment, options);
        Follower::new(segment, clock, Errata::of(self.trace.cpu), writer)
    }

    /// Adds to `steps`, and gives the follower back if it is not done. While none of its steps
    /// have been handed on, which `retry` tells, libipt may take over from it.
    fn follow(
        &self,
        mut follower: Box<Follower<'t>>,
        blocks: &mut Blocks,
        steps: &mut Vec<Step>,
        retry: Option<&Options>,
    ) -> Option<Box<Follower<'t>>> {
        let first = steps.len();
        follower.out.steps = mem::take(steps);
        loop {
            let pause = follower.run(blocks, first + SEGMENT_STEPS);
            if let Pause::Mismatch = pause {
                let Some(mut replacement) = retry
                    .and_then(|options| self.second_opinion(&follower.segment, blocks, options))
                else {
                    continue;
                };
                follower.out.steps.truncate(first);
                follower.out.steps.append(&mut replacement);
            }
            *steps = mem::take(&mut follower.out.steps);
            return matches!(pause, Pause::Full).then_some(follower);
        }
    }

    fn second_opinion(
        &self,
        segment: &Segment,
        blocks: &mut Blocks,
        options: &Options,
    ) -> Option<Vec<Step>> {
        if segment.size > MAX_SECOND_OPINION || self.trace.cpu.is_none() {
            return None;
        }
        let (steps, fits) = libipt::follow(self.follower(segment.clone(), options), blocks);
        fits.then_some(steps)
    }
}
