// SPDX-License-Identifier: MIT OR Apache-2.0

//! Triggers, and the events that they and holds leave behind.

use std::time::Duration;

use crate::request::task_name;
use crate::uapi::*;
use crate::{LbrSnapshot, Result, Session};

/// When a trigger fires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum On {
    /// A followed task reaches this address. Takes a debug register, or two if it times calls.
    UserAddress(u64),
    /// One of the session's CPUs reaches this address, in a followed task if there are any.
    KernelAddress(u64),
    /// This signal is delivered to a followed task.
    Signal(i32),
    /// A signal that will kill it is.
    FatalSignal,
    /// A followed thread exits.
    Exit,
    /// A followed task has loaded a new program.
    Exec,
    /// A followed task has made memory executable, unless that holds a file which was seen before.
    Code,
    /// A signal that dumps core by default is delivered to a followed task, handled or not.
    Fault,
}

/// A general register, by its x86 encoding: 0 is RAX, and 14 is R14.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub u8);

enumeration! {
    /// What a trigger does in the kernel, besides queueing an event.
    Action {
        /// No more than that.
        Nothing = HYPERTRACE_DO_NOTHING as "nothing",
        /// Resume a paused trace.
        Start = HYPERTRACE_DO_START as "start",
        /// Pause a running trace.
        Pause = HYPERTRACE_DO_PAUSE as "pause",
        /// Pause so that no trigger restarts the trace. [`Session::pt_resume`] re-arms.
        Snapshot = HYPERTRACE_DO_SNAPSHOT as "snapshot",
        /// Take an LBR snapshot and put it in the event.
        SaveLbr = HYPERTRACE_DO_SAVE_LBR as "save_lbr",
    }
}

/// A trigger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trigger {
    /// When it fires.
    pub on: On,
    /// What it does.
    pub action: Action,
    /// If not zero, the address is a function's entry, and it fires when a call returns this late.
    pub slower_than: Duration,
    /// How often it fires at most, or 0 for no limit.
    pub limit: u32,
    /// Whether the task waits until its event has been read and [`Session::release`] is called.
    pub hold: bool,
    /// If set, the address is a function's entry, and it fires when a call returns a result from
    /// the first to the second, as a `long` or as an `int`.
    pub results: Option<(i64, i64)>,
    /// For a user address, the register to put in [`Event::value`].
    pub register: Option<Register>,
    /// Where a thread takes up another coroutine, which `register` identifies, for calls that may
    /// overlap or move between threads.
    pub switch: Option<u64>,
}

impl Trigger {
    /// One that fires every time and holds nothing.
    pub fn new(on: On, action: Action) -> Self {
        Self {
            on,
            action,
            slower_than: Duration::ZERO,
            limit: 0,
            hold: false,
            results: None,
            register: None,
            switch: None,
        }
    }
}

/// What a trigger did in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TriggerCounts {
    /// How often it fired.
    pub fired: u64,
    /// How often it was hit, within its limit, and could not act.
    pub missed: u64,
}

/// Where and when something happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// The time-stamp counter.
    pub tsc: u64,
    /// The CPU.
    pub cpu: u32,
    /// The running process.
    pub pid: u32,
    /// The running thread.
    pub tid: u32,
    /// The thread's name.
    pub name: String,
}

impl Origin {
    pub(crate) fn new(raw: &hypertrace_origin) -> Self {
        Self {
            time: raw.time,
            tsc: raw.tsc,
            cpu: raw.cpu,
            pid: raw.pid,
            tid: raw.tid,
            name: task_name(&raw.comm),
        }
    }
}

enumeration! {
    /// What an event reports.
    EventKind {
        /// A trigger fired.
        Trigger = HYPERTRACE_EVENT_TRIGGER as "trigger",
        /// A task was held, from the event's time on.
        Hold = HYPERTRACE_EVENT_HOLD as "hold",
        /// An exec raised a task's privileges, so it is no longer followed.
        Unfollowed = HYPERTRACE_EVENT_UNFOLLOWED as "unfollowed",
    }
}

/// Something that happened in the kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// What.
    pub kind: EventKind,
    /// The trigger's id, or 0.
    pub trigger: u32,
    /// Where and when.
    pub origin: Origin,
    /// The trigger's address, the signal, or the exit's wait status.
    pub argument: u64,
    /// The length of the slow call or of the hold.
    pub duration: Duration,
    /// How many events the session has lost to a full queue so far.
    pub dropped: u64,
    /// The snapshot of [`Action::SaveLbr`].
    pub lbr: Option<LbrSnapshot>,
    /// The result or the register that was asked for, or the address that a fault concerns.
    pub value: u64,
    /// For a signal, the instruction pointer in user mode.
    pub ip: u64,
    /// For a signal, its `si_code`.
    pub signal_code: i32,
    /// Whether it is a signal that will kill the task.
    pub is_fatal: bool,
}

impl Session {
    /// How many events can wait.
    pub const MAX_EVENTS: u32 = HYPERTRACE_MAX_EVENTS;

    /// Arms a trigger, and gives its id.
    pub fn add_trigger(&self, trigger: &Trigger) -> Result<u32> {
        let fill = |raw: &mut hypertrace_trigger_add| {
            (raw.kind, raw.argument) = match trigger.on {
                On::UserAddress(address) => (HYPERTRACE_ON_USER_ADDRESS, address),
                On::KernelAddress(address) => (HYPERTRACE_ON_KERNEL_ADDRESS, address),
                On::Signal(signal) => (HYPERTRACE_ON_SIGNAL, signal as u64),
                On::FatalSignal => (HYPERTRACE_ON_FATAL_SIGNAL, 0),
                On::Exit => (HYPERTRACE_ON_EXIT, 0),
                On::Exec => (HYPERTRACE_ON_EXEC, 0),
                On::Code => (HYPERTRACE_ON_CODE, 0),
                On::Fault => (HYPERTRACE_ON_FAULT, 0),
            };
            raw.action = trigger.action as u32;
            raw.slower_than = trigger
                .slower_than
                .as_nanos()
                .try_into()
                .unwrap_or(u64::MAX);
            raw.limit = trigger.limit;
            let (first, last) = trigger.results.unwrap_or_default();
            (raw.first_result, raw.last_result) = (first as u64, last as u64);
            raw.reg = trigger.register.map_or(0, |it| u32::from(it.0) + 1);
            raw.switch_address = trigger.switch.unwrap_or(0);
        };
        let flag_if = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag_if(trigger.hold, HYPERTRACE_TRIGGER_HOLD)
            | flag_if(trigger.results.is_some(), HYPERTRACE_TRIGGER_RESULT);
        Ok(self.request(HYPERTRACE_CMD_TRIGGER_ADD, flags, fill)?.id)
    }

    /// Disarms a trigger.
    pub fn remove_trigger(&self, id: u32) -> Result<TriggerCounts> {
        let fill = |raw: &mut hypertrace_trigger_remove| raw.id = id;
        let answer = self.request(HYPERTRACE_CMD_TRIGGER_REMOVE, 0, fill)?;
        Ok(TriggerCounts {
            fired: answer.fired,
            missed: answer.missed,
        })
    }

    /// Takes the oldest waiting event. Never blocks.
    pub fn next_event(&self) -> Result<Option<Event>> {
        loop {
            let raw: hypertrace_event = match self.request(HYPERTRACE_CMD_NEXT_EVENT, 0, |_| ()) {
                Err(error) if error.errno() == libc::EAGAIN => return Ok(None),
                answer => answer?,
            };
            if let Some(kind) = EventKind::from_raw(raw.type_) {
                return Ok(Some(Event {
                    kind,
                    trigger: raw.trigger,
                    origin: Origin::new(&raw.origin),
                    argument: raw.argument,
                    duration: Duration::from_nanos(raw.duration),
                    dropped: raw.dropped,
                    lbr: LbrSnapshot::new(&raw.lbr),
                    value: raw.value,
                    ip: raw.ip,
                    signal_code: raw.signal_code,
                    is_fatal: raw.is_fatal != 0,
                }));
            }
        }
    }

    /// Lets go of the tasks that triggers hold and whose events have been read.
    pub fn release(&self) -> Result<()> {
        self.command(HYPERTRACE_CMD_RELEASE, 0)
    }
}
