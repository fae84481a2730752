// SPDX-License-Identifier: MIT OR Apache-2.0

//! Copies the code of one process as it changes, each time with what is known of when it did.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

use hypertrace_perfdata::extra::{Content, Extra, Window};
use hypertrace_perfdata::write::{Clock, Records};
use rangemap::RangeMap;

use super::Urgency;
use crate::system::proc::{self, Memory};
use crate::system::{PAGE_SIZE, cpus};

/// A page that changes at this many looks in a row, like an executable stack, is then copied less
/// and less often.
const RESTLESS: u32 = 16;

/// An executable mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Region {
    /// Whether it can change while it stays executable.
    pub is_volatile: bool,
    /// Which of its pages the recording needs.
    pub pages: proc::Pages,
}

/// What is known of some addresses since they were last looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
struct State {
    region: Region,
    looked: Option<u64>,
    /// The first and the last time that they were mapped since.
    mapped: Option<(u64, u64)>,
    /// Whether they were volatile before the last of those.
    was_volatile: bool,
}

#[derive(Clone, Copy)]
struct Page {
    hash: u64,
    /// When it was last seen with that hash.
    seen: u64,
    /// Since when the recording says that it has it.
    since: Window,
    changes_in_a_row: u32,
    skips: u32,
}

/// Some code was gone before it could be copied.
pub struct Lost;

#[derive(Clone, Default)]
pub struct Pages {
    states: RangeMap<u64, State>,
    pages: BTreeMap<u64, Page>,
    /// By when the first change had happened that the last fruitful look found.
    pub last_news: u64,
}

fn write(pid: u32, address: u64, since: Window, content: Content, records: &mut Records) {
    records.extra(Extra::Version {
        pid,
        address,
        since,
        content,
    });
}

impl State {
    /// When a page that was last `seen` with other contents came to hold what it does `now`.
    fn change(&self, seen: Option<u64>, now: u64) -> Window {
        let (earliest, is_fixed) = (seen.or(self.looked), !self.region.is_volatile);
        match (self.mapped, earliest) {
            (Some((_, last)), Some(earliest)) if self.was_volatile => Window {
                earliest,
                latest: if is_fixed { last.max(earliest) } else { now },
            },
            (Some((_, last)), _) => Window::at(last),
            (None, earliest) => Window {
                earliest: earliest.unwrap_or(0),
                latest: now,
            },
        }
    }
}

impl Pages {
    pub fn is_volatile(&self) -> bool {
        self.states
            .iter()
            .any(|(_, state)| state.region.is_volatile)
    }

    pub fn has_news(&self) -> bool {
        self.states.iter().any(|(_, state)| state.mapped.is_some())
    }

    /// Whether it has more than the files of the process.
    pub fn has_memory(&self) -> bool {
        self.states
            .iter()
            .any(|(_, state)| state.region.pages == proc::Pages::Resident)
    }

    pub fn mapped(
        &mut self,
        pid: u32,
        range: Range<u64>,
        region: Region,
        time: u64,
        records: &mut Records,
    ) {
        if range.is_empty() {
            return;
        }
        // A copy that was made after this is no copy of what was there before.
        for (&address, page) in self.pages.range_mut(range.clone()) {
            if page.since.latest <= time && page.seen > time && page.changes_in_a_row > 0 {
                write(
                    pid,
                    address,
                    page.since,
                    Content::Unknown(PAGE_SIZE),
                    records,
                );
                page.hash = 0;
            }
        }
        let before = Vec::from_iter(
            self.states
                .overlapping(&range)
                .map(|(at, old)| (at.clone(), *old)),
        );
        let new = State {
            region,
            looked: None,
            mapped: Some((time, time)),
            was_volatile: false,
        };
        self.states.insert(range.clone(), new);
        for (at, old) in before {
            let state = State {
                looked: old.looked.filter(|&looked| looked <= time),
                mapped: Some((old.mapped.map_or(time, |(first, _)| first), time)),
                was_volatile: old.was_volatile || old.region.is_volatile,
                region,
            };
            self.states
                .insert(at.start.max(range.start)..at.end.min(range.end), state);
        }
    }

    /// What a child has that is forked at `time`. The recording gives it what it knew by then.
    pub fn forked(&self, time: u64) -> Self {
        let mut child = self.clone();
        for page in child
            .pages
            .values_mut()
            .filter(|page| page.since.latest > time)
        {
            page.hash = 0;
        }
        for (range, &state) in self.states.iter() {
            // What a child never changes, its parent's copies serve for.
            child.states.insert(
                range.clone(),
                State {
                    mapped: None,
                    ..state
                },
            );
        }
        child
    }

    /// Marks what was mapped and never copied. Tells whether there is any such code.
    pub fn abandon(&self, pid: u32, records: &mut Records) -> bool {
        let mut has_lost = false;
        for (range, state) in self
            .states
            .iter()
            .filter(|(_, it)| it.region.pages == proc::Pages::Resident)
        {
            if let (Some((first, _)), false) = (state.mapped, state.was_volatile) {
                write(
                    pid,
                    range.start,
                    Window::at(first),
                    Content::Unknown(range.end - range.start),
                    records,
                );
                has_lost = true;
            }
        }
        has_lost
    }

    /// Copies the changes in what has been mapped since the last look, and with `polls` in all that
    /// is volatile.
    pub fn look(
        &mut self,
        pid: u32,
        clock: Clock,
        polls: bool,
        urgency: Urgency,
        records: &mut Records,
    ) -> Result<(), Lost> {
        let is_due =
            |(_, state): &(_, &State)| state.mapped.is_some() || polls && state.region.is_volatile;
        let due = Vec::from_iter(
            self.states
                .iter()
                .filter(is_due)
                .map(|(at, it)| (at.clone(), *it)),
        );
        let (memory, mut maps, mut result) = (Memory::open(pid), None, Ok(()));
        let mut news = None;
        for (range, state) in due {
            let began = clock.time(cpus::tsc());
            let addresses = memory.as_ref().map(|memory| {
                Ok::<_, std::io::Error>((memory, memory.pages(&range, state.region.pages)?))
            });
            let Ok(Ok((memory, mut addresses))) = addresses else {
                // The process is ending, which `abandon` will deal with. Its files stay as they are.
                if state.region.pages == proc::Pages::Modified {
                    self.states.remove(range);
                }
                continue;
            };
            if !addresses.is_empty() {
                // The addresses may hold data by now.
                let maps = maps.get_or_insert_with(|| proc::all_maps(pid));
                let map_at =
                    |address| maps.get(maps.partition_point(|map| map.range.end <= address));
                let is_own =
                    |map: &proc::Map| state.region.pages == proc::Pages::Resident || map.has_file();
                let count = addresses.len();
                addresses.retain(|&address| {
                    map_at(address).is_some_and(|map| map.is_executable && is_own(map))
                });
                if addresses.len() < count
                    && state.mapped.is_some()
                    && state.region.pages == proc::Pages::Resident
                {
                    result = Err(Lost);
                }
            }
            self.drop_missing(pid, &range, &state, &addresses, began, records);
            for address in addresses {
                if self.is_resting(address, &state, urgency) {
                    continue;
                }
                if let Ok(bytes) = memory.read(&(address..address + PAGE_SIZE)) {
                    let change = self.compare(
                        pid,
                        address,
                        &bytes,
                        &state,
                        clock.time(cpus::tsc()),
                        records,
                    );
                    news = news.into_iter().chain(change).min();
                }
            }
            self.states.insert(
                range,
                State {
                    looked: Some(began),
                    mapped: None,
                    was_volatile: false,
                    ..state
                },
            );
        }
        self.last_news = news.unwrap_or(self.last_news);
        result
    }

    fn is_resting(&mut self, address: u64, state: &State, urgency: Urgency) -> bool {
        let is_routine = urgency == Urgency::Routine && state.mapped.is_none();
        let page = self
            .pages
            .get_mut(&address)
            .filter(|page| is_routine && page.skips > 0);
        page.map(|page| page.skips -= 1).is_some()
    }

    /// Forgets the pages of `range` that are not among those `present`.
    fn drop_missing(
        &mut self,
        pid: u32,
        range: &Range<u64>,
        state: &State,
        present: &[u64],
        now: u64,
        records: &mut Records,
    ) {
        let known = self
            .pages
            .range(range.clone())
            .map(|(&address, page)| (address, page.seen));
        for (address, seen) in
            Vec::from_iter(known.filter(|(address, _)| present.binary_search(address).is_err()))
        {
            self.pages.remove(&address);
            let (since, content) = match (state.region.pages, state.mapped) {
                (proc::Pages::Modified, _) => {
                    (state.change(Some(seen), now), Content::Original(PAGE_SIZE))
                }
                (_, Some((first, _))) if !state.was_volatile => {
                    (Window::at(first), Content::Unknown(PAGE_SIZE))
                }
                (_, mapped) => {
                    let latest = mapped.map_or(now, |(first, _)| first).max(seen);
                    (
                        Window {
                            earliest: seen,
                            latest,
                        },
                        Content::Freed(PAGE_SIZE),
                    )
                }
            };
            write(pid, address, since, content, records);
        }
    }

    /// Writes a page that was `seen` to hold `bytes`, if that is news, and tells by when it had changed.
    fn compare(
        &mut self,
        pid: u32,
        address: u64,
        bytes: &[u8],
        state: &State,
        seen: u64,
        records: &mut Records,
    ) -> Option<u64> {
        let hash = foldhash::quality::FixedState::default().hash_one(bytes);
        let known = self.pages.get_mut(&address);
        if let Some(page) = known.filter(|page| page.hash == hash) {
            (page.seen, page.changes_in_a_row) = (seen, 0);
            return None;
        }
        let known = self.pages.get(&address).copied();
        if let Some((first, _)) = state
            .mapped
            .filter(|(first, last)| first != last && !state.was_volatile)
        {
            write(
                pid,
                address,
                Window::at(first),
                Content::Unknown(PAGE_SIZE),
                records,
            );
        }
        let since = state.change(known.map(|page| page.seen), seen);
        write(pid, address, since, Content::Bytes(bytes), records);
        let changes_in_a_row = known.map_or(0, |page| page.changes_in_a_row) + 1;
        let skips = changes_in_a_row.saturating_sub(RESTLESS);
        self.pages.insert(
            address,
            Page {
                hash,
                seen,
                since,
                changes_in_a_row,
                skips,
            },
        );
        Some(since.latest)
    }
}
