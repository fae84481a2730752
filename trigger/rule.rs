// SPDX-License-Identifier: GPL-2.0

//! What a trigger does when it is hit. All of this runs in any context.

use kernel::sync::{
    atomic::{
        Atomic,
        Relaxed, //
    },
    Arc, //
};

use crate::{
    lbr::{
        self,
        Occasion, //
    },
    pt::{
        self,
        Switch, //
    },
    session::Wait,
    sys::{
        cpu::{
            CpuSet,
            Local, //
        },
        task_hook::Signal,
        uapi, //
    },
    task::Target, //
};

/// The parts of a session that its triggers act on.
pub(crate) struct Context {
    pub(crate) cpus: Arc<CpuSet>,
    pub(crate) target: Option<Arc<Target>>,
    pub(crate) pt: Arc<pt::Tracer>,
    pub(crate) lbr: Arc<lbr::Tracer>,
}

pub(super) struct Rule {
    pub(super) request: uapi::trigger_add,
    pub(super) context: Context,
    pub(super) fired: Atomic<u64>,
    pub(super) missed: Atomic<u64>,
}

/// What is known of a hit.
#[derive(Clone, Copy, Default)]
pub(super) struct Hit {
    pub(super) argument: u64,
    /// The nanoseconds of a call that has returned.
    pub(super) duration: u64,
    /// Its result, or the register that was asked for.
    pub(super) value: u64,
    pub(super) signal: Signal,
    /// What the LBR control register held, if the records are frozen.
    pub(super) frozen: Option<u64>,
}

impl Rule {
    pub(super) fn wants_result(&self) -> bool {
        self.request.header.flags & uapi::TRIGGER_RESULT != 0
    }

    /// Tells whether the trigger fires as a call returns, and not as it begins.
    pub(super) fn watches_calls(&self) -> bool {
        self.request.slower_than != 0 || self.wants_result()
    }

    fn is_wanted_result(&self, rax: u64) -> bool {
        let wanted = self.request.first_result as i64..=self.request.last_result as i64;
        let as_int = u32::try_from(rax).map(|eax| i64::from(eax as i32));
        wanted.contains(&(rax as i64)) || as_int.is_ok_and(|result| wanted.contains(&result))
    }

    /// Handles a hit by a task that the session traces.
    pub(super) fn hit(&self, local: &Local, hit: Hit) {
        if hit.duration < self.request.slower_than
            || self.wants_result() && !self.is_wanted_result(hit.value)
            || !self.count_firing()
        {
            return;
        }
        if !self.act(local, hit.frozen) {
            self.fired.fetch_sub(1, Relaxed);
            self.missed.add(1, Relaxed);
            return;
        }

        let Context {
            pt, lbr, target, ..
        } = &self.context;
        let session = pt.session();
        let wait = match self.request.header.flags & uapi::TRIGGER_HOLD {
            0 => Wait::No,
            _ => Wait::ForRelease,
        };
        session.report(local, wait, |event| {
            event.type_ = uapi::EVENT_TRIGGER;
            event.trigger = self.request.id;
            event.argument = hit.argument;
            event.duration = hit.duration;
            event.value = hit.value;
            event.ip = hit.signal.ip;
            event.signal_code = hit.signal.code;
            event.is_fatal = hit.signal.is_fatal.into();
            if self.request.action == uapi::DO_SAVE_LBR {
                lbr.shared
                    .with_snapshot(local, Some(local.cpu()), |lbr| event.lbr = *lbr);
            }
        });
        if let Some(target) = target.as_ref().filter(|_| session.is_behind()) {
            target.hold_current(local, session);
        }
    }

    /// Counts a firing, unless the limit has been reached.
    fn count_firing(&self) -> bool {
        let limit = u64::from(self.request.limit);
        loop {
            let fired = self.fired.load(Relaxed);
            if limit != 0 && fired >= limit {
                return false;
            }
            let more = fired.wrapping_add(1);
            if self.fired.cmpxchg(fired, more, Relaxed).is_ok() {
                return true;
            }
        }
    }

    fn act(&self, local: &Local, frozen: Option<u64>) -> bool {
        let context = &self.context;
        let change = |from, to| context.pt.change_switch(local, &context.cpus, from, to);
        match self.request.action {
            uapi::DO_START => change(Switch::PAUSED, Switch::RUNNING),
            uapi::DO_PAUSE => change(Switch::RUNNING, Switch::PAUSED),
            uapi::DO_SNAPSHOT => change(Switch::RUNNING, Switch::FROZEN),
            uapi::DO_SAVE_LBR => {
                let occasion = Occasion {
                    at_breakpoint: self.request.kind == uapi::ON_USER_ADDRESS,
                    frozen,
                    ..Occasion::of(uapi::LBR_CAUSE_TRIGGER)
                };
                context.lbr.save(local, occasion)
            }
            _ => true,
        }
    }

    /// Tells whether the current task is one that the session traces.
    pub(super) fn concerns_current(&self) -> bool {
        crate::task::is_traced(self.context.target.as_ref())
    }
}
