// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names for the addresses of processes that are still being recorded.

use hypertrace_perfdata::read::{Origin, Record};

use super::Trace;
use super::history::{History, Ids};
use crate::code::{Bytes, Code, Search, View};

/// A recording that grows, and has no trace data.
pub struct Live {
    history: History,
    /// Shares nothing, so that what the records hold is copied.
    no_file: Bytes,
}

impl Live {
    /// One that knows of nothing yet.
    pub fn new(search: Search) -> Self {
        Self {
            history: History::new(Trace::new(Code::new(search))),
            no_file: Bytes::new([]),
        }
    }

    /// Adds a record. Those of one process must come in the order of time, and the kernel's symbols
    /// before the first of its addresses is named.
    pub fn add(&mut self, origin: Origin, record: Record) {
        if let Some((time, change)) = self.history.read(&self.no_file, origin, record) {
            self.history.apply(time, change);
        }
    }

    /// The code that process `pid` had at `time`, for [`Trace::locate`].
    pub fn view(&mut self, pid: u32, time: u64) -> (&Trace, View) {
        self.history.name_new_code();
        let thread = self.history.thread(Ids { pid, tid: pid }, 0);
        let trace = &self.history.trace;
        (trace, trace.view_at(thread, time))
    }
}
