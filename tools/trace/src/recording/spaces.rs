// SPDX-License-Identifier: MIT OR Apache-2.0

//! Replays the side-band records, in the order of time, into address spaces.

use std::ops::Range;

use foldhash::HashMap;
use hypertrace_perfdata::extra::Window;
use rangemap::RangeMap;

use super::history::{History, Ids};
use crate::code::{Bytes, Captured, Content, Mapping, Space, name_generated};

/// How many versions of mappings and code all address spaces may add up to, at about 100 bytes each.
const MOST_VERSIONS: usize = 16 << 20;

/// What the replay remembers about address spaces.
#[derive(Default)]
pub(super) struct Spaces {
    weight: usize,
    /// For each process, the last of its spaces that had anonymous code.
    generating: HashMap<u32, u32>,
    /// For each space, when addresses were mapped anew since their code was last copied.
    remapped: HashMap<u32, RangeMap<u64, u64>>,
}

impl History {
    fn add_space(&mut self, pid: u32, time: u64, space: Space) -> u32 {
        let (process, index) = (self.process(pid), self.trace.code.spaces.len() as u32);
        self.trace.code.spaces.push(space);
        self.trace.tasks.processes[process]
            .spaces
            .push((time, index));
        index
    }

    fn present_space(&mut self, pid: u32) -> Option<u32> {
        let process = self.process(pid);
        Some(self.trace.tasks.processes[process].spaces.last()?.1)
    }

    pub fn exec(&mut self, ids: Ids, time: u64) {
        self.add_space(ids.pid, time, Space::default());
        self.note_main(ids);
    }

    pub fn inherit_space(&mut self, child: u32, parent: u32, time: u64) {
        if let Some(parent) = self.present_space(parent) {
            let mut space = Space::default();
            space.parent = self.trace.code.spaces[parent as usize]
                .parent
                .or(Some((parent, time)));
            self.add_space(child, time, space);
        }
    }

    /// Makes a change to the present space of a process, and returns that.
    fn edit(&mut self, pid: u32, change: impl FnOnce(&mut Space)) -> u32 {
        self.note_main(Ids { pid, tid: pid });
        let present = self.present_space(pid);
        let index = present.unwrap_or_else(|| self.add_space(pid, 0, Space::default()));
        let spaces = &mut self.trace.code.spaces;
        let before = spaces[index as usize].weight();
        if self.spaces.weight > MOST_VERSIONS {
            spaces[index as usize] = Space::default();
            return index;
        }
        if let Some((parent, time)) = spaces[index as usize].parent {
            spaces[index as usize] = spaces[parent as usize].as_of(time);
        }
        change(&mut spaces[index as usize]);
        self.spaces.weight += spaces[index as usize].weight() - before;
        if self.spaces.weight > MOST_VERSIONS {
            self.trace.warnings.push(format!(
                "the code changes more than {MOST_VERSIONS} times; processes that change it later do not decode"
            ));
        }
        index
    }

    pub fn map(&mut self, pid: u32, time: u64, range: Range<u64>, mapping: &Mapping) {
        if range.is_empty() {
            return;
        }
        let space = self.edit(pid, |space| {
            space.map(range.clone(), Window::at(time), mapping)
        });
        if !mapping.module.is_file() {
            self.spaces.generating.insert(pid, space);
        }
        if self.modules.has_untimed_copies {
            self.spaces
                .remapped
                .entry(space)
                .or_default()
                .insert(range, time);
        }
    }

    pub fn change_code(&mut self, pid: u32, range: Range<u64>, since: Window, content: &Content) {
        self.edit(pid, |space| {
            if let Content::Copied(copy) = content {
                space.recognise(copy);
            }
            space.change(range, since, content);
        });
    }

    /// Adds a copy of which only the `time` is known at which it was made. It holds since its
    /// addresses were mapped, or else since some time after the copy before.
    pub fn add_copy(&mut self, pid: u32, time: u64, copy: Captured) {
        let (range, Some(space)) = (copy.range(), self.present_space(pid)) else {
            return;
        };
        if range.is_empty() {
            return;
        }
        let remapped = self.spaces.remapped.entry(space).or_default();
        let mapped = remapped.overlapping(&range).map(|(_, &time)| time).max();
        remapped.remove(range.clone());
        let space = &self.trace.code.spaces[space as usize];
        let newest = space
            .contents
            .within(range.clone())
            .filter_map(|(_, versions)| versions.last());
        let copied = newest.map(|version| version.since.latest).max();
        let was_replaced = space
            .mappings(range.clone())
            .any(|(_, versions)| versions.len() > 1);
        let since = match (mapped, copied) {
            (_, None) if !was_replaced => Window::default(),
            (Some(mapped), _) => Window::at(mapped),
            (None, copied) => Window {
                earliest: copied.unwrap_or(0),
                latest: time,
            },
        };
        self.change_code(pid, range, since, &Content::Copied(copy));
    }

    /// Names generated code by the lines that have come since the last call.
    pub fn name_new_code(&mut self) {
        for (pid, texts) in std::mem::take(&mut self.modules.jit_maps) {
            if let Some(space) = self.spaces.generating.get(&pid).copied() {
                let texts = texts.iter().map(|(unseen, text)| (*unseen, &**text));
                name_generated(&mut self.trace.code.spaces[space as usize], texts);
            }
        }
    }

    /// The same at the end. perf does not keep the lines, so they are read where they were written.
    pub fn name_generated_code(&mut self) {
        for &pid in self.spaces.generating.keys() {
            let path = format!("/tmp/perf-{pid}.map");
            let read = || Bytes::map(&self.trace.code.search.rooted(path.as_ref()));
            let texts = self.modules.jit_maps.entry(pid);
            texts.or_insert_with(|| Vec::from_iter(read().map(|text| (0, text))));
        }
        self.name_new_code();
    }
}
