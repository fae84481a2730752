// SPDX-License-Identifier: MIT OR Apache-2.0

//! Encodes records.

use perf_event_open_sys::bindings as sys;

use crate::extra::{Content, Extra, MAX_PAYLOAD};
use crate::format::*;
use crate::read::{Access, Branch};

// The ids by which records name their events.
pub(super) const PT_EVENT: u64 = 1;
pub(super) const LBR_EVENT: u64 = 2;
pub(super) const SIDE_BAND_EVENT: u64 = 3;

/// The `sample_type` of a kernel event whose records [`Records::forward`] takes: thread, time,
/// CPU and identifier.
pub const SAMPLE_TYPE: u64 = (sys::PERF_SAMPLE_TID
    | sys::PERF_SAMPLE_TIME
    | sys::PERF_SAMPLE_CPU
    | sys::PERF_SAMPLE_IDENTIFIER) as u64;

/// Who caused a record, where and when. Time 0 is for the state before the recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Stamp {
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
    pub time: u64,
}

impl Stamp {
    /// The stamp that ends a kernel's record of [`SAMPLE_TYPE`].
    pub fn of(record: &[u8]) -> Option<Self> {
        let (words, _) = record.last_chunk::<32>()?.as_chunks();
        let [task, time, cpu] = std::array::from_fn(|index| u64::from_le_bytes(words[index]));
        Some(Self {
            pid: task as u32,
            tid: (task >> 32) as u32,
            cpu: cpu as u32,
            time,
        })
    }

    fn task(self) -> u64 {
        pair(self.pid, self.tid)
    }
}

pub(super) fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

pub(super) fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// `text` with at least one zero after it, and a size that is a multiple of 8.
pub(super) fn string(text: &[u8]) -> Vec<u8> {
    let mut padded = text[..text.len().min(MAX_PAYLOAD)].to_vec();
    padded.resize((padded.len() + 1).next_multiple_of(8), 0);
    padded
}

/// A build id as perf stores it: 20 bytes, and how many of them count.
fn fixed_build_id(id: &[u8]) -> ([u8; MAX_BUILD_ID], u8) {
    let size = id.len().min(MAX_BUILD_ID);
    let mut fixed = [0; MAX_BUILD_ID];
    fixed[..size].copy_from_slice(&id[..size]);
    (fixed, size as u8)
}

/// Records in their encoded form, ready for a [`Writer`](super::Writer).
#[derive(Clone, Debug, Default)]
pub struct Records(pub(super) Vec<u8>);

impl Records {
    /// The encoded bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn push(&mut self, kind: u32, misc: u16, parts: &[&[u8]]) {
        let size = 8 + parts.iter().map(|part| part.len()).sum::<usize>();
        let size = u16::try_from(size).expect("payloads are cut to fit a record");
        self.0.extend(kind.to_le_bytes());
        self.0.extend(misc.to_le_bytes());
        self.0.extend(size.to_le_bytes());
        parts.iter().for_each(|part| self.0.extend(*part));
    }

    fn push_stamped(&mut self, kind: u32, misc: u16, stamp: Stamp, body: &[&[u8]]) {
        let trailer = words(&[stamp.task(), stamp.time, stamp.cpu.into(), SIDE_BAND_EVENT]);
        self.push(kind, misc, &[&body.concat(), &trailer]);
    }

    /// Adds a whole record, header and all, that the kernel made with [`SAMPLE_TYPE`].
    pub fn forward(&mut self, record: &[u8]) {
        if let Some((rest, _identifier)) = record.split_last_chunk::<8>() {
            self.0.extend(rest);
            self.0.extend(SIDE_BAND_EVENT.to_le_bytes());
        }
    }

    /// Says that a process has code from `path` at `range`. The build id may be empty.
    pub fn mapping(
        &mut self,
        stamp: Stamp,
        range: std::ops::Range<u64>,
        offset: u64,
        path: &[u8],
        build_id: &[u8],
    ) {
        self.mapping_with(stamp, range, offset, path, build_id, Access::default());
    }

    /// The same for a mapping that may be writable or shared.
    pub fn mapping_with(
        &mut self,
        stamp: Stamp,
        range: std::ops::Range<u64>,
        offset: u64,
        path: &[u8],
        build_id: &[u8],
        access: Access,
    ) {
        let place = words(&[stamp.task(), range.start, range.end - range.start, offset]);
        let (id, size) = fixed_build_id(build_id);
        let misc = MISC_USER | if size == 0 { 0 } else { MISC_MMAP_BUILD_ID };
        let protection = READ_AND_EXECUTE | if access.is_writable { PROT_WRITE } else { 0 };
        let flags = if access.is_shared {
            MAP_SHARED
        } else {
            MAP_PRIVATE
        };
        let access = words(&[pair(protection, flags)]);
        self.push_stamped(
            MMAP2,
            misc,
            stamp,
            &[&place, &[size, 0, 0, 0], &id, &access, &string(path)],
        );
    }

    /// Says that the kernel, as `[kernel.kallsyms]SYMBOL`, or a `[module]` is at `range`.
    pub fn kernel_mapping(&mut self, range: std::ops::Range<u64>, symbol_address: u64, name: &str) {
        let place = words(&[
            pair(u32::MAX, 0),
            range.start,
            range.end - range.start,
            symbol_address,
        ]);
        self.push_stamped(
            MMAP,
            MISC_KERNEL,
            Stamp::default(),
            &[&place, &string(name.as_bytes())],
        );
    }

    /// Gives the build id of a file whose mappings lack it.
    pub fn build_id(&mut self, path: &[u8], id: &[u8]) {
        let mode = if path.starts_with(b"[kernel") {
            MISC_KERNEL
        } else {
            MISC_USER
        };
        let (id, size) = fixed_build_id(id);
        let parts: [&[u8]; 5] = [&[0xff; 4], &id, &[size, 0, 0, 0], &string(path), &[0; 4]];
        self.push(HEADER_BUILD_ID, mode | MISC_BUILD_ID_SIZE, &parts);
    }

    /// Introduces a thread that exists already.
    pub fn thread(&mut self, stamp: Stamp, name: &[u8]) {
        if stamp.tid != stamp.pid {
            let family = [
                pair(stamp.pid, stamp.pid),
                pair(stamp.tid, stamp.pid),
                stamp.time,
            ];
            self.push_stamped(FORK, MISC_USER, stamp, &[&words(&family)]);
        }
        self.push_stamped(
            COMM,
            MISC_USER,
            stamp,
            &[&words(&[stamp.task()]), &string(name)],
        );
    }

    /// Says that tracing begins with this thread on the CPU.
    pub fn trace_start(&mut self, stamp: Stamp) {
        self.push_stamped(ITRACE_START, 0, stamp, &[&words(&[stamp.task()])]);
    }

    /// The same, for a thread that got the CPU before there were records of switches.
    pub fn running(&mut self, stamp: Stamp) {
        self.trace_start(stamp);
        self.push_stamped(SWITCH, 0, stamp, &[]);
    }

    /// Says that the CPU's buffer was full at this position of its stream, and trace was lost.
    pub fn trace_lost(&mut self, stamp: Stamp, position: u64) {
        self.push_stamped(AUX, 0, stamp, &[&words(&[position, 0, AUX_TRUNCATED])]);
    }

    /// Adds an LBR stack of up to 1024 branches, newest first, to a file whose header announces LBR.
    pub fn branches(&mut self, stamp: Stamp, branches: &[Branch]) {
        let branches = &branches[..branches.len().min(1024)];
        let ip = branches.first().map_or(0, |newest| newest.to);
        let count = branches.len() as u64;
        let mut body = vec![
            LBR_EVENT,
            ip,
            stamp.task(),
            stamp.time,
            stamp.cpu.into(),
            count,
        ];
        for branch in branches {
            let prediction = branch
                .mispredicted
                .map_or(0, |wrong| if wrong { 1 } else { 2 });
            let cycles = u64::from(branch.cycles.unwrap_or(0));
            let flags = prediction | cycles << 4 | u64::from(branch.kind & 15) << 20;
            body.extend([branch.from, branch.to, flags]);
        }
        let misc = if ip >> 63 == 0 {
            MISC_USER
        } else {
            MISC_KERNEL
        };
        self.push(SAMPLE, misc, &[&words(&body)]);
    }

    /// Adds one of our own records. Code and symbols of any size are split as needed.
    pub fn extra(&mut self, extra: Extra) {
        let mut push = |piece: Extra| {
            let (kind, body) = piece.encode();
            self.push(kind, 0, &[&body]);
        };
        let pieces = |address: u64, bytes| {
            let addresses = (0..).map(move |index| address + index * MAX_PAYLOAD as u64);
            addresses.zip(<[u8]>::chunks(bytes, MAX_PAYLOAD))
        };
        match extra {
            Extra::Code {
                pid,
                address,
                time,
                bytes,
            } => {
                for (address, bytes) in pieces(address, bytes) {
                    push(Extra::Code {
                        pid,
                        address,
                        time,
                        bytes,
                    });
                }
            }
            Extra::Version {
                pid,
                address,
                since,
                content: Content::Bytes(bytes),
            } => {
                for (address, bytes) in pieces(address, bytes) {
                    let content = Content::Bytes(bytes);
                    push(Extra::Version {
                        pid,
                        address,
                        since,
                        content,
                    });
                }
            }
            Extra::Symbols { pid, text } => {
                whole_lines(text).for_each(|text| push(Extra::Symbols { pid, text }))
            }
            Extra::NewSymbols { pid, since, text } => {
                whole_lines(text).for_each(|text| push(Extra::NewSymbols { pid, since, text }))
            }
            _ => push(extra),
        }
    }
}

/// Cuts `text` between lines, into pieces that fit a record.
fn whole_lines(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let most = &text[..text.len().min(MAX_PAYLOAD)];
        let newline = most.iter().rposition(|&byte| byte == b'\n');
        let lines = text.split_off(..newline.map_or(most.len(), |at| at + 1));
        lines.filter(|lines| !lines.is_empty())
    })
}
