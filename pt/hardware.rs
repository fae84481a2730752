// SPDX-License-Identifier: GPL-2.0

//! The machine's PT: each CPU's capabilities, its engine and its reservation against perf.

use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            AtomicFlag,
            Relaxed, //
        },
        Arc, //
    }, //
};

use super::{
    buffer::Budget,
    caps,
    engine::Engine, //
};
use crate::{
    common::{
        boxed_mutex,
        claims::Claims,
        refusal::ensure,
        slots::Slots,
        BoxedMutex,
        Outcome,
        Refusal, //
    },
    sys::{
        cpu::{
            self,
            HotplugGuard,
            Local,
            PerCpu, //
        },
        lock::{
            lock_class,
            nmi_lock,
            NmiLock, //
        },
        machine,
        msr::Fault,
        perf::{
            self,
            IdleEvent, //
        },
        uapi,
        work::Kicker, //
    }, //
};

struct CpuState {
    /// Read on first need, and again when the CPU returns to a session.
    info: NmiLock<Option<uapi::cpu_info>>,
    /// perf took the CPU while it was offline.
    lost: AtomicFlag,
}

pub(crate) struct Hardware {
    pub(super) claims: Arc<Claims>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) engines: Arc<Slots<Engine>>,
    /// Syncs a CPU's engine.
    pub(super) resync: Kicker,
    cpus: PerCpu<CpuState>,
    /// perf's PT driver is exclusive, so an event of ours keeps every other off a CPU.
    reservations: BoxedMutex<PerCpu<Option<IdleEvent>>>,
    /// The type of perf's PT driver. Without that driver there is no one to keep off.
    pmu_type: Option<u32>,
    /// perf's NMI handler acknowledges ToPA interrupts for us. perf has none if it found the
    /// counters broken, whatever CPUID says.
    can_stream: bool,
    shutting_down: AtomicFlag,
    generation: Atomic<u64>,
}

impl Hardware {
    pub(crate) fn new(claims: Arc<Claims>, budget: Budget) -> Result<Self> {
        let pmu_type = perf::pmu_type(c"intel_pt")?;
        let mut has_counters = false;
        for name in [c"cpu", c"cpu_core", c"cpu_atom"] {
            has_counters = has_counters || perf::pmu_type(name)?.is_some();
        }
        let reservations = PerCpu::new(|| None)?;
        let engines = Arc::new(
            Slots::<Engine>::new(lock_class!(c"hypertrace PT engine"))?,
            GFP_KERNEL,
        )?;
        let all = engines.clone();
        Ok(Self {
            claims,
            budget: Arc::new(budget, GFP_KERNEL)?,
            engines,
            resync: Kicker::new(move |local| all.visit(local, local.cpu(), |e| e.sync(local)))?,
            cpus: PerCpu::new(|| CpuState {
                info: nmi_lock!(c"hypertrace CPU info", None),
                lost: AtomicFlag::new(false),
            })?,
            reservations: boxed_mutex!(reservations)?,
            pmu_type,
            can_stream: pmu_type.is_some() && has_counters && Local::with(caps::has_interrupt),
            shutting_down: AtomicFlag::new(false),
            generation: Atomic::new(1),
        })
    }

    pub(crate) fn can_stream(&self) -> bool {
        self.can_stream
    }

    pub(super) fn next_generation(&self) -> u64 {
        self.generation.fetch_add(1, Relaxed)
    }

    /// Describes a CPU. One that has never been seen online passes for CPU 0. Task context only.
    pub(crate) fn info(&self, cpu: u32) -> uapi::cpu_info {
        let known = |cpu| {
            Local::with(|local| *self.cpus.get(cpu)?.info.lock(local)?)
                .or_else(|| cpu::run_on(cpu, |local| self.learn(local)))
        };
        known(cpu)
            .or_else(|| known(0).map(|first| uapi::cpu_info { cpu, ..first }))
            .unwrap_or_else(uapi::zeroed)
    }

    /// Describes these CPUs now, since one may be offline by the time that it is enabled.
    pub(crate) fn meet(&self, cpus: &cpu::CpuSet) {
        for cpu in cpus.iter() {
            self.info(cpu);
        }
    }

    fn learn(&self, local: &Local) -> uapi::cpu_info {
        let info = caps::describe(local);
        if let Some(mut known) = self.cpus.get(local.cpu()).and_then(|s| s.info.lock(local)) {
            *known = Some(info);
        }
        info
    }

    /// Reserves a claimed CPU and gives it a detached engine.
    pub(super) fn install(&self, _: &HotplugGuard, engine: KBox<Engine>) -> Outcome {
        let cpu = engine.info.cpu;
        self.engines.replace(cpu, Some(engine));
        if cpu::is_online(cpu) {
            self.reserve(cpu).map_err(|error| match error {
                EBUSY => Refusal::new(uapi::REASON_FOREIGN).on(cpu),
                _ => Refusal::from(error).on(cpu),
            })?;
        }
        Ok(())
    }

    /// Undoes [`Self::install`], after the engine was told to detach.
    pub(super) fn remove(&self, _: &HotplugGuard, cpu: u32) {
        drop(self.engines.replace(cpu, None));
        let reservation = self.reservations.lock().get_mut(cpu).and_then(Option::take);
        drop(reservation);
    }

    /// An event is void once its CPU has been offline, but it keeps perf's per-task events away
    /// until the new one is there.
    fn reserve(&self, cpu: u32) -> Result {
        if let Some(pmu_type) = self.pmu_type {
            let event = IdleEvent::of_pmu(cpu, pmu_type)?;
            *self.reservations.lock().get_mut(cpu).ok_or(ENXIO)? = Some(event);
        }
        Ok(())
    }

    /// Attaches an engine to this CPU.
    pub(super) fn attach(&self, local: &Local, engine: &mut Engine) -> Outcome {
        ensure!(
            !self.shutting_down.load(Relaxed) && !machine::is_going_down(),
            uapi::REASON_SHUTDOWN
        );
        engine.attach(local)
    }

    /// Runs on a CPU that has come online. May sleep.
    pub(crate) fn on_online(&self, cpu: u32) {
        let Some(state) = self.cpus.get(cpu) else {
            return;
        };
        let has_engine = Local::with(|local| {
            self.learn(local);
            self.engines.with(local, cpu, |_| ()).is_ok()
        });
        let lost = has_engine && self.reserve(cpu).is_err();
        state.lost.store(lost, Relaxed);
    }

    pub(crate) fn on_resume(&self, local: &Local) {
        let state = self.cpus.get(local.cpu());
        let lost = state.is_some_and(|state| state.lost.load(Relaxed));
        let resumed = self.engines.here(local, |engine| {
            if lost || self.attach(local, engine).is_err() {
                engine.fail(local);
                return engine.detach(local);
            }
            engine.sync(local);
            Ok(())
        });
        log_failed_detach(local, resumed);
    }

    pub(crate) fn on_suspend(&self, local: &Local) {
        let detached = self.engines.here(local, |engine| {
            engine.session().pollers.wake_soon(local);
            engine.detach(local)
        });
        log_failed_detach(local, detached);
    }

    /// Without this, the CPU would go on writing into the next kernel's memory.
    pub(crate) fn on_shutdown(&self, local: &Local) {
        self.shutting_down.store(true, Relaxed);
        self.on_suspend(local);
    }

    pub(crate) fn on_nmi(&self, local: &Local) {
        let served = self
            .engines
            .here(local, |engine| engine.on_interrupt(local));
        if served == Err(EBUSY) {
            self.resync.kick(local, local.cpu());
        }
    }

    /// Pauses this CPU's trace. Returns `false` if the crash has interrupted the engine's user.
    pub(crate) fn on_crash(&self, local: &Local) -> bool {
        self.engines.here(local, |engine| engine.on_crash(local)) != Err(EBUSY)
    }
}

/// The engine must be unlocked, because the scheduler takes its lock.
fn log_failed_detach(local: &Local, detached: Result<Result<(), Fault>>) {
    if let Ok(Err(Fault(msr))) = detached {
        pr_err!(
            "CPU {} cannot give PT up: MSR {:#x} faults\n",
            local.cpu(),
            msr.0
        );
    }
}
