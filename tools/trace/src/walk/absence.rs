// SPDX-License-Identifier: MIT OR Apache-2.0

//! What becomes of a stack when the flow leaves for the kernel, for untraced code or in a gap, and
//! when it comes back.

use std::io;

use super::Visit;
use super::event::{Entry, Frame};
use super::stack::{Stack, Target};
use super::thread::Out;
use crate::code::is_kernel;
use crate::flow::Branch;

/// Whether the flow goes on at `address` after being interrupted at `at`. A system call may be
/// restarted, and the kernel may step over an instruction.
fn resumes(at: u64, address: u64) -> bool {
    at != 0 && address.wrapping_sub(at).wrapping_add(2) <= 8
}

impl<'t> Stack<'t> {
    pub fn far_return(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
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
            _ if self.top().is_some_and(|top| Self::is_in(top, to.function)) => {}
            // The handler chose another place: a fix-up, or the emulation of a patched call.
            Some(depth) if is_kernel(self.frames[depth].return_address) => {
                self.unwind(out, depth, true)?
            }
            _ => {}
        }
        self.land(out, to.function, true)
    }

    /// Leaves the kernel's frames, and tells where the user code was interrupted, or zero.
    fn leave_kernel(&mut self, out: &mut Out<'_, '_, 't, impl Visit<'t>>) -> io::Result<u64> {
        let user = self
            .find(|frame| !frame.function.in_kernel)
            .map_or(0, |depth| self.above(depth));
        let interrupted = self
            .frames
            .get(user)
            .map_or(0, |frame| frame.return_address);
        self.unwind(out, user, true).map(|()| interrupted)
    }

    /// Handles the kernel's return to `to`, after it took over at `interrupted`.
    fn come_back(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        interrupted: u64,
        to: Target<'t>,
    ) -> io::Result<()> {
        let stays = self.top().is_some_and(|top| Self::is_in(top, to.function));
        if !(interrupted == to.address || resumes(interrupted, to.address) && stays) {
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
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        branch: Branch,
        next: u64,
    ) -> io::Result<()> {
        self.left = Some((branch, next));
        out.status.in_untraced_kernel = matches!(branch, Branch::FarCall | Branch::Async);
        match branch {
            Branch::Return => self.unwind(out, self.chain(), true),
            Branch::FarReturn => self.leave_kernel(out).map(drop),
            _ => Ok(()),
        }
    }

    /// Notes that calls and returns may have been missed. Unless the trace is `intact`, and only
    /// code was missing, the calls that are open can no longer be timed.
    pub fn gap(&mut self, out: &mut Out<'_, '_, 't, impl Visit<'t>>, intact: bool) {
        (self.left, out.status.in_untraced_kernel) = (None, false);
        self.coroutine.take_if(|_| !intact);
        out.common.losses = out.common.losses.wrapping_add(u32::from(!intact));
        self.losses = self.losses.wrapping_add(u32::from(!intact));
    }

    /// Picks the flow up at `to`, where it `arrived` by a branch that was not seen, or was on its way.
    pub fn start(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        arrived: bool,
        to: Target<'t>,
    ) -> io::Result<()> {
        out.status.in_untraced_kernel = false;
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
