// SPDX-License-Identifier: MIT OR Apache-2.0

//! perf's `dummy` event, which counts nothing but reports mappings, tasks and context switches.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io};

use hypertrace_perfdata::write::{Clock, SAMPLE_TYPE, Stamp};
use memmap2::{MmapOptions, MmapRaw};
use rustix::time::{ClockId, clock_gettime};

use super::{PAGE_SIZE, checked, cpus};

// Flags of `perf_event_attr`.
pub const FROM_EXEC: u64 = 1 << 0 | 1 << 12;
pub const CHILDREN: u64 = 1 << 1;
pub const THREADS: u64 = CHILDREN | 1 << 35;
/// mmap, comm, task, mmap2, comm_exec and build_id.
pub const TASKS: u64 = 1 << 8 | 1 << 9 | 1 << 13 | 1 << 23 | 1 << 24 | 1 << 34;
pub const SWITCHES: u64 = 1 << 26;
/// ksymbol and text_poke.
pub const KERNEL_CODE: u64 = 1 << 29 | 1 << 33;
/// exclude_kernel, watermark and sample_id_all.
const ALWAYS: u64 = 1 << 5 | 1 << 14 | 1 << 18;
const USE_CLOCKID: u64 = 1 << 25;

/// The most that `perf_event_mlock_kb` allows by default, per CPU.
const RING_SIZE: u64 = 512 << 10;
const FLAG_CLOSE_ON_EXEC: u64 = 8;
const SET_OUTPUT: libc::Ioctl = 0x2405;

// Offsets in `perf_event_mmap_page`.
const CAPABILITIES: usize = 40;
const SHIFT_AND_MULT: usize = 48;
const TIME_ZERO: usize = 64;
const DATA_HEAD: usize = 1024;
const DATA_TAIL: usize = 1032;
const HAS_TIME_ZERO: u64 = 1 << 4;

/// The clock that stamps the records.
#[derive(Clone, Copy, Debug)]
pub struct Timebase {
    pub clock: Clock,
    /// Whether it is perf's own. If the kernel does not relate that to the TSC, as under some
    /// hypervisors, it is `CLOCK_MONOTONIC_RAW`, and the relation is measured.
    pub is_exact: bool,
}

impl Timebase {
    pub fn new(tsc_khz: u64) -> anyhow::Result<Self> {
        let probe = Self {
            clock: Clock::default(),
            is_exact: true,
        };
        let ring = Ring::new(probe.open(Some(0), None, 0).map_err(explain)?, 0)?;
        let word = |offset| ring.word(offset).load(Ordering::Relaxed);
        if word(CAPABILITIES) & HAS_TIME_ZERO != 0 {
            let scale = word(SHIFT_AND_MULT);
            let clock = Clock {
                zero: word(TIME_ZERO),
                mult: (scale >> 32) as u32,
                shift: (scale >> 16) as u16,
            };
            return Ok(Self {
                clock,
                is_exact: true,
            });
        }
        let measure = |_| {
            let (before, now, after) = (
                cpus::tsc(),
                clock_gettime(ClockId::MonotonicRaw),
                cpus::tsc(),
            );
            (
                after.wrapping_sub(before),
                before.midpoint(after),
                now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64,
            )
        };
        let (_, tsc, time) = (0..16).map(measure).min().unwrap_or_default();
        Ok(Self {
            clock: Clock::from_frequency(tsc_khz, tsc, time),
            is_exact: false,
        })
    }

    pub fn now(&self) -> u64 {
        self.clock.time(cpus::tsc())
    }

    /// An event for a thread or for all, on a CPU or on any.
    pub fn open(&self, tid: Option<u32>, cpu: Option<u32>, flags: u64) -> io::Result<OwnedFd> {
        let (software, dummy) = (1, 9);
        let mut attribute = [0u64; 16];
        attribute[0] = software | (size_of_val(&attribute) as u64) << 32;
        attribute[1] = dummy;
        attribute[3] = SAMPLE_TYPE;
        attribute[5] = flags | ALWAYS;
        attribute[6] = RING_SIZE / 4;
        if !self.is_exact {
            attribute[5] |= USE_CLOCKID;
            attribute[11] = (libc::CLOCK_MONOTONIC_RAW as u64) << 32;
        }
        let [tid, cpu, group] = [tid, cpu, None].map(|id| id.map_or(-1, i64::from));
        // SAFETY: The attribute has the size that it states, and the descriptor is new.
        unsafe {
            let event = libc::syscall(
                libc::SYS_perf_event_open,
                attribute.as_mut_ptr(),
                tid,
                cpu,
                group,
                FLAG_CLOSE_ON_EXEC,
            );
            Ok(OwnedFd::from_raw_fd(checked(event)? as i32))
        }
    }
}

/// Adds the remedy to a failure to open an event.
pub fn explain(error: io::Error) -> anyhow::Error {
    let paranoid = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let remedy = match (error.raw_os_error(), paranoid.trim().parse::<i32>()) {
        (Some(libc::EACCES | libc::EPERM), Ok(level @ 3..)) => format!(
            "kernel.perf_event_paranoid is {level}, which on Debian and Ubuntu overrides CAP_PERFMON; \
             run as root, or run `sudo sysctl kernel.perf_event_paranoid=2`"
        ),
        (Some(libc::EACCES | libc::EPERM), _) => format!("{error}; run as root"),
        (Some(libc::EMFILE), _) => {
            "that takes a file per thread and CPU; raise `ulimit -Hn`, or record with --all".into()
        }
        _ => error.to_string(),
    };
    anyhow::anyhow!("cannot learn of mappings and context switches from perf events: {remedy}")
}

/// The buffer of an event, which other events of the same CPU may share.
pub struct Ring {
    event: OwnedFd,
    map: MmapRaw,
}

impl Ring {
    pub fn with_buffer(event: OwnedFd) -> anyhow::Result<Self> {
        Self::new(event, RING_SIZE)
    }

    fn new(event: OwnedFd, size: u64) -> anyhow::Result<Self> {
        match MmapOptions::new()
            .len((PAGE_SIZE + size) as usize)
            .map_raw(&event)
        {
            Ok(map) => Ok(Self { event, map }),
            Err(error) => anyhow::bail!(
                "cannot map perf's buffer: {error}; raise kernel.perf_event_mlock_kb or `ulimit -l`"
            ),
        }
    }

    pub fn receive(&self, event: &OwnedFd) -> io::Result<()> {
        // SAFETY: This ioctl takes a descriptor, not a pointer.
        checked(unsafe { libc::ioctl(event.as_raw_fd(), SET_OUTPUT, self.event.as_raw_fd()) })
            .map(drop)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: Every offset above is aligned and in the first page, which lives as long as self.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    fn copy(&self, position: u64, size: usize, bytes: &mut Vec<u8>) {
        let start = (position % RING_SIZE) as usize;
        let first = size.min(RING_SIZE as usize - start);
        for (offset, size) in [(start, first), (0, size - first)] {
            // SAFETY: The piece is in the buffer, between tail and head, where nothing writes.
            bytes.extend(unsafe {
                std::slice::from_raw_parts(self.map.as_ptr().add(PAGE_SIZE as usize + offset), size)
            });
        }
    }

    /// Moves the records up to `time` into `bytes`, and notes the time and place of each.
    pub fn take(
        &self,
        time: u64,
        bytes: &mut Vec<u8>,
        index: &mut Vec<(u64, std::ops::Range<usize>)>,
    ) {
        let head = self.word(DATA_HEAD).load(Ordering::Acquire);
        let mut tail = self.word(DATA_TAIL).load(Ordering::Relaxed);
        while tail < head {
            let start = bytes.len();
            self.copy(tail, 8, bytes);
            let size = usize::from(u16::from_le_bytes([bytes[start + 6], bytes[start + 7]])).max(8);
            self.copy(tail + 8, size - 8, bytes);
            let stamp = Stamp::of(&bytes[start..]).unwrap_or_default();
            if stamp.time > time {
                break;
            }
            index.push((stamp.time, start..bytes.len()));
            tail += size as u64;
        }
        self.word(DATA_TAIL).store(tail, Ordering::Release);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
