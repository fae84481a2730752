// SPDX-License-Identifier: MIT OR Apache-2.0

//! The side band: which code is where, and which thread runs when.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use hypertrace_device::Follow;
use hypertrace_perfdata::read::Record;
use hypertrace_perfdata::write::{Records, Stamp};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::system::perf::{self, Ring, Timebase};
use crate::system::{cpus, elf, proc};
use crate::target::Tasks;

/// A record of the side band, as the kernel made it or would have.
#[derive(Clone, Copy)]
pub struct Entry<'a>(pub &'a [u8]);

impl<'a> Entry<'a> {
    /// Splits whole records off `bytes`.
    pub fn all(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let size = u16::from_le_bytes(*bytes.get(6..)?.first_chunk()?);
            bytes.split_off(..usize::from(size).max(8)).map(Self)
        })
    }

    pub fn stamp(self) -> Stamp {
        Stamp::of(self.0).unwrap_or_default()
    }

    pub fn record(self) -> Option<Record<'a>> {
        let (&[a, b, c, d, e, f, ..], body) = self.0.split_first_chunk::<8>()?;
        Record::parse(
            u32::from_le_bytes([a, b, c, d]),
            u16::from_le_bytes([e, f]),
            body,
        )
    }
}

/// The kernel's reports, from now on.
pub struct SideBand {
    pub timebase: Timebase,
    rings: Vec<Ring>,
    events: Vec<OwnedFd>,
}

impl SideBand {
    /// `extras` are [`perf::SWITCHES`] and [`perf::KERNEL_CODE`], as needed.
    pub fn open(timebase: Timebase, tasks: Tasks, extras: u64) -> Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        );

        let per_task = perf::TASKS | extras & perf::SWITCHES;
        let per_cpu = extras & perf::KERNEL_CODE | if tasks.pid().is_none() { per_task } else { 0 };
        // Every CPU counts, traced or not: code may be mapped on any.
        let cpus = cpus::online_cpus()?;
        let ring = |&cpu| {
            Ring::with_buffer(
                timebase
                    .open(None, Some(cpu), per_cpu)
                    .map_err(perf::explain)?,
            )
        };
        let rings = cpus.iter().map(ring).collect::<Result<_>>()?;
        let mut band = Self {
            timebase,
            rings,
            events: Vec::new(),
        };

        match tasks.follow {
            Follow::Process(pid) => {
                let inherit = if tasks.children {
                    perf::CHILDREN
                } else {
                    perf::THREADS
                };
                let from_exec = if tasks.launched { perf::FROM_EXEC } else { 0 };
                band.watch_threads(pid, &cpus, per_task | inherit | from_exec)?;
            }
            // Other threads map code that this one runs.
            Follow::Thread(tid) => {
                let pid = tasks.pid().unwrap_or(tid);
                band.watch_threads(pid, &cpus, perf::TASKS | perf::THREADS)?;
                band.watch(tid, &cpus, extras & perf::SWITCHES)?;
            }
            _ => {}
        }
        Ok(band)
    }

    fn watch(&mut self, tid: u32, cpus: &[u32], flags: u64) -> Result<()> {
        for (ring, &cpu) in self.rings.iter().zip(cpus) {
            let event = match self.timebase.open(Some(tid), Some(cpu), flags) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => break,
                event => event.map_err(perf::explain)?,
            };
            ring.receive(&event)?;
            self.events.push(event);
        }
        Ok(())
    }

    /// New threads inherit the events. A second pass finds those born before their parent's turn.
    fn watch_threads(&mut self, pid: u32, cpus: &[u32], flags: u64) -> Result<()> {
        let mut seen = HashSet::new();
        for tid in (0..2).flat_map(|_| proc::threads(pid)) {
            if seen.insert(tid) {
                self.watch(tid, cpus, flags)?;
            }
        }
        Ok(())
    }

    /// Readable when a buffer fills up.
    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(AsFd::as_fd)
    }

    /// Takes the records up to `time`, in order, for [`Entry::all`].
    pub fn take(&self, time: u64) -> Vec<u8> {
        let (mut bytes, mut index) = (Vec::new(), Vec::new());
        for ring in &self.rings {
            ring.take(time, &mut bytes, &mut index);
        }
        index.sort_by_key(|&(time, _)| time);
        index
            .into_iter()
            .map(|(_, place)| &bytes[place])
            .collect::<Vec<_>>()
            .concat()
    }
}

/// The records that the kernel would have made for what exists already. Call this once the side
/// band is open, and before tracing starts on `traced`.
pub fn present_state(tasks: Tasks, traced: &[u32]) -> Records {
    let mut records = Records::default();
    if tasks.launched {
        return records;
    }
    let mut build_ids = HashMap::new();
    let mut runnable: BTreeMap<u32, Vec<Stamp>> = BTreeMap::new();
    for pid in tasks.pid().map_or_else(proc::processes, |pid| vec![pid]) {
        for tid in proc::threads(pid) {
            let Some(thread) = proc::Thread::read(pid, tid) else {
                continue;
            };
            let stamp = Stamp {
                pid,
                tid,
                cpu: thread.cpu,
                time: 0,
            };
            records.thread(stamp, &thread.name);
            let is_followed = !matches!(tasks.follow, Follow::Thread(only) if only != tid);
            if thread.state == 'R' && is_followed {
                runnable.entry(thread.cpu).or_default().push(stamp);
            }
        }
        for map in proc::maps(pid) {
            let names = proc::mapped_file_names(pid, &map.range, &map.path);
            let read = || {
                elf::build_id(
                    &names
                        .iter()
                        .filter(|_| map.has_file())
                        .find_map(|name| proc::open_regular(name))?,
                )
            };
            let build_id = build_ids.entry(map.identity.clone()).or_insert_with(read);
            let (stamp, path) = (
                Stamp {
                    pid,
                    tid: pid,
                    ..Stamp::default()
                },
                map.path.as_os_str().as_bytes(),
            );
            records.mapping(
                stamp,
                map.range,
                map.offset,
                path,
                build_id.as_deref().unwrap_or_default(),
            );
        }
    }
    let mut contended = Vec::new();
    for &cpu in traced {
        let idle = [Stamp {
            cpu,
            ..Stamp::default()
        }];
        let idle = &idle[..usize::from(tasks.pid().is_none())];
        match runnable.get(&cpu).map_or(idle, Vec::as_slice) {
            [] => {}
            [only] => records.running(*only),
            // /proc does not tell which of them has the CPU, but the next switch does.
            _ => contended.push(cpu),
        }
    }
    let _ = cpus::visit(&contended);
    records
}

/// The newest records, within a limit of memory.
#[derive(Default)]
pub struct Recent {
    records: VecDeque<Box<[u8]>>,
    size: usize,
}

impl Recent {
    pub fn push(&mut self, entry: Entry, limit: usize) {
        self.records.push_back(entry.0.into());
        self.size += entry.0.len();
        while self.size > limit {
            self.size -= self
                .records
                .pop_front()
                .map_or(self.size, |oldest| oldest.len());
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.records.iter().map(|record| Entry(record))
    }
}

/// As many of each CPU's newest context switches as a ring can have witnessed.
pub struct RecentSwitches {
    by_cpu: BTreeMap<u32, Recent>,
    limit: usize,
}

impl RecentSwitches {
    pub fn new(ring_size: u64) -> Self {
        // A time slice leaves two records, of 48 bytes at most, and more than 32 bytes of trace.
        Self {
            by_cpu: BTreeMap::new(),
            limit: (3 * ring_size as usize).max(4 << 20),
        }
    }

    pub fn push(&mut self, entry: Entry) {
        self.by_cpu
            .entry(entry.stamp().cpu)
            .or_default()
            .push(entry, self.limit);
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.by_cpu.values().flat_map(Recent::entries)
    }

    pub fn clear(&mut self) {
        self.by_cpu.clear();
    }
}
