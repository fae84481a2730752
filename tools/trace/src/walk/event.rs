// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a walk shows its visitor.

use std::fmt;

use crate::code::{Function, Location, Role, SourceLine, View};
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
    /// The flow reached the first instruction of the inlined function with this index, which has no
    /// frame. Only a fold that [sums](crate::Fold::SUMS) gets these.
    Unframed(usize),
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
    /// stack that is being resumed, or it is inlined and the flow is back in it. All other entries
    /// count as calls.
    Ongoing,
    /// The flow reached the first instruction of an inlined function.
    Inlined,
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

impl Run {
    /// Instructions that need not be one block.
    #[inline(always)]
    pub(super) fn counted(instructions: u32) -> Self {
        Self {
            instructions,
            address: 0,
            size: 0,
            bits: 0,
        }
    }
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
    /// Copies of the function's, which save a miss of the cache.
    pub(super) index: u32,
    pub(super) role: Role,
    pub(super) entry: Entry,
    /// How many indirect jumps its chain of tail calls has had, if it came by one.
    pub(super) dispatches: u8,
    /// Which copy of an inlined function it is, or zero.
    pub(super) scope: u32,
    /// How many other inlined functions that is in.
    pub(super) level: u8,
    /// Where its return leads, or zero if unknown.
    pub(super) return_address: u64,
    /// The same for its last call of one of its own labels.
    pub(super) local_return: u64,
    /// When it was called, or zero if unknown.
    pub(super) called: u64,
    /// Its thread's time on the CPU until then.
    pub(super) clock: u64,
    /// Tells it from other calls at the same time.
    pub(super) serial: u32,
    /// How many losses its thread had met before.
    pub(super) losses: u32,
}

impl Frame<'_> {
    /// The [index](Function::index) of its function.
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.index as usize
    }

    /// How it came to be.
    pub fn entry(&self) -> Entry {
        self.entry
    }

    /// Where its caller goes on, if that is known.
    pub fn return_address(&self) -> Option<u64> {
        Some(self.return_address).filter(|&address| address != 0)
    }

    /// How often its thread had lost trace before it began.
    pub fn losses(&self) -> u32 {
        self.losses
    }

    /// When it was called, if that is known.
    pub fn called(&self) -> Option<u64> {
        Some(self.called).filter(|&time| time != 0 && self.entry != Entry::Ongoing)
    }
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
    /// The indices of the inlined functions that the flow is in and that have no frame, each once
    /// and the innermost last. Only a fold that [sums](crate::Fold::SUMS) gets any.
    pub unframed: &'t [u32],
    /// The state of the code, as a key for caches.
    pub view: View,
    /// Whether the thread has left the traced code by a system call or an interrupt.
    pub in_untraced_kernel: bool,
    pub(super) trace: &'t Trace,
    /// The thread's time on the CPU so far.
    pub(super) clock: u64,
}

impl<'t> Context<'_, 't> {
    /// Names an address.
    pub fn locate(&self, address: u64) -> Location<'t> {
        self.trace.locate(self.view, address)
    }

    /// The function with this [index](Function::index), which counts as shown from now on.
    pub fn function(&self, index: usize) -> &'t Function {
        let function = self.trace.code.function(index as u32);
        function.note_shown();
        function
    }

    /// The same with only the first `depth` frames.
    pub fn cut_to(&self, depth: usize) -> Self {
        Self {
            stack: &self.stack[..depth.min(self.stack.len())],
            ..*self
        }
    }

    /// How long the call of the last frame has been running on a CPU.
    pub fn on_cpu(&self) -> u64 {
        self.stack
            .last()
            .map_or(0, |frame| self.clock.wrapping_sub(frame.clock))
    }

    /// For an inlined function, the line that calls it and the line of its first instruction.
    pub fn inlined_lines(&self, frame: &Frame) -> [Option<&'t SourceLine>; 2] {
        let scope = self.trace.code.scope(frame.scope);
        scope.map_or([None; 2], |scope| {
            [scope.call.as_ref(), scope.first.as_ref()]
        })
    }

    /// The address of each instruction of a block, and its text in Intel syntax.
    pub fn disassemble(&self, run: &Run) -> Vec<(u64, String)> {
        self.trace.disassemble(self.view, run)
    }
}
