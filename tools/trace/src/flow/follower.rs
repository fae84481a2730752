// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows the flow through one segment, from a PSB to the next, block by block.

use super::block::{Block, Blocks, End, Hop, NO_BLOCK};
use super::clock::Timing;
use super::cycle::CycleCheck;
use super::returns::Returns;
use super::segment::Segment;
use super::signals::{Signal, Signals};
use super::step::{Branch, Step, Writer};
use crate::Cause;

#[derive(Clone, Copy)]
enum State {
    /// Before the segment's own PSB.
    New,
    On {
        address: u64,
        bits: u8,
    },
    /// `filtered` if a near branch left the traced range.
    Off {
        filtered: bool,
    },
    /// Looking for an address at which to go on, since this `position` in the segment.
    Lost {
        cause: Cause,
        address: u64,
        position: usize,
    },
    Done,
}

/// Why [`Follower::run`] returned.
pub(super) enum Pause {
    Done,
    /// The step limit was reached.
    Full,
    /// The flow was lost, for the first time in this segment.
    Lost(Cause),
}

pub(super) struct Follower<'t> {
    pub segment: Segment,
    pub out: Writer<'t>,
    signals: Signals,
    /// A signal that was read but does not apply yet.
    ahead: Option<Signal>,
    /// Unused branch outcomes, in the low `outcomes` bits.
    taken: u64,
    outcomes: u8,
    returns: Returns,
    cycle: CycleCheck,
    state: State,
    last_gap: Option<(Cause, u64)>,
}

impl<'t> Follower<'t> {
    pub fn new(segment: Segment, timing: Timing, out: Writer<'t>) -> Self {
        Self {
            segment,
            out,
            signals: Signals::new(timing),
            ahead: None,
            taken: 0,
            outcomes: 0,
            returns: Returns::new(),
            cycle: CycleCheck::default(),
            state: State::New,
            last_gap: None,
        }
    }

    /// Goes on until the writer holds about `limit` steps, with any thread's `blocks`.
    pub fn run(&mut self, blocks: &mut Blocks, limit: usize) -> Pause {
        let owner = self.segment.bytes.clone();
        let bytes = &*owner;
        while self.out.steps.len() < limit {
            let first_gap = self.last_gap.is_none();
            self.state = match self.state {
                State::On { address, bits } => {
                    let block = blocks.find(self.out.view, address, bits);
                    self.follow(bytes, blocks, block, limit)
                }
                State::Done => {
                    self.out.flush();
                    return Pause::Done;
                }
                state => self.seek(bytes, blocks, state),
            };
            if let (true, Some((cause, _))) = (first_gap, self.last_gap) {
                return Pause::Lost(cause);
            }
        }
        self.out.flush();
        Pause::Full
    }

    #[inline(always)]
    fn signal(&mut self, bytes: &[u8]) -> Signal {
        if let Some(signal) = self.ahead.take() {
            return signal;
        }
        let signal = self.signals.next(bytes);
        if self.signals.position <= self.segment.size {
            return signal;
        }
        // What lies beyond the next PSB's header is the next segment's.
        match signal {
            Signal::Sync(_) | Signal::End => signal,
            Signal::Overflow(_) => Signal::End,
            _ => Signal::Invalid,
        }
    }

    /// Lets the time catch up with the packet that is being used.
    #[inline(always)]
    fn tick(&mut self) {
        if self.signals.clock.moved {
            self.signals.clock.moved = false;
            self.out.time(self.signals.clock.time());
        }
    }

    #[cold]
    fn lose(&mut self, cause: Cause, address: u64) -> State {
        self.returns.clear();
        (self.outcomes, self.last_gap) = (0, Some((cause, address)));
        State::Lost {
            cause,
            address,
            position: self.signals.position.min(self.segment.size),
        }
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
    fn seek(&mut self, bytes: &[u8], blocks: &mut Blocks, state: State) -> State {
        let signal = self.signal(bytes);
        let position = self.signals.position.min(self.segment.size);
        let (address, arrived) = match (signal, state) {
            (Signal::Sync(Some(address)), State::New) if !self.signals.enable_follows(bytes) => {
                (address, false)
            }
            (Signal::Sync(_), State::New) => {
                self.tick();
                return State::Off { filtered: false };
            }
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
                self.ahead = Some(resume.map_or(Signal::Disable(None), Signal::Target));
                return self.lose(Cause::Overflow, 0);
            }
            (Signal::Enable(address), _) => (address, true),
            (
                Signal::Target(address)
                | Signal::Async {
                    to: Some(address), ..
                },
                State::Lost { cause, .. },
            ) => (address, cause != Cause::Overflow),
            (Signal::Disable(_) | Signal::Async { .. }, _) => {
                self.close_gap(state, position);
                return State::Off { filtered: false };
            }
            (Signal::Ptwrite(payload), _) => {
                self.tick();
                self.out.push(Step::Ptwrite {
                    address: 0,
                    payload,
                });
                return state;
            }
            (_, State::Lost { .. }) => return state,
            (Signal::Target(_) | Signal::Branches { .. }, _) => {
                self.ahead = Some(signal);
                return self.lose(Cause::Mismatch, 0);
            }
        };

        self.close_gap(state, position);
        self.tick();
        self.out.arrive(address);
        let bits = self.signals.bits;
        let block = blocks.find(self.out.view, address, bits);
        if blocks[block].end == End::Missing {
            return self.lose(Cause::MissingCode, address);
        }
        // The return that came back into the range was not seen.
        if matches!(state, State::Off { filtered: true })
            && self.returns.peek().is_some_and(|top| top.0 == address)
        {
            self.returns.pop();
        }
        self.out.start(arrived, &blocks[block]);
        self.cycle.reset();
        State::On { address, bits }
    }

    /// The hot loop. Returns when the state changes or `limit` is reached.
    fn follow(
        &mut self,
        bytes: &[u8],
        blocks: &mut Blocks,
        mut current: u32,
        limit: usize,
    ) -> State {
        loop {
            if !self.out.blocks && !self.signals.clock.moved && self.ahead.is_none() {
                current = self.hop(&bytes[..self.segment.size], blocks.hops(), current);
            }
            let block = blocks[current];
            if self.out.steps.len() >= limit {
                return State::On {
                    address: block.address,
                    bits: block.bits,
                };
            }
            if self.outcomes == 0 {
                match self.signal(bytes) {
                    Signal::Branches { bits, count } => (self.taken, self.outcomes) = (bits, count),
                    signal @ Signal::Target(_) => self.ahead = Some(signal),
                    signal => match self.meet(blocks, &block, signal) {
                        Some(state) => return state,
                        None => self.ahead = Some(signal),
                    },
                }
            }

            self.out.run(&block);
            let (branch, from, link, address, bits) = match block.end {
                End::Conditional if self.outcomes > 0 => {
                    let taken = self.outcome();
                    let address = if taken { block.target } else { block.next() };
                    (
                        Branch::Jump,
                        current,
                        usize::from(taken),
                        address,
                        block.bits,
                    )
                }
                End::Return if self.outcomes > 0 => match (self.outcome(), self.returns.pop()) {
                    (true, Some((address, caller))) => {
                        let caller = if blocks.get(caller).is_some() {
                            caller
                        } else {
                            current
                        };
                        (Branch::Return, caller, 0, address, block.bits)
                    }
                    // The call was in a gap, which thus gets longer.
                    (true, None) => {
                        self.out.push(Step::Stop {
                            branch: Branch::Return,
                            next: block.next(),
                        });
                        let (cause, address) = self
                            .last_gap
                            .unwrap_or((Cause::Mismatch, block.last_address()));
                        return self.lose(cause, address);
                    }
                    _ => return self.lose(Cause::Mismatch, block.last_address()),
                },
                End::Return | End::Indirect(_) => {
                    // A target packet may be deferred until after the outcomes that follow it.
                    let address = match self.signal(bytes) {
                        Signal::Target(address) => address,
                        signal => return self.unexpected(signal, &block),
                    };
                    self.consumed();
                    self.out.approach(block.address, address);
                    let branch = match block.end {
                        End::Indirect(branch) => branch,
                        _ => Branch::Return,
                    };
                    match branch {
                        Branch::Call => self.returns.push(block.next(), current),
                        Branch::Return => _ = self.returns.pop(),
                        _ => {}
                    }
                    (branch, current, 1, address, self.signals.bits)
                }
                // Every cycle has a backward branch, and no hop skips one that is in a cycle.
                End::Jump | End::Call
                    if block.target < block.next() && self.cycle.is_endless(block.address) =>
                {
                    return self.lose(Cause::Mismatch, block.last_address());
                }
                End::Jump => (Branch::Jump, current, 1, block.target, block.bits),
                End::Call => {
                    self.returns.push(block.next(), current);
                    (Branch::Call, current, 1, block.target, block.bits)
                }
                End::Straight | End::WriteCr3 | End::Ptwrite => {
                    if let (End::Ptwrite, Some(Signal::Ptwrite(payload))) = (block.end, self.ahead)
                    {
                        self.ahead = None;
                        self.consumed();
                        self.out.push(Step::Ptwrite {
                            address: block.last_address(),
                            payload,
                        });
                    }
                    (Branch::Jump, current, 0, block.next(), block.bits)
                }
                End::Missing => return self.lose(Cause::MissingCode, block.address),
                End::Conditional | End::Invalid => {
                    return self.lose(Cause::Mismatch, block.last_address());
                }
            };
            current = blocks.follow(from, link, self.out.view, address, bits);
            self.out.transfer(branch, &block, &blocks[current]);
        }
    }

    /// Follows the flow while it stays in known blocks of one function, and only needs short TNT
    /// packets. The outcomes index a table, so our own branches do not depend on them.
    #[inline(always)]
    fn hop(&mut self, bytes: &[u8], hops: &[Hop], mut current: u32) -> u32 {
        let (mut taken, mut outcomes, mut instructions, mut used) =
            (self.taken, self.outcomes, 0, 0);
        loop {
            if outcomes == 0 {
                let Some(more) = self.signals.short_branches(bytes) else {
                    break;
                };
                (taken, outcomes) = more;
            }
            let hop = &hops[current as usize];
            let next = hop.to[(taken >> (outcomes - 1) & 1) as usize];
            if next == NO_BLOCK {
                break;
            }
            (current, outcomes, used) = (next, outcomes - hop.outcomes, used | hop.outcomes);
            instructions += u64::from(hop.instructions);
        }
        (self.taken, self.outcomes) = (taken, outcomes);
        self.out.instructions += instructions;
        if used != 0 {
            self.cycle.reset();
        }
        current
    }

    #[inline(always)]
    fn consumed(&mut self) {
        self.cycle.reset();
        self.tick();
    }

    #[inline(always)]
    fn outcome(&mut self) -> bool {
        self.consumed();
        self.outcomes -= 1;
        self.taken >> self.outcomes & 1 != 0
    }

    /// Handles the lack of a target for the branch that ends `block`.
    #[cold]
    fn unexpected(&mut self, signal: Signal, block: &Block) -> State {
        self.ahead = Some(signal);
        match signal {
            Signal::End | Signal::Overflow(_) | Signal::Invalid => {
                self.outcomes = 0;
                self.stop(
                    Branch::Async,
                    block.last_address(),
                    State::Off { filtered: false },
                )
            }
            _ => self.lose(Cause::Mismatch, block.last_address()),
        }
    }

    fn stop(&mut self, branch: Branch, next: u64, state: State) -> State {
        self.out.push(Step::Stop { branch, next });
        state
    }

    /// Runs `block` up to `address`, if that is one of its instructions.
    fn run_up_to(&mut self, blocks: &Blocks, block: &Block, address: u64) -> Option<()> {
        let instructions = blocks.count_before(self.out.view, block, address)?;
        self.out.run(&Block {
            size: (address - block.address) as u8,
            instructions,
            ..*block
        });
        self.consumed();
        Some(())
    }

    /// Acts on a signal other than a branch's, if it applies within `block`.
    #[inline(never)]
    fn meet(&mut self, blocks: &mut Blocks, block: &Block, signal: Signal) -> Option<State> {
        const OFF: State = State::Off { filtered: false };
        match signal {
            Signal::Async {
                at,
                to: Some(address),
            } => {
                self.run_up_to(blocks, block, at)?;
                self.out.approach(at, address);
                let bits = self.signals.bits;
                let handler = blocks.find(self.out.view, address, bits);
                self.out.transfer_at(Branch::Async, at, 0, &blocks[handler]);
                Some(State::On { address, bits })
            }
            Signal::Async { at, to: None } => {
                self.run_up_to(blocks, block, at)?;
                Some(self.stop(Branch::Async, at, OFF))
            }
            Signal::Sync(Some(address)) => {
                self.run_up_to(blocks, block, address).map(|()| State::Done)
            }
            Signal::Disable(to) => {
                if let Some(to) = to.filter(|&to| to != block.address)
                    && self.run_up_to(blocks, block, to).is_some()
                {
                    return Some(self.stop(Branch::Jump, to, OFF));
                }
                let branch = leaves_by(block, to)?;
                self.out.run(block);
                self.consumed();
                let filtered = matches!(branch, Branch::Jump | Branch::Call);
                Some(self.stop(branch, block.next(), State::Off { filtered }))
            }
            // Nothing proves that the block ran.
            Signal::End | Signal::Sync(None) => {
                Some(self.stop(Branch::Async, block.address, State::Done))
            }
            Signal::Enable(_) | Signal::Overflow(_) | Signal::Invalid => {
                self.ahead = Some(signal);
                Some(self.stop(Branch::Async, block.address, OFF))
            }
            Signal::Ptwrite(_) | Signal::Branches { .. } | Signal::Target(_) => None,
        }
    }
}

/// How the last instruction of `block` left the trace for `to`, if it can have.
fn leaves_by(block: &Block, to: Option<u64>) -> Option<Branch> {
    match block.end {
        End::Indirect(branch) => Some(branch),
        End::Return => Some(Branch::Return),
        End::Conditional => Some(Branch::Jump),
        End::Jump if to == Some(block.target) => Some(Branch::Jump),
        End::Call if to == Some(block.target) => Some(Branch::Call),
        End::WriteCr3 if to.is_none() => Some(Branch::Async),
        End::Straight | End::Ptwrite if to == Some(block.next()) => Some(Branch::Jump),
        _ => None,
    }
}
