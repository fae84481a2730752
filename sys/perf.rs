// SPDX-License-Identifier: GPL-2.0

//! Kernel perf events: idle ones that keep perf off the hardware, and breakpoints.

use kernel::{
    error::to_result,
    prelude::*,
    sync::Arc, //
};

use super::{
    callback::{
        with_local,
        Boxed, //
    },
    cpu::{
        CpuSet,
        Local, //
    },
    Handle, //
};

extern "C" {
    fn hypertrace_idle_event(cpu: u32, type_: u32, config: u64, branches: bool) -> *mut c_void;
    fn hypertrace_release_event(event: *mut c_void);
    fn hypertrace_pmu_type(any_event: *mut c_void, name: *const c_char) -> c_int;
    fn hypertrace_breakpoints_init() -> c_int;
    fn hypertrace_breakpoints_exit();
    fn hypertrace_breakpoint_add(
        cpus: *const c_void,
        address: u64,
        callback: *const c_void,
    ) -> *mut c_void;
    fn hypertrace_breakpoint_remove(breakpoint: *mut c_void);
    fn hypertrace_breakpoint_move(breakpoint: *mut c_void, address: u64);
}

/// The type and configuration of two events, from `linux/perf_event.h`.
const CYCLES: (u32, u64) = (0, 0);
const DUMMY: (u32, u64) = (1, 9);

/// A CPU-wide event that is never enabled, and only takes part in perf's arbitration.
pub(crate) struct IdleEvent(Handle);

impl IdleEvent {
    fn new(cpu: u32, (type_, config): (u32, u64), branches: bool) -> Result<Self> {
        // SAFETY: perf checks the arguments.
        Handle::new(unsafe { hypertrace_idle_event(cpu, type_, config, branches) }).map(Self)
    }

    /// Creates an event of the given PMU.
    pub(crate) fn of_pmu(cpu: u32, pmu_type: u32) -> Result<Self> {
        Self::new(cpu, (pmu_type, 0), false)
    }

    /// Creates an event that asks for LBR. CPU hotplug must not be locked.
    pub(crate) fn with_branch_stack(cpu: u32) -> Result<Self> {
        Self::new(cpu, CYCLES, true)
    }
}

impl Drop for IdleEvent {
    fn drop(&mut self) {
        // SAFETY: The event is ours, and is not used again.
        unsafe { hypertrace_release_event(self.0.as_ptr()) }
    }
}

/// Finds the type number of the PMU with this name. CPU hotplug must not be locked.
pub(crate) fn pmu_type(name: &CStr) -> Result<Option<u32>> {
    // x86 cannot take its first CPU offline.
    let any = IdleEvent::new(0, DUMMY, false)?;
    // SAFETY: The event and the name are valid.
    Ok(u32::try_from(unsafe { hypertrace_pmu_type(any.0.as_ptr(), name.as_char_ptr()) }).ok())
}

/// The hotplug state that breakpoints need. The module has one.
pub(crate) struct Breakpoints(());

impl Breakpoints {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: `drop` undoes this.
        to_result(unsafe { hypertrace_breakpoints_init() }).map(Self)
    }
}

impl Drop for Breakpoints {
    fn drop(&mut self) {
        // SAFETY: Each breakpoint has a reference to `self`, so none is left.
        unsafe { hypertrace_breakpoints_exit() }
    }
}

/// A hardware breakpoint on user code, in whatever task runs on the chosen CPUs.
pub(crate) struct Breakpoint {
    handle: Handle,
    _in_use: (Boxed, Arc<CpuSet>, Arc<Breakpoints>),
}

impl Breakpoint {
    /// Has `hit` called with the instruction and stack pointers. CPU hotplug must not be locked.
    pub(crate) fn new(
        support: Arc<Breakpoints>,
        cpus: Arc<CpuSet>,
        address: u64,
        hit: impl Fn(&Local, u64, u64) + Send + Sync + 'static,
    ) -> Result<Self> {
        let closure = move |local: &Local, arguments: super::callback::Arguments| {
            hit(local, arguments.a, arguments.b);
            true
        };
        // SAFETY: The shim calls it through `call()`.
        let callback = Boxed::new(unsafe { with_local(closure) })?;
        // SAFETY: The set and the callback stay until `drop` has removed the breakpoint.
        let raw = unsafe { hypertrace_breakpoint_add(cpus.as_ptr(), address, callback.as_ptr()) };
        Ok(Self {
            handle: Handle::new(raw)?,
            _in_use: (callback, cpus, support),
        })
    }

    /// Moves the breakpoint on this CPU alone. A kernel address is ignored.
    pub(crate) fn move_to(&self, _: &Local, address: u64) {
        // SAFETY: The breakpoint is valid, and interrupts are off.
        unsafe { hypertrace_breakpoint_move(self.handle.as_ptr(), address) }
    }
}

impl Drop for Breakpoint {
    fn drop(&mut self) {
        // SAFETY: The breakpoint is ours. Removal runs on each CPU, so no handler outlasts it.
        unsafe { hypertrace_breakpoint_remove(self.handle.as_ptr()) }
    }
}
