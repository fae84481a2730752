// SPDX-License-Identifier: GPL-2.0

//! The C entry points of `hypertrace_kernel.h`, and the callbacks that come in through them.

use kernel::{
    error::{
        from_result,
        to_result, //
    },
    prelude::*,
    sync::{
        atomic::{
            Acquire,
            Atomic,
            Release, //
        },
        Arc, //
    }, //
};

use super::{
    cpu::Local,
    msr::{
        Fault,
        Msr, //
    },
    uapi, //
};

extern "C" {
    fn hypertrace_set_lbr_switch(msr: u32, bit: u32);
}

/// The operations behind the exported functions, which the header describes.
pub(crate) trait Api: Send + Sync + 'static {
    fn lbr_check(&self, local: &Local) -> bool;
    /// `frozen` is what the enable bit's register held, if the records are frozen already.
    fn lbr_save(
        &self,
        local: &Local,
        frozen: Option<u64>,
        copy: Option<&mut uapi::lbr_snapshot>,
        print: bool,
    ) -> Result;
    fn lbr_restore(&self, local: &Local, filter: Option<u32>) -> Result;
    fn lbr_uses_vm_controls(&self, cpu: u32) -> bool;
    fn pt_set_paused(&self, local: &Local, paused: bool) -> Result;
    fn register_hypervisor(&self, hypervisor: Hypervisor, is_guest: bool) -> Result;
    fn unregister_hypervisor(&self);
}

static API: Atomic<*const Arc<dyn Api>> = Atomic::new(core::ptr::null());

/// Connects the exported functions to `api`. It must be dropped only when the module unloads.
pub(crate) struct Registration(#[expect(dead_code)] KBox<Arc<dyn Api>>);

impl Registration {
    pub(crate) fn new(api: Arc<dyn Api>) -> Result<Self> {
        let api = KBox::new(api, GFP_KERNEL)?;
        API.store(&*api, Release);
        Ok(Self(api))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        API.store(core::ptr::null(), Release);
    }
}

fn api() -> Result<&'static dyn Api> {
    // SAFETY: A module that uses the exported functions keeps this one loaded, and so keeps the
    // registration.
    Ok(&**unsafe { API.load(Acquire).as_ref() }.ok_or(EBADFD)?)
}

fn errno(f: impl FnOnce(&dyn Api, &Local) -> Result) -> c_int {
    from_result(|| Local::with(|local| f(api()?, local)).map(|()| 0))
}

/// Tells the shim which bit of which register freezes this CPU's records.
pub(crate) fn set_lbr_switch(_: &Local, switch: Option<(Msr, u64)>) {
    let (Msr(msr), bit) = switch.unwrap_or((Msr(0), 0));
    // SAFETY: Interrupts are off, so both per-CPU variables are the same CPU's.
    unsafe { hypertrace_set_lbr_switch(msr, bit as u32) }
}

/// # Safety
///
/// This must be CPU `cpu` with interrupts off, and `copy` must be null or valid for writes.
#[no_mangle]
unsafe extern "C" fn hypertrace_rs_lbr_save(
    cpu: u32,
    frozen: bool,
    control: u64,
    copy: *mut uapi::lbr_snapshot,
    print: bool,
) -> c_int {
    // SAFETY: By this function's requirement.
    let (local, copy) = unsafe { (Local::assume(cpu), copy.as_mut()) };
    let control = frozen.then_some(control);
    from_result(|| api()?.lbr_save(&local, control, copy, print).map(|()| 0))
}

#[no_mangle]
extern "C" fn hypertrace_lbr_check() -> bool {
    api().is_ok_and(|api| Local::with(|local| api.lbr_check(local)))
}

#[no_mangle]
extern "C" fn hypertrace_lbr_restore() -> c_int {
    errno(|api, local| api.lbr_restore(local, None))
}

#[no_mangle]
extern "C" fn hypertrace_lbr_restore_by_filter(filter: u32) -> c_int {
    errno(|api, local| api.lbr_restore(local, Some(filter)))
}

#[no_mangle]
extern "C" fn hypertrace_lbr_uses_vm_controls(cpu: c_uint) -> bool {
    api().is_ok_and(|api| api.lbr_uses_vm_controls(cpu))
}

#[no_mangle]
extern "C" fn hypertrace_pt_pause() -> c_int {
    errno(|api, local| api.pt_set_paused(local, true))
}

#[no_mangle]
extern "C" fn hypertrace_pt_resume() -> c_int {
    errno(|api, local| api.pt_set_paused(local, false))
}

/// # Safety
///
/// `callbacks` must be null or valid, and they must work until they are unregistered.
#[no_mangle]
unsafe extern "C" fn hypertrace_register_hypervisor(
    callbacks: *const Callbacks,
    is_guest: bool,
) -> c_int {
    // SAFETY: By this function's requirement.
    let callbacks = unsafe { callbacks.as_ref() };
    from_result(|| {
        let hypervisor = callbacks.and_then(Hypervisor::new).ok_or(EINVAL)?;
        api()?.register_hypervisor(hypervisor, is_guest).map(|()| 0)
    })
}

#[no_mangle]
extern "C" fn hypertrace_unregister_hypervisor() {
    if let Ok(api) = api() {
        api.unregister_hypervisor();
    }
}

/// `struct hypertrace_hypervisor`.
#[repr(C)]
struct Callbacks {
    has_vm_controls: Option<extern "C" fn(u32) -> bool>,
    set_vm_controls: Option<extern "C" fn(u32, bool) -> c_int>,
    read_guest_msr: Option<extern "C" fn(u32, &mut u64) -> c_int>,
    write_guest_msr: Option<extern "C" fn(u32, u64) -> c_int>,
}

/// A complete table of callbacks. [`Api::unregister_hypervisor`] must drop every copy.
#[derive(Clone, Copy)]
pub(crate) struct Hypervisor {
    has_vm_controls: extern "C" fn(u32) -> bool,
    set_vm_controls: extern "C" fn(u32, bool) -> c_int,
    read_guest_msr: extern "C" fn(u32, &mut u64) -> c_int,
    write_guest_msr: extern "C" fn(u32, u64) -> c_int,
}

impl Hypervisor {
    fn new(callbacks: &Callbacks) -> Option<Self> {
        Some(Self {
            has_vm_controls: callbacks.has_vm_controls?,
            set_vm_controls: callbacks.set_vm_controls?,
            read_guest_msr: callbacks.read_guest_msr?,
            write_guest_msr: callbacks.write_guest_msr?,
        })
    }

    pub(crate) fn has_vm_controls(&self, _: &Local, kind: u32) -> bool {
        (self.has_vm_controls)(kind)
    }

    pub(crate) fn set_vm_controls(&self, _: &Local, kind: u32, on: bool) -> Result {
        to_result((self.set_vm_controls)(kind, on))
    }

    pub(crate) fn read(&self, _: &Local, msr: Msr) -> Result<u64, Fault> {
        let mut value = 0;
        to_result((self.read_guest_msr)(msr.0, &mut value)).map_err(|_| Fault(msr))?;
        Ok(value)
    }

    pub(crate) fn write(&self, _: &Local, msr: Msr, value: u64) -> Result<(), Fault> {
        to_result((self.write_guest_msr)(msr.0, value)).map_err(|_| Fault(msr))
    }
}
