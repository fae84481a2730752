// SPDX-License-Identifier: MIT OR Apache-2.0

//! The records that decoding needs.

use super::cursor::Cursor;
use super::event::{Origin, Sample, known};
use crate::format::*;

/// A record. Names and paths are bytes, as in the kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Record<'a> {
    /// The processor, such as `GenuineIntel,6,78,3`.
    Cpu(&'a [u8]),
    /// The kernel's release, as `uname -r` shows it.
    Release(&'a [u8]),
    /// The build id that a file had. Old recordings pad it with zeros to 20 bytes.
    BuildId { path: &'a [u8], id: &'a [u8] },
    /// Code was mapped.
    Mapping(Mapping<'a>),
    /// A thread got a name, by `exec` or otherwise.
    Name {
        pid: u32,
        tid: u32,
        name: &'a [u8],
        exec: bool,
    },
    /// A thread or a process was created.
    Fork {
        pid: u32,
        tid: u32,
        parent_pid: u32,
        parent_tid: u32,
    },
    /// A thread ended.
    Exit { pid: u32, tid: u32 },
    /// The origin's thread got or left the origin's CPU.
    Switch { out: bool },
    /// Tracing began with this thread on the origin's CPU.
    TraceStart { pid: u32, tid: u32 },
    /// How Intel PT was set up.
    PtInfo(PtInfo),
    /// Trace data.
    Trace(TracePiece<'a>),
    /// The origin's trace buffer filled up at this offset, and what followed was lost.
    TraceLost { offset: u64 },
    /// The kernel dropped this many records.
    RecordsLost(u64),
    /// The kernel generated code, such as a BPF program.
    KernelSymbol {
        address: u64,
        size: u32,
        name: &'a [u8],
    },
    /// The kernel freed such code.
    KernelSymbolGone { address: u64, size: u32 },
    /// The kernel changed its own code.
    TextPoke {
        address: u64,
        old: &'a [u8],
        new: &'a [u8],
    },
    /// A sample.
    Sample(Sample<'a>),
    /// Any other record, without its header.
    Other {
        kind: u32,
        misc: u16,
        body: &'a [u8],
    },
}

/// An executable mapping.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mapping<'a> {
    /// The process, or `None` for the kernel.
    pub pid: Option<u32>,
    /// The first address.
    pub start: u64,
    /// The size in bytes.
    pub size: u64,
    /// The offset in the file. For the kernel, the address of the symbol that `path` ends in.
    pub offset: u64,
    /// A path, or a name such as `[vdso]` or `//anon`.
    pub path: &'a [u8],
    /// The file's build id, or nothing.
    pub build_id: &'a [u8],
    /// The file's device, inode and generation, which a record has in place of a build id, or zeros.
    pub inode: [u64; 3],
    /// How else than by executing it can be used.
    pub access: Access,
}

/// What lets the code of a mapping change without a further record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// The process can write to it.
    pub is_writable: bool,
    /// Writes to another mapping show in it.
    pub is_shared: bool,
}

/// A piece of the byte stream that one trace buffer produced.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TracePiece<'a> {
    /// The number of the buffer.
    pub stream: u32,
    /// The position in the stream.
    pub offset: u64,
    /// The TSC when the piece was collected, or zero.
    pub reference: u64,
    /// The position of `bytes` in the file.
    pub position: usize,
    /// The data, with up to 7 bytes of padding.
    pub bytes: &'a [u8],
}

impl<'a> TracePiece<'a> {
    pub(super) fn parse(
        mut body: Cursor,
        position: usize,
        bytes: &'a [u8],
    ) -> Option<(Origin, Self)> {
        let (offset, reference, stream) = (body.u64()?, body.u64()?, body.u32()?);
        let (tid, cpu) = (known(body.u32()?), known(body.u32()?));
        let origin = Origin {
            tid,
            cpu,
            ..Origin::default()
        };
        Some((
            origin,
            Self {
                stream,
                offset,
                reference,
                position,
                bytes,
            },
        ))
    }
}

/// What a decoder must know of the clocks and of the trace's configuration.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PtInfo {
    /// The PMU, for [`Reader::config`](super::Reader::config).
    pub pmu: u32,
    /// `(zero, mult, shift)`, such that nanoseconds are `zero + (tsc * mult >> shift)`.
    pub tsc_to_time: Option<(u64, u64, u64)>,
    /// Whether each piece of trace is a copy of a ring, which may overlap the one before.
    pub snapshots: bool,
    /// The bits of the event's `config` that hold the MTC period.
    pub mtc_period_mask: u64,
    /// TSC ticks per crystal tick, as numerator and denominator.
    pub tsc_per_crystal: (u64, u64),
    /// The ratio of the TSC to the bus clock.
    pub nominal_ratio: u64,
}

impl PtInfo {
    fn parse(mut body: Cursor) -> Self {
        // Older recordings have fewer fields.
        let words: [u64; 16] = std::array::from_fn(|_| body.u64().unwrap_or(0));
        Self {
            pmu: words[0] as u32,
            tsc_to_time: (words[4] != 0).then_some((words[3], words[2], words[1])),
            snapshots: words[8] != 0,
            mtc_period_mask: words[11],
            tsc_per_crystal: (words[12], words[13]),
            nominal_ratio: words[15],
        }
    }
}

impl<'a> Record<'a> {
    /// Reads a record whose layout does not depend on its event. `body` lacks the header.
    pub fn parse(kind: u32, misc: u16, body: &'a [u8]) -> Option<Self> {
        let other = Self::Other { kind, misc, body };
        let mut body = Cursor::new(body);
        Some(match kind {
            MMAP | MMAP2 if misc & MISC_MMAP_DATA == 0 => {
                let (pid, _tid) = (known(body.u32()?), body.u32()?);
                let (start, size, offset) = (body.u64()?, body.u64()?, body.u64()?);
                let identity = body.take(if kind == MMAP2 { 32 } else { 0 })?;
                let build_id = match identity {
                    [size, _, _, _, id @ ..] if misc & MISC_MMAP_BUILD_ID != 0 => {
                        &id[..usize::from(*size).min(MAX_BUILD_ID)]
                    }
                    _ => &[],
                };
                let mut identity = Cursor::new(identity);
                let inode = [(); 3].map(|()| identity.u64().unwrap_or(0));
                let [protection, flags] = [(); 2].map(|()| identity.u32().unwrap_or(0));
                Self::Mapping(Mapping {
                    inode: if build_id.is_empty() { inode } else { [0; 3] },
                    access: Access {
                        is_writable: protection & PROT_WRITE != 0,
                        is_shared: flags & MAP_SHARED != 0,
                    },
                    pid,
                    start,
                    size,
                    offset,
                    path: body.string(),
                    build_id,
                })
            }
            COMM => Self::Name {
                pid: body.u32()?,
                tid: body.u32()?,
                name: body.string(),
                exec: misc & MISC_COMM_EXEC != 0,
            },
            FORK | EXIT => {
                let (pid, parent_pid) = (body.u32()?, body.u32()?);
                let (tid, parent_tid) = (body.u32()?, body.u32()?);
                match kind {
                    FORK => Self::Fork {
                        pid,
                        tid,
                        parent_pid,
                        parent_tid,
                    },
                    _ => Self::Exit { pid, tid },
                }
            }
            SWITCH | SWITCH_CPU_WIDE => Self::Switch {
                out: misc & MISC_SWITCH_OUT != 0,
            },
            ITRACE_START => Self::TraceStart {
                pid: body.u32()?,
                tid: body.u32()?,
            },
            AUX => match (body.u64()?.wrapping_add(body.u64()?), body.u64()?) {
                (offset, flags) if flags & AUX_TRUNCATED != 0 => Self::TraceLost { offset },
                _ => other,
            },
            LOST => Self::RecordsLost(body.take(8).and(body.u64())?),
            KSYMBOL => match (body.u64()?, body.u32()?, body.u16()?, body.u16()?) {
                (address, size, _, flags) if flags & KSYMBOL_UNREGISTER != 0 => {
                    Self::KernelSymbolGone { address, size }
                }
                (address, size, ..) => Self::KernelSymbol {
                    address,
                    size,
                    name: body.string(),
                },
            },
            TEXT_POKE => {
                let (address, old, new) = (body.u64()?, body.u16()?, body.u16()?);
                Self::TextPoke {
                    address,
                    old: body.take(old.into())?,
                    new: body.take(new.into())?,
                }
            }
            HEADER_BUILD_ID => {
                let (_pid, id) = (body.u32()?, body.take(24)?);
                let size = match misc & MISC_BUILD_ID_SIZE {
                    0 => MAX_BUILD_ID,
                    _ => usize::from(id[MAX_BUILD_ID]).min(MAX_BUILD_ID),
                };
                Self::BuildId {
                    path: body.string(),
                    id: &id[..size],
                }
            }
            AUXTRACE_INFO => match (body.u32()?, body.u32()?) {
                (AUXTRACE_INTEL_PT, _) => Self::PtInfo(PtInfo::parse(body)),
                _ => other,
            },
            _ => other,
        })
    }
}

/// The records that stand for a feature section of the header.
pub(super) fn feature(feature: u64, content: &[u8]) -> Vec<Record<'_>> {
    let mut content = Cursor::new(content);
    match feature {
        FEATURE_BUILD_ID => std::iter::from_fn(|| {
            let (_, misc, size) = content.record_header()?;
            let body = content.take(size.checked_sub(super::RECORD_HEADER_SIZE)?)?;
            Record::parse(HEADER_BUILD_ID, misc, body)
        })
        .collect(),
        FEATURE_OSRELEASE => {
            Vec::from_iter(content.u32().map(|_| Record::Release(content.string())))
        }
        FEATURE_CPUID => Vec::from_iter(content.u32().map(|_| Record::Cpu(content.string()))),
        _ => Vec::new(),
    }
}
