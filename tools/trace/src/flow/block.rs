// SPDX-License-Identifier: MIT OR Apache-2.0

//! Basic blocks, and how they are decoded.

use hypertrace_x86::Instructions;
use iced_x86::{DecoderError, FlowControl, Instruction, Mnemonic, Register};

use super::step::Branch;
use crate::code::{Code, DISPATCH_SIZE, Nesting, View, is_dispatch, is_return_gadget};

const MAX_INSTRUCTION: usize = 15;
/// Longer runs of straight code are split.
pub(crate) const MAX_BLOCK: usize = 255;

/// What decides where the flow goes after a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// Nothing: it runs on.
    Straight,
    Conditional,
    Jump,
    Call,
    Return,
    /// A target packet.
    Indirect(Branch),
    Ptwrite,
    /// It runs on, but the CR3 filter may end the trace.
    WriteCr3,
    /// The block is empty, because its code is unavailable.
    Missing,
    /// The block is empty, because its code is not an instruction.
    Invalid,
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub address: u64,
    /// The destination of a direct branch.
    pub target: u64,
    /// The inlined functions that it is in, if those are wanted.
    pub nesting: Nesting,
    pub function: u32,
    /// See [`View::at`].
    pub view: u32,
    pub size: u8,
    pub instructions: u8,
    /// The size of the last instruction.
    pub last: u8,
    pub bits: u8,
    pub end: End,
    pub is_entry: bool,
    /// Whether the last instruction is a VMLAUNCH or a VMRESUME.
    pub is_vm_entry: bool,
    /// Whether it is a far jump, which [`End`] does not tell from a near one.
    pub is_far: bool,
    /// Whether it is a retpoline's call or return, which only pretends to be one.
    pub is_disguised: bool,
    /// Whether its function switches between stacks.
    pub is_switch: bool,
}

impl Block {
    #[inline]
    pub fn next(&self) -> u64 {
        self.address.wrapping_add(self.size.into())
    }

    #[inline]
    pub fn last_address(&self) -> u64 {
        self.next().wrapping_sub(self.last.into())
    }

    pub fn enters_guest(&self, at: u64) -> bool {
        self.is_vm_entry && at == self.last_address()
    }
}

fn classify(instruction: &Instruction) -> Option<End> {
    use Mnemonic::{Mov, Ptwrite, Vmlaunch, Vmresume};
    Some(match (instruction.flow_control(), instruction.mnemonic()) {
        (FlowControl::Next, Ptwrite) => End::Ptwrite,
        (FlowControl::Next, Mov) if instruction.op0_register() == Register::CR3 => End::WriteCr3,
        // Faults and aborts show as asynchronous events.
        (FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend, _) => {
            return None;
        }
        (FlowControl::ConditionalBranch, _) => End::Conditional,
        (FlowControl::UnconditionalBranch, _) if instruction.is_jmp_short_or_near() => End::Jump,
        (FlowControl::UnconditionalBranch | FlowControl::IndirectBranch, _) => {
            End::Indirect(Branch::Jump)
        }
        // A call of the next instruction fetches the program counter, and never returns.
        _ if instruction.is_call_near()
            && instruction.near_branch_target() == instruction.next_ip() =>
        {
            return None;
        }
        _ if instruction.is_call_near() => End::Call,
        _ if instruction.is_call_near_indirect() => End::Indirect(Branch::Call),
        (FlowControl::Return, Mnemonic::Ret) => End::Return,
        (FlowControl::Return, _) | (_, Vmlaunch | Vmresume) => End::Indirect(Branch::FarReturn),
        _ => End::Indirect(Branch::FarCall),
    })
}

#[derive(Clone, Copy)]
pub(crate) struct Decoder<'t> {
    pub code: &'t Code,
    /// Whether blocks also end where inlined functions begin and end.
    pub inline: bool,
}

impl Decoder<'_> {
    fn is_disguised(&self, view: View, end: End, branch: &Instruction, bits: u8) -> bool {
        let mut buffer = [0; DISPATCH_SIZE + 1];
        match end {
            End::Call => {
                let code = self
                    .code
                    .read(view, branch.near_branch_target(), &mut buffer);
                is_dispatch(code) || is_return_gadget(code)
            }
            End::Return => {
                let size = DISPATCH_SIZE - usize::from(bits != 64);
                let start = branch.next_ip().wrapping_sub(size as u64);
                let code = self.code.read(view, start, &mut buffer[..size]);
                is_dispatch(code) && (bits != 64 || code[0] != 0x89)
            }
            _ => false,
        }
    }

    pub fn decode(&self, view: View, address: u64, bits: u8) -> Block {
        let place = self.code.place(view, address);
        let nesting = |address| match self.inline {
            true => self.code.nesting(view, address, place.function),
            false => Nesting::default(),
        };
        let mut block = Block {
            address,
            target: 0,
            nesting: nesting(address),
            function: place.function,
            view: view.at(address),
            size: 0,
            instructions: 0,
            last: 0,
            bits,
            end: End::Straight,
            is_entry: place.is_entry,
            is_vm_entry: false,
            is_far: false,
            is_disguised: false,
            is_switch: self.code.function(place.function).role.is_switch(),
        };
        let mut buffer = [0; MAX_BLOCK];
        let mut decoder =
            Instructions::new(self.code.read(view, address, &mut buffer), address, bits);
        while (decoder.offset() as u64) < place.reach.min((MAX_BLOCK - MAX_INSTRUCTION) as u64) {
            if block.size > 0 && nesting(block.next()).scope != block.nesting.scope {
                break;
            }
            let instruction = match decoder.decode() {
                Ok(instruction) => instruction,
                _ if block.size > 0 => break,
                Err(DecoderError::NoMoreBytes) => {
                    return Block {
                        end: End::Missing,
                        ..block
                    };
                }
                _ => {
                    return Block {
                        end: End::Invalid,
                        ..block
                    };
                }
            };
            block.last = instruction.len() as u8;
            block.size += block.last;
            block.instructions += 1;
            if let Some(end) = classify(&instruction) {
                return Block {
                    end,
                    is_disguised: self.is_disguised(view, end, &instruction, bits),
                    target: instruction.near_branch_target(),
                    is_far: instruction.is_jmp_far() || instruction.is_jmp_far_indirect(),
                    is_vm_entry: matches!(
                        instruction.mnemonic(),
                        Mnemonic::Vmlaunch | Mnemonic::Vmresume
                    ),
                    ..block
                };
            }
        }
        block
    }
}
