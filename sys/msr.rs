// SPDX-License-Identifier: GPL-2.0

//! Model-specific registers, with recovery from faults.
//!
//! The compiler cannot see what PT writes through a register. `pt::engine` answers for that: it
//! owns every page that it points the CPU at.

use kernel::{
    bindings,
    prelude::*, //
};

use super::cpu::Local;

/// Runs one instruction, and tells whether it did so without a fault.
///
/// The C accessors cost a call and a paravirtual hop each, which would be a tenth of a fuzzer's
/// cycle. No paravirtual guest has these registers.
macro_rules! try_instruction {
    ($instruction:literal, $($operands:tt)*) => {{
        let faulted: u32;
        core::arch::asm!(
            concat!("2: ", $instruction),
            "xor {faulted:e}, {faulted:e}",
            "3:",
            // A `struct exception_table_entry`, as `_ASM_EXTABLE()` makes it.
            ".pushsection __ex_table, \"aM\", @progbits, {entry_size}",
            ".balign 4",
            ".long 2b - ., 3b - ., {handler}",
            ".popsection",
            entry_size = const size_of::<bindings::exception_table_entry>(),
            handler = const bindings::EX_TYPE_DEFAULT,
            faulted = inout(reg) 1_u32 => faulted,
            $($operands)*,
            // Whatever memory PT reads or writes, Rust reaches only by volatile accesses.
            options(nomem, nostack),
        );
        faulted == 0
    }};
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

    #[inline(always)]
    pub(crate) fn read(self, _: &Local) -> Result<u64, Fault> {
        let (low, high): (u64, u64);
        // SAFETY: A fault is caught, and reading a tracing register has no effect.
        let done =
            unsafe { try_instruction!("rdmsr", in("ecx") self.0, out("rax") low, out("rdx") high) };
        done.then_some((high << 32) | low).ok_or(Fault(self))
    }

    #[inline(always)]
    pub(crate) fn write(self, _: &Local, value: u64) -> Result<(), Fault> {
        // SAFETY: A fault is caught. For the memory behind the value, see the top of this file.
        let done = unsafe {
            try_instruction!("wrmsr", in("ecx") self.0, in("rax") value, in("rdx") value >> 32)
        };
        done.then_some(()).ok_or(Fault(self))
    }
}

/// Repeats accesses that fault, for steps that have no way back, such as stopping a trace.
///
/// The registers worked when they were claimed, so a fault comes from a hypervisor and may pass.
#[inline(always)]
pub(crate) fn insist<T>(mut access: impl FnMut() -> Result<T, Fault>) -> Result<T, Fault> {
    match access() {
        Err(_) => access().or_else(|_| access()),
        done => done,
    }
}
