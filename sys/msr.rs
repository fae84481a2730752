// SPDX-License-Identifier: GPL-2.0

//! Model-specific registers, with recovery from faults.
//!
//! The compiler cannot see what PT writes through a register. `pt::engine` answers for that: it
//! owns every page that it points the CPU at.

use kernel::prelude::*;

use super::cpu::Local;

extern "C" {
    fn hypertrace_read_msr(msr: u32, value: &mut u64) -> c_int;
    fn hypertrace_write_msr(msr: u32, value: u64) -> c_int;
}

/// The number of a tracing register.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Msr(pub(crate) u32);

/// An access to this register raised #GP.
#[derive(Clone, Copy)]
pub(crate) struct Fault(pub(crate) Msr);

impl Msr {
    /// Returns the register `index` places after this one.
    pub(crate) const fn plus(self, index: u32) -> Self {
        Self(self.0.wrapping_add(index))
    }

    #[inline]
    pub(crate) fn read(self, _: &Local) -> Result<u64, Fault> {
        let mut value = 0;
        // SAFETY: A fault is caught, and reading a tracing register has no effect.
        match unsafe { hypertrace_read_msr(self.0, &mut value) } {
            0 => Ok(value),
            _ => Err(Fault(self)),
        }
    }

    #[inline]
    pub(crate) fn write(self, _: &Local, value: u64) -> Result<(), Fault> {
        // SAFETY: A fault is caught. For the memory behind the value, see the top of this file.
        match unsafe { hypertrace_write_msr(self.0, value) } {
            0 => Ok(()),
            _ => Err(Fault(self)),
        }
    }
}

/// Repeats accesses that fault, for steps that have no way back, such as stopping a trace.
///
/// The registers worked when they were claimed, so a fault comes from a hypervisor and may pass.
#[inline]
pub(crate) fn insist<T>(mut access: impl FnMut() -> Result<T, Fault>) -> Result<T, Fault> {
    let mut tries_left = 3_u32;
    loop {
        tries_left = tries_left.saturating_sub(1);
        match access() {
            Err(_) if tries_left > 0 => {}
            result => return result,
        }
    }
}
