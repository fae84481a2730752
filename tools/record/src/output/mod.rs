// SPDX-License-Identifier: MIT OR Apache-2.0

//! A trace file, with all that it takes to decode it later and elsewhere.

mod binaries;
pub mod cache;
mod code;
pub mod file;
mod filters;
mod generated;
pub mod kernel;
mod sink;
mod unnamed;

use std::collections::HashSet;
use std::io;
use std::path::Path;

use anyhow::Result;
use hypertrace_device::{AddressRange, PtMode, RangeKind, Session};
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::Record;
use hypertrace_perfdata::write::{Clock, Header, PtHeader, Records, Writer};

use crate::config::online_abilities;
use crate::ending::Ending;
use crate::sideband::Entry;
use crate::system::kallsyms::Kallsyms;
use crate::system::{cpus, elf, proc};
pub use binaries::Keep;
use code::Code;
use file::Destination;
use filters::Filters;
pub use generated::Urgency;
use sink::Sink;

/// How many different complaints a recording makes.
const MOST_WARNINGS: usize = 20;

/// The header for the LBR of `session`, or with a `clock` for its PT.
pub fn header(session: &Session, clock: Option<Clock>) -> Result<Header> {
    let traced = online_abilities(session)?.into_iter().next();
    let cpu = traced.map_or_else(|| session.cpu_info(0), Ok)?;
    let build_ids = [
        ("[kernel.kallsyms]", kernel::build_id()),
        ("[vdso]", proc::vdso().as_deref().and_then(elf::build_id_of)),
    ];
    let mut header = Header::default();
    header.vendor = cpus::vendor();
    header.signature = cpu.signature;
    header.cpu_count = session.info()?.cpu_count;
    header.lbr = clock.is_none();
    header.build_ids = build_ids
        .into_iter()
        .filter_map(|(name, id)| Some((name.into(), id?)))
        .collect();
    if let Some(clock) = clock {
        let (setup, pt) = (session.pt_setup()?, header.pt.insert(PtHeader::default()));
        pt.control = setup.control;
        pt.clock = clock;
        pt.tsc_per_crystal = cpu.tsc_per_crystal;
        pt.nominal_ratio = cpu.nominal_ratio;
        pt.ring = setup.config.mode == PtMode::Ring;
        pt.is_filtered = setup
            .config
            .ranges
            .iter()
            .any(|range| range.kind == RangeKind::Filter);
    }
    Ok(header)
}

pub struct Output<'n> {
    destination: Destination,
    writer: Writer<Sink>,
    /// What the next flush writes.
    pub records: Records,
    pub code: Code,
    filters: Option<Filters>,
    warned: HashSet<String>,
    /// How many side-band records the kernel had to drop.
    pub lost_records: u64,
    note: &'n dyn Fn(String),
}

fn write_error(path: &Path, error: io::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "cannot write {}: {error}; what it holds so far can be decoded",
        path.display()
    )
}

impl<'n> Output<'n> {
    /// `clock` is that of the side band.
    pub fn create(
        path: &Path,
        header: Header,
        clock: Clock,
        keep: Keep,
        note: &'n dyn Fn(String),
    ) -> Result<Self> {
        Self::create_until(None, path, header, clock, keep, note)
    }

    /// For a recording that must be able to end while a pipe's reader takes nothing.
    pub fn create_until(
        ending: Option<&Ending>,
        path: &Path,
        header: Header,
        clock: Clock,
        keep: Keep,
        note: &'n dyn Fn(String),
    ) -> Result<Self> {
        let (destination, file) = Destination::create(path)?;
        let filters = header
            .pt
            .filter(|pt| pt.is_filtered)
            .map(|_| Filters::default());
        let writer = Sink::new(file, ending)
            .and_then(|sink| Writer::through(sink, header))
            .map_err(|error| anyhow::anyhow!("cannot write {}: {error}", path.display()))?;
        Ok(Self {
            destination,
            writer,
            records: Records::default(),
            code: Code::new(clock, keep),
            filters,
            warned: HashSet::new(),
            lost_records: 0,
            note,
        })
    }

    /// From now on the file has its name, and stays even if the recorder is killed.
    pub fn commit(&mut self) -> Result<()> {
        self.destination.commit(&mut self.writer.file_mut().file)
    }

    /// Tells the user, and whoever reads the file, of something that it lacks.
    pub fn warn(&mut self, text: String) {
        let text = match self.warned.len() < MOST_WARNINGS {
            true => text,
            false => "more is missing than these warnings tell".into(),
        };
        if !self.warned.contains(&text) {
            self.records.extra(Extra::Warning(text.as_bytes()));
            (self.note)(text.clone());
            self.warned.insert(text);
        }
    }

    fn pass_complaints_on(&mut self) {
        for text in self.code.complaints() {
            self.warn(text);
        }
    }

    /// Copies the kernel's code and symbols, and from now on what is added to them.
    pub fn include_kernel(&mut self, symbols: &Kallsyms) -> Result<()> {
        self.code
            .include_kernel(symbols, &mut self.records, self.note)?;
        self.flush()
    }

    /// Notes address ranges that have come into force.
    pub fn note_ranges(&mut self, ranges: &[AddressRange]) {
        self.filters
            .iter_mut()
            .for_each(|filters| filters.add(ranges));
    }

    /// Writes a side-band record and secures the code that it tells of. Gives the process, if
    /// that has just mapped code which it can change unannounced.
    pub fn side_band(&mut self, entry: Entry) -> Option<u32> {
        let record = entry.record()?;
        match (&record, &mut self.filters) {
            (Record::Mapping(mapping), Some(filters)) => filters.observe(mapping),
            (Record::RecordsLost(count), _) => self.lost_records += count,
            _ => {}
        }
        self.code.observe(entry, record, &mut self.records)
    }

    /// Copies the code that has appeared or changed.
    pub fn copy_new_code(&mut self, urgency: Urgency) {
        self.code.copy(urgency, &mut self.records);
        self.pass_complaints_on();
    }

    fn describe_filters(&mut self) -> Result<()> {
        let text = self.filters.as_ref().map(Filters::text).unwrap_or_default();
        (self.writer.set_filter(&text)).map_err(|error| write_error(&self.destination.path, error))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.writer
            .write(&mut self.records)
            .map_err(|error| write_error(&self.destination.path, error))
    }

    /// A flush after which no much older record follows.
    pub fn flush_round(&mut self) -> Result<()> {
        self.writer
            .write_round(&mut self.records)
            .map_err(|error| write_error(&self.destination.path, error))
    }

    pub fn trace(&mut self, cpu: u32, position: u64, tsc: u64, bytes: [&[u8]; 2]) -> Result<()> {
        if self.writer.awaits_filter() {
            self.describe_filters()?;
        }
        self.flush()?;
        self.writer
            .trace(cpu, position, tsc, bytes)
            .map_err(|error| write_error(&self.destination.path, error))
    }

    /// Fills the cache, completes the file, and gives its size.
    pub fn finish(mut self) -> Result<u64> {
        self.code.binaries.finish();
        self.pass_complaints_on();
        self.describe_filters()?;
        self.flush()?;
        self.commit()?;
        for (path, build_id) in &self.code.binaries.listed {
            self.writer.list_binary(path, build_id);
        }
        (self.writer.finish()).map_err(|error| write_error(&self.destination.path, error))
    }
}
