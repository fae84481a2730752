// SPDX-License-Identifier: GPL-2.0

//! Triggers in user code, through hardware breakpoints, so that the code stays as it is.

use kernel::{
    prelude::*,
    sync::{
        atomic::Relaxed,
        Arc, //
    }, //
};

use super::rule::{
    Hit,
    Rule, //
};
use crate::{
    sys::{
        cpu::{
            self,
            Local, //
        },
        hotplug::HotplugState,
        memory::CHARGED,
        perf::{
            Breakpoint,
            Registers, //
        },
        task,
        task_hook::{
            Event,
            Order,
            Source,
            TaskHook, //
        }, //
    },
    task::table::ThreadTable, //
};

/// Sets a breakpoint whose handler runs only in followed tasks.
fn watch(
    hotplug: &Arc<HotplugState>,
    rule: &Arc<Rule>,
    address: u64,
    hit: impl Fn(&Rule, &Local, Registers<'_>) + Send + Sync + 'static,
) -> Result<Breakpoint> {
    let (cpus, rule) = (rule.context.cpus.clone(), rule.clone());
    Breakpoint::new(hotplug.clone(), cpus, address, move |local, registers| {
        if rule.concerns_current() {
            hit(&rule, local, registers);
        }
        rule.context.lbr.after_breakpoint(local);
    })
}

/// Fires whenever the address is reached.
pub(super) fn on_address(hotplug: &Arc<HotplugState>, rule: &Arc<Rule>) -> Result<Breakpoint> {
    let address = rule.request.argument;
    watch(hotplug, rule, address, |rule, local, registers| {
        let hit = Hit {
            argument: registers.ip(),
            value: registers.get(rule.request.reg),
            ..Hit::default()
        };
        rule.hit(local, hit);
    })
}

/// A call that has not returned yet.
#[derive(Clone, Copy, Default)]
struct Call {
    return_address: u64,
    /// The stack pointer on entry.
    stack: u64,
    since: u64,
}

/// The open calls of one function.
struct Calls {
    /// By thread, or by coroutine.
    open: ThreadTable<Call>,
    /// With coroutines, the one that each thread took up last.
    running: Option<ThreadTable<u32>>,
    register: u32,
}

impl Calls {
    /// Returns the id of the thread or the coroutine that has reached a breakpoint.
    fn caller(&self, local: &Local, registers: Registers<'_>) -> u32 {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let Some(running) = &self.running else {
            return task::current_tid();
        };
        let coroutine = registers.get(self.register) ^ u64::from(task::current_tgid()) << 42;
        let id = ((coroutine.wrapping_mul(GOLDEN_RATIO) >> 32) as u32).max(1);
        if let Some(mut last) = running.insert(local) {
            *last = id;
        }
        id
    }

    /// Returns the call that the current thread will return from.
    fn current(&self, local: &Local) -> Option<Call> {
        let id = match &self.running {
            Some(running) => *running.get(local)?,
            None => task::current_tid(),
        };
        self.open.get_for(local, id).map(|call| *call)
    }

    fn forget_thread(&self, tid: u32) {
        match &self.running {
            Some(running) => running.remove(tid),
            None => self.open.remove(tid),
        }
    }

    /// Notes a call, unless it is within another. Returns where it will return to.
    fn enter(&self, local: &Local, registers: Registers<'_>) -> Result<Option<u64>> {
        let (id, stack) = (self.caller(local, registers), registers.stack());
        let return_address = task::user_return_address(stack);
        let is_nested = self
            .open
            .get_for(local, id)
            .is_some_and(|outer| match self.running {
                // A coroutine's stack may move.
                Some(_) => outer.return_address != return_address,
                // After a longjmp or an exception, the open call's frame has gone or been reused.
                None => {
                    stack < outer.stack
                        && task::user_return_address(outer.stack) == outer.return_address
                }
            });
        if is_nested {
            return Ok(None);
        }
        *self.open.insert_for(local, id).ok_or(ENOSPC)? = Call {
            return_address,
            stack,
            since: cpu::now(),
        };
        Ok(Some(return_address))
    }

    /// Ends the call that has returned here, if one has, and returns its nanoseconds.
    fn leave(&self, local: &Local, registers: Registers<'_>) -> Option<u64> {
        let id = self.caller(local, registers);
        let call = *self.open.get_for(local, id)?;
        let is_above = self.running.is_some() || registers.stack() > call.stack;
        (is_above && registers.ip() == call.return_address).then(|| {
            self.open.remove(id);
            cpu::now().saturating_sub(call.since)
        })
    }
}

/// Watches calls with two breakpoints. One is on the function. The other is moved, on each CPU, to
/// where the running thread's call will return, which also catches returns through tail calls.
pub(super) struct CallTimer {
    _entry: Breakpoint,
    _switch: Option<Breakpoint>,
    _hook: TaskHook,
}

impl CallTimer {
    pub(super) fn new(hotplug: &Arc<HotplugState>, rule: &Arc<Rule>) -> Result<Self> {
        let has_coroutines = rule.request.switch_address != 0;
        let calls = Calls {
            open: ThreadTable::new()?,
            running: has_coroutines.then(ThreadTable::new).transpose()?,
            register: rule.request.reg,
        };
        let calls = Arc::new(calls, CHARGED)?;

        let open = calls.clone();
        let on_return = watch(hotplug, rule, 0, move |rule, local, registers| {
            let Some(duration) = open.leave(local, registers) else {
                return;
            };
            let value = match rule.wants_result() {
                true => registers.result(),
                false => registers.get(rule.request.reg),
            };
            let hit = Hit {
                argument: rule.request.argument,
                duration,
                value,
                ..Hit::default()
            };
            rule.hit(local, hit);
        })?;
        let on_return = Arc::new(on_return, CHARGED)?;

        let (open, mover) = (calls.clone(), on_return.clone());
        let events = &[Source::Scheduled, Source::Exec, Source::Exit];
        let _hook = TaskHook::new(events, Order::Normal, move |local, event| match event {
            Event::Exec { old_tid, .. } => open.forget_thread(old_tid),
            Event::Exit { .. } => open.forget_thread(task::current_tid()),
            _ => {
                if let Some(call) = open.current(local) {
                    mover.move_to(local, call.return_address);
                }
            }
        })?;

        let (open, mover) = (calls.clone(), on_return.clone());
        let on_switch = move |_: &Rule, local: &Local, registers: Registers<'_>| {
            let id = open.caller(local, registers);
            if let Some(call) = open.open.get_for(local, id) {
                mover.move_to(local, call.return_address);
            }
        };
        let _switch = has_coroutines
            .then(|| watch(hotplug, rule, rule.request.switch_address, on_switch))
            .transpose()?;

        let address = rule.request.argument;
        let _entry = watch(
            hotplug,
            rule,
            address,
            move |rule, local, registers| match calls.enter(local, registers) {
                Ok(Some(return_address)) => on_return.move_to(local, return_address),
                Ok(None) => {}
                Err(_) => rule.missed.add(1, Relaxed),
            },
        )?;
        Ok(Self {
            _entry,
            _switch,
            _hook,
        })
    }
}
