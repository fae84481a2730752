// SPDX-License-Identifier: MIT OR Apache-2.0

//! The side band: which code is where, and which thread runs when.

mod present;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Result;
use hypertrace_device::Follow;
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::{Origin, Record};
use hypertrace_perfdata::write::Stamp;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::system::hotplug::Arrivals;
use crate::system::perf::{self, Reports, Ring, Timebase, Whose};
use crate::system::proc;
use crate::target::Tasks;
pub use present::present_state;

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

    pub fn origin(self) -> Origin {
        let (stamp, mut origin) = (self.stamp(), Origin::default());
        (origin.pid, origin.tid) = (Some(stamp.pid), Some(stamp.tid));
        (origin.cpu, origin.time) = (Some(stamp.cpu), stamp.time);
        origin
    }

    /// One of our own records.
    pub fn extra(self) -> Option<Extra<'a>> {
        match self.record()? {
            Record::Other { kind, body, .. } => Extra::parse(kind, body),
            _ => None,
        }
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
    /// By CPU.
    rings: BTreeMap<u32, Ring>,
    events: Vec<OwnedFd>,
    /// What is reported of whatever a CPU does. Such events end when their CPU goes offline.
    of_everyone: Reports,
    per_cpu: BTreeMap<u32, OwnedFd>,
    arrivals: Option<Arrivals>,
}

impl SideBand {
    /// Tasks and their mappings are always reported, whatever `reports` says.
    pub fn open(timebase: Timebase, tasks: Tasks, reports: Reports) -> Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        );
        let per_task = Reports {
            tasks: true,
            kernel_code: false,
            ..reports
        };
        let of_everyone = match tasks.pid() {
            None => Reports {
                tasks: true,
                ..reports
            },
            Some(_) => Reports {
                kernel_code: reports.kernel_code,
                ..Reports::default()
            },
        };

        // Every CPU counts, traced or not, online or not: code may be mapped on any. An event of
        // our own thread's can hold the buffer of one that is offline.
        let ring = |cpu| {
            let holder = timebase.open(Whose::Thread(0), Some(cpu), Reports::default());
            Ok((cpu, Ring::with_buffer(holder.map_err(perf::explain)?)?))
        };
        let mut band = Self {
            timebase,
            rings: proc::cpus::present()?
                .into_iter()
                .map(ring)
                .collect::<Result<_>>()?,
            events: Vec::new(),
            of_everyone,
            per_cpu: BTreeMap::new(),
            arrivals: (of_everyone != Reports::default())
                .then(Arrivals::listen)
                .flatten(),
        };
        proc::cpus::online()?
            .into_iter()
            .try_for_each(|cpu| band.watch_cpu(cpu))?;
        match tasks.follow {
            Follow::Process(pid) => band.watch_threads(pid, tasks, per_task)?,
            // Other threads map code that this one runs.
            Follow::Thread(tid) => {
                let family = Tasks {
                    children: false,
                    ..tasks
                };
                let mappings = Reports {
                    switches: false,
                    ..per_task
                };
                band.watch_threads(tasks.pid().unwrap_or(tid), family, mappings)?;
                band.watch(
                    Whose::Thread(tid),
                    Reports {
                        tasks: false,
                        ..per_task
                    },
                )?;
            }
            _ => {}
        }
        Ok(band)
    }

    fn watch_cpu(&mut self, cpu: u32) -> Result<()> {
        let Some(ring) = self
            .rings
            .get(&cpu)
            .filter(|_| self.of_everyone != Reports::default())
        else {
            return Ok(());
        };
        match self
            .timebase
            .open(Whose::Everyone, Some(cpu), self.of_everyone)
        {
            // It has gone offline meanwhile.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            event => {
                let event = event.map_err(perf::explain)?;
                ring.receive(&event)?;
                self.per_cpu.insert(cpu, event);
            }
        }
        Ok(())
    }

    /// Watches the CPUs that have come online, and gives those that had a moment without reports.
    pub fn watch_new_cpus(&mut self) -> Result<Vec<u32>> {
        let cpus = self
            .arrivals
            .as_ref()
            .map(Arrivals::take)
            .unwrap_or_default();
        cpus.iter().try_for_each(|&cpu| self.watch_cpu(cpu))?;
        Ok(cpus)
    }

    fn watch(&mut self, whose: Whose, reports: Reports) -> Result<()> {
        for (&cpu, ring) in &self.rings {
            let event = match self.timebase.open(whose, Some(cpu), reports) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => break,
                event => event.map_err(perf::explain)?,
            };
            ring.receive(&event)?;
            self.events.push(event);
        }
        Ok(())
    }

    /// New threads inherit the events. A second pass finds those born before their parent's turn.
    fn watch_threads(&mut self, pid: u32, tasks: Tasks, reports: Reports) -> Result<()> {
        let (mut seen, children, from_exec) = (HashSet::new(), tasks.children, tasks.launched);
        for tid in (0..2).flat_map(|_| proc::threads(pid)) {
            if seen.insert(tid) {
                self.watch(
                    Whose::Family {
                        tid,
                        children,
                        from_exec,
                    },
                    reports,
                )?;
            }
        }
        Ok(())
    }

    /// Readable when a buffer fills up, or a CPU comes online.
    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let arrivals = self.arrivals.iter().map(AsFd::as_fd);
        self.rings.values().map(AsFd::as_fd).chain(arrivals)
    }

    /// Takes the records up to `time`, in order, for [`Entry::all`].
    pub fn take(&self, time: u64) -> Vec<u8> {
        let (mut bytes, mut index) = (Vec::new(), Vec::new());
        for ring in self.rings.values() {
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

    pub fn push(&mut self, cpu: u32, entry: Entry) {
        self.by_cpu.entry(cpu).or_default().push(entry, self.limit);
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.by_cpu.values().flat_map(Recent::entries)
    }

    pub fn clear(&mut self) {
        self.by_cpu.clear();
    }
}
