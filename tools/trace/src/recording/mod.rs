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
pub(crate) use tasks::{Switch, Untraced};

use crate::code::{Code, Function, Location, Module, View};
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
    /// What the call that caused it returned, if the trigger was on a result.
    pub result: Option<i64>,
}

/// A signal that killed a process, or a fault that it handled.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Signal {
    /// The [`Thread::index`] of the thread that got it.
    pub thread: usize,
    /// When it was delivered.
    pub time: u64,
    /// Its number.
    pub number: i32,
    /// Its `si_code`, which is positive if the kernel raised it.
    pub code: i32,
    /// The instruction that was next, if that is known.
    pub ip: Option<u64>,
    /// The address that a fault concerns.
    pub address: u64,
    /// Whether it killed the process.
    pub is_fatal: bool,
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
    signals: Vec<Signal>,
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
            signals: Vec::new(),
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

    /// Whether our recorder has saved the kernel's code, as it does to trace that.
    pub fn has_kernel(&self) -> bool {
        !self.code.kernel.originals.is_empty()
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

    /// The faults and fatal signals that the recorder noted, in the order of time.
    pub fn signals(&self) -> &[Signal] {
        &self.signals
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

    /// The user-mode modules of `view`, each with the address at which it is loaded, in that order.
    pub fn modules(&self, view: View) -> Vec<(u64, &Module)> {
        let places = self
            .code
            .starts(view)
            .map(|start| self.code.locate(view, start));
        let mut modules =
            Vec::from_iter(places.map(|it| (it.address.wrapping_sub(it.offset), it.module)));
        modules.sort_by_key(|(base, _)| *base);
        modules.dedup_by_key(|(base, module)| (*base, std::ptr::from_ref(*module)));
        modules
    }

    /// What is wrong with the file, and with the binaries that decoding has needed so far.
    pub fn warnings(&self) -> Vec<String> {
        let shown = self.functions().filter(|function| function.was_shown());
        shown.for_each(|function| function.module().note_shown());
        let binaries = self.code.files.iter().filter_map(|module| module.problem());
        let kernel = self
            .lacks_kernel
            .load(Ordering::Relaxed)
            .then_some("the recording lacks kernel code; perf saves it with `perf record --kcore`");
        let missing = binaries.chain(kernel).map(str::to_owned);
        self.warnings.iter().cloned().chain(missing).collect()
    }
}
