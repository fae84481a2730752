// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows a function's result back to the instruction that made it.
//!
//! A trace has no values, but it has every instruction. So a result can be traced through the
//! registers and stack slots that it was copied between.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::event::Run;
use crate::Trace;
use crate::code::View;

#[derive(Clone, Copy, PartialEq)]
enum Home {
    Register(Register),
    /// A base register and a displacement.
    Slot(Register, u64),
}

impl Home {
    fn of(instruction: &Instruction, operand: u32) -> Option<Self> {
        let base = instruction.memory_base().full_register();
        let is_slot = matches!(base, Register::RSP | Register::RBP)
            && instruction.memory_index() == Register::None;
        match instruction
            .try_op_kind(operand)
            .ok()
            .filter(|_| operand < instruction.op_count())?
        {
            OpKind::Register => Some(Self::Register(
                instruction.op_register(operand).full_register(),
            )),
            OpKind::Memory if is_slot => {
                Some(Self::Slot(base, instruction.memory_displacement64()))
            }
            _ => None,
        }
    }

    /// Whether a call leaves it as it was.
    fn is_preserved(self) -> bool {
        use Register::{R12, R13, R14, R15, RBP, RBX};
        matches!(
            self,
            Self::Slot(..) | Self::Register(RBX | RBP | R12 | R13 | R14 | R15)
        )
    }

    fn is_written_by(
        self,
        instruction: &Instruction,
        factory: &mut InstructionInfoFactory,
    ) -> bool {
        let writes = |access| {
            !matches!(
                access,
                OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
            )
        };
        let info = factory.info(instruction);
        match self {
            Self::Register(Register::RAX) if instruction.mnemonic() == Mnemonic::Syscall => true,
            Self::Register(register) => info
                .used_registers()
                .iter()
                .any(|it| it.register().full_register() == register && writes(it.access())),
            Self::Slot(..) => Self::of(instruction, 0) == Some(self) && writes(info.op0_access()),
        }
    }
}

/// The constant that `instruction` leaves in its destination, as an `int`.
fn constant(instruction: &Instruction) -> Option<i32> {
    let immediate = instruction.try_immediate(1).ok().map(|value| value as i32);
    match instruction.mnemonic() {
        Mnemonic::Mov => immediate,
        Mnemonic::Or => immediate.filter(|&value| value == -1),
        Mnemonic::Xor if Home::of(instruction, 0) == Home::of(instruction, 1) => Some(0),
        _ => None,
    }
}

impl Trace {
    /// The instruction that made the `result`, if that is known, of a call that ended with `blocks`.
    /// Those come with their depths on the stack, the last first. Gives a position in them, and an address.
    pub fn origin_of_result(
        &self,
        result: Option<i64>,
        blocks: impl Iterator<Item = (View, Run, usize)>,
    ) -> Option<(usize, u64)> {
        // A conditional move makes two of these, each with the depth of the call that it belongs to.
        let mut homes = vec![(Home::Register(Register::RAX), usize::MAX)];
        let (mut factory, mut nearest) = (InstructionInfoFactory::new(), None);
        for (position, (view, run, depth)) in blocks.enumerate() {
            for (instruction, _) in self.instructions(view, &run).iter().rev() {
                let here = Some((position, instruction.ip()));
                for (home, owner) in std::mem::take(&mut homes) {
                    let is_callee = home.is_preserved() && depth > owner;
                    if is_callee || !home.is_written_by(instruction, &mut factory) {
                        homes.push((home, if is_callee { owner } else { depth }));
                        continue;
                    }
                    let source = Home::of(instruction, 1).map(|source| (source, depth));
                    let is_conditional =
                        instruction.condition_code() != iced_x86::ConditionCode::None;
                    match (constant(instruction), instruction.mnemonic()) {
                        (Some(value), _)
                            if result.map_or(value < 0, |result| result as i32 == value) =>
                        {
                            return here;
                        }
                        (Some(_), _) => {}
                        (_, Mnemonic::Cdqe) => homes.push((home, depth)),
                        (_, Mnemonic::Mov | Mnemonic::Movsxd) if source.is_some() => {
                            homes.extend(source)
                        }
                        _ if is_conditional && source.is_some() => {
                            homes.extend(source.into_iter().chain([(home, depth)]))
                        }
                        _ => nearest = nearest.or(here),
                    }
                }
                homes.truncate(16);
                if homes.is_empty() {
                    return nearest;
                }
            }
        }
        nearest
    }
}
