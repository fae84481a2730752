// SPDX-License-Identifier: MIT OR Apache-2.0

//! Rebuilds a thread's call stack from its branches.
//!
//! A trace has no stack pointer, so everything rests on addresses. A return goes to the nearest
//! frame that expects it. What is left over is read by where it lands: at the start of a function
//! it begins a call, and inside a function that is on the stack it unwinds to that.

use std::collections::VecDeque;
use std::{io, mem};

use super::event::{Entry, Event, Frame};
use crate::code::{Function, Role, is_kernel};
use crate::flow::Branch;

/// Deeper calls replace the last frame. An 8 MiB stack holds fewer.
const MAX_DEPTH: usize = 1 << 19;
/// How many frames an unwinding may cross.
const MAX_SEARCH: usize = 1 << 14;
/// How many frames of suspended stacks are remembered.
const MAX_PARKED: usize = 1 << 14;
/// How deep in a suspended stack its resumption may show.
const PARKED_SEARCH: usize = 4;

/// Receives each change, with the stack that includes the frame in question.
pub(super) trait Observer<'t> {
    fn time(&self) -> u64;
    fn event(&mut self, stack: &[Frame<'t>], event: Event<'t>) -> io::Result<()>;
}

/// Where the flow lands.
#[derive(Clone, Copy)]
pub(super) struct Target<'t> {
    pub address: u64,
    pub function: &'t Function,
    pub is_entry: bool,
}

#[derive(Default)]
pub(super) struct Stack<'t> {
    pub frames: Vec<Frame<'t>>,
    /// The stacks of coroutines that are not running, the latest first.
    parked: VecDeque<Vec<Frame<'t>>>,
    parked_frames: usize,
    /// The branch that left the trace, and the instruction that did not run.
    left: Option<(Branch, u64)>,
    losses: u32,
}

/// Whether the flow goes on at `address` after being interrupted at `at`. A system call may be
/// restarted, and the kernel may step over an instruction.
fn resumes(at: u64, address: u64) -> bool {
    at != 0 && address.wrapping_sub(at).wrapping_add(2) <= 8
}

impl<'t> Stack<'t> {
    #[inline]
    fn push(
        &mut self,
        out: &mut impl Observer<'t>,
        function: &'t Function,
        entry: Entry,
        return_address: u64,
    ) -> io::Result<()> {
        if self.frames.len() == MAX_DEPTH {
            self.unwind(out, MAX_DEPTH - 1, false)?;
        }
        self.frames.push(Frame {
            function,
            entry,
            return_address,
            local_return: 0,
            called: out.time(),
            losses: self.losses,
        });
        out.event(&self.frames, Event::Enter(entry))
    }

    /// Leaves all but `depth` frames. `ended` tells that their calls ended at this moment.
    #[inline]
    pub fn unwind(
        &mut self,
        out: &mut impl Observer<'t>,
        depth: usize,
        ended: bool,
    ) -> io::Result<()> {
        while self.frames.len() > depth {
            let frame = &self.frames[self.frames.len() - 1];
            let timed = ended
                && frame.entry != Entry::Ongoing
                && frame.losses == self.losses
                && frame.called != 0;
            let duration = timed.then(|| out.time().saturating_sub(frame.called));
            out.event(&self.frames, Event::Leave { duration })?;
            self.frames.pop();
        }
        Ok(())
    }

    /// The depth of the innermost frame that satisfies `wanted`.
    #[inline]
    fn find(&self, wanted: impl Fn(&Frame) -> bool) -> Option<usize> {
        let skipped = self.frames.len().saturating_sub(MAX_SEARCH);
        Some(skipped + self.frames[skipped..].iter().rposition(wanted)?)
    }

    /// The depth at which the last frame's chain of tail calls begins.
    fn chain(&self) -> usize {
        self.find(|frame| frame.entry != Entry::TailCall)
            .unwrap_or(0)
    }

    #[inline]
    fn is_in(frame: &Frame, function: &Function) -> bool {
        let unbounded = || {
            matches!(frame.function.role, Role::Unbounded)
                && std::ptr::eq(frame.function.module(), function.module())
        };
        frame.function.index == function.index || function.role == Role::Rest && unbounded()
    }

    /// Makes `function` the last frame, when it is not being called.
    #[inline]
    fn land(
        &mut self,
        out: &mut impl Observer<'t>,
        function: &'t Function,
        ended: bool,
    ) -> io::Result<()> {
        match self.find(|frame| Self::is_in(frame, function)) {
            Some(depth) => self.unwind(out, depth + 1, ended),
            None => self.push(out, function, Entry::Ongoing, 0),
        }
    }

    /// Returns from the frame that expects `to`, if there is one.
    #[inline]
    fn return_to(
        &mut self,
        out: &mut impl Observer<'t>,
        to: Target<'t>,
        ended: bool,
    ) -> io::Result<bool> {
        let Some(depth) = self.find(|frame| frame.return_address == to.address) else {
            return Ok(false);
        };
        self.unwind(out, depth, ended)?;
        self.land(out, to.function, ended).map(|()| true)
    }

    #[inline]
    pub fn transfer(
        &mut self,
        out: &mut impl Observer<'t>,
        branch: Branch,
        from: u64,
        next: u64,
        to: Target<'t>,
    ) -> io::Result<()> {
        match branch {
            Branch::Call => match self.frames.last_mut() {
                // Retpolines and the filling of the return predictor call labels.
                Some(top) if !to.is_entry && top.function.index == to.function.index => {
                    top.local_return = next;
                    Ok(())
                }
                _ => self.push(out, to.function, Entry::Call, next),
            },
            Branch::Return if self.return_to(out, to, true)? => Ok(()),
            Branch::Return => self.stray_return(out, to),
            Branch::Jump => self.jump(out, to),
            // A retpoline that is inlined has called one of its own labels first.
            Branch::Dispatch => match self
                .frames
                .last_mut()
                .map(|top| mem::take(&mut top.local_return))
            {
                Some(next @ 1..) if to.is_entry => self.push(out, to.function, Entry::Call, next),
                _ => self.jump(out, to),
            },
            Branch::FarCall | Branch::Async if is_kernel(from) && !is_kernel(to.address) => {
                self.far_return(out, from, to)
            }
            Branch::FarCall | Branch::Async => self.push(out, to.function, Entry::Interrupt, next),
            Branch::FarReturn => self.far_return(out, from, to),
        }
    }

    fn jump(&mut self, out: &mut impl Observer<'t>, to: Target<'t>) -> io::Result<()> {
        let Some(&top) = self.frames.last() else {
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
            if self.find(|frame| Self::is_in(frame, to.function)).is_none()
                && self.resume_parked(out, to)?
            {
                return Ok(());
            }
            return match self.find(|frame| Self::is_in(frame, to.function)) {
                Some(depth) => self.unwind(out, depth + 1, true),
                None => self.replace(out, to.function, Entry::Ongoing),
            };
        }
        // Functions that jump to one another in a loop must not pile up.
        let chain = self.chain();
        let again = self.frames[chain..]
            .iter()
            .position(|frame| frame.function.index == to.function.index);
        match again.map(|again| chain + again) {
            Some(depth) => {
                let Frame {
                    entry,
                    return_address,
                    ..
                } = self.frames[depth];
                self.unwind(out, depth, true)?;
                self.push(out, to.function, Entry::TailCall, return_address)?;
                // The chain still begins where it did.
                self.frames[depth].entry = if entry == Entry::Ongoing {
                    Entry::Call
                } else {
                    entry
                };
                Ok(())
            }
            None if top.function.role == Role::Stub => self.replace(
                out,
                to.function,
                if top.entry == Entry::Ongoing {
                    Entry::Call
                } else {
                    top.entry
                },
            ),
            None => self.push(out, to.function, Entry::TailCall, 0),
        }
    }

    /// Lets `function` take the place of the last frame.
    fn replace(
        &mut self,
        out: &mut impl Observer<'t>,
        function: &'t Function,
        entry: Entry,
    ) -> io::Result<()> {
        let return_address = self.frames.last().map_or(0, |top| top.return_address);
        self.unwind(out, self.frames.len().saturating_sub(1), true)?;
        self.push(out, function, entry, return_address)
    }

    /// Handles a return that no frame expects.
    #[cold]
    fn stray_return(&mut self, out: &mut impl Observer<'t>, to: Target<'t>) -> io::Result<()> {
        if let Some(top) = self.frames.last_mut().filter(|top| top.local_return != 0) {
            let is_retpoline = mem::take(&mut top.local_return) != to.address;
            return if is_retpoline && !Self::is_in(top, to.function) {
                self.jump(out, to)
            } else {
                Ok(())
            };
        }
        if self.resume_parked(out, to)? {
            return Ok(());
        }
        let chain = self.chain();
        match self.frames.get(chain).copied() {
            // A signal handler returns to the code that asks the kernel to resume.
            Some(handler) if handler.entry == Entry::Interrupt && !is_kernel(to.address) => {
                self.unwind(out, chain + 1, true)?;
                self.replace(out, to.function, Entry::Interrupt)
            }
            Some(Frame {
                return_address: 1..,
                ..
            }) if to.is_entry => {
                self.park(out)?;
                self.push(out, to.function, Entry::Call, 0)
            }
            _ => {
                self.unwind(out, chain, true)?;
                self.land(out, to.function, true)
            }
        }
    }

    fn park(&mut self, out: &mut impl Observer<'t>) -> io::Result<()> {
        if self.frames.len() <= MAX_PARKED {
            self.parked_frames += self.frames.len();
            self.parked.push_front(self.frames.clone());
        }
        while self.parked_frames > MAX_PARKED
            && let Some(oldest) = self.parked.pop_back()
        {
            self.parked_frames -= oldest.len();
        }
        self.unwind(out, 0, false)
    }

    /// Switches to the suspended stack that expects a return to `to`, if there is one.
    fn resume_parked(&mut self, out: &mut impl Observer<'t>, to: Target<'t>) -> io::Result<bool> {
        let expects = |frames: &Vec<Frame>| {
            frames
                .iter()
                .rev()
                .take(PARKED_SEARCH)
                .any(|frame| frame.return_address == to.address)
        };
        // Among coroutines that wait at the same place, the one that has waited longest is next.
        let Some(frames) = self
            .parked
            .iter()
            .rposition(expects)
            .and_then(|index| self.parked.remove(index))
        else {
            return Ok(false);
        };
        self.parked_frames -= frames.len();
        self.park(out)?;
        for frame in frames {
            self.frames.push(frame);
            out.event(&self.frames, Event::Enter(Entry::Ongoing))?;
        }
        self.return_to(out, to, true)
    }

    fn far_return(
        &mut self,
        out: &mut impl Observer<'t>,
        from: u64,
        to: Target<'t>,
    ) -> io::Result<()> {
        if is_kernel(from) && !is_kernel(to.address) {
            let interrupted = self.leave_kernel(out)?;
            return self.come_back(out, interrupted, to);
        }
        let interrupt = self.find(|frame| frame.entry == Entry::Interrupt);
        match interrupt {
            Some(depth) if resumes(self.frames[depth].return_address, to.address) => {
                self.unwind(out, depth, true)?
            }
            // An `iret` to the next instruction only serialises.
            _ if self
                .frames
                .last()
                .is_some_and(|top| Self::is_in(top, to.function)) => {}
            // The handler chose another place: a fix-up, or the emulation of a patched call.
            Some(depth) if is_kernel(self.frames[depth].return_address) => {
                self.unwind(out, depth, true)?
            }
            _ => {}
        }
        self.land(out, to.function, true)
    }

    /// Leaves the kernel's frames, and tells where the user code was interrupted, or zero.
    fn leave_kernel(&mut self, out: &mut impl Observer<'t>) -> io::Result<u64> {
        let user = self
            .find(|frame| !frame.function.in_kernel)
            .map_or(0, |depth| depth + 1);
        let interrupted = self
            .frames
            .get(user)
            .map_or(0, |frame| frame.return_address);
        self.unwind(out, user, true).map(|()| interrupted)
    }

    /// Handles the kernel's return to `to`, after it took over at `interrupted`.
    fn come_back(
        &mut self,
        out: &mut impl Observer<'t>,
        interrupted: u64,
        to: Target<'t>,
    ) -> io::Result<()> {
        let stays = || {
            self.frames
                .last()
                .is_some_and(|top| Self::is_in(top, to.function))
        };
        if !(interrupted == to.address || resumes(interrupted, to.address) && stays()) {
            let is_signal = |frame: &Frame| {
                frame.entry == Entry::Interrupt && resumes(frame.return_address, to.address)
            };
            if let Some(depth) = self.find(is_signal) {
                self.unwind(out, depth, true)?;
            } else if to.is_entry {
                let entry = if interrupted == 0 {
                    Entry::Call
                } else {
                    Entry::Interrupt
                };
                return self.push(out, to.function, entry, interrupted);
            }
        }
        self.land(out, to.function, true)
    }

    /// Notes that `branch` left the trace.
    pub fn stop(
        &mut self,
        out: &mut impl Observer<'t>,
        branch: Branch,
        next: u64,
    ) -> io::Result<()> {
        self.left = Some((branch, next));
        match branch {
            Branch::Return => self.unwind(out, self.chain(), true),
            Branch::FarReturn => self.leave_kernel(out).map(drop),
            _ => Ok(()),
        }
    }

    /// Notes that calls and returns may have been missed. Unless the trace is `intact`, and only
    /// code was missing, the calls that are open can no longer be timed.
    pub fn gap(&mut self, intact: bool) {
        self.left = None;
        self.losses = self.losses.wrapping_add(u32::from(!intact));
    }

    /// Picks the flow up at `to`, where it `arrived` by a branch that was not seen, or was on its way.
    pub fn start(
        &mut self,
        out: &mut impl Observer<'t>,
        arrived: bool,
        to: Target<'t>,
    ) -> io::Result<()> {
        match self.left.take() {
            Some((Branch::Async | Branch::FarCall, next)) if arrived && !is_kernel(next) => {
                return self.come_back(out, next, to);
            }
            Some((Branch::Async, next)) if next == to.address => {
                return self.land(out, to.function, false);
            }
            Some((Branch::Jump, _)) if to.is_entry => self.unwind(out, self.chain(), false)?,
            _ if !is_kernel(to.address) => _ = self.leave_kernel(out)?,
            _ => {}
        }
        if to.is_entry && arrived {
            self.push(out, to.function, Entry::Call, 0)
        } else if self.return_to(out, to, true)? {
            Ok(())
        } else {
            self.land(out, to.function, false)
        }
    }
}
