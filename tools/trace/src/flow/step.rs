// SPDX-License-Identifier: MIT OR Apache-2.0

//! Steps: the flow through one segment, in a form that needs no knowledge of any other.

use super::block::{Block, End};
use super::segment::Segment;
use crate::code::{Nesting, Role, Span, View, is_kernel};
use crate::recording::Stream;
use crate::{Cause, Options, Trace};

const UNKNOWN_SCOPE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Branch {
    /// Also a conditional branch, or straight code that runs into another function.
    Jump,
    /// A jump to another function, through a register or memory.
    IndirectJump,
    Call,
    Return,
    /// The `ret` of a retpoline, which stands for an indirect branch.
    Dispatch,
    /// A system call or a software interrupt.
    FarCall,
    FarReturn,
    /// An interrupt, a fault, or the end of tracing.
    Async,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Time(u64),
    /// The thread that the side-band records place here at this time, and its address space.
    Thread {
        thread: u32,
        space: u32,
    },
    View(View),
    /// Instructions of one function. `size` is zero if they are not a single block.
    Run {
        address: u64,
        size: u8,
        bits: u8,
        instructions: u32,
    },
    /// After `before` more instructions, a branch that kept the one at `next` from running, unless
    /// it is a jump within its function.
    Transfer {
        before: u8,
        branch: Branch,
        next: u64,
        to: u64,
        function: u32,
        is_entry: bool,
    },
    /// After `before` more instructions, the flow is in these inlined functions.
    Nest {
        before: u32,
        nesting: Nesting,
    },
    /// The last branch led to a function that switches stacks, so no stride may include it.
    Fence,
    /// The flow is at `to`: it `arrived` by a branch that was not seen, or was on its way.
    Start {
        arrived: bool,
        to: u64,
        function: u32,
        is_entry: bool,
    },
    /// A branch left the trace. `next` is the instruction that it kept from running.
    Stop {
        branch: Branch,
        next: u64,
    },
    /// Zero stands for an unknown address or size.
    Gap {
        cause: Cause,
        address: u64,
        bytes: u64,
    },
    /// The flow is at this address, in a loop that has gone round an unknown number of times.
    Uncounted(u64),
    Ptwrite {
        address: u64,
        payload: u64,
    },
}

// Steps are most of the memory that passes between cores.
const _: () = assert!(size_of::<Step>() == 24);

/// Writes the steps of one segment, and keeps track of whose code it runs through.
pub(super) struct Writer<'t> {
    pub trace: &'t Trace,
    stream: &'t Stream,
    pub steps: Vec<Step>,
    /// Whether each block gets a step of its own.
    pub blocks: bool,
    /// Whether inlined functions are wanted.
    pub inline: bool,
    /// The innermost inlined function that the stack is known to have.
    pub scope: u32,
    /// Instructions that no step counts yet.
    pub instructions: u64,
    time: u64,
    /// How far `time` may be behind.
    lag: u64,
    /// Without MTC packets, the latest that anything in the segment can have happened.
    horizon: Option<u64>,
    /// The time at which the view may next change.
    next_view: u64,
    thread: Option<u32>,
    space: u32,
    pub view: View,
}

impl<'t> Writer<'t> {
    pub fn new(trace: &'t Trace, stream: &'t Stream, segment: &Segment, options: &Options) -> Self {
        let (view, lag) = (View::default(), trace.timing.mtc_period());
        let horizon = (!trace.timing.has_mtc || lag == 0).then(|| {
            let stamp = segment.end_time(trace.timing).or(stream.collected);
            trace
                .tasks
                .horizon(stream, segment.time(trace.timing), stamp)
        });
        Self {
            trace,
            stream,
            steps: Vec::new(),
            blocks: options.blocks,
            scope: 0,
            inline: options.inline,
            instructions: 0,
            time: 0,
            lag,
            horizon,
            next_view: 0,
            space: 0,
            thread: None,
            view,
        }
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        while self.instructions > 0 {
            let instructions = u32::try_from(self.instructions).unwrap_or(u32::MAX);
            self.instructions -= u64::from(instructions);
            self.steps.push(Step::Run {
                address: 0,
                size: 0,
                bits: 0,
                instructions,
            });
        }
    }

    #[inline(always)]
    pub fn push(&mut self, step: Step) {
        self.flush();
        self.steps.push(step);
    }

    #[inline(always)]
    pub fn enter(&mut self, block: &Block) {
        if block.nesting.scope != self.scope {
            self.nest(block.nesting);
        }
    }

    #[inline(always)]
    pub fn nest(&mut self, nesting: Nesting) {
        if self.instructions > u32::MAX.into() {
            self.flush();
        }
        let before = std::mem::take(&mut self.instructions) as u32;
        self.scope = nesting.scope;
        self.steps.push(Step::Nest { before, nesting });
    }

    /// After a branch to another frame, only the stack knows what is inlined there.
    #[inline(always)]
    fn forget_scope(&mut self) {
        self.scope = if self.inline { UNKNOWN_SCOPE } else { 0 };
    }

    #[inline(always)]
    pub fn run(&mut self, block: &Block) {
        self.enter(block);
        if !self.blocks {
            self.instructions += u64::from(block.instructions);
        } else if block.instructions > 0 {
            let Block {
                address,
                size,
                bits,
                instructions,
                ..
            } = *block;
            self.steps.push(Step::Run {
                address,
                size,
                bits,
                instructions: instructions.into(),
            });
        }
    }

    /// Moves the time on. An estimate that overshot is not taken back.
    #[inline]
    pub fn time(&mut self, time: u64) {
        if time > self.time {
            self.time = time;
            self.push(Step::Time(time));
            if time >= self.next_view {
                self.update_view();
            }
        }
    }

    /// The time within which the flow is now.
    fn span(&self) -> Span {
        let to = match self.time {
            0 => u64::MAX,
            time => self
                .horizon
                .unwrap_or(time.saturating_add(self.lag))
                .max(time),
        };
        Span {
            from: self.time,
            to,
        }
    }

    #[cold]
    fn update_view(&mut self) {
        let (view, room) = self.trace.code.view(self.space, self.span());
        self.next_view = self.time.saturating_add(room);
        if std::mem::replace(&mut self.view, view) != view {
            self.push(Step::View(view));
        }
    }

    /// Finds the thread and the address space for a flow that appears at `address`.
    pub fn arrive(&mut self, address: u64) {
        let (tasks, code) = (&self.trace.tasks, &self.trace.code);
        // Without ASLR, the old program has code at the new one's entry point too.
        if let Some(thread) = self.thread
            && let [(_, old), (exec, new), ..] = *tasks.spaces_from(thread, self.time)
            && old == self.space
            && (self.time..=self.span().to).contains(&exec)
            && self.time != 0
            && code.is_entry_point(new, address)
        {
            self.time(exec);
        }
        let time = self.time;
        let space_of = |thread| tasks.space(code, thread, time, address);
        let has_code = |thread| code.is_mapped(space_of(thread), address);
        let thread = tasks.arriving(self.stream, time, self.lag, has_code);
        let space = space_of(thread);
        if (self.thread, self.space) != (Some(thread), space) {
            (self.thread, self.space) = (Some(thread), space);
            self.push(Step::Thread { thread, space });
            self.update_view();
            // The segment before may have left another.
            self.push(Step::View(self.view));
        }
    }

    /// Prepares for a branch whose target came from a packet.
    #[inline(always)]
    pub fn approach(&mut self, from: u64, to: u64) {
        if is_kernel(from) && !is_kernel(to) {
            self.arrive(to);
        }
    }

    pub fn start(&mut self, arrived: bool, to: &Block) {
        self.forget_scope();
        self.push(Step::Start {
            arrived,
            to: to.address,
            function: to.function,
            is_entry: to.is_entry,
        });
    }

    /// Notes that the last instruction of `from` led to `to`.
    #[inline(always)]
    pub fn transfer(&mut self, branch: Branch, from: &Block, to: &Block) {
        let branch = match branch {
            Branch::Call if from.is_disguised => Branch::Jump,
            Branch::Return if from.is_disguised => Branch::Dispatch,
            branch => branch,
        };
        if branch != Branch::Jump || from.function != to.function {
            let branch = match from.end {
                End::Indirect(Branch::Jump) => Branch::IndirectJump,
                _ => branch,
            };
            self.transfer_at(branch, from.next(), to);
        }
    }

    #[inline(always)]
    pub fn transfer_at(&mut self, branch: Branch, next: u64, to: &Block) {
        let (mut function, mut is_entry) = (to.function, to.is_entry);
        let code = &self.trace.code;
        if !is_entry
            && !matches!(branch, Branch::Return | Branch::FarReturn)
            && code.function(function).role == Role::Rest
        {
            (function, is_entry) = (code.discover(self.view, to.address, function), true);
        }
        if self.instructions > u8::MAX.into() {
            self.flush();
        }
        self.steps.push(Step::Transfer {
            before: std::mem::take(&mut self.instructions) as u8,
            branch,
            next,
            to: to.address,
            function,
            is_entry,
        });
        self.forget_scope();
        if to.is_switch {
            self.steps.push(Step::Fence);
        }
    }
}
