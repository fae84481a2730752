// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the time that threads spent on a CPU whose trace of it is lost or overwritten.

use std::ops::Range;

use super::tasks::Untraced;
use super::{Stream, Trace};
use crate::Cause;

impl Trace {
    /// Notes the turns on the CPU of `stream` that fall into `hole`.
    fn turns_in(
        &self,
        stream: &Stream,
        hole: Range<u64>,
        cause: Cause,
        untraced: &mut Vec<Untraced>,
    ) {
        let slots = &self.tasks.slots(stream)[self.tasks.turn(stream, hole.start)..];
        for slot in slots.iter().take_while(|slot| slot.time.start < hole.end) {
            // The decoder itself reports the loss to the thread that it befell.
            let is_reported = cause == Cause::LostData && slot.time.start <= hole.start;
            let time = slot.time.start.max(hole.start)..slot.time.end.min(hole.end);
            if self.tasks.threads[slot.thread as usize].tid != Some(0) && !time.is_empty() {
                untraced.push(Untraced {
                    thread: slot.thread,
                    time,
                    cause: (!is_reported).then_some(cause),
                    snapshot: Some(stream.snapshot),
                });
            }
        }
    }

    fn losses_of(&self, stream: &Stream, untraced: &mut Vec<Untraced>) {
        let mut ended = None;
        for stretch in &stream.stretches {
            let Some(resumed) = self.first_time_in(std::slice::from_ref(stretch)) else {
                continue;
            };
            if let Some(ended) = ended {
                self.turns_in(stream, ended..resumed, Cause::LostData, untraced);
            }
            ended = self.last_time_in(stretch);
        }
        let ends_in_loss = stream.stretches.last().is_some_and(|last| last.size() == 0);
        if let Some(ended) = ended.filter(|_| ends_in_loss) {
            let end = stream.collected.unwrap_or(u64::MAX);
            self.turns_in(stream, ended..end, Cause::LostData, untraced);
        }
    }

    pub(super) fn mark_holes(&mut self) {
        let mut untraced = std::mem::take(&mut self.tasks.untraced);
        for streams in self.streams.chunk_by(|a, b| a.snapshot == b.snapshot) {
            let begin = streams
                .iter()
                .filter_map(|stream| self.first_time(stream))
                .min();
            for stream in streams {
                if stream
                    .stretches
                    .iter()
                    .any(|stretch| stretch.loss.is_some())
                {
                    self.losses_of(stream, &mut untraced);
                }
                if let (true, Some(begin)) = (stream.has_wrapped, begin) {
                    let end = self
                        .first_time(stream)
                        .or(stream.collected)
                        .unwrap_or(u64::MAX);
                    self.turns_in(stream, begin..end, Cause::Overwritten, &mut untraced);
                }
            }
        }
        untraced.sort_by_key(|gap| gap.time.start);
        self.tasks.untraced = untraced;
        if self.streams.iter().any(|stream| stream.has_wrapped) {
            let warning = "a ring buffer has wrapped, so the trace holds only the end of what ran";
            self.warnings.push(warning.into());
        }
    }
}
