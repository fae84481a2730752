// SPDX-License-Identifier: MIT OR Apache-2.0

//! What our recordings hold beyond perf's own records.
//!
//! These travel in `PERF_RECORD_HEADER_EVENT_TYPE`, an obsolete record that every perf skips in
//! silence. The body is a magic number, a tag, the payload's size, six words and the payload.

use crate::format::HEADER_EVENT_TYPE as KIND;

const MAGIC: u64 = u64::from_le_bytes(*b"hypertrc");
const WORDS: usize = 6;
/// Keeps a record within its 16-bit size.
pub(crate) const MAX_PAYLOAD: usize = 60 << 10;

/// Why a thread's trace has a hole, when the cause is not a full buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GapCause {
    /// The thread ran on a CPU that was not traced.
    OtherCpu,
    /// The CPU ended its trace with an error.
    Error,
    /// An exec raised the thread's privileges, which ends following.
    Unfollowed,
}

/// The time within which something changed. If the two are equal, the moment is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// It had not changed before this.
    pub earliest: u64,
    /// It had by this.
    pub latest: u64,
}

impl Window {
    /// A known moment.
    pub fn at(time: u64) -> Self {
        Self {
            earliest: time,
            latest: time,
        }
    }
}

/// What some addresses came to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content<'a> {
    /// This code.
    Bytes(&'a [u8]),
    /// So many bytes of code that was gone before it could be copied.
    Unknown(u64),
    /// So many bytes of nothing.
    Freed(u64),
    /// So many bytes of the file that is mapped there.
    Original(u64),
}

const GAP_CAUSES: [GapCause; 3] = [GapCause::OtherCpu, GapCause::Error, GapCause::Unfollowed];

/// One of our records. Times are on the clock of the other records. A `pid` or `tid` of
/// `u32::MAX` stands for the kernel, or for no task in particular.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Extra<'a> {
    /// Nothing was traced from `start` to `end`, which equals `start` if it is unknown.
    Gap {
        cause: GapCause,
        cpu: u32,
        pid: u32,
        tid: u32,
        start: u64,
        end: u64,
    },
    /// The recorder kept a thread waiting.
    Hold {
        pid: u32,
        tid: u32,
        start: u64,
        end: u64,
    },
    /// The trace data up to the next such record is a copy of the rings, to be decoded on its own.
    /// Numbers count from 1. The thread hit the trigger, after a slow call of `duration`, or 0.
    Snapshot {
        number: u32,
        time: u64,
        cpu: u32,
        pid: u32,
        tid: u32,
        duration: u64,
        reason: &'a [u8],
    },
    /// Code that has no file, as it was at `time`.
    Code {
        pid: u32,
        address: u64,
        time: u64,
        bytes: &'a [u8],
    },
    /// Whole lines of `/proc/kallsyms` or of `/tmp/perf-PID.map`, which add to those before.
    Symbols { pid: u32, text: &'a [u8] },
    /// The ELF image of the `[vdso]` of 64-bit processes.
    Vdso(&'a [u8]),
    /// Describes the next sample, an LBR snapshot, in the terms of `hypertrace_lbr_snapshot`.
    Lbr {
        cause: u32,
        signal: u32,
        filter: u32,
        conditions: u32,
        name: &'a [u8],
    },
    /// A change to code that no file has.
    Version {
        pid: u32,
        address: u64,
        since: Window,
        content: Content<'a>,
    },
    /// As `Symbols`, for lines that appeared during the recording.
    NewSymbols {
        pid: u32,
        since: Window,
        text: &'a [u8],
    },
    /// Identifies the file that was mapped at `address` and `time`, where the mapping's record
    /// cannot. For a kernel module that is its build id. For a program without one it is the XXH3-128
    /// of its contents, and for a file that was copied as memory it is empty.
    FileId {
        pid: u32,
        address: u64,
        time: u64,
        id: &'a [u8],
    },
    /// Something that the recording lacks, in words.
    Warning(&'a [u8]),
    /// The trigger at `place` was hit this often while it could not act.
    Missed { count: u64, place: &'a [u8] },
    /// Each turn of a task on a CPU begins with a PSB.
    StampedTurns,
    /// A fault or a fatal signal, with its `si_code`, the next instruction or 0, and a fault's address.
    Signal {
        pid: u32,
        tid: u32,
        time: u64,
        number: i32,
        code: i32,
        ip: u64,
        address: u64,
        is_fatal: bool,
    },
    /// A thread is about to take up the coroutine `id`, or to leave it.
    Coroutine {
        pid: u32,
        tid: u32,
        time: u64,
        id: u64,
        is_left: bool,
    },
    /// The name of a function that switches between coroutines.
    Switcher(&'a [u8]),
    /// What the call that caused the last snapshot returned.
    Result(i64),
}

impl<'a> Extra<'a> {
    /// Reads a record, given without its header. `None` if it is not ours, or is malformed.
    pub fn parse(kind: u32, body: &'a [u8]) -> Option<Self> {
        let (words, payload) = body.split_first_chunk::<{ 8 * (2 + WORDS) }>()?;
        let (words, _) = words.as_chunks();
        let [magic, tag, a, b, c, d, e, f] = std::array::from_fn(|i| u64::from_le_bytes(words[i]));
        if kind != KIND || magic != MAGIC {
            return None;
        }
        let payload = payload.get(..(tag >> 32) as usize)?;
        let (pid, tid) = (a as u32, (a >> 32) as u32);
        let since = Window {
            earliest: b,
            latest: c,
        };
        Some(match tag as u32 {
            1 => Self::Gap {
                cause: *GAP_CAUSES.get(e as usize)?,
                cpu: d as u32,
                pid,
                tid,
                start: b,
                end: c,
            },
            2 => Self::Hold {
                pid,
                tid,
                start: b,
                end: c,
            },
            3 => Self::Snapshot {
                number: e as u32,
                time: b,
                cpu: d as u32,
                pid,
                tid,
                duration: f,
                reason: payload,
            },
            4 => Self::Code {
                pid,
                address: c,
                time: b,
                bytes: payload,
            },
            5 => Self::Symbols { pid, text: payload },
            6 => Self::Vdso(payload),
            7 => Self::Lbr {
                cause: b as u32,
                signal: c as u32,
                filter: d as u32,
                conditions: e as u32,
                name: payload,
            },
            8 => Self::Version {
                pid,
                address: d,
                since,
                content: match f {
                    0 => Content::Bytes(payload),
                    1 => Content::Unknown(e),
                    2 => Content::Freed(e),
                    3 => Content::Original(e),
                    _ => return None,
                },
            },
            9 => Self::NewSymbols {
                pid,
                since,
                text: payload,
            },
            10 => Self::FileId {
                pid,
                address: c,
                time: b,
                id: payload,
            },
            11 => Self::Warning(payload),
            12 => Self::Missed {
                count: b,
                place: payload,
            },
            13 => Self::StampedTurns,
            14 => Self::Signal {
                pid,
                tid,
                time: b,
                number: c as i32,
                code: (c >> 32) as i32,
                ip: d,
                address: e,
                is_fatal: f != 0,
            },
            15 => Self::Coroutine {
                pid,
                tid,
                time: b,
                id: c,
                is_left: d != 0,
            },
            16 => Self::Switcher(payload),
            17 => Self::Result(b as i64),
            _ => return None,
        })
    }

    /// The kind and the body of the record. A payload beyond [`MAX_PAYLOAD`] is cut off.
    pub(crate) fn encode(&self) -> (u32, Vec<u8>) {
        let task = |pid: u32, tid: u32| u64::from(pid) | u64::from(tid) << 32;
        let (tag, words, payload): (u64, [u64; WORDS], &[u8]) = match *self {
            Self::Gap {
                cause,
                cpu,
                pid,
                tid,
                start,
                end,
            } => (
                1,
                [task(pid, tid), start, end, cpu.into(), cause as u64, 0],
                &[],
            ),
            Self::Hold {
                pid,
                tid,
                start,
                end,
            } => (2, [task(pid, tid), start, end, 0, 0, 0], &[]),
            Self::Snapshot {
                number,
                time,
                cpu,
                pid,
                tid,
                duration,
                reason,
            } => (
                3,
                [task(pid, tid), time, 0, cpu.into(), number.into(), duration],
                reason,
            ),
            Self::Code {
                pid,
                address,
                time,
                bytes,
            } => (4, [pid.into(), time, address, 0, 0, 0], bytes),
            Self::Symbols { pid, text } => (5, [pid.into(), 0, 0, 0, 0, 0], text),
            Self::Vdso(image) => (6, [0; WORDS], image),
            Self::Lbr {
                cause,
                signal,
                filter,
                conditions,
                name,
            } => (
                7,
                [0, cause, signal, filter, conditions, 0].map(u64::from),
                name,
            ),
            Self::Version {
                pid,
                address,
                since,
                content,
            } => {
                let (kind, size, bytes): (_, _, &[u8]) = match content {
                    Content::Bytes(bytes) => (0, 0, bytes),
                    Content::Unknown(size) => (1, size, &[]),
                    Content::Freed(size) => (2, size, &[]),
                    Content::Original(size) => (3, size, &[]),
                };
                (
                    8,
                    [
                        pid.into(),
                        since.earliest,
                        since.latest,
                        address,
                        size,
                        kind,
                    ],
                    bytes,
                )
            }
            Self::NewSymbols { pid, since, text } => {
                (9, [pid.into(), since.earliest, since.latest, 0, 0, 0], text)
            }
            Self::FileId {
                pid,
                address,
                time,
                id,
            } => (10, [pid.into(), time, address, 0, 0, 0], id),
            Self::Warning(text) => (11, [0; WORDS], text),
            Self::Missed { count, place } => (12, [0, count, 0, 0, 0, 0], place),
            Self::StampedTurns => (13, [0; WORDS], &[]),
            Self::Signal {
                pid,
                tid,
                time,
                number,
                code,
                ip,
                address,
                is_fatal,
            } => {
                let kind = task(number as u32, code as u32);
                (
                    14,
                    [task(pid, tid), time, kind, ip, address, is_fatal.into()],
                    &[],
                )
            }
            Self::Coroutine {
                pid,
                tid,
                time,
                id,
                is_left,
            } => (15, [task(pid, tid), time, id, is_left.into(), 0, 0], &[]),
            Self::Switcher(name) => (16, [0; WORDS], name),
            Self::Result(value) => (17, [0, value as u64, 0, 0, 0, 0], &[]),
        };
        let payload = &payload[..payload.len().min(MAX_PAYLOAD)];
        let head = [MAGIC, tag | (payload.len() as u64) << 32]
            .into_iter()
            .chain(words);
        let mut body: Vec<u8> = head.flat_map(u64::to_le_bytes).collect();
        body.extend(payload);
        // perf checks that the obsolete record would fit.
        body.resize(body.len().next_multiple_of(8).max(72), 0);
        (KIND, body)
    }
}

#[cfg(test)]
mod tests;
