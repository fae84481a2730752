// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes perf.data, so that whatever has been written can be read at any moment.
//!
//! ```
//! use hypertrace_perfdata::read::{Branch, Reader, Record};
//! use hypertrace_perfdata::write::{Header, Records, Stamp, Writer};
//!
//! let path = std::env::temp_dir().join(format!("lbr-{}.data", std::process::id()));
//! let mut header = Header::default();
//! header.lbr = true;
//! let mut writer = Writer::new(std::fs::File::create(&path)?, header)?;
//! let mut records = Records::default();
//! records.branches(Stamp::default(), &[Branch::new(16, 32)]);
//! writer.write(&mut records)?;
//! writer.finish()?;
//!
//! let bytes = std::fs::read(&path)?;
//! std::fs::remove_file(path)?;
//! let samples = Reader::new(&bytes)?.filter(|entry| matches!(entry, Ok((_, Record::Sample(_)))));
//! assert_eq!(samples.count(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod header;
mod records;

use std::borrow::Borrow;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::FileExt;

use crate::format::*;
use header::{ATTRIBUTE_SIZE, FILTER_SIZE};
pub use header::{Clock, Header, PtHeader, request_tasks};
pub use records::{Records, SAMPLE_TYPE, Stamp};
use records::{pair, words};

const FILE_HEADER_SIZE: u64 = 104;
/// An attribute, and where its ids are.
const ENTRY_SIZE: u64 = ATTRIBUTE_SIZE as u64 + 16;

/// A file being written. It buffers nothing.
#[derive(Debug)]
pub struct Writer<W = File> {
    file: W,
    header: Header,
    is_pipe: bool,
    size: u64,
    /// Where the record is that describes PT.
    pt_position: u64,
    /// In a pipe, what must wait behind that record until the filters are known.
    waiting: Option<Records>,
    /// The build ids for the end of the file.
    binaries: Records,
}

/// What precedes the records in the file form: the header, the events' ids, their attributes.
fn preamble(header: &Header, data_end: u64, features: u64) -> Vec<u8> {
    let events = header.events();
    let count = events.len() as u64;
    let entries = FILE_HEADER_SIZE + 8 * count;
    let data = entries + ENTRY_SIZE * count;
    let mut bytes = words(&[
        u64::from_le_bytes(MAGIC),
        FILE_HEADER_SIZE,
        ENTRY_SIZE,
        entries,
        data - entries,
    ]);
    bytes.extend(words(&[
        data,
        data_end.saturating_sub(data),
        0,
        0,
        features,
        0,
        0,
        0,
    ]));
    bytes.extend(events.iter().flat_map(|(_, id, _)| id.to_le_bytes()));
    for (index, (attribute, ..)) in (0..).zip(&events) {
        bytes.extend(attribute);
        bytes.extend(words(&[FILE_HEADER_SIZE + 8 * index, 8]));
    }
    bytes
}

impl Writer {
    /// Begins an empty file. Anything but a regular file gets the pipe form.
    pub fn new(file: File, header: Header) -> io::Result<Self> {
        Self::through(file, header)
    }
}

impl<W: Write + Borrow<File>> Writer<W> {
    /// As [`Writer::new`], for a file whose writes go through a wrapper.
    pub fn through(file: W, header: Header) -> io::Result<Self> {
        let is_pipe = !file.borrow().metadata()?.is_file();
        let mut start = Records::default();
        if is_pipe {
            start.0 = words(&[u64::from_le_bytes(MAGIC), PIPE_HEADER_SIZE]);
            for (attribute, id, _) in &header.events() {
                start.push(HEADER_ATTR, 0, &[attribute, &words(&[*id])]);
            }
        } else {
            start.0 = preamble(&header, 0, 0);
        }
        start.0.extend(header.first_records().0);
        let pt_position = start.0.len() as u64;
        let waits = is_pipe && header.pt.is_some_and(|pt| pt.is_filtered);
        if !waits {
            start.0.extend(header.pt_record(b"").0);
        }
        let mut writer = Self {
            pt_position,
            waiting: None,
            binaries: Records::default(),
            file,
            header,
            is_pipe,
            size: 0,
        };
        writer.write(&mut start)?;
        writer.waiting = waits.then(Records::default);
        Ok(writer)
    }

    /// Describes the address filters in the syntax of `perf record --filter`, which perf needs to
    /// follow a branch out of them. A pipe takes only the first description, and none after trace
    /// data. One of 8 KiB or more is left out.
    pub fn set_filter(&mut self, filter: &[u8]) -> io::Result<()> {
        if !self.header.pt.is_some_and(|pt| pt.is_filtered) {
            return Ok(());
        }
        let fits = filter.len() + 16 < FILTER_SIZE;
        let record = self.header.pt_record(if fits { filter } else { b"" });
        match self.waiting.take() {
            Some(waiting) => self.write_parts([&record.0, &waiting.0]),
            None if self.is_pipe => Ok(()),
            None => (self.file.borrow()).write_all_at(&record.0, self.pt_position),
        }
    }

    /// The file, which may be replaced by one with the same contents and position.
    pub fn file_mut(&mut self) -> &mut W {
        &mut self.file
    }

    /// Lists a binary at the end of the file, where `perf buildid-list` looks.
    pub fn list_binary(&mut self, path: &[u8], build_id: &[u8]) {
        self.binaries.build_id(path, build_id);
    }

    /// Whether it is a pipe's, and holds its records back until [`Self::set_filter`].
    pub fn awaits_filter(&self) -> bool {
        self.waiting.is_some()
    }

    fn stop_waiting(&mut self) -> io::Result<()> {
        match self.awaits_filter() {
            true => self.set_filter(b""),
            false => Ok(()),
        }
    }

    fn write_parts<const N: usize>(&mut self, parts: [&[u8]; N]) -> io::Result<()> {
        let mut slices = parts.map(IoSlice::new);
        let mut rest = &mut slices[..];
        IoSlice::advance_slices(&mut rest, 0);
        while !rest.is_empty() {
            match self.file.write_vectored(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(size) => {
                    self.size += size as u64;
                    IoSlice::advance_slices(&mut rest, size);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Writes `records` and empties them.
    pub fn write(&mut self, records: &mut Records) -> io::Result<()> {
        match &mut self.waiting {
            Some(waiting) => waiting.0.extend(&records.0),
            None => self.write_parts([&records.0])?,
        }
        records.0.clear();
        Ok(())
    }

    /// Writes a piece of a CPU's trace, in two halves as a circular buffer has it. It begins at
    /// `position` of that CPU's stream, ends between two packets, and was collected at `tsc`.
    pub fn trace(
        &mut self,
        cpu: u32,
        position: u64,
        tsc: u64,
        bytes: [&[u8]; 2],
    ) -> io::Result<()> {
        self.stop_waiting()?;
        let size = bytes[0].len() + bytes[1].len();
        let padded = size.next_multiple_of(8);
        let mut record = Records::default();
        let fields = [
            padded as u64,
            position,
            tsc,
            pair(cpu, u32::MAX),
            cpu.into(),
        ];
        record.push(AUXTRACE, 0, &[&words(&fields)]);
        self.write_parts([&record.0, bytes[0], bytes[1], &[0; 7][..padded - size]])
    }

    /// Writes `records`, and promises that no later one is older than those before the last such
    /// call. That lets perf sort a long file in little memory.
    pub fn write_round(&mut self, records: &mut Records) -> io::Result<()> {
        if !records.0.is_empty() {
            records.push(FINISHED_ROUND, 0, &[]);
        }
        self.write(records)
    }

    /// Completes the file, and gives its size.
    pub fn finish(mut self) -> io::Result<u64> {
        self.stop_waiting()?;
        if self.is_pipe {
            return self.file.flush().map(|()| self.size);
        }
        let data_end = self.size;
        let features = self.header.features(&self.binaries);
        let (mut bits, mut table, mut contents) = (0, Vec::new(), Vec::new());
        let first = self.size + 16 * features.len() as u64;
        for (feature, content) in features {
            bits |= 1 << feature;
            table.extend([first + contents.len() as u64, content.len() as u64]);
            contents.extend(content);
        }
        self.write_parts([&words(&table), &contents])?;
        self.file
            .borrow()
            .write_all_at(&preamble(&self.header, data_end, bits), 0)?;
        Ok(self.size)
    }
}
