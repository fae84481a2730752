// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows the flow through one segment, from a PSB to the next, block by block.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::block::{Block, End};
use super::cache::{Blocks, NO_BLOCK};
use super::clock::Clock;
use super::cycle::CycleCheck;
use super::errata::Errata;
use super::returns::Returns;
use super::seek::Losses;
use super::segment::Segment;
use super::signals::{Signal, Signals};
use super::step::{Branch, Step, Writer};
use crate::Cause;
use crate::code::Nesting;

/// How often the inlined functions may change during one series of hops.
const NESTS: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum State {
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

pub(super) const OFF: State = State::Off { filtered: false };

/// Why [`Follower::run`] returned.
pub(super) enum Pause {
    Done,
    /// The step limit was reached.
    Full,
    /// The packets do not fit the code, for the first time in this segment.
    Mismatch,
}

pub(super) struct Follower<'t> {
    pub segment: Segment,
    pub out: Writer<'t>,
    pub errata: Errata,
    pub signals: Signals,
    /// A signal that was read but does not apply yet.
    pub ahead: Option<Signal>,
    /// The last TNT packet, of which the low `outcomes` bits are unused.
    pub taken: u64,
    pub outcomes: u8,
    pub returns: Returns,
    pub cycle: CycleCheck,
    pub losses: Losses,
    state: State,
    /// Those changes, each with the instructions before it.
    nests: [(u64, Nesting); NESTS],
}

impl<'t> Follower<'t> {
    pub fn new(segment: Segment, clock: Clock, errata: Errata, out: Writer<'t>) -> Self {
        Self {
            segment,
            out,
            errata,
            signals: Signals::new(clock),
            ahead: None,
            taken: 0,
            outcomes: 0,
            returns: Returns::new(),
            cycle: CycleCheck::default(),
            losses: Losses::default(),
            state: State::New,
            nests: Default::default(),
        }
    }

    /// Goes on until the writer holds about `limit` steps, with any thread's `blocks`.
    pub fn run(&mut self, blocks: &mut Blocks, limit: usize) -> Pause {
        let owner = self.segment.bytes.clone();
        let bytes = &*owner;
        self.returns.forget_callers();
        while self.out.steps.len() < limit {
            let fitted = !self.losses.mismatch;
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
            if fitted && self.losses.mismatch {
                return Pause::Mismatch;
            }
        }
        self.out.flush();
        Pause::Full
    }

    #[inline(always)]
    pub fn signal(&mut self, bytes: &[u8]) -> Signal {
        match self.ahead.take() {
            Some(signal) => signal,
            None => self.signals.next_within(bytes, self.segment.size),
        }
    }

    /// Lets the time catch up with the packet that is being used.
    #[inline(always)]
    pub fn tick(&mut self) {
        if self.signals.clock.moved {
            self.signals.clock.moved = false;
            self.out.time(self.signals.clock.time());
        }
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
            self.out.enter(&blocks[current]);
            if !self.out.blocks && !self.signals.clock.moved && self.ahead.is_none() {
                let bytes = &bytes[..self.segment.size];
                current = match self.out.inline {
                    true => self.hop::<true>(bytes, blocks, current),
                    false => self.hop::<false>(bytes, blocks, current),
                };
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
                        (Branch::Return, caller, 0, address, block.bits)
                    }
                    (true, None) => return self.return_into_gap(&block),
                    _ => return self.lose(Cause::Mismatch, block.last_address()),
                },
                End::Return | End::Indirect(_) => {
                    // A target packet may be deferred until after the outcomes that follow it.
                    let address = match self.signal(bytes) {
                        Signal::Target(address) => address,
                        signal => return self.unexpected(signal, &block),
                    };
                    self.consumed();
                    self.raise_doubt();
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
                    current = blocks.target(self.out.view, address, self.signals.bits);
                    self.out.transfer(branch, &block, &blocks[current]);
                    continue;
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
                    match block.end {
                        End::Ptwrite => self.ptwrite(block.last_address()),
                        End::WriteCr3 => self.switched(),
                        _ => {}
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
    fn hop<const INLINE: bool>(&mut self, bytes: &[u8], blocks: &Blocks, mut current: u32) -> u32 {
        let (hops, mut scope, mut nests) = (blocks.hops(), self.out.scope, 0);
        let (mut taken, mut outcomes, mut instructions, mut used) =
            (self.taken, self.outcomes, 0, 0);
        while let Some(hop) = hops.get(current as usize) {
            if outcomes == 0 {
                let Some(more) = self.signals.short_branches(bytes) else {
                    break;
                };
                (taken, outcomes) = more;
            }
            let next = hop.to[(taken >> (outcomes - 1) & 1) as usize].load(Acquire);
            if next == NO_BLOCK {
                break;
            }
            let uses = hop.outcomes.load(Relaxed);
            (current, outcomes, used) = (next, outcomes - uses, used | uses);
            instructions += u64::from(hop.instructions.load(Relaxed));
            if INLINE {
                // Written each time and kept only at a change, which is hard to predict.
                let nesting = blocks.nesting(next);
                let changes = std::mem::replace(&mut scope, nesting.scope) != nesting.scope;
                self.nests[nests] = (instructions, nesting);
                nests += usize::from(changes);
                instructions = std::hint::select_unpredictable(changes, 0, instructions);
                if nests == NESTS {
                    break;
                }
            }
        }
        for &(before, nesting) in &self.nests[..nests] {
            self.out.instructions += before;
            self.out.nest(nesting);
        }
        (self.taken, self.outcomes) = (taken, outcomes);
        self.out.instructions += instructions;
        if used != 0 {
            self.cycle.reset();
        }
        current
    }

    #[inline(always)]
    pub fn consumed(&mut self) {
        self.cycle.reset();
        self.tick();
    }

    #[inline(always)]
    pub fn outcome(&mut self) -> bool {
        self.consumed();
        self.outcomes -= 1;
        self.taken >> self.outcomes & 1 != 0
    }

    /// Gives the PTWRITE instruction at `address` its packet, if it made one.
    pub fn ptwrite(&mut self, address: u64) {
        if let Some(Signal::Ptwrite { payload, at }) = self.ahead
            && at.is_none_or(|at| at == address)
        {
            self.ahead = None;
            self.consumed();
            self.out.push(Step::Ptwrite { address, payload });
        }
    }

    /// Notes that an instruction wrote CR3.
    pub fn switched(&mut self) {
        self.signals.last_switches = self.signals.last_switches.saturating_sub(1);
    }

    /// Handles the lack of a target for the branch that ends `block`.
    #[cold]
    pub fn unexpected(&mut self, signal: Signal, block: &Block) -> State {
        self.ahead = Some(signal);
        match signal {
            Signal::End | Signal::Overflow(_) | Signal::Invalid => {
                self.outcomes = 0;
                self.stop(Branch::Async, block.last_address(), OFF)
            }
            _ => self.lose(Cause::Mismatch, block.last_address()),
        }
    }

    pub fn stop(&mut self, branch: Branch, next: u64, state: State) -> State {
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
        match signal {
            Signal::Async { at, to: None, .. } if self.errata.skd022 && block.enters_guest(at) => {
                self.out.run(block);
                Some(self.leave(Branch::FarReturn, block, signal))
            }
            Signal::Async { at, .. }
            | Signal::Mark(at)
            | Signal::Doubt { at, .. }
            | Signal::Sync(Some(at)) => {
                self.run_up_to(blocks, block, at)?;
                Some(self.pass(blocks, at, block.bits, signal))
            }
            Signal::Disable(to) => {
                if let Some(to) = to.filter(|&to| to != block.address)
                    && self.run_up_to(blocks, block, to).is_some()
                {
                    return Some(self.stop(Branch::Jump, to, OFF));
                }
                if to.is_none()
                    && let Some(is_sure) = self.leaves_range(blocks, block)
                {
                    self.out.run(block);
                    return Some(self.leave_range(block, is_sure));
                }
                let branch = leaves_by(block, to)?;
                self.out.run(block);
                Some(self.leave(branch, block, signal))
            }
            Signal::Guest if matches!(block.end, End::Indirect(_)) => {
                self.out.run(block);
                Some(self.leave(Branch::FarReturn, block, signal))
            }
            _ => self.halt(block.address, signal),
        }
    }

    /// Acts on a signal that names the next instruction, which is `at`.
    pub fn pass(&mut self, blocks: &mut Blocks, at: u64, bits: u8, signal: Signal) -> State {
        let is_event = !matches!(signal, Signal::Doubt { .. });
        if is_event && blocks.is_in_silent_loop(self.out.view, at, bits) {
            self.out.push(Step::Uncounted(at));
        }
        match signal {
            Signal::Async {
                to: Some(address), ..
            } => {
                self.out.approach(at, address);
                let bits = self.signals.bits;
                let handler = blocks.find(self.out.view, address, bits);
                self.out.transfer_at(Branch::Async, at, &blocks[handler]);
                State::On { address, bits }
            }
            Signal::Async { to: None, .. } => self.stop(Branch::Async, at, OFF),
            Signal::Doubt { outcomes, .. } => {
                self.outcomes = outcomes;
                let next = blocks.find(self.out.view, at, bits);
                match blocks[next].end {
                    End::Missing => self.lose(Cause::MissingCode, at),
                    _ => self.lose_again(at),
                }
            }
            Signal::Sync(_) => State::Done,
            _ => State::On { address: at, bits },
        }
    }

    /// Notes that the last instruction of `block` left the trace, as `signal` says.
    pub fn leave(&mut self, branch: Branch, block: &Block, signal: Signal) -> State {
        self.consumed();
        if signal == Signal::Guest {
            // The host's calls wait for the VM exit.
            self.ahead = Some(signal);
            return self.stop(Branch::Async, block.next(), OFF);
        }
        let filtered = matches!(branch, Branch::Jump | Branch::Call);
        self.stop(branch, block.next(), State::Off { filtered })
    }

    /// Whether a TIP.PGD without an address may be for a direct branch at the end of `block`
    /// (erratum SKL014), and if so, whether there is no other. Without the erratum, such a packet
    /// is for a far branch or a switch of CR3.
    pub fn leaves_range(&self, blocks: &mut Blocks, block: &Block) -> Option<bool> {
        if !self.errata.skl014 || !matches!(block.end, End::Jump | End::Call) {
            return None;
        }
        let (last, branches) = blocks.skip_direct(self.out.view, *block);
        let is_near = matches!(
            last.end,
            End::Conditional | End::Return | End::Indirect(Branch::Jump | Branch::Call)
        );
        (is_near && !last.is_far).then_some(branches == 1)
    }

    /// Acts on what [`Self::leaves_range`] found.
    pub fn leave_range(&mut self, block: &Block, is_sure: bool) -> State {
        let signal = Signal::Disable(None);
        match block.end {
            _ if !is_sure => {
                self.ahead = Some(signal);
                self.lose(Cause::Erratum, block.last_address())
            }
            End::Call => self.leave(Branch::Call, block, signal),
            _ => self.leave(Branch::Jump, block, signal),
        }
    }

    /// Ends the flow before `address`, if `signal` leaves no proof that anything more ran.
    pub fn halt(&mut self, address: u64, signal: Signal) -> Option<State> {
        match signal {
            Signal::End if self.signals.last_switches > 0 => None,
            Signal::End => Some(self.stop(Branch::Async, address, State::Done)),
            Signal::Overflow(_) | Signal::Invalid => {
                self.ahead = Some(signal);
                Some(self.stop(Branch::Async, address, OFF))
            }
            // Tracing went off, and no packet says where.
            Signal::Enable(_) | Signal::Sync(None) => {
                self.ahead = Some(signal);
                Some(self.lose(Cause::Mismatch, address))
            }
            _ => None,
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
