// SPDX-License-Identifier: MIT OR Apache-2.0

//! Sums steps up, so that one thread can keep all the stacks without looking at most of them.
//!
//! A *stride* is a run of steps in which every call returns. It leaves a stack as it found it,
//! whatever is on that. What remains are the calls left open and the returns not matched.

use super::step::{Branch, Step};
use crate::code::is_kernel;

/// Shorter strides are no quicker than their steps.
const SHORTEST: u32 = 3;
/// How many steps a stride has at most.
pub(crate) const LONGEST_STRIDE: usize = 1024;

#[derive(Clone, Copy, Default)]
pub(crate) struct Stride {
    pub start: u32,
    pub end: u32,
    /// The latest time so far in its batch.
    pub time: u64,
    /// The function that its calls return to, which must be the last on the stack.
    pub function: Option<u32>,
    /// Its last step that changes the inlined functions of that frame.
    pub nest: Option<u32>,
    /// A count of transfers, at its start and at its end.
    pub transfers: [u32; 2],
    /// Whether any instruction runs in it.
    runs: bool,
}

struct Strides<'a> {
    done: &'a mut Vec<Stride>,
    /// For each open call, its caller's stride so far, and where it is to return to.
    callers: Vec<(Stride, u64)>,
    present: Stride,
    transfers: u32,
}

impl Strides<'_> {
    #[inline(always)]
    fn ended(&self, end: u32, time: u64) -> Stride {
        Stride {
            end,
            time,
            transfers: [self.present.transfers[0], self.transfers],
            ..self.present
        }
    }

    /// Ends all strides before step `end`, and begins another at `next`.
    fn cut(&mut self, end: u32, next: u32, time: u64) {
        let last = self.ended(end, time);
        let all = self
            .callers
            .drain(..)
            .map(|(stride, _)| stride)
            .chain([last]);
        self.done
            .extend(all.filter(|stride| stride.runs && stride.end - stride.start >= SHORTEST));
        self.present = Stride {
            start: next,
            transfers: [self.transfers; 2],
            ..Stride::default()
        };
    }

    /// Takes a step in, if its effect does not depend on what came before the strides.
    #[inline(always)]
    fn add(&mut self, index: u32, step: &Step, time: u64) -> bool {
        let Step::Transfer {
            before,
            branch,
            next,
            to,
            function,
            is_entry,
        } = *step
        else {
            match step {
                Step::Run { .. } => self.present.runs = true,
                Step::Nest { before, .. } => {
                    self.present.runs |= *before > 0;
                    self.present.nest = Some(index);
                }
                _ => return false,
            }
            return true;
        };
        let callee = Stride {
            start: index + 1,
            function: Some(function),
            transfers: [self.transfers + 1; 2],
            ..Stride::default()
        };
        match (branch, self.callers.last_mut()) {
            _ if is_kernel(next ^ to) => return false,
            (Branch::Call, _) if is_entry => {
                let caller = self.ended(index, time);
                self.callers.push((caller, next));
                self.present = callee;
            }
            (Branch::Return, Some(&mut (caller, address)))
                if address == to && to != 0 && caller.function.is_none_or(|it| it == function) =>
            {
                self.callers.pop();
                self.present = Stride {
                    function: Some(function),
                    runs: caller.runs | self.present.runs | (before > 0),
                    ..caller
                };
            }
            // If the call stays open, the stride that counts is the one after this.
            (Branch::Jump | Branch::IndirectJump, Some(_)) if is_entry => self.present = callee,
            _ => return false,
        }
        self.transfers += 1;
        true
    }
}

/// Adds the strides of `steps` to `strides`, in order. None crosses a multiple of `longest`. Gives the
/// latest time at each such multiple.
pub(super) fn summarise(steps: &[Step], longest: usize, strides: &mut Vec<Stride>) -> Vec<u64> {
    let mut strides = Strides {
        done: strides,
        callers: Vec::new(),
        present: Stride::default(),
        transfers: 0,
    };
    let (mut index, mut now) = (0, 0);
    let times = steps.chunks(longest).map(|chunk| {
        for step in chunk {
            match step {
                Step::Time(time) => now = now.max(*time),
                _ if strides.add(index, step, now) => {}
                _ => strides.cut(index, index + 1, now),
            }
            index += 1;
        }
        strides.cut(index, index, now);
        now
    });
    times.collect()
}
