// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the flow: after a PSB, when tracing comes on, and after a gap. Both engines start here.

use super::block::{Block, End};
use super::cache::Blocks;
use super::follower::{Follower, OFF, State};
use super::signals::Signal;
use super::step::{Branch, Step};
use crate::Cause;

/// How many outcomes fill a short and a long TNT packet.
const FULL_TNT: [u32; 2] = [6, 47];

/// What the gaps of a segment leave behind.
#[derive(Default)]
pub(super) struct Losses {
    /// How often the flow was lost.
    pub count: u64,
    /// Whether the packets ever failed to fit the code.
    pub mismatch: bool,
    last: Option<(Cause, u64)>,
    /// Where the calls return to that were open when the flow was last followed.
    callers: Vec<u64>,
    /// A [`Signal::Doubt`], and the position in the segment at which it falls due.
    pub doubt: Option<(usize, Signal)>,
}

impl Follower<'_> {
    /// Opens a gap. Unused outcomes stay, as those that a deferred target may come behind.
    #[cold]
    pub fn lose(&mut self, cause: Cause, address: u64) -> State {
        if self.returns.peek().is_some() {
            self.losses.callers.clear();
            self.losses.callers.extend(self.returns.drain());
        }
        self.losses.count += 1;
        self.losses.doubt = None;
        self.losses.mismatch |= cause == Cause::Mismatch;
        self.losses.last = Some((cause, address));
        State::Lost {
            cause,
            address,
            position: self.position(),
        }
    }

    /// Opens a gap at `address` that the last one is to blame for.
    pub fn lose_again(&mut self, address: u64) -> State {
        let (cause, address) = self.losses.last.unwrap_or((Cause::Mismatch, address));
        self.lose(cause, address)
    }

    /// Handles a compressed return at the end of `block`, whose call was in a gap.
    #[cold]
    pub fn return_into_gap(&mut self, block: &Block) -> State {
        self.out.push(Step::Stop {
            branch: Branch::Return,
            next: block.next(),
        });
        self.lose_again(block.last_address())
    }

    fn position(&self) -> usize {
        self.signals.position.min(self.segment.size)
    }

    fn peek(&self, bytes: &[u8]) -> Signal {
        let next = || self.signals.clone().next_within(bytes, self.segment.size);
        self.ahead.unwrap_or_else(next)
    }

    fn close_gap(&mut self, state: State, end: usize) {
        if let State::Lost {
            cause,
            address,
            position,
        } = state
        {
            let skipped = if cause == Cause::Overflow {
                0
            } else {
                end.saturating_sub(position)
            };
            self.out.push(Step::Gap {
                cause,
                address,
                bytes: skipped as u64,
            });
        }
    }

    /// Takes one signal while the flow is not being followed.
    pub fn seek(&mut self, bytes: &[u8], blocks: &mut Blocks, state: State) -> State {
        let signal = self.signal(bytes);
        let position = self.position();
        // All other packets force the deferred targets out.
        if !matches!(signal, Signal::Target(_)) {
            self.outcomes = 0;
        }
        let (address, arrived) = match (signal, state) {
            (Signal::Sync(next), State::New) => match (next, self.peek(bytes)) {
                // Erratum BDM70 puts a FUP into the PSB before tracing comes on.
                (None, _) | (_, Signal::Enable(_)) => {
                    self.tick();
                    return OFF;
                }
                (Some(address), _) => (address, false),
            },
            (Signal::Sync(_) | Signal::End, _) => {
                self.close_gap(state, self.segment.size);
                return State::Done;
            }
            (Signal::Invalid, _) => {
                // Addresses are relative to one another, so only a PSB can help now.
                self.close_gap(state, position);
                self.ahead = Some(Signal::End);
                return self.lose(Cause::BadPacket, 0);
            }
            (Signal::Overflow(resume), _) => {
                self.close_gap(state, position);
                self.ahead = match (resume, self.peek(bytes)) {
                    // Erratum APL12 gives a FUP although tracing is off.
                    (_, Signal::Enable(_) | Signal::Sync(None)) => Some(Signal::Disable(None)),
                    (Some(address), _) => Some(Signal::Mark(address)),
                    (None, _) if self.errata.skd010 => None,
                    (None, _) => Some(Signal::Disable(None)),
                };
                return self.lose(Cause::Overflow, 0);
            }
            (Signal::Guest, _) => {
                self.close_gap(state, position);
                return self.pass_guest(bytes, state);
            }
            (Signal::Enable(address), _) => (address, true),
            (Signal::Mark(address), State::Lost { .. }) => (address, false),
            (
                Signal::Target(address)
                | Signal::Async {
                    to: Some(address), ..
                },
                State::Lost { cause, .. },
            ) => (address, cause != Cause::Overflow),
            (
                Signal::Ptwrite {
                    at: Some(at),
                    payload,
                },
                State::Lost { .. },
            ) => {
                self.ahead = Some(Signal::Ptwrite { payload, at: None });
                (at, false)
            }
            (Signal::Ptwrite { payload, .. }, _) => {
                self.tick();
                self.out.push(Step::Ptwrite {
                    address: 0,
                    payload,
                });
                return state;
            }
            (Signal::Disable(_) | Signal::Async { to: None, .. }, _) => {
                self.close_gap(state, position);
                return OFF;
            }
            (Signal::Branches { bits, count }, State::Lost { .. }) => {
                (self.taken, self.outcomes) = (bits, count);
                return state;
            }
            // Events are reported while branches are not, too.
            (Signal::Mark(_) | Signal::Doubt { .. }, _) => return state,
            (Signal::Target(_) | Signal::Branches { .. } | Signal::Async { .. }, _) => {
                self.ahead = Some(signal);
                return self.lose(Cause::Mismatch, 0);
            }
        };

        self.close_gap(state, position);
        self.tick();
        self.out.arrive(address);
        let bits = self.signals.bits;
        let block = blocks.find(self.out.view, address, bits);
        let block = blocks[block];
        if block.end == End::Missing {
            return match state {
                // The trace ends with this PSB, so nothing ran.
                State::New if self.peek(bytes) == Signal::End => State::Done,
                _ => self.lose(Cause::MissingCode, address),
            };
        }
        // The return that came back into the range was not seen.
        if matches!(state, State::Off { filtered: true })
            && self.returns.peek().is_some_and(|top| top.0 == address)
        {
            self.returns.pop();
        }
        if self.outcomes > 0 {
            self.losses.doubt = self.doubt(bytes, blocks, block);
            self.outcomes = 0;
            self.raise_doubt();
        }
        self.losses.callers.clear();
        self.out.start(arrived, &block);
        self.cycle.reset();
        State::On { address, bits }
    }

    /// The stretch of a virtual machine, which is a gap if any of its flow was traced.
    fn pass_guest(&mut self, bytes: &[u8], state: State) -> State {
        self.tick();
        let position = self.position();
        if !self.signals.skip_guest(&bytes[..self.segment.size]) {
            return match state {
                State::Off { .. } => state,
                _ => OFF,
            };
        }
        let (cause, address) = (Cause::VirtualMachine, 0);
        self.lose(cause, address);
        State::Lost {
            cause,
            address,
            position,
        }
    }

    /// Where the flow stops being certain, when a gap ends with a TIP for `block`. The TIP may
    /// have been deferred, and then some of the outcomes before it are for the branches after it.
    fn doubt(
        &self,
        bytes: &[u8],
        blocks: &mut Blocks,
        mut block: Block,
    ) -> Option<(usize, Signal)> {
        let (plain_returns, view) = (self.out.trace.plain_returns, self.out.view);
        // A return's TIP is never deferred.
        if plain_returns && self.losses.callers.contains(&block.address) {
            return None;
        }
        let (mut signals, has_room) = (
            self.signals.clone(),
            !FULL_TNT.contains(&self.taken.ilog2()),
        );
        loop {
            // Nor is a TIP that forced out a TNT with room to spare.
            if has_room && signals.outcomes_follow(bytes) {
                return None;
            }
            let (position, (last, _)) = (signals.position, blocks.skip_direct(view, block));
            let at = match (last.end, signals.next_within(bytes, self.segment.size)) {
                (End::Return, Signal::Target(_) | Signal::Disable(_)) if plain_returns => {
                    return None;
                }
                // Both ends are in one address space, so the view holds.
                (End::Indirect(Branch::Jump | Branch::Call), Signal::Target(to))
                    if !last.is_far =>
                {
                    let next = blocks.find(view, to, last.bits);
                    block = blocks[next];
                    continue;
                }
                (_, Signal::Target(_)) => last.last_address(),
                // To get to any outcome, this branch would need a further deferred TIP.
                (End::Indirect(_), _) => return None,
                (_, Signal::Branches { .. }) => last.last_address(),
                _ => block.address,
            };
            let outcomes = self.outcomes;
            return Some((position, Signal::Doubt { at, outcomes }));
        }
    }

    /// Makes the doubt the next signal, if it is due.
    #[inline(always)]
    pub fn raise_doubt(&mut self) {
        if let Some((position, doubt)) = self.losses.doubt
            && position == self.signals.position
        {
            (self.ahead, self.losses.doubt) = (Some(doubt), None);
        }
    }
}
