// SPDX-License-Identifier: GPL-2.0

//! A session's LBR operations. They run in task context, under the session's mutex.

use kernel::{
    prelude::*,
    sync::{
        atomic::{
            AtomicFlag,
            Relaxed, //
        },
        Arc, //
    }, //
};

use super::{
    backend::Unit,
    engine::{
        Engine,
        Occasion,
        Shared, //
    },
    filter::Filter,
    recorder::Recorder, //
};
use crate::{
    common::{
        claims::{
            Claim,
            Facility, //
        },
        refusal::try_broadcast,
        slots::Slots,
        Outcome,
        Refusal, //
    },
    sys::{
        cpu::{
            self,
            CpuSet,
            HotplugGuard,
            Local, //
        },
        perf::IdleEvent,
        uapi, //
    },
    task::{
        table::ThreadTable,
        Target, //
    }, //
};

struct Enabled {
    uses_hypervisor: bool,
    /// Keeps perf's PT away where it cannot run beside LBR.
    _reservation: Option<IdleEvent>,
    claim: Claim,
}

/// The CPUs that a request is for.
#[derive(Clone, Copy)]
pub(crate) enum Choice {
    All,
    One(u32),
}

pub(crate) struct Control {
    recorder: Arc<Recorder>,
    filter: Filter,
    enabled: Option<Enabled>,
}

impl Control {
    pub(crate) fn new(recorder: Arc<Recorder>) -> Self {
        Self {
            recorder,
            filter: Filter::default(),
            enabled: None,
        }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.enabled.is_some()
    }

    pub(crate) fn uses_hypervisor(&self) -> bool {
        self.enabled.as_ref().is_some_and(|e| e.uses_hypervisor)
    }

    pub(crate) fn filter(&self) -> Filter {
        self.filter
    }

    fn cpus(&self) -> Outcome<&CpuSet> {
        let enabled = self.enabled.as_ref();
        let enabled = enabled.ok_or_else(|| Refusal::new(uapi::REASON_LBR_OFF))?;
        Ok(enabled.claim.cpus())
    }

    fn engines(&self) -> &Slots<Engine> {
        &self.recorder.hardware.engines
    }

    /// Calls `f` on each chosen CPU that is online.
    fn for_chosen(
        &self,
        choice: Choice,
        f: impl Fn(&Local, &mut Engine) -> Outcome + Sync,
    ) -> Outcome {
        let cpus = self.cpus()?;
        match choice {
            Choice::All => {
                self.engines()
                    .for_each(&HotplugGuard::new(), cpus, |local, _, engine| {
                        if engine.is_attached() {
                            f(local, engine)?;
                        }
                        Ok(())
                    })
            }
            Choice::One(cpu) => {
                let call = |local: &Local| self.recorder.with_engine(local, cpu, |e| f(local, e));
                let outcome = cpu::run_on(cpu, call).flatten();
                outcome
                    .unwrap_or_else(|| Err(Refusal::new(uapi::REASON_CPU)))
                    .map_err(|refusal| refusal.on(cpu))
            }
        }
    }

    pub(crate) fn enable(&mut self, cpus: &Arc<CpuSet>, target: Option<&Arc<Target>>) -> Outcome {
        if self.is_enabled() {
            return self.set_filter(cpus, self.filter);
        }
        check(cpus, self.filter)?;
        let (recorder, hardware) = (&self.recorder, &self.recorder.hardware);
        let session = recorder.reader.session;
        let claim = hardware.claims.claim(Facility::Lbr, cpus, session)?;
        let _reservation = self.reserve()?;
        recorder.expect_snapshots()?;
        let shared = Shared {
            target: target.cloned(),
            histories: target.map(|_| ThreadTable::new()).transpose()?,
            hypervisor: hardware.guest_access(),
        };
        let shared = Arc::new(shared, GFP_KERNEL_ACCOUNT)?;
        self.set_shared(Some(shared.clone()));

        let hotplug = HotplugGuard::new();
        let install = |cpu| -> Outcome {
            let engine = Engine::new(recorder.clone(), shared.clone(), self.filter);
            let engine = KBox::new(engine, GFP_KERNEL_ACCOUNT)?;
            hardware.engines.replace(cpu, Some(engine));
            Ok(())
        };
        let attached = cpus.iter().try_for_each(install).and_then(|()| {
            self.engines()
                .for_each(&hotplug, cpus, |local, cpu, engine| {
                    if cpu == local.cpu() {
                        engine.attach(local)?;
                    }
                    Ok(())
                })
        });
        if attached.is_err() {
            self.tear_down(&hotplug, cpus, false);
        }
        drop(hotplug);
        attached?;

        self.enabled = Some(Enabled {
            uses_hypervisor: shared.hypervisor.is_some(),
            _reservation,
            claim,
        });
        Ok(())
    }

    fn reserve(&self) -> Outcome<Option<IdleEvent>> {
        if !self.recorder.hardware.claims.are_exclusive() {
            return Ok(None);
        }
        // The event counts for the whole machine, and x86 cannot take its first CPU offline.
        match IdleEvent::with_branch_stack(0) {
            Ok(event) => Ok(Some(event)),
            Err(EBUSY) => Err(Refusal::new(uapi::REASON_EXCLUSIVE)),
            Err(ENOMEM) => Err(ENOMEM.into()),
            // perf has no LBR driver here, and so no arbiter.
            Err(_) => Ok(None),
        }
    }

    fn set_shared(&self, shared: Option<Arc<Shared>>) {
        let _old = Local::with(|local| {
            let mut present = self.recorder.shared.lock(local)?;
            core::mem::replace(&mut *present, shared)
        });
    }

    fn tear_down(&self, hotplug: &HotplugGuard, cpus: &CpuSet, clear: bool) {
        let _ = self.engines().for_each(hotplug, cpus, |local, _, engine| {
            engine.detach(local, clear);
            Ok(())
        });
        for cpu in cpus.iter() {
            self.engines().replace(cpu, None);
        }
        self.set_shared(None);
    }

    fn stop(&mut self, clear: bool) -> Outcome {
        self.tear_down(&HotplugGuard::new(), self.cpus()?, clear);
        self.enabled = None;
        Ok(())
    }

    pub(crate) fn disable(&mut self) -> Outcome {
        self.stop(false)
    }

    pub(crate) fn flush(&mut self) {
        let _ = self.stop(true);
        self.recorder.clear_snapshots();
    }

    pub(crate) fn set_filter(&mut self, cpus: &CpuSet, filter: Filter) -> Outcome {
        check(cpus, filter)?;
        if self.is_enabled() {
            let hotplug = HotplugGuard::new();
            let apply = |filter| {
                self.engines().for_each(&hotplug, cpus, |local, _, engine| {
                    engine.stored_filter = filter;
                    engine.restart(local, None)
                })
            };
            let applied = apply(filter);
            if applied.is_err() {
                let _ = apply(self.filter);
            }
            self.recorder.clear_histories();
            applied?;
        }
        self.filter = filter;
        Ok(())
    }

    pub(crate) fn is_recording(&self, choice: Choice) -> Outcome<bool> {
        let all = AtomicFlag::new(true);
        self.for_chosen(choice, |local, engine| {
            if !engine.is_recording(local)? {
                all.store(false, Relaxed);
            }
            Ok(())
        })?;
        Ok(all.load(Relaxed))
    }

    pub(crate) fn save(&self, choice: Choice, print: bool) -> Outcome {
        let occasion = Occasion::of(uapi::LBR_CAUSE_REQUEST);
        self.for_chosen(choice, |local, engine| {
            engine.save(local, occasion).map(drop)
        })?;
        let is_chosen = |&cpu: &u32| !matches!(choice, Choice::One(other) if other != cpu);
        for cpu in self.cpus()?.iter().filter(|cpu| print && is_chosen(cpu)) {
            Local::with(|local| self.recorder.print(local, cpu));
        }
        Ok(())
    }

    /// Clears the records and restarts with `filter`, or with the session's.
    pub(crate) fn restore(&self, choice: Choice, filter: Option<Filter>) -> Outcome {
        if let Some(filter) = filter {
            check(self.cpus()?, filter)?;
        }
        self.for_chosen(choice, |local, engine| engine.restart(local, filter))?;
        if matches!(choice, Choice::All) {
            self.recorder.clear_histories();
        }
        Ok(())
    }
}

/// Checks that each online CPU has LBR with this filter, and that the caller may use it.
fn check(cpus: &CpuSet, filter: Filter) -> Outcome {
    try_broadcast(cpus, &HotplugGuard::new(), |local, cpu| {
        if cpu == local.cpu() {
            Unit::detect(local)?.check(filter)?;
        }
        Ok(())
    })?;
    filter.check_lockdown()
}

impl Drop for Control {
    fn drop(&mut self) {
        self.flush();
    }
}
