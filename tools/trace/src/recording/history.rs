// SPDX-License-Identifier: MIT OR Apache-2.0

//! Replays the side-band records, in the order of time, into threads and their turns on the CPUs.

use std::ops::Range;

use foldhash::HashMap;

use super::Trace;
use super::modules::Modules;
use super::spaces::Spaces;
use super::tasks::{Process, Slot, Thread};
use crate::State;

/// A thread, by its ids.
#[derive(Clone, Copy)]
pub(super) struct Ids {
    pub pid: u32,
    pub tid: u32,
}

pub(super) struct History {
    pub trace: Trace,
    pub modules: Modules,
    pub spaces: Spaces,
    /// By thread id and, for the idle threads, which all have id 0, by CPU.
    threads: HashMap<(u32, u32), u32>,
    processes: HashMap<u32, usize>,
    /// Since when each thread that is off its CPU has been.
    absent: HashMap<u32, u64>,
    holds: Vec<(u32, Range<u64>)>,
}

impl History {
    pub fn new(trace: Trace) -> Self {
        Self {
            trace,
            modules: Modules::default(),
            spaces: Spaces::default(),
            threads: HashMap::default(),
            processes: HashMap::default(),
            absent: HashMap::default(),
            holds: Vec::new(),
        }
    }

    pub fn finish(mut self) -> Trace {
        self.name_generated_code();
        for (thread, time) in self.holds {
            self.trace.tasks.threads[thread as usize]
                .absences
                .insert(time, State::Held);
        }
        self.trace
    }

    pub fn process(&mut self, pid: u32) -> usize {
        *self.processes.entry(pid).or_insert_with(|| {
            self.trace.tasks.processes.push(Process::default());
            self.trace.tasks.processes.len() - 1
        })
    }

    pub fn thread(&mut self, Ids { pid, tid }: Ids, cpu: u32) -> u32 {
        let key = (tid, if tid == 0 { cpu } else { 0 });
        if let Some(&known) = self.threads.get(&key) {
            return known;
        }
        let (index, process) = (self.trace.tasks.threads.len() as u32, self.process(pid));
        let name = if tid == 0 { "swapper" } else { "" }.to_owned();
        self.trace.tasks.threads.push(Thread {
            pid: Some(pid),
            tid: Some(tid),
            name,
            index,
            process,
            ..Thread::default()
        });
        self.threads.insert(key, index);
        index
    }

    pub fn name(&mut self, ids: Ids, name: &[u8]) {
        let thread = self.thread(ids, 0);
        self.trace.tasks.threads[thread as usize].name = String::from_utf8_lossy(name).into_owned();
    }

    pub fn fork(&mut self, child: Ids, parent: Ids, time: u64) {
        // A record without a time describes a task that existed already. Otherwise the ids are
        // free again, if they were ever in use.
        if time != 0 {
            self.threads.remove(&(child.tid, 0));
            if child.pid != parent.pid {
                self.processes.remove(&child.pid);
                self.inherit_space(child.pid, parent.pid, time);
            }
        }
        let name = self
            .threads
            .get(&(parent.tid, 0))
            .map(|&parent| self.trace.tasks.threads[parent as usize].name.clone());
        let child = self.thread(child, 0);
        let child = &mut self.trace.tasks.threads[child as usize];
        if child.name.is_empty() {
            child.name = name.unwrap_or_default();
        }
    }

    pub fn note_main(&mut self, ids: Ids) {
        if self.trace.tasks.main == 0 {
            self.trace.tasks.main = self.thread(ids, 0);
        }
    }

    pub fn switch_in(&mut self, ids: Ids, cpu: u32, time: u64) {
        let thread = self.thread(ids, cpu);
        if let Some(since) = self.absent.remove(&thread).filter(|&since| since < time) {
            self.trace.tasks.threads[thread as usize]
                .absences
                .insert(since..time, State::Descheduled);
        }
        let slots = self.trace.tasks.slots.entry(cpu).or_default();
        match slots.last_mut() {
            Some(last) if last.time.end == u64::MAX && last.thread == thread => return,
            Some(last) => last.time.end = last.time.end.min(time),
            None => {}
        }
        slots.push(Slot {
            time: time..u64::MAX,
            thread,
        });
    }

    pub fn switch_out(&mut self, ids: Ids, cpu: u32, time: u64) {
        let thread = self.thread(ids, cpu);
        self.absent.insert(thread, time);
        let slots = self.trace.tasks.slots.entry(cpu).or_default();
        match slots.last_mut() {
            Some(last) if last.thread == thread => last.time.end = time,
            // It was running when the recording began, or the record of its arrival was lost.
            last => {
                let start = last.map_or(0, |last| {
                    last.time.end = last.time.end.min(time);
                    last.time.end
                });
                slots.push(Slot {
                    time: start..time,
                    thread,
                });
            }
        }
    }

    /// Ends a thread's turn: the records of a task do not include its last switch.
    pub fn exit(&mut self, ids: Ids, cpu: u32, time: u64) {
        self.switch_out(ids, cpu, time);
        let thread = self.thread(ids, cpu);
        self.absent.remove(&thread);
        self.trace.tasks.threads[thread as usize].exit = Some(time);
    }

    pub fn hold(&mut self, ids: Ids, time: Range<u64>) {
        if !time.is_empty() {
            let thread = self.thread(ids, 0);
            self.holds.push((thread, time));
        }
    }

    /// The thread that now has this id, or a new one that leads its process.
    pub fn thread_by_tid(&mut self, tid: u32) -> u32 {
        self.thread(Ids { pid: tid, tid }, 0)
    }
}
