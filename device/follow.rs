// SPDX-License-Identifier: GPL-2.0

//! Following tasks: the hooks that switch a session's tracing with them, and the hold.

use kernel::{
    prelude::*,
    sync::{
        atomic::Relaxed,
        Arc, //
    },
    task::Task, //
};

use super::{
    session::Session,
    Driver, //
};
use crate::{
    common::{
        refusal::{
            ensure,
            ensure_field, //
        },
        Outcome,
        Refusal, //
    },
    lbr::{
        self,
        Occasion, //
    },
    pt,
    session::Wait,
    sys::{
        cpu::{
            self,
            Local, //
        },
        memory::CHARGED,
        task,
        task_hook::{
            Event,
            Order,
            Signal,
            Source,
            TaskHook, //
        },
        uapi::{
            self,
            follow, //
        },
        wait::Interrupted, //
    },
    task::{
        Deferred,
        Target, //
    }, //
};

pub(super) struct Following {
    _hook: TaskHook,
    target: Arc<Target>,
    pub(super) scope: uapi::scope,
    pub(super) pid: u32,
}

impl Following {
    /// Begins to follow as `request` asks, or gives `None` if it asks for no task.
    pub(super) fn new(
        driver: &Driver,
        session: &Session,
        request: &follow,
    ) -> Outcome<Option<Self>> {
        check(request)?;
        if request.scope == uapi::SCOPE_NONE {
            return Ok(None);
        }
        let needs = |feature| {
            ensure!(driver.has(feature), uapi::REASON_FEATURE, feature);
            Ok(())
        };
        needs(uapi::FEATURE_FOLLOW)?;

        let find =
            || task::find(request.pid).ok_or(Refusal::new(uapi::REASON_TASK).with(request.pid));
        let task = (request.scope != uapi::SCOPE_CR3).then(find).transpose()?;
        let hold = match &task {
            Some(task) if request.header.flags & uapi::FOLLOW_HOLD != 0 => {
                needs(uapi::FEATURE_HOLD)?;
                check_hold(request, task)?;
                let tracer = session.pt.clone();
                Some(Deferred::new(move || wait_for_reader(&tracer))?)
            }
            _ => None,
        };
        let target = match request.scope {
            uapi::SCOPE_THREAD => Target::thread(hold)?,
            uapi::SCOPE_PROCESS => Target::process(request.header.flags, hold)?,
            _ => Target::page_table(request.cr3),
        };
        let target = Arc::new(target, CHARGED)?;

        session.core.expect_events()?;
        let hooks = Hooks {
            target: target.clone(),
            pt: session.pt.clone(),
            lbr: session.lbr.clone(),
        };
        let on_event = move |local: &Local, event| hooks.on_event(local, event);
        let _hook = TaskHook::new(Source::ALL, Order::Normal, on_event)?;
        if let Some(task) = &task {
            target.admit(task);
        }
        Ok(Some(Self {
            _hook,
            target,
            scope: request.scope,
            pid: request.pid,
        }))
    }

    pub(super) fn target(&self) -> Arc<Target> {
        self.target.clone()
    }
}

fn check(request: &follow) -> Outcome {
    const NOT_WITH_CHILDREN_ONLY: u32 = uapi::FOLLOW_CHILDREN | uapi::FOLLOW_FROM_EXEC;

    let flags = request.header.flags;
    ensure_field!(request.scope <= uapi::SCOPE_CR3, follow, scope);
    let forbidden = match request.scope {
        uapi::SCOPE_PROCESS if flags & uapi::FOLLOW_CHILDREN_ONLY != 0 => NOT_WITH_CHILDREN_ONLY,
        uapi::SCOPE_PROCESS => 0,
        uapi::SCOPE_THREAD => !uapi::FOLLOW_HOLD,
        _ => u32::MAX,
    };
    ensure!(
        flags & forbidden == 0,
        uapi::REASON_FLAGS,
        flags & forbidden
    );

    let takes_pid = matches!(request.scope, uapi::SCOPE_THREAD | uapi::SCOPE_PROCESS);
    ensure_field!(takes_pid || request.pid == 0, follow, pid);
    let is_cr3_sound = match request.scope {
        uapi::SCOPE_CR3 => pt::is_page_table(request.cr3),
        _ => request.cr3 == 0,
    };
    ensure_field!(is_cr3_sound, follow, cr3);
    Ok(())
}

fn check_hold(request: &follow, task: &Task) -> Outcome {
    let is_caller = match request.scope {
        uapi::SCOPE_THREAD => task.pid() == current!().pid(),
        _ if request.header.flags & uapi::FOLLOW_CHILDREN_ONLY != 0 => false,
        _ => task.tgid() == current!().tgid(),
    };
    ensure!(!is_caller, uapi::REASON_HOLDS_ITSELF);
    task::check_signal(task).map_err(|error| match error {
        ESRCH => Refusal::new(uapi::REASON_TASK).with(request.pid),
        _ => Refusal::new(uapi::REASON_MAY_NOT_SIGNAL),
    })
}

struct Hooks {
    target: Arc<Target>,
    pt: Arc<pt::Tracer>,
    lbr: Arc<lbr::Tracer>,
}

impl Hooks {
    fn on_event(&self, local: &Local, event: Event) {
        match event {
            // Whatever the task: one that execs from a thread changes its id while it runs.
            Event::SwitchOut => {
                self.pt.on_switch_out(local);
                self.lbr.on_switch_out(local);
            }
            Event::SwitchIn => self.switch_in(local),
            Event::NoSwitch => self.target.on_scheduled(local),
            Event::NewTask { tid, tgid } => self.target.on_new_task(tid, tgid),
            Event::Exec {
                old_tid,
                privileged,
            } => self.on_exec(local, old_tid, privileged),
            Event::Exit { .. } if self.target.includes_current() => {
                self.pt.on_switch_out(local);
                self.lbr.on_exit(local);
                self.target.on_exit();
            }
            Event::Signal(Signal {
                number: signal,
                is_fatal: true,
                ..
            }) => {
                let cause = Occasion::of(uapi::LBR_CAUSE_SIGNAL);
                self.lbr.save(local, Occasion { signal, ..cause });
            }
            Event::Exit { .. } | Event::Signal(_) => {}
        }
    }

    fn switch_in(&self, local: &Local) {
        if self.target.includes_current() {
            self.target.on_scheduled(local);
            self.lbr.on_switch_in(local);
            self.pt.on_switch_in(local);
        }
    }

    fn on_exec(&self, local: &Local, old_tid: u32, privileged: bool) {
        self.lbr.on_exec(local, old_tid);
        if self.target.on_exec(old_tid, privileged) {
            let session = self.pt.session();
            session.report(local, Wait::No, |event| {
                event.type_ = uapi::EVENT_UNFOLLOWED
            });
        }
        if !self.target.includes_current() {
            self.pt.on_switch_out(local);
        }
        self.switch_in(local);
    }
}

/// Runs in a followed task on its way back to user mode.
fn wait_for_reader(tracer: &pt::Tracer) -> Result<(), Interrupted> {
    let session = tracer.session();
    // The task may wake on another CPU than it slept on.
    let is_backlogged = || tracer.is_backlogged(cpu::current());
    let is_blocked = || session.present.load(Relaxed) && (is_backlogged() || session.is_behind());

    if is_blocked() {
        if current!().signal_pending() {
            return Err(Interrupted);
        }
        let origin = Local::with(|local| session.origin(local));
        let waited = session.held.wait_while(is_blocked);
        if !task::is_dying() {
            Local::with(|local| session.report_hold(local, origin, &waited));
        }
        waited?;
    }
    // The engine may not have seen the new tail yet. If there is still no room, it holds again.
    Local::with(|local| tracer.sync_here(local));
    Ok(())
}
