// SPDX-License-Identifier: GPL-2.0

//! Kprobes.

use kernel::prelude::*;

use super::{
    callback::{
        with_local,
        Arguments,
        Boxed, //
    },
    cpu::Local,
    Handle, //
};

extern "C" {
    fn hypertrace_probe_add(
        symbol: *const c_char,
        address: u64,
        timed: bool,
        callback: *const c_void,
    ) -> *mut c_void;
    fn hypertrace_probe_remove(probe: *mut c_void);
}

/// Where a probe fires.
pub(crate) enum Place {
    /// On entry to a function.
    Symbol(&'static CStr),
    /// Before an instruction.
    Address(u64),
    /// On return from the function that begins here.
    Return(u64),
}

/// What a probe's handler is told.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hit {
    /// For [`Place::Return`], the call's nanoseconds.
    pub(crate) duration: u64,
    /// What the LBR control register held, if the records are frozen while the handler runs.
    pub(crate) frozen: Option<u64>,
}

/// A probe in kernel code. CPU hotplug must not be locked while it is made or dropped.
pub(crate) struct Probe {
    handle: Handle,
    _callback: Boxed,
}

impl Probe {
    /// Has `hit` called, in any context.
    pub(crate) fn new(
        place: Place,
        hit: impl Fn(&Local, Hit) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (symbol, address, timed) = match place {
            Place::Symbol(name) => (name.as_char_ptr(), 0, false),
            Place::Address(address) => (core::ptr::null(), address, false),
            Place::Return(address) => (core::ptr::null(), address, true),
        };
        let closure = move |local: &Local, arguments: Arguments| {
            let frozen = (arguments.what != 0).then_some(arguments.b);
            hit(
                local,
                Hit {
                    duration: arguments.a,
                    frozen,
                },
            );
            true
        };
        // SAFETY: The shim calls it through `call()`.
        let callback = Boxed::new(unsafe { with_local(closure) })?;
        // SAFETY: The name is static, the callback stays until `drop` has removed the probe, and
        // kprobes checks the address.
        let raw = unsafe { hypertrace_probe_add(symbol, address, timed, callback.as_ptr()) };
        Ok(Self {
            handle: Handle::new(raw)?,
            _callback: callback,
        })
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // SAFETY: The probe is ours, and removal waits for running handlers.
        unsafe { hypertrace_probe_remove(self.handle.as_ptr()) }
    }
}
