// SPDX-License-Identifier: MIT OR Apache-2.0

//! perf's `dummy` event, which counts nothing but reports mappings, tasks and context switches.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use hypertrace_perfdata::write::{Clock, SAMPLE_TYPE, Stamp, request_tasks};
use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::{self as sys, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::{ioctls, perf_event_open};
use rustix::time::{ClockId, clock_gettime};

use super::{PAGE_SIZE, checked, cpus, proc};

/// The most that `perf_event_mlock_kb` allows by default, per CPU.
const RING_SIZE: u64 = 512 << 10;

const DATA_HEAD: usize = offset_of!(perf_event_mmap_page, data_head);
const DATA_TAIL: usize = offset_of!(perf_event_mmap_page, data_tail);

/// What an event reports.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Reports {
    /// Mappings, names, forks and exits.
    pub tasks: bool,
    pub switches: bool,
    /// The kernel's new code and its patches.
    pub kernel_code: bool,
}

/// Whom an event is about.
#[derive(Clone, Copy)]
pub enum Whose {
    Everyone,
    Thread(u32),
    /// A thread, and those that it creates.
    Family {
        tid: u32,
        children: bool,
        from_exec: bool,
    },
}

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
        let own = probe.open(Whose::Thread(0), None, Reports::default());
        let ring = Ring::new(own.map_err(explain)?, 0)?;
        // SAFETY: The mapping begins with this structure. Its fields of time are fixed, and any bits
        // are valid for the union.
        let (page, capabilities) = unsafe {
            let page = ring
                .map
                .as_ptr()
                .cast::<perf_event_mmap_page>()
                .read_volatile();
            (page, page.__bindgen_anon_1.__bindgen_anon_1)
        };
        if capabilities.cap_user_time_zero() != 0 {
            let clock = Clock {
                zero: page.time_zero,
                mult: page.time_mult,
                shift: page.time_shift,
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

    /// An event on a CPU, or on any.
    pub fn open(&self, whose: Whose, cpu: Option<u32>, reports: Reports) -> io::Result<OwnedFd> {
        let mut event = perf_event_attr {
            type_: sys::PERF_TYPE_SOFTWARE,
            size: sys::PERF_ATTR_SIZE_VER7,
            config: sys::PERF_COUNT_SW_DUMMY.into(),
            sample_type: SAMPLE_TYPE,
            ..Default::default()
        };
        event.set_sample_id_all(1);
        event.set_exclude_kernel(1);
        event.set_watermark(1);
        event.__bindgen_anon_2.wakeup_watermark = RING_SIZE as u32 / 4;
        if reports.tasks {
            request_tasks(&mut event);
        }
        event.set_context_switch(reports.switches.into());
        event.set_ksymbol(reports.kernel_code.into());
        event.set_text_poke(reports.kernel_code.into());
        if !self.is_exact {
            event.set_use_clockid(1);
            event.clockid = libc::CLOCK_MONOTONIC_RAW;
        }
        let tid = match whose {
            Whose::Everyone => -1,
            Whose::Thread(tid) => tid as i32,
            Whose::Family {
                tid,
                children,
                from_exec,
            } => {
                event.set_inherit(1);
                event.set_inherit_thread((!children).into());
                event.set_disabled(from_exec.into());
                event.set_enable_on_exec(from_exec.into());
                tid as i32
            }
        };
        let (cpu, flags) = (
            cpu.map_or(-1, |cpu| cpu as i32),
            sys::PERF_FLAG_FD_CLOEXEC.into(),
        );
        // SAFETY: The attribute has at least the size that it states, and the descriptor is new.
        unsafe {
            Ok(OwnedFd::from_raw_fd(checked(perf_event_open(
                &mut event, tid, cpu, -1, flags,
            ))?))
        }
    }
}

/// Adds the remedy to a failure to open an event.
pub fn explain(error: io::Error) -> anyhow::Error {
    let paranoid = proc::sysctl("kernel/perf_event_paranoid").unwrap_or_default();
    let remedy = match (error.raw_os_error(), paranoid.parse::<i32>()) {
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
        checked(unsafe { ioctls::SET_OUTPUT(event.as_raw_fd(), self.event.as_raw_fd()) }).map(drop)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: Both offsets above are aligned and in the first page, which lives as long as self.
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
