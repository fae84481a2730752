// SPDX-License-Identifier: GPL-2.0

//! The tasks that a session follows.

mod deferred;
mod members;
pub(crate) mod table;

use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            AtomicFlag,
            Full,
            Relaxed, //
        },
        Arc, //
    },
    task::Task, //
};

use crate::{
    session::SessionCore,
    sys::{
        cpu::{
            self,
            Local, //
        },
        memory::PAGE_SIZE,
        task::{
            self,
            current_tgid,
            current_tid, //
        },
        uapi, //
    }, //
};
pub(crate) use deferred::Deferred;
use members::Members;

/// What makes a task one of the followed.
enum Rule {
    PageTable(u64),
    Thread(Members),
    Process(Members, Family),
}

/// The process that was named, and which of its relatives count.
struct Family {
    /// Its id, or 0 once that may be another's or it has raised its privileges.
    root: Atomic<u32>,
    awaits_exec: AtomicFlag,
    itself: bool,
    children: bool,
}

impl Family {
    fn is_active_root(&self, tgid: u32) -> bool {
        self.root.load(Relaxed) == tgid && !self.awaits_exec.load(Relaxed)
    }
}

/// A changing set of tasks. Every method is safe in any context, and concerns the current task.
pub(crate) struct Target {
    rule: Rule,
    /// Present if the tasks may be held.
    hold: Option<Deferred>,
}

impl Target {
    pub(crate) fn page_table(cr3: u64) -> Self {
        Self {
            rule: Rule::PageTable(kernel_half(cr3)),
            hold: None,
        }
    }

    /// The set stays empty until [`Self::admit`].
    pub(crate) fn thread(hold: Option<Deferred>) -> Result<Self> {
        Ok(Self {
            rule: Rule::Thread(Members::new()?),
            hold,
        })
    }

    /// Takes the flags of `HYPERTRACE_FOLLOW`. The set stays empty until [`Self::admit`].
    pub(crate) fn process(flags: u32, hold: Option<Deferred>) -> Result<Self> {
        let family = Family {
            root: Atomic::new(0),
            awaits_exec: AtomicFlag::new(flags & uapi::FOLLOW_FROM_EXEC != 0),
            itself: flags & uapi::FOLLOW_CHILDREN_ONLY == 0,
            children: flags & (uapi::FOLLOW_CHILDREN | uapi::FOLLOW_CHILDREN_ONLY) != 0,
        };
        Ok(Self {
            rule: Rule::Process(Members::new()?, family),
            hold,
        })
    }

    /// Adds the named task. The hooks must be in place, so that no new thread slips through.
    pub(crate) fn admit(&self, task: &Task) {
        match &self.rule {
            Rule::PageTable(_) => {}
            Rule::Thread(members) => members.set(task.pid().unsigned_abs(), true),
            Rule::Process(members, family) => {
                family.root.xchg(task.tgid().unsigned_abs(), Full);
                if family.itself && !family.awaits_exec.load(Relaxed) {
                    task::for_each_thread(task, |tid| members.set(tid, true));
                }
            }
        }
    }

    pub(crate) fn includes_current(&self) -> bool {
        match &self.rule {
            Rule::PageTable(table) => task::current_page_table() == *table,
            Rule::Thread(members) | Rule::Process(members, _) => members.contains(current_tid()),
        }
    }

    /// Decides on a new task. Every new id is decided on, so a stale member does no harm.
    pub(crate) fn on_new_task(&self, tid: u32, tgid: u32) {
        match &self.rule {
            Rule::PageTable(_) => {}
            Rule::Thread(members) => members.set(tid, false),
            Rule::Process(members, family) => {
                // The root's id has been reused, if it is this one.
                family.root.cmpxchg(tid, 0, Relaxed).ok();
                let by_member = members.contains(current_tid());
                let by_root = family.is_active_root(current_tgid());
                let follow = if tid == tgid {
                    family.children && (by_member || by_root)
                } else {
                    by_member || (by_root && family.itself)
                };
                members.set(tid, follow);
            }
        }
    }

    /// Carries the task over an exec. Returns `true` if its new privileges end the following.
    pub(crate) fn on_exec(&self, old_tid: u32, privileged: bool) -> bool {
        let (members, begins) = match &self.rule {
            Rule::PageTable(_) => return false,
            Rule::Thread(members) => (members, false),
            Rule::Process(members, family) => {
                let is_root = family.root.load(Relaxed) == current_tgid();
                if is_root && privileged {
                    family.root.store(0, Relaxed);
                }
                (members, is_root && family.awaits_exec.xchg(false, Relaxed))
            }
        };
        let followed = begins || members.contains(old_tid);
        members.set(old_tid, false);
        members.set(current_tid(), followed && !privileged);
        followed && privileged
    }

    /// A followed task has come through the scheduler.
    pub(crate) fn on_scheduled(&self, local: &Local) {
        if let Some(hold) = self.hold.as_ref().filter(|hold| hold.is_postponed()) {
            // After a failure it stays postponed, for the next pass.
            hold.queue(local).ok();
        }
    }

    pub(crate) fn on_exit(&self) {
        if let Some(hold) = &self.hold {
            hold.forget();
        }
        if let Rule::Thread(members) | Rule::Process(members, _) = &self.rule {
            members.set(current_tid(), false);
        }
    }

    pub(crate) fn may_hold(&self) -> bool {
        self.hold.is_some()
    }

    /// Makes the current task wait for the reader on its way back to user mode, if it may be held.
    /// Tells whether it will.
    pub(crate) fn hold_current(&self, local: &Local, session: &SessionCore) -> bool {
        self.hold.as_ref().is_some_and(|hold| {
            session.present.load(Relaxed) && self.includes_current() && hold.queue(local).is_ok()
        })
    }
}

/// Tells whether a session with this target, or none, traces the current task.
pub(crate) fn is_traced(target: Option<&Arc<Target>>) -> bool {
    target.is_none_or(|target| target.includes_current())
}

/// With isolation, a process's page tables are a pair of pages: the kernel's, then the user's.
fn kernel_half(cr3: u64) -> u64 {
    if cpu::has_page_table_isolation() {
        cr3 & !PAGE_SIZE
    } else {
        cr3
    }
}
