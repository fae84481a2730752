// SPDX-License-Identifier: MIT OR Apache-2.0

//! Rebuilds a thread's call stack from its branches.
//!
//! A trace has no stack pointer, so everything rests on addresses. A return goes to the nearest
//! frame that expects it. What is left over is read by where it lands: at the start of a function
//! it begins a call, and inside a function that is on the stack it unwinds to that.

use std::{io, mem};

use super::Visit;
use super::event::{Entry, Event, Frame};
use super::inlined::Unframed;
use super::thread::Out;
use crate::code::{Function, Role, is_kernel};
use crate::flow::{Branch, LONGEST_STRIDE};

/// Deeper calls replace the last frame. An 8 MiB stack holds fewer.
pub(super) const MAX_DEPTH: usize = 1 << 19;
/// How many frames an unwinding may cross.
const MAX_SEARCH: usize = 1 << 14;

/// A chain of more indirect jumps than this is an interpreter's dispatch, not wrappers.
const MOST_DISPATCHES: u8 = 2;

/// Where the flow lands.
#[derive(Clone, Copy)]
pub(super) struct Target<'t> {
    pub address: u64,
    pub function: &'t Function,
    pub is_entry: bool,
}

#[derive(Clone, Default)]
pub(super) struct Stack<'t> {
    pub frames: Vec<Frame<'t>>,
    /// The goroutine that it is, if that is known.
    pub coroutine: Option<u64>,
    /// The branch that left the trace, and the instruction that did not run.
    pub left: Option<(Branch, u64)>,
    pub losses: u32,
}

impl<'t> Stack<'t> {
    #[inline(always)]
    pub fn frame(
        &self,
        out: &Out<'_, '_, 't, impl Visit<'t>>,
        function: &'t Function,
        entry: Entry,
    ) -> Frame<'t> {
        Frame {
            function,
            index: function.index,
            role: function.role,
            entry,
            dispatches: 0,
            scope: 0,
            level: 0,
            return_address: 0,
            local_return: 0,
            called: out.status.time,
            clock: out.status.clock,
            serial: out.status.serial,
            losses: self.losses,
        }
    }

    #[inline(always)]
    pub fn enter(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        frame: Frame<'t>,
    ) -> io::Result<()> {
        if self.frames.len() >= MAX_DEPTH {
            self.unwind(out, MAX_DEPTH - 1, false)?;
        }
        self.frames.push(frame);
        out.event(&self.frames, Event::Enter(frame.entry))
    }

    #[inline(never)]
    pub fn push(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        function: &'t Function,
        entry: Entry,
        return_address: u64,
    ) -> io::Result<()> {
        self.enter(
            out,
            Frame {
                return_address,
                ..self.frame(out, function, entry)
            },
        )
    }

    #[inline(always)]
    pub fn leave(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        ended: bool,
    ) -> io::Result<()> {
        let frame = &self.frames[self.frames.len() - 1];
        let timed = ended
            && frame.entry != Entry::Ongoing
            && frame.losses == self.losses
            && frame.called != 0;
        let duration = timed.then(|| out.status.time.saturating_sub(frame.called));
        out.event(&self.frames, Event::Leave { duration })?;
        self.frames.pop();
        Ok(())
    }

    /// Leaves all but `depth` frames. `ended` tells that their calls ended at this moment.
    #[inline(never)]
    pub fn unwind(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        depth: usize,
        ended: bool,
    ) -> io::Result<()> {
        while self.frames.len() > depth {
            self.leave(out, ended)?;
        }
        Ok(())
    }

    /// The depth of the innermost frame that satisfies `wanted`, and is not inlined.
    #[inline]
    pub fn find(&self, wanted: impl Fn(&Frame) -> bool) -> Option<usize> {
        let skipped = self.frames.len().saturating_sub(MAX_SEARCH);
        Some(
            skipped
                + self.frames[skipped..]
                    .iter()
                    .rposition(|frame| frame.scope == 0 && wanted(frame))?,
        )
    }

    /// The last frame that is not inlined.
    #[inline]
    pub fn top(&mut self) -> Option<&mut Frame<'t>> {
        self.frames.iter_mut().rfind(|frame| frame.scope == 0)
    }

    /// The depth after the frame at `depth` and the functions that are inlined in it.
    pub fn above(&self, depth: usize) -> usize {
        depth
            + 1
            + self.frames[depth + 1..]
                .iter()
                .take_while(|frame| frame.scope != 0)
                .count()
    }

    /// Whether a stride whose calls return to `function` would leave the stack as it is.
    pub fn can_skip(&mut self, function: Option<&Function>) -> bool {
        // Each step may add all the inlined functions that a compiler would nest.
        self.frames.len() + 64 * LONGEST_STRIDE < MAX_DEPTH
            && self
                .top()
                .is_some_and(|top| function.is_none_or(|it| Self::is_in(top, it)))
    }

    /// The depth at which the last frame's chain of tail calls begins.
    pub fn chain(&self) -> usize {
        self.find(|frame| frame.entry != Entry::TailCall)
            .unwrap_or(0)
    }

    #[inline]
    pub fn is_in(frame: &Frame, function: &Function) -> bool {
        let unbounded = || {
            matches!(frame.role, Role::Unbounded)
                && std::ptr::eq(frame.function.module(), function.module())
        };
        frame.index == function.index || function.role == Role::Rest && unbounded()
    }

    /// Makes `function` the last frame, when it is not being called.
    pub fn land(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        function: &'t Function,
        ended: bool,
    ) -> io::Result<()> {
        match self.find(|frame| Self::is_in(frame, function)) {
            Some(depth) => self.unwind(out, self.above(depth), ended),
            None => self.push(out, function, Entry::Ongoing, 0),
        }
    }

    /// Returns from the frame that expects `to`, if there is one.
    pub fn return_to(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        to: Target<'t>,
        ended: bool,
    ) -> io::Result<bool> {
        let Some(depth) = self.find(|frame| frame.return_address == to.address) else {
            return Ok(false);
        };
        self.unwind(out, depth, ended)?;
        self.land(out, to.function, ended).map(|()| true)
    }

    /// Follows a branch. Plain calls and returns are nearly all of them.
    #[inline(always)]
    pub fn transfer(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        branch: Branch,
        [next, address]: [u64; 2],
        function: u32,
        is_entry: bool,
    ) -> io::Result<()> {
        out.status.serial = out.status.serial.wrapping_add(1);
        if let (Branch::Return, [callers @ .., top]) = (branch, &self.frames[..])
            && (top.return_address, top.role) == (address, Role::Plain)
            && callers
                .iter()
                .rfind(|frame| frame.scope == 0)
                .is_some_and(|caller| caller.index == function)
        {
            out.unframed = Unframed::default();
            return self.leave(out, true);
        }
        self.frame_inlined(out)?;
        let function = out.trace.code.function(function);
        if branch == Branch::Call && is_entry && !function.role.is_switch() {
            return self.enter(
                out,
                Frame {
                    return_address: next,
                    ..self.frame(out, function, Entry::Call)
                },
            );
        }
        let to = Target {
            address,
            function,
            is_entry,
        };
        self.transfer_slowly(out, branch, next, to)?;
        match function.role {
            Role::Yield if is_entry => self.yield_goroutine(out, function),
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn transfer_slowly(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        branch: Branch,
        next: u64,
        to: Target<'t>,
    ) -> io::Result<()> {
        let top = self.top().copied();
        match (branch, top) {
            (Branch::Return | Branch::IndirectJump | Branch::Dispatch, Some(top))
                if matches!(top.role, Role::Swap | Role::Restore | Role::Resume)
                    && top.index != to.function.index =>
            {
                self.switch(out, top, to)
            }
            (Branch::Call, _) => match self.top() {
                // Retpolines and the filling of the return predictor call labels.
                Some(top) if !to.is_entry && top.index == to.function.index => {
                    top.local_return = next;
                    Ok(())
                }
                _ => self.push(out, to.function, Entry::Call, next),
            },
            (Branch::Return, _) if self.return_to(out, to, true)? => Ok(()),
            (Branch::Return, _) => self.stray_return(out, to),
            (Branch::Jump | Branch::IndirectJump, _) => {
                self.jump(out, to, branch == Branch::IndirectJump)
            }
            // A retpoline that is inlined has called one of its own labels first.
            (Branch::Dispatch, _) => match self.top().map(|top| mem::take(&mut top.local_return)) {
                Some(next @ 1..) if to.is_entry => self.push(out, to.function, Entry::Call, next),
                _ => self.jump(out, to, false),
            },
            (Branch::FarCall | Branch::Async, _) if is_kernel(next) && !is_kernel(to.address) => {
                self.far_return(out, next, to)
            }
            (Branch::FarCall | Branch::Async, _) => {
                self.push(out, to.function, Entry::Interrupt, next)
            }
            (Branch::FarReturn, _) => self.far_return(out, next, to),
        }
    }

    fn jump(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        to: Target<'t>,
        is_indirect: bool,
    ) -> io::Result<()> {
        let Some(&mut top) = self.top() else {
            return self.push(
                out,
                to.function,
                if to.is_entry {
                    Entry::Call
                } else {
                    Entry::Ongoing
                },
                0,
            );
        };
        if to.function.role == Role::ReturnThunk {
            return Ok(());
        }
        if !to.is_entry {
            // A `longjmp`, a caught exception, or a coroutine library.
            return match self.find(|frame| Self::is_in(frame, to.function)) {
                Some(depth) => self.unwind(out, self.above(depth), true),
                None if self.resume_expecting(out, to)? => Ok(()),
                None => self.replace(out, to.function, Entry::Ongoing),
            };
        }
        // Neither functions that jump to one another in a loop nor an interpreter's handlers pile up.
        let chain = self.chain();
        let dispatches = match is_indirect && top.role != Role::Stub {
            true => self.frames[chain..]
                .iter()
                .map(|it| it.dispatches)
                .max()
                .unwrap_or(0)
                .saturating_add(1),
            false => 0,
        };
        let is_over = |frame: &Frame| {
            frame.index == to.function.index || dispatches > MOST_DISPATCHES && frame.dispatches > 0
        };
        let called = |entry| {
            if entry == Entry::Ongoing {
                Entry::Call
            } else {
                entry
            }
        };
        let new = Frame {
            dispatches,
            ..self.frame(out, to.function, Entry::TailCall)
        };
        match self.frames[chain..].iter().position(is_over) {
            Some(position) => {
                let old = self.frames[chain + position];
                self.unwind(out, chain + position, true)?;
                let dispatches = if old.entry == Entry::TailCall {
                    dispatches
                } else {
                    0
                };
                self.enter(
                    out,
                    Frame {
                        return_address: old.return_address,
                        dispatches,
                        ..new
                    },
                )?;
                // The chain still begins where it did.
                self.frames[chain + position].entry = called(old.entry);
                Ok(())
            }
            None if top.role == Role::Stub => self.replace(out, to.function, called(top.entry)),
            None => self.enter(out, new),
        }
    }

    /// Lets `function` take the place of the last frame.
    fn replace(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        function: &'t Function,
        entry: Entry,
    ) -> io::Result<()> {
        let return_address = self.top().map_or(0, |top| top.return_address);
        self.unwind(out, self.find(|_| true).unwrap_or(0), true)?;
        self.push(out, function, entry, return_address)
    }

    /// Handles a return that no frame expects.
    #[cold]
    fn stray_return(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        to: Target<'t>,
    ) -> io::Result<()> {
        if let Some(top) = self.top().filter(|top| top.local_return != 0) {
            let is_retpoline = mem::take(&mut top.local_return) != to.address;
            return if is_retpoline && !Self::is_in(top, to.function) {
                self.jump(out, to, false)
            } else {
                Ok(())
            };
        }
        if self.resume_expecting(out, to)? {
            return Ok(());
        }
        let chain = self.chain();
        match self.frames.get(chain).copied() {
            // A probe has put itself in place of the return address.
            Some(probed) if to.function.role == Role::ReturnHook => {
                self.unwind(out, chain, true)?;
                self.push(out, to.function, Entry::Interrupt, probed.return_address)
            }
            // A signal handler returns to the code that asks the kernel to resume.
            Some(handler) if handler.entry == Entry::Interrupt && !is_kernel(to.address) => {
                self.unwind(out, chain + 1, true)?;
                self.replace(out, to.function, Entry::Interrupt)
            }
            Some(Frame {
                return_address: 1..,
                ..
            }) if to.is_entry => {
                self.suspend(out, None, to.address)?;
                self.push(out, to.function, Entry::Call, 0)
            }
            _ => {
                self.unwind(out, chain, true)?;
                self.land(out, to.function, true)
            }
        }
    }
}
