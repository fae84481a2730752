// SPDX-License-Identifier: MIT OR Apache-2.0

//! Event attributes, and the parts of records whose layout they decide.

use std::collections::HashMap;

use perf_event_open_sys::bindings as sys;

use super::cursor::Cursor;
use crate::format::SAMPLE_ID_ALL;

// Bits of `perf_event_attr.sample_type`.
const IP: u64 = sys::PERF_SAMPLE_IP as u64;
const TID: u64 = sys::PERF_SAMPLE_TID as u64;
const TIME: u64 = sys::PERF_SAMPLE_TIME as u64;
const ADDR: u64 = sys::PERF_SAMPLE_ADDR as u64;
const READ: u64 = sys::PERF_SAMPLE_READ as u64;
const CALLCHAIN: u64 = sys::PERF_SAMPLE_CALLCHAIN as u64;
const ID: u64 = sys::PERF_SAMPLE_ID as u64;
const CPU: u64 = sys::PERF_SAMPLE_CPU as u64;
const PERIOD: u64 = sys::PERF_SAMPLE_PERIOD as u64;
const STREAM_ID: u64 = sys::PERF_SAMPLE_STREAM_ID as u64;
const RAW: u64 = sys::PERF_SAMPLE_RAW as u64;
const BRANCH_STACK: u64 = sys::PERF_SAMPLE_BRANCH_STACK as u64;
const IDENTIFIER: u64 = sys::PERF_SAMPLE_IDENTIFIER as u64;

/// The fields that end every record but a sample, in order.
const TRAILER: [u64; 6] = [TID, TIME, ID, STREAM_ID, CPU, IDENTIFIER];
/// The fields of fixed size that begin a sample, in order.
const SAMPLE_HEAD: [u64; 9] = [IDENTIFIER, IP, TID, TIME, ADDR, ID, STREAM_ID, CPU, PERIOD];

// Bits of `perf_event_attr.read_format`.
const READ_TIMES: u64 =
    (sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING) as u64;
const READ_ID_AND_LOST: u64 = (sys::PERF_FORMAT_ID | sys::PERF_FORMAT_LOST) as u64;
const READ_GROUP: u64 = sys::PERF_FORMAT_GROUP as u64;

const BRANCH_HW_INDEX: u64 = sys::PERF_SAMPLE_BRANCH_HW_INDEX as u64;
const BRANCH_SIZE: usize = 24;

/// Who caused a record, where and when, as far as the file says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The process.
    pub pid: Option<u32>,
    /// The thread.
    pub tid: Option<u32>,
    /// The CPU.
    pub cpu: Option<u32>,
    /// Nanoseconds on perf's clock. Zero if unknown, and for the state before the recording.
    pub time: u64,
}

/// Turns the -1 that stands for "none" or "any" into `None`.
pub(super) fn known(id: u32) -> Option<u32> {
    (id != u32::MAX).then_some(id)
}

/// A sample of a performance counter, or a saved LBR stack.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sample<'a> {
    /// The instruction pointer, or zero.
    pub ip: u64,
    branches: &'a [u8],
}

/// One record of an LBR stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Branch {
    /// The address of the branch, unless [`Branch::source`] has none.
    pub from: u64,
    /// Its destination.
    pub to: u64,
    /// Whether it was mispredicted, if the processor tells.
    pub mispredicted: Option<bool>,
    /// Cycles since the branch before, if the processor tells.
    pub cycles: Option<u16>,
    /// One of the kernel's `PERF_BR_*`, where 0 is unknown.
    pub kind: u8,
}

impl Branch {
    /// A branch of which no more is known.
    pub fn new(from: u64, to: u64) -> Self {
        Self {
            from,
            to,
            mispredicted: None,
            cycles: None,
            kind: 0,
        }
    }

    /// The address of the branch. Architectural LBR withholds it if its ring is filtered out.
    pub fn source(&self) -> Option<u64> {
        (self.from != u64::MAX).then_some(self.from)
    }
}

impl<'a> Sample<'a> {
    /// The branches, newest first, without empty slots and those that AMD's processors only ran
    /// speculatively.
    pub fn branches(&self) -> impl Iterator<Item = Branch> + use<'a> {
        const WRONG_PATH: u64 = 1;
        self.branches.chunks_exact(BRANCH_SIZE).filter_map(|entry| {
            let mut entry = Cursor::new(entry);
            let (from, to, flags) = (entry.u64()?, entry.u64()?, entry.u64()?);
            (flags >> 24 & 3 != WRONG_PATH && (from, to) != (0, 0)).then_some(Branch {
                from,
                to,
                mispredicted: (flags & 0b11 != 0).then_some(flags & 1 != 0),
                cycles: Some((flags >> 4) as u16).filter(|&cycles| cycles != 0),
                kind: (flags >> 20 & 15) as u8,
            })
        })
    }
}

struct Event {
    pmu: u32,
    config: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    branch_type: u64,
}

impl Event {
    /// Reads those of the 8-byte `fields` that the event has. Gives the instruction pointer too.
    fn read_fields(&self, fields: &[u64], cursor: &mut Cursor) -> Option<(Origin, u64)> {
        let (mut origin, mut ip) = (Origin::default(), 0);
        for &field in fields.iter().filter(|&field| self.sample_type & field != 0) {
            let value = cursor.u64()?;
            match field {
                IP => ip = value,
                TID => {
                    (origin.pid, origin.tid) = (known(value as u32), known((value >> 32) as u32))
                }
                TIME if value != u64::MAX => origin.time = value,
                CPU => origin.cpu = known(value as u32),
                _ => {}
            }
        }
        Some((origin, ip))
    }

    /// The size of those of `fields` that the event has.
    fn size_of(&self, fields: &[u64]) -> usize {
        (self.sample_type & fields.iter().sum::<u64>()).count_ones() as usize * 8
    }

    fn skip_to_branches(&self, cursor: &mut Cursor) -> Option<()> {
        let words = |bits: u64| (self.read_format & bits).count_ones() as usize * 8;
        if self.sample_type & READ != 0 {
            let grouped = self.read_format & READ_GROUP != 0;
            let counters = if grouped { cursor.u64()? as usize } else { 1 };
            cursor.take(words(READ_TIMES))?;
            cursor.take(counters.checked_mul(8 + words(READ_ID_AND_LOST))?)?;
        }
        if self.sample_type & CALLCHAIN != 0 {
            let depth = cursor.u64()? as usize;
            cursor.take(depth.checked_mul(8)?)?;
        }
        if self.sample_type & RAW != 0 {
            let size = cursor.u32()? as usize;
            cursor.take(size)?;
        }
        Some(())
    }
}

/// The events of a file.
#[derive(Default)]
pub(super) struct Events {
    events: Vec<Event>,
    by_id: HashMap<u64, usize>,
}

impl Events {
    /// Adds a `perf_event_attr` and the ids that records use for it.
    pub fn add(&mut self, attribute: &[u8], ids: &[u8]) -> Option<()> {
        let word = |offset: usize| Cursor::new(attribute.get(offset..)?).u64();
        self.events.push(Event {
            pmu: word(0)? as u32,
            config: word(8)?,
            sample_type: word(24)?,
            read_format: word(32)?,
            flags: word(40)?,
            branch_type: word(72).unwrap_or(0),
        });
        let mut ids = Cursor::new(ids);
        while let Some(id) = ids.u64() {
            self.by_id.insert(id, self.events.len() - 1);
        }
        Some(())
    }

    pub fn config(&self, pmu: u32) -> Option<u64> {
        let event = self.events.iter().find(|event| event.pmu == pmu)?;
        Some(event.config)
    }

    /// The event whose id is at `offset`. Records that perf made up belong to the first.
    fn identified(&self, body: &[u8], offset: Option<usize>) -> Option<&Event> {
        let id = offset.and_then(|offset| Cursor::new(body.get(offset..)?).u64());
        let index = id.and_then(|id| self.by_id.get(&id));
        self.events.get(index.copied().unwrap_or(0))
    }

    /// Reads the trailer of a record from the kernel.
    pub fn origin(&self, body: &[u8]) -> Option<Origin> {
        // perf only mixes events that keep their id in the same place.
        let first = self.events.first()?;
        let id_offset = match first.sample_type {
            fields if fields & IDENTIFIER != 0 => body.len().checked_sub(8),
            fields if fields & ID != 0 => body.len().checked_sub(first.size_of(&TRAILER[2..])),
            _ => None,
        };
        let event = self.identified(body, id_offset)?;
        if event.flags & SAMPLE_ID_ALL == 0 {
            return None;
        }
        let trailer = &body[body.len().checked_sub(event.size_of(&TRAILER))?..];
        Some(event.read_fields(&TRAILER, &mut Cursor::new(trailer))?.0)
    }

    pub fn sample<'a>(&self, body: &'a [u8]) -> Option<(Origin, Sample<'a>)> {
        let first = self.events.first()?;
        let id_offset = match first.sample_type {
            fields if fields & IDENTIFIER != 0 => Some(0),
            fields if fields & ID != 0 => Some(first.size_of(&SAMPLE_HEAD[..5])),
            _ => None,
        };
        let event = self.identified(body, id_offset)?;
        let mut cursor = Cursor::new(body);
        let (origin, ip) = event.read_fields(&SAMPLE_HEAD, &mut cursor)?;
        let mut branches: &[u8] = &[];
        if event.sample_type & BRANCH_STACK != 0 {
            event.skip_to_branches(&mut cursor)?;
            let count = cursor.u64()? as usize;
            if event.branch_type & BRANCH_HW_INDEX != 0 {
                cursor.u64()?;
            }
            branches = cursor.take(count.checked_mul(BRANCH_SIZE)?)?;
        }
        Some((origin, Sample { ip, branches }))
    }
}
