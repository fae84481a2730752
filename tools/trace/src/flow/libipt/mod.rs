// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows the flow through one segment with Intel's libipt.
//!
//! libipt decodes the instructions and finds the path. A [`Follower`] keeps pace with it through
//! the signals, to tell the time and to find the flow again where libipt loses it.

mod decoder;
mod transcript;

use std::cell::Cell;

use libipt_sys as pt;

use self::decoder::{Decoder, Item, Memory};
use self::transcript::Transcript;
use super::block::{Block, End};
use super::cache::{Blocks, NO_BLOCK};
use super::follower::{Follower, State};
use super::signals::Signal;
use super::step::{Branch, Step};
use crate::Cause;

struct Translator<'a, 't, 'b> {
    flow: Follower<'t>,
    bytes: &'a [u8],
    blocks: &'a mut Blocks<'b>,
    memory: &'a Memory<'b>,
    /// The last instruction, while it is not known where it led. It may be no branch.
    last: Option<(Branch, Block)>,
}

impl Translator<'_, '_, '_> {
    /// Takes signals until the flow is found. Returns its address and operand size.
    fn seek(&mut self, mut state: State) -> Option<(u64, u8)> {
        loop {
            state = match state {
                State::On { address, bits } => return Some((address, bits)),
                State::Done => return None,
                state => self.flow.seek(self.bytes, self.blocks, state),
            }
        }
    }

    /// Completes the branch that led to `address`, and returns the block there.
    fn reach(&mut self, address: u64) -> Block {
        let out = &mut self.flow.out;
        let block = self.blocks.find(out.view, address, self.memory.bits.get());
        let block = self.blocks[block];
        if let Some((branch, from)) = self.last.take() {
            out.transfer(branch, &from, &block);
        }
        block
    }

    /// Follows libipt while tracing is on.
    fn follow(&mut self, decoder: &mut Decoder, bits: u8) -> State {
        self.last = None;
        self.memory.bits.set(bits);
        loop {
            let flow = &mut self.flow;
            if flow.outcomes == 0 {
                match flow.signal(self.bytes) {
                    Signal::Branches { bits, count } => (flow.taken, flow.outcomes) = (bits, count),
                    signal => flow.ahead = Some(signal),
                }
            }
            self.memory.view.set(flow.out.view);
            let state = match decoder.next() {
                Item::Event(event) => self.event(&event),
                Item::Instruction(instruction, error) => self.instruction(&instruction, error),
                Item::Error => Some(flow.lose(Cause::Mismatch, 0)),
            };
            if let Some(state) = state {
                return state;
            }
        }
    }

    fn instruction(
        &mut self,
        instruction: &pt::pt_insn,
        error: Option<pt::pt_error_code>,
    ) -> Option<State> {
        // Judged by libipt's own path, which may differ from ours in code that is garbage.
        if let Some((_, from)) = self.last
            && instruction.ip <= from.address
            && self.flow.cycle.is_endless(from.address)
        {
            return Some(self.flow.lose(Cause::Mismatch, from.address));
        }
        let (address, place) = (instruction.ip, self.reach(instruction.ip));
        let flow = &mut self.flow;
        if let Some(signal) = flow.ahead.take() {
            match flow.halt(address, signal) {
                None => flow.ahead = Some(signal),
                state => return state,
            }
        }
        if instruction.iclass == pt::pt_insn_class_ptic_unknown {
            return Some(match place.end {
                End::Missing => flow.lose(Cause::MissingCode, address),
                _ => flow.lose(Cause::Mismatch, address),
            });
        }
        let block = Block {
            size: instruction.size,
            last: instruction.size,
            instructions: 1,
            end: match place.instructions {
                1 => place.end,
                _ => End::Straight,
            },
            ..place
        };
        flow.out.run(&block);
        let branch = match instruction.iclass {
            // Not a call of the next instruction.
            pt::pt_insn_class_ptic_call if block.end != End::Straight => Branch::Call,
            pt::pt_insn_class_ptic_return => Branch::Return,
            pt::pt_insn_class_ptic_far_call => Branch::FarCall,
            pt::pt_insn_class_ptic_far_return => Branch::FarReturn,
            _ => Branch::Jump,
        };
        self.last = Some((branch, block));
        self.keep_pace(branch, &block, error)
    }

    /// Uses up what libipt used for the instruction that `block` holds.
    fn keep_pace(
        &mut self,
        branch: Branch,
        block: &Block,
        error: Option<pt::pt_error_code>,
    ) -> Option<State> {
        let flow = &mut self.flow;
        let fits = error.is_none();
        if flow.ahead == Some(Signal::Disable(None))
            && let Some(is_sure) = flow.leaves_range(self.blocks, block)
        {
            flow.ahead = None;
            return Some(flow.leave_range(block, is_sure));
        }
        let needs_packet = matches!(block.end, End::Conditional | End::Return | End::Indirect(_));
        match flow.ahead {
            // The event for that follows.
            Some(Signal::Disable(_) | Signal::Guest | Signal::Async { to: None, .. })
                if needs_packet && fits =>
            {
                return None;
            }
            // libipt wants an address from a near branch that leaves the trace. We do not.
            Some(signal @ Signal::Disable(None)) if needs_packet => {
                flow.ahead = None;
                return Some(flow.leave(branch, block, signal));
            }
            _ => {}
        }
        match block.end {
            End::Conditional | End::Return if flow.outcomes > 0 => {
                flow.outcome();
                if error == Some(pt::pt_error_code_pte_retstack_empty) {
                    return Some(flow.return_into_gap(block));
                }
                if block.end == End::Return {
                    flow.returns.pop();
                }
            }
            End::Return | End::Indirect(_) => match flow.signal(self.bytes) {
                Signal::Target(to) => {
                    flow.consumed();
                    flow.raise_doubt();
                    flow.out.approach(block.address, to);
                    self.memory.bits.set(flow.signals.bits);
                    match block.end {
                        End::Return => _ = flow.returns.pop(),
                        End::Indirect(Branch::Call) => flow.returns.push(block.next(), NO_BLOCK),
                        _ => {}
                    }
                }
                signal => return Some(flow.unexpected(signal, block)),
            },
            End::Call if flow.ahead != Some(Signal::Disable(Some(block.target))) => {
                flow.returns.push(block.next(), NO_BLOCK)
            }
            End::WriteCr3 => flow.switched(),
            _ => {}
        }
        (!fits).then(|| flow.lose(Cause::Mismatch, block.address))
    }

    fn event(&mut self, event: &pt::pt_event) -> Option<State> {
        // SAFETY: Each arm reads the variant that the type names, and all are plain numbers.
        let at = unsafe {
            match event.type_ {
                pt::pt_event_type_ptev_async_branch => event.variant.async_branch.from,
                pt::pt_event_type_ptev_async_disabled => event.variant.async_disabled.at,
                pt::pt_event_type_ptev_exstop => event.variant.exstop.ip,
                pt::pt_event_type_ptev_ptwrite => {
                    self.flow.ptwrite(self.last?.1.address);
                    return None;
                }
                pt::pt_event_type_ptev_disabled => {
                    return Some(match (self.last.take(), self.flow.ahead.take()) {
                        (Some((branch, block)), Some(signal)) => {
                            self.flow.leave(branch, &block, signal)
                        }
                        _ => self.flow.lose(Cause::Mismatch, 0),
                    });
                }
                _ => return None,
            }
        };
        self.reach(at);
        let Some(signal) = self.flow.ahead.take() else {
            return Some(self.flow.lose(Cause::Mismatch, at));
        };
        self.flow.consumed();
        let bits = self.memory.bits.get();
        match self.flow.pass(self.blocks, at, bits, signal) {
            State::On { bits, .. } => {
                self.memory.bits.set(bits);
                None
            }
            state => Some(state),
        }
    }
}

/// Passes over the events while tracing is off. Returns whether it comes on at `address`.
fn enable(decoder: &mut Decoder, address: u64) -> bool {
    while decoder.has_event() {
        if let Item::Event(event) = decoder.next()
            && event.type_ == pt::pt_event_type_ptev_enabled
        {
            // SAFETY: This is the variant that the type names.
            return unsafe { event.variant.enabled.ip } == address;
        }
    }
    false
}

/// The steps of the segment that `flow` is new to, and whether all its packets fit the code.
pub(super) fn follow(flow: Follower, blocks: &mut Blocks) -> (Vec<Step>, bool) {
    let (bytes, size, errata) = (flow.segment.bytes.clone(), flow.segment.size, flow.errata);
    let memory = Memory {
        code: blocks.code,
        view: Cell::new(flow.out.view),
        bits: Cell::new(64),
    };
    let mut this = Translator {
        flow,
        bytes: &bytes,
        blocks,
        memory: &memory,
        last: None,
    };
    let mut transcript = None;
    let mut found = this.seek(State::New);
    while let Some((address, mut bits)) = found {
        let (flow, signals) = (&this.flow, &this.flow.signals);
        let packets = transcript
            .get_or_insert_with(|| Transcript::new(signals.clone(), &bytes, size))
            .resume(signals, address, flow.ahead, flow.losses.doubt);
        memory.view.set(this.flow.out.view);
        let mut decoder = Decoder::new(&packets, errata, &memory).expect("out of memory");
        let losses = this.flow.losses.count;
        // One decoder serves up to the next gap, since it holds the return addresses.
        loop {
            let state = this.follow(&mut decoder, bits);
            found = this.seek(state);
            memory.view.set(this.flow.out.view);
            match found {
                Some(next) if this.flow.losses.count == losses && enable(&mut decoder, next.0) => {
                    bits = next.1
                }
                _ => break,
            }
        }
    }
    this.flow.out.flush();
    (this.flow.out.steps, !this.flow.losses.mismatch)
}
