// SPDX-License-Identifier: GPL-2.0

//! Last branch records.
//!
//! - [`Hardware`] is the machine's LBR, with a slot for each CPU.
//! - An [`Engine`] sits in a slot while a session has that CPU, and drives one of the back ends.
//! - [`Control`] is a session's LBR as its ioctls see it.
//! - [`Recorder`] is a session's LBR as hooks and triggers see it, and holds the snapshots.

mod backend;
mod control;
mod engine;
mod filter;
mod hardware;
mod recorder;
mod registers;

pub(crate) use self::{
    control::{
        Choice,
        Control, //
    },
    engine::{
        Engine,
        Occasion, //
    },
    filter::Filter,
    hardware::Hardware,
    recorder::Recorder, //
};
