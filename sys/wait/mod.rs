// SPDX-License-Identifier: GPL-2.0

//! Waking tasks, and making the current one wait, from contexts that can do neither directly.

mod fifo;
mod poll;
mod task_work;

pub(crate) use self::{
    fifo::{
        FifoQueue,
        Interrupted, //
    },
    poll::{
        PollQueue,
        Relay, //
    },
    task_work::{
        may_postpone_work,
        reschedule_before_user_mode,
        TaskWork,
        TaskWorkSupport, //
    }, //
};
