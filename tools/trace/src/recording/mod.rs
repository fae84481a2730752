// SPDX-License-Identifier: MIT OR Apache-2.0

//! An opened trace: its streams, its threads and their code.

mod change;
mod history;
mod holes;
mod input;
mod live;
mod load;
mod modules;
mod packets;
mod samples;
mod spaces;
mod stream;
mod tasks;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

pub use input::{Cpu, Error, Image, Input};
pub use live::Live;
pub use packets::PacketAt;
pub use samples::{LbrOccasion, Sample};
pub(crate) use stream::{Stream, Stretch};
use tasks::Tasks;
pub use tasks::Thread;
pub(crate) use tasks::Untraced;

use crate::code::{Code, Function, Location, View};
use crate::flow::Timing;

/// A copy of the ring buffers, which decodes on its own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// Counts from 1.
    pub number: usize,
    /// When it was taken.
    pub time: Option<u64>,
    /// The thread that caused it.
    pub tid: Option<u32>,
    /// How long the slow call that caused it took.
    pub duration: Option<u64>,
    /// Why it was taken, or nothing.
    pub reason: String,
}

/// Hits of a trigger that came while it could not act.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Missed {
    /// Where the trigger was.
    pub place: String,
    /// How many.
    pub count: u64,
}

/// A recording or a raw stream, ready to be decoded.
///
/// Times are nanoseconds on perf's clock.
pub struct Trace {
    pub(crate) code: Code,
    pub(crate) tasks: Tasks,
    /// In the order of their snapshots. Snapshot 0 holds what belongs to none.
    pub(crate) streams: Vec<Stream>,
    pub(crate) timing: Timing,
    pub(crate) cpu: Option<Cpu>,
    /// Whether return compression is known to have been off.
    pub(crate) plain_returns: bool,
    snapshots: Vec<Snapshot>,
    /// The file, if it has samples with branches.
    sampled: Option<load::File>,
    missed: Vec<Missed>,
    warnings: Vec<String>,
    /// Whether a walk has missed the kernel's code.
    pub(crate) lacks_kernel: AtomicBool,
}

impl Trace {
    fn new(code: Code) -> Self {
        Self {
            code,
            tasks: Tasks::default(),
            streams: Vec::new(),
            timing: Timing::default(),
            cpu: None,
            plain_returns: false,
            snapshots: Vec::new(),
            sampled: None,
            missed: Vec::new(),
            warnings: Vec::new(),
            lacks_kernel: AtomicBool::new(false),
        }
    }

    /// The bytes of Intel PT data.
    pub fn size(&self) -> u64 {
        self.streams
            .iter()
            .flat_map(|stream| &stream.stretches)
            .map(Stretch::size)
            .sum()
    }

    /// Whether there are LBR samples.
    pub fn has_samples(&self) -> bool {
        self.sampled.is_some()
    }

    /// Every thread that the recording mentions, whether or not it was traced.
    #[inline]
    pub fn threads(&self) -> &[Thread] {
        &self.tasks.threads
    }

    /// The CPUs that have Intel PT data, in order.
    pub fn cpus(&self) -> Vec<u32> {
        let cpus: BTreeSet<_> = self
            .streams
            .iter()
            .filter_map(|stream| stream.cpu)
            .collect();
        cpus.into_iter().collect()
    }

    /// The snapshots, of which a continuous recording has none.
    pub fn snapshots(&self) -> &[Snapshot] {
        &self.snapshots
    }

    /// The hits that triggers missed.
    pub fn missed(&self) -> &[Missed] {
        &self.missed
    }

    /// The functions that decoding has met so far, in no particular order.
    pub fn functions(&self) -> impl Iterator<Item = &Function> {
        self.code.functions()
    }

    /// The time of the first packet or sample, if the trace has time.
    pub fn start_time(&self) -> Option<u64> {
        let packets = self
            .streams
            .iter()
            .filter_map(|stream| self.first_time(stream));
        packets.chain(self.first_sample_time()).min()
    }

    /// Names an address.
    pub fn locate(&self, view: View, address: u64) -> Location<'_> {
        let location = self.code.locate(view, address);
        location.module.note_shown();
        location
    }

    /// What is wrong with the file, and with the binaries that decoding has needed so far.
    pub fn warnings(&self) -> Vec<String> {
        let binaries = self.code.files.iter().filter_map(|module| module.problem());
        let kernel = self
            .lacks_kernel
            .load(Ordering::Relaxed)
            .then_some("the recording lacks kernel code; perf saves it with `perf record --kcore`");
        let missing = binaries.chain(kernel).map(str::to_owned);
        self.warnings.iter().cloned().chain(missing).collect()
    }
}
