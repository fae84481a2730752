// SPDX-License-Identifier: GPL-2.0

//! Tracepoints in the life of a task. Each fires in that task, or for a new one in its creator.

use kernel::{
    bindings,
    error::to_result,
    num::casts::u32_as_usize,
    prelude::*,
    sync::atomic::{
        Atomic,
        Relaxed, //
    }, //
};

use super::{
    cpu::Local,
    shim, //
};

shim::wrap! {
    fn group_exit_code() -> c_int = hypertrace_group_exit_code;
    fn spares_by_default(signal: c_int) -> bool = hypertrace_signal_spares;
    fn dumps_core(signal: c_int) -> bool = hypertrace_signal_dumps_core;
}

/// Thread ids are those of the initial namespace.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    /// The task is about to leave the CPU. The run queue is locked, so nothing may be woken.
    SwitchOut,
    /// The task has got the CPU.
    SwitchIn,
    /// The task has called the scheduler, and kept the CPU.
    NoSwitch,
    /// The task has created another, which has not run yet.
    NewTask { tid: u32, tgid: u32 },
    /// The task has loaded a program. A thread that was not the leader has taken the leader's id.
    Exec { old_tid: u32, privileged: bool },
    /// The thread exits with this wait status.
    Exit { status: u32 },
    /// A signal is being delivered.
    Signal(Signal),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Signal {
    pub(crate) number: u32,
    /// Its `si_code`.
    pub(crate) code: i32,
    pub(crate) is_fatal: bool,
    /// Whether it dumps core by default.
    pub(crate) is_fault: bool,
    pub(crate) fault_address: u64,
    /// The instruction pointer in user mode.
    pub(crate) ip: u64,
}

/// The tracepoints.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Source {
    SwitchOut = shim::HYPERTRACE_SWITCH_OUT,
    /// Gives [`Event::SwitchIn`] and [`Event::NoSwitch`].
    Scheduled = shim::HYPERTRACE_SCHEDULED,
    NewTask = shim::HYPERTRACE_NEW_TASK,
    Exec = shim::HYPERTRACE_EXEC,
    Exit = shim::HYPERTRACE_EXIT,
    Signal = shim::HYPERTRACE_SIGNAL,
}

const SOURCES: usize = u32_as_usize(shim::HYPERTRACE_TASK_EVENTS);

impl Source {
    pub(crate) const ALL: &'static [Self; SOURCES] = &[
        Self::SwitchOut,
        Self::Scheduled,
        Self::NewTask,
        Self::Exec,
        Self::Exit,
        Self::Signal,
    ];

    fn tracepoint(self) -> Option<*mut shim::tracepoint> {
        static FOUND: [Atomic<*mut shim::tracepoint>; SOURCES] =
            [const { Atomic::new(core::ptr::null_mut()) }; SOURCES];

        let found = FOUND.get(self as usize)?;
        if found.load(Relaxed).is_null() {
            // SAFETY: The event is one of the shim's.
            let tracepoint = unsafe { shim::hypertrace_find_tracepoint(self as u32) };
            found.store(tracepoint, Relaxed);
        }
        Some(found.load(Relaxed)).filter(|tracepoint| !tracepoint.is_null())
    }
}

/// Tells whether the kernel has all the tracepoints.
pub(crate) fn is_available() -> bool {
    Source::ALL
        .iter()
        .all(|source| source.tracepoint().is_some())
}

/// When a hook runs among the others on the same event.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    Early = -1,
    Normal = 0,
    Late = 1,
}

/// A closure behind the functions that the shim's probes call.
#[repr(C)]
struct Hook<F> {
    operations: shim::hypertrace_task_ops,
    closure: F,
}

impl<F: Fn(&Local, Event)> Hook<F> {
    const OPERATIONS: shim::hypertrace_task_ops = shim::hypertrace_task_ops {
        switch_out: Some(Self::switch_out),
        scheduled: Some(Self::scheduled),
        new_task: Some(Self::new_task),
        exec: Some(Self::exec),
        exit: Some(Self::exit),
        signal: Some(Self::signal),
    };

    /// # Safety
    ///
    /// `this` must point to a live `Self`.
    unsafe fn deliver(this: *mut c_void, event: Event) {
        // SAFETY: By this function's requirement.
        let this = unsafe { &*this.cast::<Self>() };
        Local::with(|local| (this.closure)(local, event));
    }

    /// # Safety
    ///
    /// `this` must point to a live `Self`.
    unsafe extern "C" fn switch_out(this: *mut c_void) {
        // SAFETY: By this function's requirement.
        unsafe { Self::deliver(this, Event::SwitchOut) }
    }

    /// # Safety
    ///
    /// `this` must point to a live `Self`.
    unsafe extern "C" fn scheduled(this: *mut c_void, is_switch: bool) {
        let event = if is_switch {
            Event::SwitchIn
        } else {
            Event::NoSwitch
        };
        // SAFETY: By this function's requirement.
        unsafe { Self::deliver(this, event) }
    }

    /// # Safety
    ///
    /// `this` must point to a live `Self`.
    unsafe extern "C" fn new_task(this: *mut c_void, tid: u32, tgid: u32) {
        // SAFETY: By this function's requirement.
        unsafe { Self::deliver(this, Event::NewTask { tid, tgid }) }
    }

    /// # Safety
    ///
    /// `this` must point to a live `Self`.
    unsafe extern "C" fn exec(this: *mut c_void, old_tid: u32, privileged: bool) {
        // SAFETY: By this function's requirement.
        unsafe {
            Self::deliver(
                this,
                Event::Exec {
                    old_tid,
                    privileged,
                },
            )
        }
    }

    /// # Safety
    ///
    /// `this` must point to a live `Self`.
    unsafe extern "C" fn exit(this: *mut c_void, status: u32) {
        // SAFETY: By this function's requirement.
        unsafe { Self::deliver(this, Event::Exit { status }) }
    }

    /// # Safety
    ///
    /// `this` must point to a live `Self`, and `signal` must be valid.
    unsafe extern "C" fn signal(this: *mut c_void, signal: *const shim::hypertrace_signal) {
        // SAFETY: By this function's requirement.
        let signal = unsafe { &*signal };
        let Some(cause) = true_signal(signal.number) else {
            return;
        };
        let signal = Signal {
            number: cause.unsigned_abs(),
            code: signal.code,
            is_fatal: signal.has_default_action && !spares_by_default(signal.number),
            is_fault: dumps_core(signal.number),
            fault_address: signal.fault_address,
            ip: signal.ip,
        };
        // SAFETY: By this function's requirement.
        unsafe { Self::deliver(this, Event::Signal(signal)) }
    }
}

/// When one thread's signal kills a process, the kernel sends the others SIGKILL. This gives the
/// first signal in its place, and `None` for an exit or where the first thread has reported it.
fn true_signal(signal: c_int) -> Option<c_int> {
    if signal.unsigned_abs() != bindings::SIGKILL {
        return Some(signal);
    }
    Some(group_exit_code() & 0x7f).filter(|&first| first != 0 && !dumps_core(first))
}

/// A closure on some tracepoints. CPU hotplug must not be locked while it is made or dropped.
///
/// # Invariants
///
/// `hook` is a [`Hook`], and is registered with each of `sources`.
pub(crate) struct TaskHook {
    sources: &'static [Source],
    hook: KBox<dyn Send + Sync>,
}

impl TaskHook {
    pub(crate) fn new<F: Fn(&Local, Event) + Send + Sync + 'static>(
        sources: &'static [Source],
        order: Order,
        closure: F,
    ) -> Result<Self> {
        let hook = KBox::new(
            Hook {
                operations: Hook::<F>::OPERATIONS,
                closure,
            },
            GFP_KERNEL,
        )?;
        let mut this = Self { sources: &[], hook };
        for (index, &source) in sources.iter().enumerate() {
            let tracepoint = source.tracepoint().ok_or(EOPNOTSUPP)?;
            // SAFETY: The tracepoint is the event's. The hook stays until `drop` has removed it.
            to_result(unsafe {
                shim::hypertrace_task_probe_add(
                    tracepoint,
                    source as u32,
                    this.as_ptr(),
                    order as c_int,
                )
            })?;
            // INVARIANT: It is registered with one more.
            this.sources = sources.get(..=index).unwrap_or(sources);
        }
        Ok(this)
    }

    fn as_ptr(&self) -> *mut c_void {
        core::ptr::from_ref(&*self.hook).cast_mut().cast()
    }
}

impl Drop for TaskHook {
    fn drop(&mut self) {
        for &source in self.sources {
            if let Some(tracepoint) = source.tracepoint() {
                // SAFETY: The hook is registered there.
                unsafe {
                    shim::hypertrace_task_probe_remove(tracepoint, source as u32, self.as_ptr())
                };
            }
        }
        // SAFETY: The function requires nothing. It waits for probes that are running.
        unsafe { shim::hypertrace_task_probes_synchronize() };
    }
}
