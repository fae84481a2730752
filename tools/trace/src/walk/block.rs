// SPDX-License-Identifier: MIT OR Apache-2.0

//! The instructions of a block that ran.

use hypertrace_x86::Instructions;
use iced_x86::{FlowControl, Formatter, IntelFormatter};

use super::event::Run;
use crate::Trace;
use crate::code::{Location, View};
use crate::flow::MAX_BLOCK;

/// What the last instruction of a block does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It is no branch, so the flow goes on after it.
    Straight,
    /// A conditional branch to this address.
    Conditional(u64),
    /// A jump, to this address if it is direct.
    Jump(Option<u64>),
    /// A call, likewise.
    Call(Option<u64>),
    /// A return.
    Return,
    /// A system call, a software interrupt, or a return from one.
    Far,
}

impl Run {
    /// The address after its last instruction.
    pub fn end(&self) -> u64 {
        self.address.wrapping_add(self.size.into())
    }

    /// The operand size of its code: 16, 32 or 64.
    pub fn bits(&self) -> u8 {
        self.bits
    }
}

impl Trace {
    /// The instructions of a block, with the text of those that are too new for the formatter.
    pub(super) fn instructions(
        &self,
        view: View,
        run: &Run,
    ) -> Vec<(iced_x86::Instruction, Option<String>)> {
        let mut buffer = [0; MAX_BLOCK];
        match self
            .code
            .read(view, run.address, &mut buffer[..run.size.into()])
        {
            [] => Vec::new(),
            code => {
                let mut decoder = Instructions::new(code, run.address, run.bits);
                std::iter::from_fn(|| Some((decoder.next()?, decoder.text()))).collect()
            }
        }
    }

    /// The address of the last instruction of a block, and what that does.
    pub fn exit(&self, view: View, run: &Run) -> Option<(u64, Exit)> {
        let (last, _) = self.instructions(view, run).pop()?;
        let target = Some(last.near_branch_target()).filter(|&target| target != 0);
        let exit = match last.flow_control() {
            FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend => {
                Exit::Straight
            }
            FlowControl::ConditionalBranch => Exit::Conditional(last.near_branch_target()),
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => Exit::Jump(target),
            _ if last.is_call_near() || last.is_call_near_indirect() => Exit::Call(target),
            _ if last.mnemonic() == iced_x86::Mnemonic::Ret => Exit::Return,
            _ => Exit::Far,
        };
        Some((last.ip(), exit))
    }

    /// The text of the instruction at `address`, in code like that of `near`.
    pub fn instruction_at(&self, view: View, address: u64, near: &Run) -> Option<String> {
        const LONGEST: u8 = 15;
        let run = Run {
            address,
            size: LONGEST,
            ..*near
        };
        Some(self.disassemble(view, &run).into_iter().next()?.1)
    }

    /// Fills as much of `buffer` as the recording has code for, and returns that part.
    pub fn read_code<'b>(&self, view: View, address: u64, buffer: &'b mut [u8]) -> &'b [u8] {
        self.code.read(view, address, buffer)
    }

    /// The address of each instruction of a block, and its text in Intel syntax.
    pub fn disassemble(&self, view: View, run: &Run) -> Vec<(u64, String)> {
        let mut formatter = IntelFormatter::new();
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_show_branch_size(false);
        options.set_space_after_operand_separator(true);
        let describe = |(instruction, text): (iced_x86::Instruction, Option<String>)| {
            if let Some(text) = text {
                return (instruction.ip(), text);
            }
            let mut text = String::new();
            formatter.format(&instruction, &mut text);
            if let target @ 1.. = instruction.near_branch_target()
                && let Location {
                    function: Some(callee),
                    offset,
                    ..
                } = self.locate(view, target)
                && callee.offset() == offset
            {
                text = format!("{text} <{}>", callee.name());
            }
            (instruction.ip(), text)
        };
        self.instructions(view, run)
            .into_iter()
            .map(describe)
            .collect()
    }
}
