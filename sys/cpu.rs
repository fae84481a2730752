// SPDX-License-Identifier: GPL-2.0

//! The current CPU, sets of CPUs, and calls on other CPUs.

use kernel::{
    bindings,
    cpu::{
        nr_cpu_ids,
        CpuId, //
    },
    cpumask::CpumaskVar,
    num::casts::u32_as_usize,
    prelude::*,
    types::NotThreadSafe, //
};

use super::shim;

shim::wrap! {
    /// Returns the CPU that the caller was on a moment ago.
    pub(crate) fn current() -> u32 = hypertrace_cpu;
    /// Tells whether the CPU exists and is online.
    pub(crate) fn is_online(cpu: u32) -> bool = hypertrace_cpu_online;
    /// Tells whether the CPU is online or may come to be.
    pub(crate) fn is_possible(cpu: u32) -> bool = hypertrace_cpu_possible;
    fn is_vmx_on() -> bool = hypertrace_vmx_on;
    /// Tells whether this is an NMI, or an exception that the kernel treats as one.
    pub(super) fn in_nmi() -> bool = hypertrace_in_nmi;
    /// Tells whether user mode runs on page tables of its own.
    pub(crate) fn has_page_table_isolation() -> bool = hypertrace_page_table_isolation;
    /// Returns the width of a canonical address.
    pub(crate) fn virtual_bits() -> u32 = hypertrace_virtual_bits;
    /// Returns the width of a physical address.
    pub(crate) fn physical_bits() -> u32 = hypertrace_physical_bits;
    /// Returns the time-stamp counter's frequency.
    pub(crate) fn tsc_khz() -> u32 = hypertrace_tsc_khz;
    /// Reads the time-stamp counter.
    pub(crate) fn tsc() -> u64 = hypertrace_tsc;
    /// Spins for 100 microseconds.
    pub(crate) fn delay_100us() = hypertrace_delay_100us;
}

/// Returns `CLOCK_MONOTONIC` in nanoseconds, in any context.
pub(crate) fn now() -> u64 {
    // SAFETY: The function requires nothing.
    unsafe { bindings::ktime_get_mono_fast_ns() }
}

/// Proof that interrupts are off, so that the code stays on one CPU. NMIs can still arrive.
///
/// Unlike the `kernel` crate's token, it can be had inside an NMI.
pub(crate) struct Local {
    cpu: u32,
    _not_send: NotThreadSafe,
}

impl Local {
    /// Runs `f` with interrupts off.
    pub(crate) fn with<R>(f: impl FnOnce(&Local) -> R) -> R {
        let mut flags = 0;
        // SAFETY: The flags are restored below, after the token's last use.
        let result = f(&unsafe { Self::assume(shim::hypertrace_irq_save(&mut flags)) });
        // SAFETY: `flags` is from the matching save.
        unsafe { shim::hypertrace_irq_restore(flags) };
        result
    }

    /// # Safety
    ///
    /// This must be CPU `cpu`, and interrupts must stay off while the token lives.
    unsafe fn assume(cpu: u32) -> Self {
        Self {
            cpu,
            _not_send: NotThreadSafe,
        }
    }

    pub(crate) fn cpu(&self) -> u32 {
        self.cpu
    }

    /// Returns EAX, EBX, ECX and EDX of a CPUID leaf, or zeros if the CPU lacks the leaf.
    pub(crate) fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        const EXTENDED: u32 = 0x8000_0000;
        #[allow(unused_unsafe, reason = "newer compilers call it safe")]
        // SAFETY: Every x86-64 processor has CPUID.
        let cpuid = |leaf, subleaf| unsafe { core::arch::x86_64::__cpuid_count(leaf, subleaf) };

        if leaf > cpuid(leaf & EXTENDED, 0).eax {
            return [0; 4];
        }
        let result = cpuid(leaf, subleaf);
        [result.eax, result.ebx, result.ecx, result.edx]
    }

    /// Tells whether a hypervisor has switched VMX on.
    pub(crate) fn is_vmx_on(&self) -> bool {
        is_vmx_on()
    }
}

/// One `T` for each possible CPU, each in cache lines of its own.
pub(crate) struct PerCpu<T>(KVVec<CacheAligned<T>>);

#[repr(align(64))]
struct CacheAligned<T>(T);

impl<T> PerCpu<T> {
    pub(crate) fn new(mut make: impl FnMut() -> T) -> Result<Self> {
        super::table_of(u32_as_usize(nr_cpu_ids()), || CacheAligned(make())).map(Self)
    }

    pub(crate) fn get(&self, cpu: u32) -> Option<&T> {
        self.0.get(u32_as_usize(cpu)).map(|value| &value.0)
    }

    pub(crate) fn get_mut(&mut self, cpu: u32) -> Option<&mut T> {
        self.0.get_mut(u32_as_usize(cpu)).map(|value| &mut value.0)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|value| &value.0)
    }
}

/// Keeps CPUs from going offline or coming online. It must not be taken twice.
pub(crate) struct HotplugGuard(NotThreadSafe);

impl HotplugGuard {
    pub(crate) fn new() -> Self {
        // SAFETY: Unlocked by `drop`, on the same thread.
        unsafe { bindings::cpus_read_lock() };
        Self(NotThreadSafe)
    }
}

impl Drop for HotplugGuard {
    fn drop(&mut self) {
        // SAFETY: Locked by `new`.
        unsafe { bindings::cpus_read_unlock() };
    }
}

/// A fixed set of CPUs.
pub(crate) struct CpuSet {
    mask: CpumaskVar,
    /// The same CPUs in rising order, so that a small set is quick on a large machine.
    list: KVec<u32>,
}

// SAFETY: The mask is plain memory that the set owns.
unsafe impl Send for CpuSet {}
// SAFETY: The mask never changes after construction.
unsafe impl Sync for CpuSet {}

impl CpuSet {
    /// Collects the possible CPUs that `wanted` accepts.
    pub(crate) fn new(wanted: impl Fn(u32) -> bool) -> Result<Self> {
        let mut mask = CpumaskVar::new_zero(GFP_KERNEL)?;
        let mut list = KVec::new();
        for cpu in (0..nr_cpu_ids()).filter(|&cpu| wanted(cpu)) {
            mask.set(CpuId::from_u32(cpu).ok_or(EINVAL)?);
            list.push(cpu, GFP_KERNEL)?;
        }
        Ok(Self { mask, list })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.list.iter().copied()
    }

    pub(crate) fn contains(&self, cpu: u32) -> bool {
        self.list.binary_search(&cpu).is_ok()
    }

    /// Calls `f` for each CPU of the set and waits. Task context only.
    ///
    /// `f` gets the CPU that it is called for. It runs on that CPU if it is online, and otherwise
    /// on the caller's.
    pub(crate) fn broadcast(&self, _: &HotplugGuard, f: &(dyn Fn(&Local, u32) + Sync)) {
        let on_own_cpu = |local: &Local| f(local, local.cpu);
        let call: Call<'_> = &on_own_cpu;
        // SAFETY: `call` outlives the cross-CPU calls, because this waits for them.
        unsafe {
            bindings::on_each_cpu_cond_mask(
                None,
                Some(on_interrupt),
                core::ptr::from_ref(&call).cast_mut().cast(),
                true,
                self.mask.as_raw(),
            )
        };
        for cpu in self.iter().filter(|&cpu| !is_online(cpu)) {
            Local::with(|local| f(local, cpu));
        }
    }
}

type Call<'a> = &'a (dyn Fn(&Local) + Sync);

/// # Safety
///
/// `call` must point to a live [`Call`].
unsafe extern "C" fn on_interrupt(call: *mut c_void) {
    // SAFETY: By this function's requirement.
    Local::with(unsafe { *call.cast::<Call<'_>>() });
}

/// Runs `f` on one CPU and returns its result, or `None` if the CPU is offline. Task context only.
pub(crate) fn run_on<R: Send>(cpu: u32, f: impl FnOnce(&Local) -> R + Send) -> Option<R> {
    type Once<'a> = &'a mut (dyn FnMut(&Local) + Send);

    /// # Safety
    ///
    /// `call` must point to a [`Once`] that nothing else uses meanwhile.
    unsafe extern "C" fn run(call: *mut c_void) {
        // SAFETY: By this function's requirement.
        Local::with(unsafe { &mut **call.cast::<Once<'_>>() });
    }

    let (mut f, mut result) = (Some(f), None);
    let mut call: Once<'_> = &mut |local: &Local| result = f.take().map(|f| f(local));
    let (cpu, call) = (c_int::try_from(cpu).ok()?, core::ptr::from_mut(&mut call));
    // SAFETY: This waits for the call. The kernel checks the CPU's number.
    unsafe { bindings::smp_call_function_single(cpu, Some(run), call.cast(), true) };
    result
}
