// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a perf.data file into a [`Trace`]. The trace data itself is not touched.

use std::collections::BTreeMap;
use std::time::SystemTime;

use foldhash::HashSet;
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::{self, Origin, PtInfo, Reader, Record, TracePiece};

use super::change::{Change, NO_TASK, Rare};
use super::history::{History, Ids};
use super::stream::{Loss, Stream, assemble, overlap};
use super::{Snapshot, Trace};
use crate::Cause;
use crate::code::{Bytes, Code};
use crate::flow::Timing;

// Bits of the PT event's `config`.
const MTC: u64 = 1 << 9;
const NO_RETURN_COMPRESSION: u64 = 1 << 11;

/// A perf.data file.
#[derive(Clone)]
pub(super) struct File {
    pub bytes: Bytes,
    /// The records that were compressed.
    pub unpacked: Option<Bytes>,
}

impl File {
    pub fn reader(&self) -> Result<Reader<'_>, read::Error> {
        let reader = Reader::new(&self.bytes)?;
        Ok(match &self.unpacked {
            Some(unpacked) => reader.with_unpacked(unpacked),
            None => reader,
        })
    }
}

/// Whose trace buffer something is about: a CPU's, or else a thread's.
type Buffer = (Option<u32>, Option<u32>);

fn buffer(origin: Origin) -> Buffer {
    (origin.cpu, origin.tid.filter(|_| origin.cpu.is_none()))
}

/// The pieces of one stream.
#[derive(Default)]
struct Pieces {
    origin: Origin,
    pieces: Vec<(u64, Bytes)>,
    losses: Vec<Loss>,
    /// The TSC when the last was collected.
    reference: u64,
}

pub(super) struct Loader<'a> {
    file: &'a Bytes,
    history: History,
    changes: Vec<(u64, Change<'a>)>,
    info: PtInfo,
    /// By snapshot and buffer number.
    streams: BTreeMap<(usize, u32), Pieces>,
    /// Each with the snapshot during which it was noted.
    losses: Vec<(usize, Origin, Loss)>,
    /// The last copy of each of perf's rings, and its snapshot.
    rings: BTreeMap<u32, (usize, &'a [u8])>,
    /// Whether the file marks its snapshots.
    marked: bool,
    has_samples: bool,
    /// The threads that have samples, and the name of the next one's.
    sampled: HashSet<u32>,
    sample_name: Option<&'a [u8]>,
    lost_records: u64,
}

impl<'a> Loader<'a> {
    pub fn load(
        file: &'a File,
        recorded: Option<SystemTime>,
        code: Code,
    ) -> Result<Trace, read::Error> {
        let mut loader = Self {
            file: &file.bytes,
            history: History::new(Trace::new(code)),
            changes: Vec::new(),
            info: PtInfo::default(),
            streams: BTreeMap::new(),
            losses: Vec::new(),
            rings: BTreeMap::new(),
            marked: false,
            has_samples: false,
            sampled: HashSet::default(),
            sample_name: None,
            lost_records: 0,
        };
        loader.history.modules.recorded = recorded;
        let mut reader = file.reader()?;
        let mut damage = None;
        for entry in &mut reader {
            match entry {
                Ok((origin, record)) => loader.add(origin, record),
                Err(error @ read::Error::Compressed) => return Err(error),
                Err(error) => _ = damage.get_or_insert(error),
            }
        }
        let trace = &mut loader.history.trace;
        trace.sampled = loader.has_samples.then(|| file.clone());
        trace
            .warnings
            .extend(damage.map(|error| format!("{error}; showing what it holds")));
        if loader.lost_records > 0 {
            let lost = loader.lost_records;
            trace.warnings.push(format!(
                "the kernel dropped {lost} records: code may be missing, or go to the wrong thread"
            ));
        }
        let config = reader.config(loader.info.pmu).unwrap_or(0);
        Ok(loader.finish(config))
    }

    fn add(&mut self, origin: Origin, record: Record<'a>) {
        let extra = match record {
            Record::Other { kind, body, .. } => Extra::parse(kind, body),
            _ => None,
        };
        let snapshots = &mut self.history.trace.snapshots;
        match (record, extra) {
            (Record::PtInfo(info), _) => self.info = info,
            (Record::Trace(piece), _) => self.add_piece(origin, &piece),
            (Record::TraceLost { offset }, _) if !self.info.snapshots => {
                let loss = Loss {
                    offset,
                    cause: Cause::LostData,
                    bytes: 0,
                };
                self.losses.push((snapshots.len(), origin, loss));
            }
            (Record::RecordsLost(count), _) => {
                self.lost_records = self.lost_records.saturating_add(count)
            }
            (Record::Sample(sample), _)
                if self.sample_name.is_some() || sample.branches().next().is_some() =>
            {
                self.add_sample(origin)
            }
            (_, Some(Extra::Lbr { name, .. })) => self.sample_name = Some(name),
            (
                _,
                Some(Extra::Snapshot {
                    time,
                    tid,
                    duration,
                    reason,
                    ..
                }),
            ) => {
                self.marked = true;
                snapshots.push(Snapshot {
                    number: snapshots.len() + 1,
                    time: Some(time).filter(|&time| time != 0),
                    tid: Some(tid).filter(|&tid| tid != NO_TASK),
                    duration: Some(duration).filter(|&duration| duration != 0),
                    reason: String::from_utf8_lossy(reason).into_owned(),
                    result: None,
                });
            }
            (_, Some(Extra::Result(value))) => {
                if let Some(snapshot) = snapshots.last_mut() {
                    snapshot.result = Some(value);
                }
            }
            (record, _) => self
                .changes
                .extend(self.history.read(self.file, origin, record)),
        }
    }

    fn add_sample(&mut self, origin: Origin) {
        self.has_samples = true;
        let name = self.sample_name.take().filter(|name| !name.is_empty());
        if let (Some(pid), Some(tid)) = (origin.pid, origin.tid)
            && self.sampled.insert(tid)
        {
            let named = name.map(|name| {
                Rare::Record(
                    None,
                    Record::Name {
                        pid,
                        tid,
                        name,
                        exec: false,
                    },
                )
            });
            let change = named.map_or(Change::Sampled(Ids { pid, tid }), |it| {
                Change::Rare(Box::new(it))
            });
            self.changes.push((origin.time, change));
        }
    }

    fn add_piece(&mut self, origin: Origin, piece: &TracePiece<'a>) {
        if self.history.trace.timing.reference == 0 {
            self.history.trace.timing.reference = piece.reference;
        }
        let (mut snapshot, mut offset, mut bytes) = (
            self.history.trace.snapshots.len(),
            piece.offset,
            piece.bytes,
        );
        if self.info.snapshots && !self.marked {
            // perf copies its rings whole, whether or not they have turned since the last time.
            let earlier = self.rings.get(&piece.stream).copied();
            let known =
                earlier.and_then(|(snapshot, earlier)| Some((snapshot, overlap(earlier, bytes)?)));
            if let Some((continued, size)) = known {
                let last = self
                    .streams
                    .get(&(continued, piece.stream))
                    .and_then(|stream| stream.pieces.last());
                offset = last.map_or(0, |(offset, bytes)| offset.wrapping_add(bytes.len() as u64));
                (snapshot, bytes) = (continued, &bytes[size..]);
            } else if snapshot == 0 || self.streams.contains_key(&(snapshot, piece.stream)) {
                snapshot += 1;
                self.history.trace.snapshots.push(Snapshot {
                    number: snapshot,
                    ..Snapshot::default()
                });
            }
            self.rings.insert(piece.stream, (snapshot, piece.bytes));
        }
        let stream = self.streams.entry((snapshot, piece.stream)).or_default();
        stream.origin = origin;
        stream.reference = piece.reference;
        stream.pieces.push((offset, self.file.share(bytes)));
    }

    fn finish(self, config: u64) -> Trace {
        let Self {
            mut history,
            mut changes,
            info,
            mut streams,
            losses,
            ..
        } = self;
        // Each CPU's records are in order, but the CPUs take turns.
        changes.sort_by_key(|(time, _)| *time);
        changes
            .into_iter()
            .for_each(|(time, change)| history.apply(time, change));

        let mtc_period =
            (config & info.mtc_period_mask).unbounded_shr(info.mtc_period_mask.trailing_zeros());
        history.trace.plain_returns = config & NO_RETURN_COMPRESSION != 0;
        history.trace.timing = Timing {
            to_time: info.tsc_to_time,
            has_mtc: config & MTC != 0,
            mtc_shift: mtc_period as u8 & 15,
            tsc_per_crystal: info.tsc_per_crystal,
            nominal_ratio: info.nominal_ratio,
            ..history.trace.timing
        };

        let mut by_buffer = BTreeMap::new();
        for (&(snapshot, number), stream) in &streams {
            by_buffer.insert((snapshot, buffer(stream.origin)), number);
        }
        for (snapshot, origin, loss) in losses {
            let owners = [buffer(origin), (None, origin.tid)];
            let number = owners
                .iter()
                .find_map(|owner| by_buffer.get(&(snapshot, *owner)));
            if let Some(stream) = number.and_then(|&number| streams.get_mut(&(snapshot, number))) {
                stream.losses.push(loss);
            }
        }
        let mut ends = BTreeMap::new();
        for (
            (snapshot, number),
            Pieces {
                origin,
                pieces,
                mut losses,
                reference,
            },
        ) in streams
        {
            let stretches = assemble(&pieces, &mut losses, snapshot > 0);
            let end = stretches
                .last()
                .map_or(0, |last| last.offset.wrapping_add(last.size()));
            let copied_before = ends.insert(number, end).unwrap_or(0);
            let stream = Stream {
                cpu: origin.cpu,
                thread: origin.tid.map(|tid| history.thread_by_tid(tid)),
                snapshot,
                has_wrapped: snapshot > 0
                    && stretches
                        .first()
                        .is_some_and(|first| first.offset > copied_before),
                collected: Some(history.trace.timing.time(reference)).filter(|&time| time != 0),
                stretches,
            };
            history.trace.streams.push(stream);
        }
        let mut trace = history.finish();
        trace.mark_holes();
        trace
    }
}
