// SPDX-License-Identifier: GPL-2.0

//! An example of the Rust API. It loads only while a session has LBR enabled on the loading CPU.

use kernel::{
    bindings,
    cpu::CpuId,
    error::to_result,
    prelude::*, //
};

#[expect(dead_code, reason = "the wrapper offers more than one module needs")]
#[path = "../../include/hypertrace_kernel.rs"]
mod hypertrace;

module! {
    type: Client,
    name: "hypertrace_rust_client",
    description: "Example of the Rust API of hypertrace_rs",
    license: "GPL",
}

/// Hides user mode and conditional branches. Returns stay, since a retpoline calls by returning.
const FILTER: u32 = 0x6;

#[inline(never)]
fn landmark() -> u32 {
    core::hint::black_box(1)
}

struct Saved {
    snapshot: KBox<hypertrace::Snapshot>,
    result: Result,
}

/// Calls the landmark, and saves the records.
///
/// # Safety
///
/// `saved` must point to a [`Saved`] that nothing else uses.
unsafe extern "C" fn call_and_save(saved: *mut c_void) {
    // SAFETY: By this function's requirement.
    let saved = unsafe { &mut *saved.cast::<Saved>() };
    core::hint::black_box::<fn() -> u32>(landmark)();
    saved.result = hypertrace::lbr_save(&mut saved.snapshot);
}

struct Client;

impl kernel::Module for Client {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let mut saved = Saved {
            snapshot: KBox::new(hypertrace::Snapshot::default(), GFP_KERNEL)?,
            result: Ok(()),
        };
        let target: fn() -> u32 = landmark;

        hypertrace::lbr_restore_by_filter(FILTER)?;
        // With interrupts off, since one would push the call out of the records.
        let (cpu, argument) = (CpuId::current().as_u32() as c_int, &raw mut saved);
        #[allow(clippy::useless_conversion, reason = "an `int` before Linux 7.3")]
        let wait = true.into();
        // SAFETY: The argument is a `Saved`, and the call returns only after the function has.
        to_result(unsafe {
            bindings::smp_call_function_single(cpu, Some(call_and_save), argument.cast(), wait)
        })?;
        hypertrace::lbr_restore()?;
        let snapshot = saved.result.map(|()| saved.snapshot)?;

        let is_ours = |record: &hypertrace::Record| record.to == target as usize as u64;
        pr_info!(
            "recording {}, filter {:#x}, found the call {}\n",
            hypertrace::lbr_check(),
            snapshot.filter,
            snapshot.records().iter().any(is_ours)
        );
        // A pause needs PT, which the session may or may not have.
        if hypertrace::pt_pause().is_ok() {
            hypertrace::pt_resume()?;
        }
        Ok(Self)
    }
}
