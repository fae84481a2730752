// SPDX-License-Identifier: GPL-2.0

//! Closures that the shim can call.

use kernel::prelude::*;

use super::cpu::Local;

/// What the shim passes to a closure. Each source gives the fields its own meaning.
#[derive(Clone, Copy)]
pub(super) struct Arguments {
    pub(super) what: u32,
    pub(super) a: u64,
    pub(super) b: u64,
}

/// A closure behind the shim's `struct callback`.
#[repr(C)]
pub(super) struct Callback<F> {
    call: unsafe extern "C" fn(*const c_void, u32, u32, u64, u64) -> bool,
    closure: F,
}

impl<F: Fn(u32, Arguments) -> bool> Callback<F> {
    /// Wraps a closure that gets the CPU's number, and may be called with interrupts on.
    pub(super) fn new(closure: F) -> Self {
        Self {
            call: Self::call,
            closure,
        }
    }

    /// # Safety
    ///
    /// `this` must point to a live `Self`.
    unsafe extern "C" fn call(this: *const c_void, cpu: u32, what: u32, a: u64, b: u64) -> bool {
        // SAFETY: By this function's requirement.
        let this = unsafe { &*this.cast::<Self>() };
        (this.closure)(cpu, Arguments { what, a, b })
    }

    pub(super) fn as_ptr(&self) -> *const c_void {
        core::ptr::from_ref(self).cast()
    }
}

/// Wraps a closure for the shim's `call()`.
///
/// # Safety
///
/// The result must only be called with interrupts off and the current CPU's number.
pub(super) unsafe fn with_local(
    closure: impl Fn(&Local, Arguments) -> bool,
) -> Callback<impl Fn(u32, Arguments) -> bool> {
    // SAFETY: By this function's requirement.
    Callback::new(move |cpu, arguments| closure(&unsafe { Local::assume(cpu) }, arguments))
}

/// A [`Callback`] at a fixed address, for as long as something has it registered.
pub(super) struct Boxed(KBox<dyn Send + Sync>);

impl Boxed {
    pub(super) fn new<F: Send + Sync + 'static>(callback: Callback<F>) -> Result<Self> {
        Ok(Self(KBox::new(callback, GFP_KERNEL)?))
    }

    pub(super) fn as_ptr(&self) -> *const c_void {
        core::ptr::from_ref(&*self.0).cast()
    }
}
