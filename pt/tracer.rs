// SPDX-License-Identifier: GPL-2.0

//! The part of a session's PT that any context can use without the session's mutex.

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
    buffer::Buffer,
    cursor::Quarters,
    engine::Engine,
    hardware::Hardware,
    status::StatusPages, //
};
use crate::{
    common::{
        boxed_mutex,
        BoxedMutex, //
    },
    reader::Reader,
    sys::{
        cpu::{
            CpuSet,
            Local,
            PerCpu, //
        },
        machine,
        uapi, //
    }, //
};

/// Whether a session wants to trace. Above that state is a count of changes, by which an engine
/// that was paused on its own notices a new request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Switch(u32);

impl Switch {
    pub(super) const OFF: Self = Self(0);
    pub(crate) const RUNNING: Self = Self(1);
    pub(crate) const PAUSED: Self = Self(2);
    /// Paused for a snapshot, which no trigger may overwrite.
    pub(crate) const FROZEN: Self = Self(3);
    const STATE: u32 = 3;

    fn state(self) -> Self {
        Self(self.0 & Self::STATE)
    }

    fn then(self, state: Self) -> Self {
        Self((self.0 | Self::STATE).wrapping_add(1) | state.state().0)
    }

    pub(crate) fn is_running(self) -> bool {
        self.state() == Self::RUNNING
    }
}

/// It lives as long as the session, whether PT is enabled or not.
pub(crate) struct Tracer {
    pub(super) hardware: Arc<Hardware>,
    pub(crate) reader: Arc<Reader>,
    pub(crate) status_pages: Arc<StatusPages>,
    /// The buffers again, for `mmap`, which must not wait for the session's mutex.
    pub(super) buffers: BoxedMutex<PerCpu<Option<Arc<Buffer>>>>,
    pub(super) streaming: AtomicFlag,
    switch: Atomic<u32>,
}

impl Tracer {
    pub(crate) fn new(hardware: Arc<Hardware>, reader: Arc<Reader>) -> Result<Self> {
        let buffers = PerCpu::new(|| None)?;
        Ok(Self {
            hardware,
            reader,
            status_pages: Arc::new(StatusPages::new()?, GFP_KERNEL_ACCOUNT)?,
            buffers: boxed_mutex!(buffers)?,
            streaming: AtomicFlag::new(false),
            switch: Atomic::new(Switch::OFF.0),
        })
    }

    #[inline]
    pub(crate) fn switch(&self) -> Switch {
        Switch(self.switch.load(Relaxed))
    }

    /// Sets the switch. Each engine follows at its next sync.
    pub(super) fn set_switch(&self, state: Switch) {
        self.set_switch_after(self.switch(), state);
    }

    /// The same for a caller that knows the last value that any engine saw. Returns the new one.
    #[inline]
    pub(super) fn set_switch_after(&self, seen: Switch, state: Switch) -> Switch {
        let switch = seen.then(state);
        self.switch.store(switch.0, Relaxed);
        switch
    }

    /// Turns the switch if it is at `from`, and has the engines follow. Any context.
    pub(crate) fn turn(&self, local: &Local, cpus: &CpuSet, from: Switch, to: Switch) -> bool {
        let old = self.switch();
        if old.state() != from || self.switch.cmpxchg(old.0, old.then(to).0, Relaxed).is_err() {
            return false;
        }
        let synced = self.sync_here(local).is_some();
        for cpu in cpus.iter().filter(|&cpu| cpu != local.cpu() || !synced) {
            machine::kick(local, cpu);
        }
        true
    }

    /// Calls `f` with the engine of `cpu`, if that is this session's.
    #[inline(always)]
    pub(super) fn with_engine<R>(
        &self,
        local: &Local,
        cpu: u32,
        f: impl FnOnce(&mut Engine) -> R,
    ) -> Option<R> {
        let is_ours = |engine: &Engine| core::ptr::eq(&*engine.tracer, self);
        self.hardware
            .engines
            .with(
                local,
                cpu,
                #[inline(always)]
                |engine| {
                    if is_ours(engine) {
                        Some(f(engine))
                    } else {
                        None
                    }
                },
            )
            .ok()?
    }

    /// Pauses or resumes a session that has only this CPU, as a fuzzer's has, without its mutex.
    ///
    /// Returns the valid bytes and the conditions, or `None` if the request must go the long way.
    #[inline(always)]
    pub(crate) fn switch_alone(&self, state: Switch, rewind: bool) -> Option<(u64, u32)> {
        Local::with(
            #[inline(always)]
            |local| {
                self.with_engine(
                    local,
                    local.cpu(),
                    #[inline(always)]
                    |engine| engine.switch_alone(local, state, rewind),
                )?
            },
        )
    }

    /// Brings this CPU's trace up to date with the switch and the stream's tail.
    pub(crate) fn sync_here(&self, local: &Local) -> Option<()> {
        self.with_engine(local, local.cpu(), |engine| engine.sync(local))
    }

    /// Tells this CPU's trace whether a followed task runs from now on.
    #[inline]
    pub(crate) fn set_on_target(&self, local: &Local, on_target: bool) {
        self.with_engine(local, local.cpu(), |e| e.set_on_target(local, on_target));
    }

    #[inline]
    pub(crate) fn status(&self, cpu: u32) -> uapi::pt_status {
        let entry = self.status_pages.entry(cpu);
        entry.map_or_else(uapi::zeroed, |entry| entry.read())
    }

    /// Returns the present buffer of a CPU. May sleep.
    pub(crate) fn buffer(&self, cpu: u32) -> Option<Arc<Buffer>> {
        self.buffers.lock().get(cpu)?.clone()
    }

    /// Tells whether some CPU's stream is worth reading.
    pub(crate) fn is_readable(&self) -> bool {
        let is_readable = |status: uapi::pt_status| {
            Quarters::of(status.buffer_size).is_worth_reading(status.tail, status.head)
                || (status.state != uapi::PT_STATE_TRACING && status.head > status.tail)
        };
        self.streaming.load(Relaxed)
            && (0..kernel::cpu::nr_cpu_ids()).any(|cpu| is_readable(self.status(cpu)))
    }

    /// Tells whether a task that went on running on `cpu` would risk losing trace.
    pub(crate) fn is_backlogged(&self, cpu: u32) -> bool {
        let status = self.status(cpu);
        let is_full = status.conditions & uapi::PT_FULL != 0 && status.head > status.tail;
        let is_starved = status.state == uapi::PT_STATE_TRACING
            && Quarters::of(status.buffer_size).is_starved(status.tail, status.head);
        self.streaming.load(Relaxed) && self.switch().is_running() && (is_full || is_starved)
    }
}
