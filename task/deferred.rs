// SPDX-License-Identifier: GPL-2.0

//! Work that a task must finish before it returns to user mode, such as waiting out a hold.
//!
//! The task may sleep in it. To stop, freeze or meet a debugger it must leave that work and
//! handle signals, and be caught again afterwards. The work cannot queue itself for that, because
//! the kernel runs task work until there is none before it looks at signals. So it asks for a pass
//! through the scheduler, which comes last before user mode, and is queued again from there.
//! Work that cannot be queued from an interrupt or a trap takes the same way.

use kernel::{
    prelude::*,
    sync::Arc, //
};

use super::members::Members;
use crate::sys::{
    cpu::Local,
    memory::CHARGED,
    task::current_tid,
    wait::{
        self,
        Interrupted,
        TaskWork, //
    }, //
};

pub(crate) struct Deferred {
    work: Arc<TaskWork>,
    /// The threads whose work is to be queued from the scheduler.
    postponed: Arc<Members>,
}

impl Deferred {
    /// The task calls `run` until that succeeds.
    pub(crate) fn new(
        run: impl Fn() -> Result<(), Interrupted> + Send + Sync + 'static,
    ) -> Result<Self> {
        let postponed = Arc::new(Members::new()?, CHARGED)?;
        let marks = postponed.clone();
        let work = TaskWork::new(move || {
            if run().is_err() {
                postpone(&marks);
            }
        })?;
        Ok(Self { work, postponed })
    }

    /// Binds the current task to do the work. `EAGAIN` means that it is postponed, and that the
    /// next try may still fail.
    pub(crate) fn queue(&self, local: &Local) -> Result {
        let queued = self.work.queue(local);
        match queued {
            Ok(()) => self.forget(),
            Err(error) if error == EAGAIN => postpone(&self.postponed),
            Err(_) => {}
        }
        queued
    }

    /// Tells whether the current task, which has come through the scheduler, must queue again.
    pub(crate) fn is_postponed(&self) -> bool {
        self.postponed.contains(current_tid())
    }

    pub(crate) fn forget(&self) {
        self.postponed.set(current_tid(), false);
    }
}

fn postpone(postponed: &Members) {
    postponed.set(current_tid(), true);
    wait::reschedule_before_user_mode();
}
