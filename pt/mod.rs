// SPDX-License-Identifier: GPL-2.0

//! Intel Processor Trace.
//!
//! - [`Hardware`] is the machine's PT, with a slot for each CPU.
//! - An [`Engine`] sits in a slot while a session has that CPU. It owns the output memory, and is
//!   the only writer of the registers.
//! - [`Control`] is a session's PT as its ioctls see it.
//! - [`Tracer`] is a session's PT as hooks, triggers, `mmap` and `poll` see it.

mod buffer;
mod caps;
mod config;
mod control;
mod cursor;
mod engine;
mod hardware;
mod output;
mod regs;
mod saved;
mod status;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;
mod topa;
mod tracer;

pub(crate) use self::{
    buffer::Budget,
    config::is_page_table,
    control::Control,
    engine::Engine,
    hardware::Hardware,
    tracer::{
        Switch,
        Tracer, //
    }, //
};
