// SPDX-License-Identifier: GPL-2.0

//! Kprobes.

use kernel::{
    error::from_err_ptr,
    prelude::*, //
};

use super::{
    cpu::Local,
    shim, //
};

shim::wrap! {
    fn is_own_text(address: u64) -> bool = hypertrace_is_own_text;
    fn ftrace_site_end() -> u32 = hypertrace_ftrace_site_end;
}

/// Calls that can be timed at once, over all tasks.
const TIMED_CALLS: u32 = 512;

/// Where a probe fires.
pub(crate) enum Place {
    /// At the start of a function, by a trap, which is slow to hit but quick to place and remove.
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
    /// For [`Place::Return`], the call's result, and at a function's start its first argument.
    pub(crate) value: u64,
    /// What the LBR control register held, if the records are frozen while the handler runs.
    pub(crate) frozen: Option<u64>,
}

/// What an executable mapping holds.
#[derive(Clone, Copy)]
pub(crate) enum Code {
    /// The contents of a file. These words change when the file does.
    File([u64; 5]),
    /// What the process has put there.
    Memory,
}

/// A probe in kernel code. CPU hotplug must not be locked while it is made or dropped.
pub(crate) struct Probe {
    probe: *mut shim::hypertrace_probe,
    _hit: KBox<dyn Send + Sync>,
}

// SAFETY: A probe can be removed from any thread.
unsafe impl Send for Probe {}
// SAFETY: A shared reference gives no access.
unsafe impl Sync for Probe {}

impl Probe {
    /// Has `hit` called, in any context.
    pub(crate) fn new<F: Fn(&Local, Hit) + Send + Sync + 'static>(
        place: Place,
        hit: F,
    ) -> Result<Self> {
        let hit = KBox::new(hit, GFP_KERNEL)?;
        let base = shim::hypertrace_probe_request {
            symbol: core::ptr::null(),
            offset: 0,
            address: 0,
            timed_calls: 0,
            unoptimised: false,
            hit: Some(Self::on_hit::<F>),
            context: core::ptr::from_ref::<F>(&hit).cast_mut().cast(),
        };
        // SAFETY: The name is static, the closure stays until `drop` has removed the probe, and
        // kprobes checks the address.
        let add = |request| from_err_ptr(unsafe { shim::hypertrace_probe_add(&request) });
        let at = |address, timed_calls| {
            if is_own_text(address) {
                return Err(EINVAL);
            }
            add(shim::hypertrace_probe_request {
                address,
                timed_calls,
                ..base
            })
        };
        let probe = match place {
            Place::Address(address) => at(address, 0),
            Place::Return(address) => at(address, TIMED_CALLS),
            Place::Symbol(name) => {
                let symbol = name.as_char_ptr();
                let after = |offset| {
                    add(shim::hypertrace_probe_request {
                        symbol,
                        offset,
                        unoptimised: true,
                        ..base
                    })
                };
                // A probe on ftrace's site makes ftrace visit every function of the kernel.
                match after(ftrace_site_end()) {
                    Err(error) if error != ENOMEM => after(0),
                    added => added,
                }
            }
        }?;
        Ok(Self { probe, _hit: hit })
    }

    /// # Safety
    ///
    /// `hit` must point to a live `F`.
    unsafe extern "C" fn on_hit<F: Fn(&Local, Hit)>(
        hit: *mut c_void,
        value: u64,
        duration: u64,
        is_frozen: bool,
        control: u64,
    ) {
        // SAFETY: By this function's requirement.
        let hit = unsafe { &*hit.cast::<F>() };
        let frozen = is_frozen.then_some(control);
        let told = Hit {
            duration,
            value,
            frozen,
        };
        Local::with(|local| hit(local, told));
    }

    /// Has `mapping` called whenever a task makes memory executable, just before perf learns of it.
    pub(crate) fn on_code(mapping: impl Fn(&Local, Code) + Send + Sync + 'static) -> Result<Self> {
        Self::new(Place::Symbol(c"perf_event_mmap"), move |local, hit| {
            let mut raw = shim::hypertrace_mapping {
                is_executable: false,
                may_differ: false,
                identity: [0; 5],
            };
            // SAFETY: The argument of `perf_event_mmap` is a VMA, which its caller has locked.
            unsafe { shim::hypertrace_describe_mapping(hit.value as *const c_void, &mut raw) };
            if raw.is_executable {
                let is_pristine = !raw.may_differ && raw.identity != [0; 5];
                mapping(
                    local,
                    if is_pristine {
                        Code::File(raw.identity)
                    } else {
                        Code::Memory
                    },
                );
            }
        })
    }

    /// Returns how many calls there was no room to watch.
    pub(crate) fn missed(&self) -> u64 {
        // SAFETY: The probe is ours.
        unsafe { shim::hypertrace_probe_missed(self.probe) }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // SAFETY: The probe is ours, and removal waits for running handlers.
        unsafe { shim::hypertrace_probe_remove(self.probe) }
    }
}
