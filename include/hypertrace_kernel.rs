// SPDX-License-Identifier: GPL-2.0

//! Branch tracing for other Rust modules.
//!
//! Kbuild cannot share a crate between modules, so include this file as a module of your own.
//! `hypertrace_kernel.h` documents the errors. Every function acts on the calling CPU, and is safe
//! in any context unless it says otherwise.

use kernel::{
    error::to_result,
    prelude::*, //
};

/// One branch: `struct hypertrace_lbr_record`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Record {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) flags: u32,
    pub(crate) cycles: u16,
    pub(crate) kind: u16,
}

/// A copy of one CPU's records: `struct hypertrace_lbr_snapshot`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Snapshot {
    pub(crate) time: u64,
    pub(crate) tsc: u64,
    pub(crate) cpu: u32,
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    reserved_in_origin: u32,
    pub(crate) comm: [u8; 16],
    pub(crate) cause: u32,
    pub(crate) signal: u32,
    pub(crate) filter: u32,
    pub(crate) conditions: u32,
    count: u32,
    reserved: u32,
    records: [Record; 32],
}

static_assert!(size_of::<Snapshot>() == 840);

impl Snapshot {
    /// Returns the branches, newest first.
    pub(crate) fn records(&self) -> &[Record] {
        self.records.get(..self.count as usize).unwrap_or_default()
    }
}

/// How to reach the LBR controls of a guest: `struct hypertrace_hypervisor`.
#[repr(C)]
pub(crate) struct Hypervisor {
    pub(crate) has_vm_controls: extern "C" fn(kind: u32) -> bool,
    pub(crate) set_vm_controls: extern "C" fn(kind: u32, on: bool) -> c_int,
    pub(crate) read_guest_msr: extern "C" fn(msr: u32, value: &mut u64) -> c_int,
    pub(crate) write_guest_msr: extern "C" fn(msr: u32, value: u64) -> c_int,
}

// These match `hypertrace_kernel.h`. The safe ones accept any argument in any context, and keep no
// reference.
unsafe extern "C" {
    safe fn hypertrace_lbr_check() -> bool;
    safe fn hypertrace_lbr_save(copy: &mut Snapshot) -> c_int;
    safe fn hypertrace_lbr_print() -> c_int;
    safe fn hypertrace_lbr_restore() -> c_int;
    safe fn hypertrace_lbr_restore_by_filter(filter: u32) -> c_int;
    safe fn hypertrace_lbr_uses_vm_controls(cpu: c_uint) -> bool;
    safe fn hypertrace_pt_pause() -> c_int;
    safe fn hypertrace_pt_resume() -> c_int;
    fn hypertrace_register_hypervisor(ops: &Hypervisor, is_guest: bool) -> c_int;
    fn hypertrace_unregister_hypervisor();
}

/// Tells whether this CPU records branches.
pub(crate) fn lbr_check() -> bool {
    hypertrace_lbr_check()
}

/// Takes a snapshot, and goes on recording.
// Inlined, so that it adds no record of its own.
#[inline(always)]
pub(crate) fn lbr_save(copy: &mut Snapshot) -> Result {
    to_result(hypertrace_lbr_save(copy))
}

/// Takes a snapshot and writes it to the kernel log.
#[inline(always)]
pub(crate) fn lbr_print() -> Result {
    to_result(hypertrace_lbr_print())
}

/// Clears the records and restarts with the session's filter.
pub(crate) fn lbr_restore() -> Result {
    to_result(hypertrace_lbr_restore())
}

/// Clears the records and restarts with a set of `enum hypertrace_lbr_filter_bit`.
pub(crate) fn lbr_restore_by_filter(filter: u32) -> Result {
    to_result(hypertrace_lbr_restore_by_filter(filter))
}

/// Tells whether the hypervisor must leave the VM controls of `cpu` on.
pub(crate) fn lbr_uses_vm_controls(cpu: u32) -> bool {
    hypertrace_lbr_uses_vm_controls(cpu)
}

/// Pauses this CPU's trace.
pub(crate) fn pt_pause() -> Result {
    to_result(hypertrace_pt_pause())
}

/// Resumes this CPU's trace, appending to it.
pub(crate) fn pt_resume() -> Result {
    to_result(hypertrace_pt_resume())
}

/// Keeps a hypervisor's callbacks registered. Creating and dropping it may sleep.
pub(crate) struct Registration(());

impl Registration {
    /// Registers `ops`. LBR control goes through them only if `is_guest`.
    ///
    /// # Safety
    ///
    /// The result must be dropped before the module that holds the callbacks is unloaded.
    pub(crate) unsafe fn new(ops: &Hypervisor, is_guest: bool) -> Result<Self> {
        // SAFETY: The table is copied, and the caller keeps its functions loaded.
        to_result(unsafe { hypertrace_register_hypervisor(ops, is_guest) })?;
        Ok(Self(()))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: The registered callbacks are ours, since there can be only one table.
        unsafe { hypertrace_unregister_hypervisor() };
    }
}
