// SPDX-License-Identifier: MIT OR Apache-2.0

//! Replays the side-band records, in the order of time, into threads and address spaces.

use std::ops::Range;

use foldhash::HashMap;
use rangemap::RangeMap;

use super::tasks::{Process, Slot, Tasks, Thread};
use crate::State;
use crate::code::{Bytes, Mapping, Space, span};

/// How many mappings all the copies of address spaces may add up to. Beyond that, code that
/// replaces other code does so for the whole life of its program.
const MAX_COPIED: usize = 1 << 20;

/// A thread, by its ids.
#[derive(Clone, Copy)]
pub(super) struct Ids {
    pub pid: u32,
    pub tid: u32,
}

pub(super) struct History {
    pub tasks: Tasks,
    pub spaces: Vec<Space>,
    /// The process that may change each space. Others got it by `fork`.
    owners: Vec<usize>,
    copied: usize,
    /// By thread id and, for the idle threads, which all have id 0, by CPU.
    threads: HashMap<(u32, u32), u32>,
    processes: HashMap<u32, usize>,
    /// Since when each thread that is off its CPU has been.
    absent: HashMap<u32, u64>,
    holds: Vec<(u32, Range<u64>)>,
    /// For each process, when addresses were mapped anew since their code was last captured.
    remapped: HashMap<u32, RangeMap<u64, u64>>,
}

impl History {
    pub fn new() -> Self {
        Self {
            tasks: Tasks::default(),
            spaces: vec![Space::default()],
            owners: vec![0],
            copied: 0,
            threads: HashMap::default(),
            processes: HashMap::default(),
            absent: HashMap::default(),
            holds: Vec::new(),
            remapped: HashMap::default(),
        }
    }

    pub fn finish(mut self) -> (Tasks, Vec<Space>) {
        for (thread, time) in self.holds {
            self.tasks.threads[thread as usize]
                .absences
                .insert(time, State::Held);
        }
        (self.tasks, self.spaces)
    }

    fn process(&mut self, pid: u32) -> usize {
        *self.processes.entry(pid).or_insert_with(|| {
            self.tasks.processes.push(Process::default());
            self.tasks.processes.len() - 1
        })
    }

    pub fn thread(&mut self, Ids { pid, tid }: Ids, cpu: u32) -> u32 {
        let key = (tid, if tid == 0 { cpu } else { 0 });
        if let Some(&known) = self.threads.get(&key) {
            return known;
        }
        let (index, process) = (self.tasks.threads.len() as u32, self.process(pid));
        let name = if tid == 0 { "swapper" } else { "" }.to_owned();
        self.tasks.threads.push(Thread {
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
        self.tasks.threads[thread as usize].name = String::from_utf8_lossy(name).into_owned();
    }

    pub fn fork(&mut self, child: Ids, parent: Ids, time: u64) {
        // A record without a time describes a task that existed already. Otherwise the ids are
        // free again, if they were ever in use.
        if time != 0 {
            self.threads.remove(&(child.tid, 0));
            if child.pid != parent.pid {
                self.processes.remove(&child.pid);
                let (parent, child) = (self.process(parent.pid), self.process(child.pid));
                let inherited = self.tasks.processes[parent]
                    .spaces
                    .last()
                    .map(|space| (time, space.1));
                self.tasks.processes[child].spaces.extend(inherited);
            }
        }
        let name = self
            .threads
            .get(&(parent.tid, 0))
            .map(|&parent| self.tasks.threads[parent as usize].name.clone());
        let child = self.thread(child, 0);
        let child = &mut self.tasks.threads[child as usize];
        if child.name.is_empty() {
            child.name = name.unwrap_or_default();
        }
    }

    fn add_space(
        &mut self,
        process: usize,
        time: u64,
        space: Space,
        program: Option<u32>,
    ) -> usize {
        let index = self.spaces.len();
        self.copied += space.weight();
        self.spaces.push(space);
        self.owners.push(process);
        self.tasks.programs.push(program.unwrap_or(index as u32));
        self.tasks.processes[process]
            .spaces
            .push((time, index as u32));
        index
    }

    pub fn exec(&mut self, ids: Ids, time: u64) {
        let process = self.process(ids.pid);
        self.add_space(process, time, Space::default(), None);
        self.note_main(ids);
    }

    fn note_main(&mut self, ids: Ids) {
        if self.tasks.main == 0 {
            self.tasks.main = self.thread(ids, 0);
        }
    }

    /// The space in which to make a change. Additions go into the present one, so that they are
    /// there however imprecise the trace's time is. A change that `replaces` code starts a copy.
    fn changing(&mut self, pid: u32, time: u64, replaces: impl Fn(&Space) -> bool) -> usize {
        let process = self.process(pid);
        let Some(&(since, present)) = self.tasks.processes[process].spaces.last() else {
            return self.add_space(process, 0, Space::default(), None);
        };
        let (space, program) = (
            &self.spaces[present as usize],
            Some(self.tasks.programs[present as usize]),
        );
        match (self.copied < MAX_COPIED, replaces(space)) {
            (true, true) if time > since || time == 0 => {
                self.add_space(process, time.max(since), space.clone(), program)
            }
            (true, _) if self.owners[present as usize] != process => {
                self.add_space(process, since, space.clone(), program)
            }
            _ => present as usize,
        }
    }

    pub fn map(&mut self, pid: u32, time: u64, range: Range<u64>, mapping: Mapping) {
        if !range.is_empty() {
            let space = self.changing(pid, time, |space| space.is_replaced_by(&range, &mapping));
            self.remapped
                .entry(pid)
                .or_default()
                .insert(range.clone(), time);
            self.spaces[space].map(range, mapping);
            self.note_main(Ids { pid, tid: pid });
        }
    }

    /// Adds code that was copied from a process, maybe long after it ran. The last copy holds from
    /// the time when its addresses were mapped or made executable.
    pub fn capture(&mut self, pid: u32, address: u64, bytes: Bytes) {
        let range = span(address, bytes.len());
        if range.is_empty() {
            return;
        }
        let remapped = self.remapped.entry(pid).or_default();
        let since = remapped.overlapping(&range).map(|(_, &time)| time).max();
        remapped.remove(range);
        let present = self.changing(pid, since.unwrap_or(0), |space| {
            since.is_some() && space.is_rewritten_by(address, &bytes)
        });
        let mapping = |space: &Space| space.mapping(address).map(|(_, mapping)| mapping.clone());
        let (process, mapped) = (self.process(pid), mapping(&self.spaces[present]));
        self.spaces[present].capture(address, bytes.clone());
        for &(_, earlier) in self.tasks.processes[process].spaces.iter().rev().skip(1) {
            let space = &mut self.spaces[earlier as usize];
            if mapped.is_none() || mapping(space) != mapped || space.code(address).is_some() {
                break;
            }
            space.capture(address, bytes.clone());
        }
        self.note_main(Ids { pid, tid: pid });
    }

    pub fn switch_in(&mut self, ids: Ids, cpu: u32, time: u64) {
        let thread = self.thread(ids, cpu);
        if let Some(since) = self.absent.remove(&thread).filter(|&since| since < time) {
            self.tasks.threads[thread as usize]
                .absences
                .insert(since..time, State::Descheduled);
        }
        let slots = self.tasks.slots.entry(cpu).or_default();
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
        let slots = self.tasks.slots.entry(cpu).or_default();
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
        self.tasks.threads[thread as usize].exit = Some(time);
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
