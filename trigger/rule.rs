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
        Occasion,
        Recorder, //
    },
    pt::{
        Switch,
        Tracer, //
    },
    sys::{
        cpu::{
            CpuSet,
            Local, //
        },
        probe::Hit,
        uapi, //
    },
    task::Target, //
};

/// The parts of a session that its triggers act on.
pub(crate) struct Context {
    pub(crate) cpus: Arc<CpuSet>,
    pub(crate) target: Option<Arc<Target>>,
    pub(crate) tracer: Arc<Tracer>,
    pub(crate) recorder: Arc<Recorder>,
}

pub(super) struct Rule {
    pub(super) request: uapi::trigger_add,
    pub(super) context: Context,
    pub(super) fired: Atomic<u64>,
    pub(super) missed: Atomic<u64>,
}

impl Rule {
    /// Handles a hit by a task that the session traces.
    pub(super) fn hit(&self, local: &Local, argument: u64, Hit { duration, frozen }: Hit) {
        if duration < self.request.slower_than || !self.take_turn() {
            return;
        }
        if !self.act(local, frozen) {
            self.fired.fetch_sub(1, Relaxed);
            self.missed.add(1, Relaxed);
            return;
        }

        let Context {
            recorder, target, ..
        } = &self.context;
        let reader = &recorder.reader;
        let hold = self.request.header.flags & uapi::TRIGGER_HOLD != 0;
        reader.report(local, hold, |event| {
            event.type_ = uapi::EVENT_TRIGGER;
            event.trigger = self.request.id;
            event.argument = argument;
            event.duration = duration;
            if self.request.action == uapi::DO_SAVE_LBR {
                recorder.with_snapshot(local, Some(local.cpu()), |lbr| event.lbr = *lbr);
            }
        });
        if let Some(target) = target.as_ref().filter(|_| reader.is_behind()) {
            target.hold_current(local, reader);
        }
    }

    /// Counts a firing, unless the limit has been reached.
    fn take_turn(&self) -> bool {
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
        let turn = |from, to| context.tracer.turn(local, &context.cpus, from, to);
        match self.request.action {
            uapi::DO_START => turn(Switch::PAUSED, Switch::RUNNING),
            uapi::DO_PAUSE => turn(Switch::RUNNING, Switch::PAUSED),
            uapi::DO_SNAPSHOT => turn(Switch::RUNNING, Switch::FROZEN),
            uapi::DO_SAVE_LBR => {
                let occasion = Occasion {
                    at_breakpoint: self.request.kind == uapi::ON_USER_ADDRESS,
                    frozen,
                    ..Occasion::of(uapi::LBR_CAUSE_TRIGGER)
                };
                context.recorder.save(local, occasion)
            }
            _ => true,
        }
    }

    /// Tells whether the current task is one that the session traces.
    pub(super) fn concerns_current(&self) -> bool {
        crate::task::is_traced(self.context.target.as_ref())
    }
}
