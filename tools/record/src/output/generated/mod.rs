// SPDX-License-Identifier: MIT OR Apache-2.0

//! Code that no file has, such as a JIT compiler's, and the symbols that it publishes.

mod pages;
mod perf_map;

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use hypertrace_perfdata::write::{Clock, Records};

use pages::Pages;
pub use pages::Region;
use perf_map::PerfMap;

/// Looking for changes takes at most this fraction of the time.
pub const REST_FACTOR: u32 = 20;

/// How soon code has to be copied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// That of new mappings now, and the rest when it is time to look again.
    Routine,
    /// All of it now, since it is about to go.
    Last,
}

#[derive(Default)]
struct Process {
    pages: Pages,
    symbols: PerfMap,
    /// Whether it has mapped code that can change unannounced, and has not been seen at its end.
    may_lose_code: bool,
}

#[derive(Default)]
pub struct GeneratedCode {
    processes: HashMap<u32, Process>,
    next_look: Option<Instant>,
    /// The processes that had code which could not be copied.
    pub losers: Vec<u32>,
}

impl GeneratedCode {
    pub fn mapped(
        &mut self,
        pid: u32,
        range: Range<u64>,
        region: Region,
        time: u64,
        records: &mut Records,
    ) {
        let process = self.processes.entry(pid).or_default();
        process.may_lose_code |= region.is_volatile;
        process.pages.mapped(pid, range, region, time, records);
    }

    /// Whether some code can change without notice.
    pub fn is_volatile(&self) -> bool {
        self.processes
            .values()
            .any(|process| process.pages.is_volatile())
    }

    pub fn forked(&mut self, parent: u32, child: u32, time: u64) {
        if let Some(pages) = self
            .processes
            .get(&parent)
            .map(|parent| parent.pages.forked(time))
        {
            self.processes.insert(
                child,
                Process {
                    pages,
                    ..Process::default()
                },
            );
        }
    }

    /// Notes that a process is about to end, and has been looked at.
    pub fn seen_off(&mut self, pid: u32) {
        self.processes
            .entry(pid)
            .and_modify(|process| process.may_lose_code = false);
    }

    pub fn has(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    /// Notes that a process has exited or replaced its program.
    pub fn ended(&mut self, pid: u32, time: u64, records: &mut Records) {
        if let Some(mut process) = self.processes.remove(&pid) {
            let has_lost = process.pages.abandon(pid, records);
            self.losers
                .extend((has_lost || process.may_lose_code).then_some(pid));
            if process.pages.has_memory() {
                process.symbols.copy(pid, time, records);
            }
        }
    }

    /// Copies what has changed.
    pub fn copy(&mut self, clock: Clock, urgency: Urgency, records: &mut Records) {
        let start = Instant::now();
        let is_due = urgency == Urgency::Last || self.next_look.is_none_or(|next| next <= start);
        for (&pid, process) in &mut self.processes {
            let is_changing = process.pages.has_news() || is_due && process.pages.is_volatile();
            if is_changing
                && process
                    .pages
                    .look(pid, clock, is_due, urgency, records)
                    .is_err()
            {
                self.losers.push(pid);
            }
            if (is_changing || is_due) && process.pages.has_memory() {
                process.symbols.copy(pid, process.pages.last_news, records);
            }
        }
        if is_due {
            self.next_look = Some(Instant::now() + start.elapsed() * REST_FACTOR);
        }
    }
}
