// SPDX-License-Identifier: GPL-2.0

//! Kernel perf events: idle ones that keep perf off the hardware, and breakpoints.

use kernel::{
    bindings,
    error::from_err_ptr,
    num::casts::u32_as_usize,
    prelude::*,
    sync::{
        atomic::{
            Acquire,
            Atomic,
            AtomicFlag,
            Full,
            Relaxed, //
        },
        Arc, //
    }, //
};

use super::{
    cpu::{
        CpuSet,
        Local,
        PerCpu, //
    },
    hotplug::{
        HotplugState,
        Listener,
        Listening,
        Tell, //
    },
    shim, //
};

/// The type and configuration of two events, from `linux/perf_event.h`.
const CYCLES: (u32, u64) = (0, 0);
const DUMMY: (u32, u64) = (1, 9);

/// A CPU-wide event that is never enabled, and only takes part in perf's arbitration.
pub(crate) struct IdleEvent(*mut shim::perf_event);

// SAFETY: An event can be released from any thread.
unsafe impl Send for IdleEvent {}
// SAFETY: A shared reference gives no access.
unsafe impl Sync for IdleEvent {}

impl IdleEvent {
    fn new(cpu: u32, (type_, config): (u32, u64), branches: bool) -> Result<Self> {
        if cpu >= kernel::cpu::nr_cpu_ids() {
            return Err(ENXIO);
        }
        // SAFETY: The CPU's number is valid, and perf checks the rest.
        from_err_ptr(unsafe { shim::hypertrace_idle_event(cpu, type_, config, branches) }).map(Self)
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
        unsafe { shim::hypertrace_release_event(self.0) }
    }
}

/// Finds the type number of the PMU with this name. CPU hotplug must not be locked.
pub(crate) fn pmu_type(name: &CStr) -> Result<Option<u32>> {
    // x86 cannot take its first CPU offline.
    let any = IdleEvent::new(0, DUMMY, false)?;
    // SAFETY: The event and the name are valid.
    Ok(u32::try_from(unsafe { shim::hypertrace_pmu_type(any.0, name.as_char_ptr()) }).ok())
}

shim::wrap! {
    fn user_address_limit() -> u64 = hypertrace_user_address_limit;
}

/// A task's registers at a breakpoint.
#[derive(Clone, Copy)]
pub(crate) struct Registers<'a>(&'a bindings::pt_regs);

impl Registers<'_> {
    pub(crate) fn ip(self) -> u64 {
        self.0.ip as u64
    }

    pub(crate) fn stack(self) -> u64 {
        self.0.sp as u64
    }

    pub(crate) fn result(self) -> u64 {
        self.0.ax as u64
    }

    /// Returns the register that an `enum hypertrace_register` names, or zero.
    pub(crate) fn get(self, number: u32) -> u64 {
        let r = self.0;
        let all = [
            0, r.ax, r.cx, r.dx, r.bx, r.sp, r.bp, r.si, r.di, r.r8, r.r9, r.r10, r.r11, r.r12,
            r.r13, r.r14, r.r15,
        ];
        all.get(u32_as_usize(number))
            .map_or(0, |&value| value as u64)
    }
}

type OnHit = dyn Fn(&Local, Registers<'_>) + Send + Sync;

/// A breakpoint's events, which come and go with their CPUs.
///
/// # Invariants
///
/// Each event is null or ours, has this structure as its context, and is released on its own CPU.
struct Events {
    events: PerCpu<Atomic<*mut shim::perf_event>>,
    cpus: Arc<CpuSet>,
    address: u64,
    is_placed: AtomicFlag,
    hit: KBox<OnHit>,
}

impl Events {
    /// # Safety
    ///
    /// `event` must be one of a live [`Events`], and `regs` valid.
    unsafe extern "C" fn on_hit(
        event: *mut shim::perf_event,
        _: *mut shim::perf_sample_data,
        regs: *mut bindings::pt_regs,
    ) {
        // SAFETY: By this function's requirement, and the invariant.
        let (this, regs) = unsafe {
            (
                &*shim::hypertrace_event_context(event).cast::<Self>(),
                &*regs,
            )
        };
        Local::with(|local| (this.hit)(local, Registers(regs)));
    }
}

impl Listener for Events {
    fn online(&self, cpu: u32) -> Result {
        let Some(slot) = self.events.get(cpu).filter(|_| self.cpus.contains(cpu)) else {
            return Ok(());
        };
        let context = core::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: Only the hotplug state calls this. It keeps `self` until it has called `offline`.
        let event = unsafe {
            shim::hypertrace_breakpoint_event(cpu, self.address, Some(Self::on_hit), context)
        };
        match from_err_ptr(event) {
            Ok(event) => slot.store(event, kernel::sync::atomic::Release),
            // A breakpoint that cannot be put back is no reason to keep the CPU offline.
            Err(error) if self.is_placed.load(Relaxed) => {
                pr_warn!("CPU {cpu} is back without a trigger's breakpoint ({error:?})\n");
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn offline(&self, cpu: u32) {
        let event = self
            .events
            .get(cpu)
            .map(|slot| slot.xchg(core::ptr::null_mut(), Full));
        if let Some(event) = event.filter(|event| !event.is_null()) {
            // SAFETY: The event is ours. This runs on its CPU, so nothing there is using it.
            unsafe { shim::hypertrace_release_event(event) };
        }
    }
}

// SAFETY: An event belongs to no thread.
unsafe impl Send for Events {}
// SAFETY: The events are reached through atomics, each on its own CPU.
unsafe impl Sync for Events {}

/// A hardware breakpoint on user code, in whatever task runs on the chosen CPUs.
pub(crate) struct Breakpoint {
    _listening: Listening,
    events: Arc<Events>,
}

impl Breakpoint {
    /// Has `hit` called at each hit. CPU hotplug must not be locked.
    pub(crate) fn new(
        hotplug: Arc<HotplugState>,
        cpus: Arc<CpuSet>,
        address: u64,
        hit: impl Fn(&Local, Registers<'_>) + Send + Sync + 'static,
    ) -> Result<Self> {
        if address >= user_address_limit().saturating_sub(8) {
            return Err(EINVAL);
        }
        // INVARIANT: There are no events yet.
        let events = Events {
            events: PerCpu::new(|| Atomic::new(core::ptr::null_mut()))?,
            cpus,
            address,
            is_placed: AtomicFlag::new(false),
            hit: KBox::new(hit, GFP_KERNEL)?,
        };
        let events = Arc::new(events, GFP_KERNEL)?;
        let _listening = Listening::new(hotplug, events.clone(), Tell::AllCpus)?;
        events.is_placed.store(true, Relaxed);
        Ok(Self { _listening, events })
    }

    /// Moves the breakpoint on this CPU alone. A kernel address is ignored.
    pub(crate) fn move_to(&self, local: &Local, address: u64) {
        let event = self
            .events
            .events
            .get(local.cpu())
            .map(|slot| slot.load(Acquire));
        if let Some(event) =
            event.filter(|event| !event.is_null() && address < user_address_limit())
        {
            // SAFETY: The event is this CPU's, and cannot be released while interrupts are off.
            unsafe { shim::hypertrace_breakpoint_move(event, address) };
        }
    }
}
