// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows the side band, and secures each kind of code that it tells of.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::{Mapping, Record};
use hypertrace_perfdata::write::{Clock, Records};

use super::binaries::{Binaries, Id, Keep};
use super::cache::replace_file;
use super::generated::{GeneratedCode, Region, Urgency};
use super::kernel::KernelCode;
use crate::sideband::Entry;
use crate::system::kallsyms::Kallsyms;
use crate::system::proc::{self, Pages};
use crate::system::{cpus, elf};

pub struct Code {
    clock: Clock,
    pub binaries: Binaries,
    pub generated: GeneratedCode,
    kernel: Option<KernelCode>,
    /// The build ids of the vDSO of 32-bit processes and of 64-bit ones, once they have been copied.
    vdsos: [Option<Vec<u8>>; 2],
    has_lost_kernel_code: bool,
}

fn span(address: u64, size: impl Into<u64>) -> Range<u64> {
    address..address.saturating_add(size.into())
}

fn names_file(path: &[u8]) -> bool {
    let others: [&[u8]; 4] = [b"//", b"/dev/zero", b"/anon_hugepage", b"/SYSV"];
    path.starts_with(b"/") && !others.iter().any(|prefix| path.starts_with(prefix))
}

impl Code {
    pub fn new(clock: Clock, keep: Keep) -> Self {
        Self {
            clock,
            binaries: Binaries::new(keep),
            generated: GeneratedCode::default(),
            kernel: None,
            vdsos: [None, None],
            has_lost_kernel_code: false,
        }
    }

    fn now(&self) -> u64 {
        self.clock.time(cpus::tsc())
    }

    pub fn include_kernel(
        &mut self,
        symbols: &Kallsyms,
        records: &mut Records,
        note: &dyn Fn(String),
    ) -> Result<()> {
        let cache = self.binaries.cache();
        self.kernel = Some(KernelCode::new(symbols, self.now(), cache, records, note)?);
        Ok(())
    }

    /// Whether there is code that can change or vanish without notice.
    pub fn is_volatile(&self) -> bool {
        self.kernel.is_some() || self.generated.is_volatile()
    }

    /// See [`Output::side_band`](super::Output::side_band).
    pub fn observe(&mut self, entry: Entry, record: Record, records: &mut Records) -> Option<u32> {
        if let Record::Mapping(mapping) = &record {
            return self.mapped(entry, mapping, records);
        }
        records.forward(entry.0);
        let (time, clock) = (entry.stamp().time, self.clock);
        match (record, &mut self.kernel) {
            (
                Record::Fork {
                    pid, parent_pid, ..
                },
                _,
            ) if pid != parent_pid => self.generated.forked(parent_pid, pid, time),
            (
                Record::Name {
                    pid, exec: true, ..
                },
                _,
            ) => {
                // A launched command is followed from here on, with no switch to announce it.
                records.trace_start(entry.stamp());
                self.generated.ended(pid, time, records);
            }
            (Record::Exit { pid, tid }, _)
                if self.generated.has(pid) && proc::ends_with(pid, tid) =>
            {
                self.generated.ended(pid, time, records)
            }
            (Record::KernelSymbol { address, size, .. }, Some(kernel)) => kernel.add(
                span(address, size),
                time,
                || clock.time(cpus::tsc()),
                records,
            ),
            (Record::KernelSymbolGone { address, size }, Some(kernel)) => {
                self.has_lost_kernel_code |= kernel.remove(span(address, size), time, records)
            }
            _ => {}
        }
        None
    }

    fn mapped(&mut self, entry: Entry, mapping: &Mapping, records: &mut Records) -> Option<u32> {
        let (stamp, range) = (entry.stamp(), span(mapping.start, mapping.size));
        let pid = mapping.pid?;
        if mapping.path == b"[vdso]" {
            let is_64_bit = range.start >> 32 != 0;
            let known = self.vdsos[usize::from(is_64_bit)].take();
            let id = known.or_else(|| self.add_vdso(pid, &range, is_64_bit, records));
            // Without an id of its own, perf would take the one of 32 bits for the other.
            match id.as_ref().filter(|_| !is_64_bit) {
                Some(id) => records.mapping(stamp, range, 0, mapping.path, id),
                None => records.forward(entry.0),
            }
            self.vdsos[usize::from(is_64_bit)] = id;
            return None;
        }
        let age = Duration::from_nanos(self.now().saturating_sub(stamp.time));
        let id = match names_file(mapping.path) {
            true => self.binaries.secure(pid, mapping, stamp.time, age),
            false => Some(Id::Memory),
        };
        match &id {
            // The kernel gives no build id if that page of the file is not in memory.
            Some(Id::Build(id)) if mapping.build_id.is_empty() => records.mapping_with(
                stamp,
                range.clone(),
                mapping.offset,
                mapping.path,
                id,
                mapping.access,
            ),
            _ => records.forward(entry.0),
        }
        if let Some(id @ (Id::Digest(_) | Id::Memory)) =
            id.as_ref().filter(|_| names_file(mapping.path))
        {
            let (address, time, id) = (range.start, stamp.time, id.bytes());
            records.extra(Extra::FileId {
                pid,
                address,
                time,
                id,
            });
        }
        let region = Region {
            is_volatile: mapping.access.is_writable
                || mapping.access.is_shared && id == Some(Id::Memory),
            pages: if id == Some(Id::Memory) {
                Pages::Resident
            } else {
                Pages::Modified
            },
        };
        self.generated
            .mapped(pid, range, region, stamp.time, records);
        region.is_volatile.then_some(pid)
    }

    /// Copies a vDSO, and gives its build id.
    fn add_vdso(
        &mut self,
        pid: u32,
        range: &Range<u64>,
        is_64_bit: bool,
        records: &mut Records,
    ) -> Option<Vec<u8>> {
        let image = match is_64_bit {
            true => proc::vdso()?,
            false => proc::Memory::open(pid).ok()?.read(range).ok()?,
        };
        let id = elf::build_id_of(&image)?;
        records.extra(Extra::Vdso(&image));
        let name = if is_64_bit { "[vdso]" } else { "[vdso32]" };
        if !is_64_bit {
            self.binaries.listed.insert((name.into(), id.clone()));
        }
        // The file has it anyway, and the binaries will tell of a cache that does not work.
        if let Some(cache) = self.binaries.cache() {
            let _ = cache.add(name.as_ref(), &id, "vdso", |path| {
                replace_file(path, &image[..])
            });
        }
        Some(id)
    }

    pub fn copy(&mut self, urgency: Urgency, records: &mut Records) {
        self.generated.copy(self.clock, urgency, records);
        let now = self.now();
        if let Some(kernel) = &mut self.kernel {
            kernel.look(now, urgency, records);
        }
    }

    /// What could not be saved, since the last call.
    pub fn complaints(&mut self) -> Vec<String> {
        let mut complaints = std::mem::take(&mut self.binaries.complaints);
        complaints.extend(self.generated.losers.drain(..).map(|pid| {
            format!(
                "code that process {pid} generated may have been gone before it could be copied"
            )
        }));
        if std::mem::take(&mut self.has_lost_kernel_code) {
            complaints
                .push("a BPF program or a trampoline was freed before it could be copied".into());
        }
        complaints
    }
}
