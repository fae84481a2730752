// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a walk shows its visitor.

use std::fmt;

use hypertrace_x86::Instructions;
use iced_x86::{Formatter, IntelFormatter};

use crate::code::{Function, Location, View};
use crate::flow::MAX_BLOCK;
use crate::{Snapshot, Thread, Trace};

/// Something that happened on one thread.
///
/// For each thread, every `Enter` is matched by a later `Leave`, whatever the selection.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'t> {
    /// The last frame of the stack is new.
    Enter(Entry),
    /// The last frame of the stack is about to go.
    Leave {
        /// The time from the call to its return, if the walk showed both, with no loss between.
        duration: Option<u64>,
    },
    /// Instructions ran in the last frame of the stack.
    Run(Run),
    /// This many nanoseconds passed with the present stack, up to the context's time.
    Elapsed(u64, State),
    /// A part of the flow is unknown.
    Gap(Gap),
    /// A PTWRITE instruction ran.
    Ptwrite {
        /// Its address, unless it was in a gap.
        address: Option<u64>,
        /// The value that it wrote.
        payload: u64,
    },
    /// A snapshot begins. All stacks are empty, and the time may go back.
    Snapshot(&'t Snapshot),
}

/// How a frame came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Entry {
    /// A call.
    Call,
    /// A jump to the start of another function.
    TailCall,
    /// A system call, an interrupt, an exception or a signal.
    Interrupt,
    /// It was there already: its call came before the trace, the selection or a gap, or on a
    /// stack that is being resumed. All other entries count as calls.
    Ongoing,
}

/// What a thread was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Running, be it in code that was not traced.
    OnCpu,
    /// Sleeping, or waiting for a CPU.
    Descheduled,
    /// Kept from running until the recorder had emptied the buffer.
    Held,
}

/// Instructions that ran one after the other.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Run {
    /// How many.
    pub instructions: u32,
    /// The address of the first. Only set with [`Options::blocks`](crate::Options::blocks).
    pub address: u64,
    /// The size of them all in bytes. Likewise.
    pub size: u8,
    pub(crate) bits: u8,
}

/// Why a part of the flow is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Cause {
    /// The processor made packets faster than it could write them.
    Overflow,
    /// The trace buffer was full.
    LostData,
    /// The thread ran on a CPU that was not traced.
    UntracedCpu,
    /// An `exec` raised the thread's privileges, which ended its tracing.
    Unfollowed,
    /// The processor ended the trace with an error.
    TraceError,
    /// The code that ran is not available.
    MissingCode,
    /// The packets do not fit the code, which may have been modified.
    Mismatch,
    /// The data is not a valid packet.
    BadPacket,
    /// The data comes before the first PSB packet.
    NoSync,
    /// A virtual machine ran, whose code is not the host's.
    VirtualMachine,
    /// An erratum of the processor leaves open which branch left the traced range.
    Erratum,
    /// The thread ran on a CPU whose ring has overwritten that time.
    Overwritten,
    /// The code changed at about this time, and the trace does not say whether before or after.
    UncertainCode,
    /// A loop or a recursion has no conditional branch, so its laps leave no trace.
    UncountedLoop,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Overflow => "overflow",
            Self::LostData => "lost data",
            Self::UntracedCpu => "untraced CPU",
            Self::Unfollowed => "privileged exec",
            Self::TraceError => "processor error",
            Self::MissingCode => "missing code",
            Self::Mismatch => "code mismatch",
            Self::BadPacket => "bad packet",
            Self::NoSync => "no sync point",
            Self::VirtualMachine => "virtual machine",
            Self::Erratum => "erratum",
            Self::Overwritten => "overwritten",
            Self::UncertainCode => "uncertain code",
            Self::UncountedLoop => "uncounted loop",
        })
    }
}

/// A part of the flow that is unknown. It begins at the context's time.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gap {
    /// Why.
    pub cause: Cause,
    /// Where the flow was lost.
    pub address: Option<u64>,
    /// How much trace data was lost or skipped.
    pub bytes: Option<u64>,
    /// The time until the flow was found again.
    pub duration: Option<u64>,
}

/// A function's activation.
#[derive(Clone, Copy)]
pub struct Frame<'t> {
    /// The function.
    pub function: &'t Function,
    pub(super) entry: Entry,
    /// Where its return leads, or zero if unknown.
    pub(super) return_address: u64,
    /// The same for its last call of one of its own labels.
    pub(super) local_return: u64,
    pub(super) called: u64,
    /// How many losses its thread had met before.
    pub(super) losses: u32,
}

/// Where and when an event happens.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Context<'a, 't> {
    /// The thread.
    pub thread: &'t Thread,
    /// The CPU, unless the recording has a buffer for each thread.
    pub cpu: Option<u32>,
    /// The time, if the trace has it. For one thread in one snapshot, it never goes back.
    pub time: Option<u64>,
    /// The thread's calls, the outermost first.
    pub stack: &'a [Frame<'t>],
    /// The state of the code, as a key for caches.
    pub view: View,
    pub(super) trace: &'t Trace,
}

impl<'t> Context<'_, 't> {
    /// Names an address.
    pub fn locate(&self, address: u64) -> Location<'t> {
        self.trace.locate(self.view, address)
    }

    /// The instructions of a block, with the text of those that are too new for the formatter.
    pub(super) fn instructions(&self, run: &Run) -> Vec<(iced_x86::Instruction, Option<String>)> {
        let mut buffer = [0; MAX_BLOCK];
        let buffer = &mut buffer[..run.size.into()];
        match self.trace.code.read(self.view, run.address, buffer) {
            [] => Vec::new(),
            code => {
                let mut decoder = Instructions::new(code, run.address, run.bits);
                std::iter::from_fn(|| Some((decoder.next()?, decoder.text()))).collect()
            }
        }
    }

    /// The address of each instruction of a block, and its text in Intel syntax.
    pub fn disassemble(&self, run: &Run) -> Vec<(u64, String)> {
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
                } = self.locate(target)
                && callee.offset() == offset
            {
                text = format!("{text} <{}>", callee.name());
            }
            (instruction.ip(), text)
        };
        self.instructions(run).into_iter().map(describe).collect()
    }
}
