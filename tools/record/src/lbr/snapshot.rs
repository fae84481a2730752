// SPDX-License-Identifier: MIT OR Apache-2.0

//! LBR snapshots: as the module gives them, as files hold them, and with names.

use std::time::Duration;

use hypertrace_device::{BranchType, LbrCause, LbrConditions, LbrFilter, LbrSnapshot};
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::Branch as BranchEntry;
use hypertrace_perfdata::write::{Clock, Records, Stamp};
use hypertrace_trace::{Sample, SourceLine, Sources, Trace, View};

/// Our types of branch, with the kernel's `PERF_BR_*`.
const KINDS: [(BranchType, u8); 7] = [
    (BranchType::Conditional, 1),
    (BranchType::DirectJump, 2),
    (BranchType::IndirectJump, 3),
    (BranchType::DirectCall, 4),
    (BranchType::IndirectCall, 5),
    (BranchType::Return, 6),
    // perf has no "other". A system call is the most common of them.
    (BranchType::Other, 7),
];

/// An address, and what is known of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Site {
    /// The run-time address, unless the site [is hidden](Site::is_hidden).
    pub address: u64,
    /// Such as `main+0x1c (a.out)`; `None` if nothing was mapped there.
    pub location: Option<String>,
    /// The function's name.
    pub function: Option<String>,
    /// The source line.
    pub source: Option<SourceLine>,
    /// The functions that are inlined there, the outermost first.
    pub inlined: Vec<String>,
    /// Whether it is in hypertrace_rs, or in a probe that leads there.
    pub is_tracer: bool,
}

const HIDDEN: Site = Site {
    address: u64::MAX,
    location: None,
    function: None,
    source: None,
    inlined: Vec::new(),
    is_tracer: false,
};

impl Site {
    fn new(trace: &Trace, view: View, address: u64) -> Self {
        let location = trace.locate(view, address);
        let function = location
            .function
            .filter(|function| function.symbol().is_some());
        Self {
            address,
            function: function.map(|function| function.name().to_owned()),
            location: (location.module.name() != "[unknown]").then(|| location.to_string()),
            source: Sources::default().line(&location),
            inlined: Sources::default()
                .inlined(&location)
                .into_iter()
                .map(|it| it.function)
                .collect(),
            is_tracer: function.is_some_and(|function| function.is_tracer()),
        }
    }

    /// Whether the processor withheld the address, which is in a ring that the filter hides.
    pub fn is_hidden(&self) -> bool {
        self.address == u64::MAX
    }
}

/// One branch. What the processor does not tell is `None`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Branch {
    /// The branch instruction.
    pub from: Site,
    /// Its target.
    pub to: Site,
    /// Whether it was mispredicted.
    pub mispredicted: Option<bool>,
    /// Core cycles since the branch before.
    pub cycles: Option<u16>,
    /// Its kind.
    pub kind: Option<BranchType>,
}

/// The circumstances of a snapshot.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Occasion {
    /// The process, the thread, the CPU and the time.
    pub stamp: Stamp,
    /// The thread's name.
    pub name: String,
    /// Why it was taken; `None` for a sample of perf's.
    pub cause: Option<LbrCause>,
    /// The fatal signal, or 0. With the cause `Trigger`, a fault that was handled.
    pub signal: i32,
    /// The place of the trigger that was hit, unless it was read from a file.
    pub trigger: Option<String>,
    /// How long ago it was taken, for one that a persistent session kept.
    pub age: Option<Duration>,
    /// The filter in force.
    pub filter: LbrFilter,
    /// Reasons to doubt it.
    pub conditions: LbrConditions,
}

/// The last branches of one CPU or thread.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// Where, when and why.
    pub occasion: Occasion,
    /// Newest first.
    pub branches: Vec<Branch>,
}

impl Snapshot {
    /// Names a sample of `trace`.
    pub fn of(trace: &Trace, sample: Sample) -> Self {
        let [pid, tid, cpu] =
            [sample.thread.pid, sample.thread.tid, sample.cpu].map(|id| id.unwrap_or(u32::MAX));
        let ours = sample.occasion.unwrap_or_default();
        let occasion = Occasion {
            stamp: Stamp {
                pid,
                tid,
                cpu,
                time: sample.time.unwrap_or(0),
            },
            name: if ours.name.is_empty() {
                sample.thread.name.clone()
            } else {
                ours.name
            },
            cause: LbrCause::from_raw(ours.cause),
            signal: ours.signal as i32,
            filter: LbrFilter::from_bits_retain(ours.filter),
            conditions: LbrConditions::from_bits_retain(ours.conditions),
            ..Occasion::default()
        };
        Raw {
            occasion,
            branches: sample.branches,
        }
        .named(trace, sample.view)
    }
}

/// A snapshot without names.
#[derive(Clone, Debug, Default)]
pub(crate) struct Raw {
    pub occasion: Occasion,
    pub branches: Vec<BranchEntry>,
}

pub(crate) fn entry(branch: &hypertrace_device::Branch) -> BranchEntry {
    let mut entry = BranchEntry::new(branch.from, branch.to);
    entry.mispredicted = branch.mispredicted;
    // A file cannot tell 0 cycles from none.
    entry.cycles = branch.cycles.filter(|&cycles| cycles != 0);
    entry.kind = KINDS
        .iter()
        .find(|(kind, _)| Some(*kind) == branch.kind)
        .map_or(0, |&(_, perf)| perf);
    entry
}

impl Raw {
    pub fn new(snapshot: &LbrSnapshot, clock: Clock) -> Self {
        let origin = &snapshot.origin;
        let occasion = Occasion {
            stamp: Stamp {
                pid: origin.pid,
                tid: origin.tid,
                cpu: origin.cpu,
                time: clock.time(origin.tsc),
            },
            name: origin.name.clone(),
            cause: Some(snapshot.cause),
            signal: snapshot.signal,
            filter: snapshot.filter,
            conditions: snapshot.conditions,
            ..Occasion::default()
        };
        Self {
            occasion,
            branches: snapshot.branches.iter().map(entry).collect(),
        }
    }

    pub fn has_kernel_address(&self) -> bool {
        self.branches
            .iter()
            .any(|branch| (branch.from | branch.to) >> 63 != 0)
    }

    pub fn write(&self, records: &mut Records) {
        let occasion = &self.occasion;
        records.extra(Extra::Lbr {
            cause: occasion.cause.map_or(0, |cause| cause as u32),
            signal: occasion.signal as u32,
            filter: occasion.filter.bits(),
            conditions: occasion.conditions.bits(),
            name: occasion.name.as_bytes(),
        });
        records.branches(occasion.stamp, &self.branches);
    }

    pub fn named(self, trace: &Trace, view: View) -> Snapshot {
        let site = |address| Site::new(trace, view, address);
        let branch = |entry: &BranchEntry| Branch {
            from: entry.source().map_or(HIDDEN, site),
            to: site(entry.to),
            mispredicted: entry.mispredicted,
            cycles: entry.cycles,
            kind: match KINDS.iter().find(|&&(_, perf)| perf == entry.kind) {
                Some(&(kind, _)) => Some(kind),
                None => (entry.kind != 0).then_some(BranchType::Other),
            },
        };
        Snapshot {
            branches: self.branches.iter().map(branch).collect(),
            occasion: self.occasion,
        }
    }
}
