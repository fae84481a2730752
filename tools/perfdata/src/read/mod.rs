// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads perf.data, in file and pipe form, without copying it.
//!
//! ```
//! use hypertrace_perfdata::read::{Reader, Record};
//!
//! // The pipe form: a header, then records. This one holds none.
//! let bytes = b"PERFILE2\x10\0\0\0\0\0\0\0";
//! let mut trace_bytes = 0;
//! for entry in Reader::new(bytes)? {
//!     if let (_, Record::Trace(piece)) = entry? {
//!         trace_bytes += piece.bytes.len();
//!     }
//! }
//! assert_eq!(trace_bytes, 0);
//! # Ok::<(), hypertrace_perfdata::read::Error>(())
//! ```

mod compressed;
mod cursor;
mod event;
mod record;

use std::collections::VecDeque;
use std::ops::Range;

use crate::format::*;
pub use compressed::unpack;
use cursor::Cursor;
use event::Events;
pub use event::{Branch, Origin, Sample};
pub use record::{Access, Mapping, PtInfo, Record, TracePiece};

const RECORD_HEADER_SIZE: usize = 8;

/// Why a file, or the rest of it, cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The magic number is missing.
    #[error("not a perf.data file")]
    NotPerfData,
    /// The file ends before the data that it announces.
    #[error("the file is cut short at byte {0}")]
    CutShort(usize),
    /// A header or a record at this position makes no sense.
    #[error("the file is corrupt at byte {0}")]
    Corrupt(usize),
    /// The records are inside zstd frames, as `perf record -z` writes them: see [`unpack`].
    #[error("the file's records are compressed")]
    Compressed,
}

/// An iterator over the records of a file, each with its [`Origin`].
///
/// The build ids and the CPU's identity, which the file form keeps at its end, come first. After
/// an error come the records that can still be found, so a damaged file yields all that it holds.
pub struct Reader<'a> {
    bytes: &'a [u8],
    /// The records not yet read. May reach beyond `bytes`.
    unread: Range<usize>,
    events: Events,
    queued: VecDeque<Result<Record<'a>, Error>>,
    /// What the compressed records hold, which is read after the others.
    unpacked: Option<&'a [u8]>,
}

/// Reads the offset and size that describe a part of the file.
fn section(cursor: &mut Cursor) -> Option<Range<usize>> {
    let (offset, size) = (cursor.u64()? as usize, cursor.u64()? as usize);
    Some(offset..offset.checked_add(size)?)
}

impl<'a> Reader<'a> {
    /// Checks the header of the file in `bytes`.
    pub fn new(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut header = Cursor::new(bytes.strip_prefix(&MAGIC).ok_or(Error::NotPerfData)?);
        let mut reader = Self {
            bytes,
            unread: PIPE_HEADER_SIZE as usize..bytes.len(),
            events: Events::default(),
            queued: VecDeque::new(),
            unpacked: None,
        };
        if header.u64().ok_or(Error::CutShort(bytes.len()))? != PIPE_HEADER_SIZE {
            reader.read_file_header(header)?;
        }
        Ok(reader)
    }

    fn read_file_header(&mut self, mut header: Cursor) -> Result<(), Error> {
        let cut = || Error::CutShort(self.bytes.len());
        let entry_size = header.u64().ok_or_else(cut)? as usize;
        let attributes = section(&mut header).ok_or_else(cut)?;
        let data = section(&mut header).ok_or_else(cut)?;
        let _event_types = header.take(16);
        let features = header.u64().ok_or_else(cut)?;

        let corrupt = || Error::Corrupt(attributes.start);
        let attribute_size = entry_size.checked_sub(16).ok_or_else(corrupt)?;
        let entries = self.bytes.get(attributes.clone()).ok_or_else(cut)?;
        for entry in entries.chunks_exact(entry_size) {
            let (attribute, ids) = entry.split_at(attribute_size);
            let ids = section(&mut Cursor::new(ids)).and_then(|ids| self.bytes.get(ids));
            self.events
                .add(attribute, ids.unwrap_or_default())
                .ok_or_else(corrupt)?;
        }

        // A recorder that was killed never filled in the size, nor wrote the features.
        if data.is_empty() {
            self.unread = data.start..usize::MAX;
        } else {
            if data.end <= self.bytes.len() && self.read_features(features, data.end).is_none() {
                self.queued
                    .push_back(Err(Error::CutShort(self.bytes.len())));
            }
            self.unread = data;
        }
        Ok(())
    }

    fn read_features(&mut self, features: u64, table: usize) -> Option<()> {
        let mut table = Cursor::new(self.bytes.get(table..)?);
        for feature in (0..64).filter(|bit| features >> bit & 1 != 0) {
            let content = self.bytes.get(section(&mut table)?)?;
            self.queued
                .extend(record::feature(feature, content).into_iter().map(Ok));
        }
        Some(())
    }

    /// Reads the records that [`unpack`] gave too, after those that were not compressed.
    pub fn with_unpacked(self, unpacked: &'a [u8]) -> Self {
        Self {
            unpacked: Some(unpacked),
            ..self
        }
    }

    /// The `config` of the event that uses the given PMU, among those read so far.
    pub fn config(&self, pmu: u32) -> Option<u64> {
        self.events.config(pmu)
    }

    /// Takes up to `size` bytes, and queues an error if there are fewer.
    fn take(&mut self, size: usize) -> &'a [u8] {
        let rest = self.bytes.get(self.unread.start..).unwrap_or_default();
        let end = self.unread.start.saturating_add(size);
        if size > rest.len() || end > self.unread.end {
            self.give_up(if self.unread.end >= self.bytes.len() {
                Error::CutShort(self.bytes.len())
            } else {
                Error::Corrupt(self.unread.start)
            });
            return &rest[..size.min(rest.len())];
        }
        self.unread.start = end;
        &rest[..size]
    }

    fn give_up(&mut self, error: Error) {
        self.unread = 0..0;
        self.queued.push_back(Err(error));
    }

    /// Reads one record. Gives nothing for those that only concern the reader, and after an error.
    fn read_record(&mut self) -> Option<(Origin, Record<'a>)> {
        let position = self.unread.start;
        let (kind, misc, size) = Cursor::new(self.take(RECORD_HEADER_SIZE)).record_header()?;
        let Some(size) = size.checked_sub(RECORD_HEADER_SIZE) else {
            self.give_up(Error::Corrupt(position));
            return None;
        };
        let body = Some(self.take(size)).filter(|body| body.len() == size)?;
        self.interpret(kind, misc, body).unwrap_or_else(|| {
            self.queued.push_back(Err(Error::Corrupt(position)));
            None
        })
    }

    /// The outer `None` is for a malformed record.
    fn interpret(
        &mut self,
        kind: u32,
        misc: u16,
        body: &'a [u8],
    ) -> Option<Option<(Origin, Record<'a>)>> {
        let mut cursor = Cursor::new(body);
        match kind {
            SAMPLE => {
                let (origin, sample) = self.events.sample(body)?;
                return Some(Some((origin, Record::Sample(sample))));
            }
            AUXTRACE => {
                let size = cursor.u64()? as usize;
                let position = self.unread.start;
                let (origin, piece) = TracePiece::parse(cursor, position, self.take(size))?;
                return Some(Some((origin, Record::Trace(piece))));
            }
            HEADER_ATTR => {
                let size = Cursor::new(body.get(4..)?).u32()? as usize;
                let (attribute, ids) = body.split_at_checked(size)?;
                self.events.add(attribute, ids)?;
            }
            HEADER_TRACING_DATA => {
                self.take(cursor.u32()? as usize);
            }
            HEADER_FEATURE => {
                let records = record::feature(cursor.u64()?, cursor.rest());
                self.queued.extend(records.into_iter().map(Ok));
            }
            COMPRESSED | COMPRESSED2 if self.unpacked.is_none() => self.give_up(Error::Compressed),
            ..HEADER_ATTR => {
                let origin = self.events.origin(body).unwrap_or_default();
                return Some(Some((origin, Record::parse(kind, misc, body)?)));
            }
            _ => return Some(Some((Origin::default(), Record::parse(kind, misc, body)?))),
        }
        Some(None)
    }
}

impl<'a> Iterator for Reader<'a> {
    type Item = Result<(Origin, Record<'a>), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(queued) = self.queued.pop_front() {
                return Some(queued.map(|record| (Origin::default(), record)));
            }
            if self.unread.is_empty() {
                self.bytes = self.unpacked.take()?;
                self.unread = 0..self.bytes.len();
                continue;
            }
            if let Some(entry) = self.read_record() {
                return Some(Ok(entry));
            }
        }
    }
}
