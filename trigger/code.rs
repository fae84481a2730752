// SPDX-License-Identifier: GPL-2.0

//! The trigger on new code, which lets a recorder save that code before it can run or vanish.

use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    }, //
};

use super::rule::{
    Hit,
    Rule, //
};
use crate::{
    sys::{
        cpu::Local,
        memory::CHARGED,
        probe::{
            Code,
            Probe, //
        },
        table_of,
        task_hook::{
            Order,
            Source,
            TaskHook, //
        },
        wait, //
    },
    task::Deferred, //
};

/// How many files are remembered, as a power of two.
const FILE_BITS: u32 = 12;

/// Hashes of the files that were seen lately. One that is forgotten merely fires again.
struct Files(KVVec<Atomic<u64>>);

impl Files {
    fn is_new(&self, identity: [u64; 5]) -> bool {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(GOLDEN_RATIO);
        let hash = identity.into_iter().fold(1_u64, mix);
        let slot = self.0.get((hash >> (u64::BITS - FILE_BITS)) as usize);
        slot.is_none_or(|slot| slot.xchg(hash, Relaxed) != hash)
    }
}

/// What a task does once its mapping is complete.
struct Afterwards {
    rule: Arc<Rule>,
    fire: Deferred,
    stamp: Deferred,
}

impl Afterwards {
    fn new(rule: &Arc<Rule>) -> Result<Self> {
        let work = |fires| {
            let rule = rule.clone();
            Deferred::new(move || {
                Local::with(|local| {
                    rule.context.pt.sync_here(local);
                    if fires {
                        rule.hit(local, Hit::default());
                    }
                });
                Ok(())
            })
        };
        Ok(Self {
            rule: rule.clone(),
            fire: work(true)?,
            stamp: work(false)?,
        })
    }

    fn queue(&self, local: &Local, work: &Deferred) {
        if work.queue(local).is_err_and(|error| error != EAGAIN) {
            work.forget();
            self.rule.missed.add(1, Relaxed);
        }
    }

    fn on_scheduled(&self, local: &Local) {
        for work in [&self.fire, &self.stamp] {
            if work.is_postponed() {
                self.queue(local, work);
            }
        }
    }
}

/// Delivers the hits until it is dropped.
pub(super) struct Watch {
    _probe: Probe,
    _scheduler: Option<TaskHook>,
}

impl Watch {
    /// The probe comes before perf's record of the mapping, and the task's work after it.
    pub(super) fn new(rule: &Arc<Rule>) -> Result<Self> {
        let files = Files(table_of(1 << FILE_BITS, || Atomic::new(0))?);
        let afterwards = Arc::new(Afterwards::new(rule)?, CHARGED)?;
        // Every context switch pays for the hook, so it is there only if it can be needed.
        let scheduler = wait::may_postpone_work().then(|| {
            let afterwards = afterwards.clone();
            TaskHook::new(&[Source::Scheduled], Order::Normal, move |local, _| {
                afterwards.on_scheduled(local)
            })
        });
        let scheduler = scheduler.transpose()?;
        let probe = Probe::on_code(move |local, code| {
            if !afterwards.rule.concerns_current() {
                return;
            }
            // Each start of the trace writes a PSB, and with it the time.
            afterwards.rule.context.pt.sync_here(local);
            let work = match code {
                Code::File(identity) if !files.is_new(identity) => &afterwards.stamp,
                _ => &afterwards.fire,
            };
            afterwards.queue(local, work);
        })?;
        Ok(Self {
            _probe: probe,
            _scheduler: scheduler,
        })
    }
}
