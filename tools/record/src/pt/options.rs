// SPDX-License-Identifier: MIT OR Apache-2.0

//! What to record, and how that becomes a configuration.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use hypertrace_device::{
    Action, Features, On, PtCapabilities, PtConfig, PtMode, PtOptions, RangeKind, Session, Trigger,
};

use crate::config::common_abilities;
use crate::place::{Place, Purpose, SWITCH_ARGUMENTS, too_many_ranges};
use crate::{Scope, Timing};

/// The buffer per CPU when streaming is not possible, and none was asked for.
const FALLBACK_SIZE: u64 = 32 << 20;

/// A recording to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What to record.
    pub scope: Scope,
    /// The file, or `-` for standard output. A file that exists becomes `NAME.old`.
    pub output: PathBuf,
    /// Whether binaries are copied to perf's build-id cache.
    pub cache: bool,
    /// By default a ring for snapshots, and otherwise a stream where that is possible.
    pub mode: Option<PtMode>,
    /// Bytes per CPU, or 0 for the default.
    pub buffer_size: u64,
    /// The privilege levels, and packets besides those of `timing`.
    pub packets: PtOptions,
    /// How finely the trace tells the time.
    pub timing: Timing,
    /// Filters and stops.
    pub ranges: Vec<(Place, RangeKind)>,
    /// Where to start, to pause or to take a snapshot. With a start, the trace begins paused.
    pub triggers: Vec<(Place, Action)>,
    /// If not zero, only a call that takes this long causes a snapshot, as it returns.
    pub slower_than: Duration,
    /// If set, only a call whose result is in this range causes a snapshot.
    pub returning: Option<RangeInclusive<i64>>,
    /// A function whose first two arguments identify the coroutine that it leaves and the one that it
    /// takes up, such as `swapcontext`.
    pub switch: Option<Place>,
    /// Whether the switches of Go programs are noted, at the cost of a debug exception each.
    pub goroutines: bool,
    /// How many snapshots end the recording.
    pub snapshots: u32,
}

impl Options {
    /// Streams the user mode of `scope`, with timing, to `output`.
    pub fn new(scope: Scope, output: impl Into<PathBuf>) -> Self {
        Self {
            scope,
            output: output.into(),
            cache: true,
            mode: None,
            buffer_size: 0,
            packets: PtOptions::USER | PtOptions::RETURN_COMPRESSION,
            timing: Timing::default(),
            ranges: Vec::new(),
            triggers: Vec::new(),
            slower_than: Duration::ZERO,
            returning: None,
            switch: None,
            goroutines: true,
            snapshots: 1,
        }
    }

    pub(super) fn has_trigger(&self, wanted: Action) -> bool {
        self.triggers.iter().any(|&(_, action)| action == wanted)
    }

    pub(super) fn is_filtered(&self) -> bool {
        self.ranges
            .iter()
            .any(|&(_, kind)| kind == RangeKind::Filter)
    }

    pub(super) fn wishes(&self, holds: bool) -> Vec<(Place, Purpose)> {
        let ranges = self
            .ranges
            .iter()
            .map(|(place, kind)| (place.clone(), Purpose::Range(*kind)));
        let triggers = self.triggers.iter().map(|(place, action)| {
            let mut trigger = Trigger::new(On::Exit, *action);
            if *action == Action::Snapshot {
                trigger.slower_than = self.slower_than;
                trigger.results = self.returning.clone().map(RangeInclusive::into_inner);
                // The next hit must wait until the ring has been copied.
                trigger.hold = holds && self.snapshots > 1;
            }
            (place.clone(), Purpose::Trigger(trigger))
        });
        let switches = self.switch.iter().flat_map(|place| {
            SWITCH_ARGUMENTS.map(|register| {
                let mut trigger = Trigger::new(On::Exit, Action::Nothing);
                trigger.register = Some(register);
                (place.clone(), Purpose::Trigger(trigger))
            })
        });
        ranges.chain(triggers).chain(switches).collect()
    }

    /// The configuration, as yet without ranges, and how many of those the CPUs have.
    pub(super) fn config(
        &self,
        session: &Session,
        note: &dyn Fn(String),
    ) -> Result<(PtConfig, u32)> {
        let (cpus, info) = (common_abilities(session)?, session.info()?);
        let mut config = PtConfig::new(PtMode::Stop, self.buffer_size, self.packets);
        if !cpus.pt.contains(PtCapabilities::PRESENT) {
            // The module's refusal says more than ours would.
            session.pt_enable_paused()?;
        }
        ensure!(
            self.ranges.len() <= cpus.pt_ranges as usize,
            too_many_ranges(self.ranges.len(), cpus.pt_ranges)
        );
        let can_stream = cpus.pt.contains(PtCapabilities::MULTI_REGION)
            && info.features.contains(Features::STREAM);
        config.mode = match self.mode {
            Some(PtMode::Ring) | None if self.has_trigger(Action::Snapshot) => PtMode::Ring,
            Some(mode) => {
                ensure!(
                    !self.has_trigger(Action::Snapshot),
                    "snapshots need ring mode, not {} mode",
                    mode.name()
                );
                mode
            }
            None if can_stream => PtMode::Stream,
            None => {
                note("this processor or kernel cannot stream, so the trace ends when a buffer is full".into());
                if config.buffer_size == 0 {
                    let share = info.memory_limit.saturating_sub(info.memory_used)
                        / session.describe()?.cpus.len() as u64;
                    // Without several regions the buffer is one piece, and large ones are scarce.
                    let most = if cpus.pt.contains(PtCapabilities::MULTI_REGION) {
                        FALLBACK_SIZE
                    } else {
                        4 << 20
                    };
                    config.buffer_size = 1 << (share / 2).clamp(4096, most).ilog2();
                }
                PtMode::Stop
            }
        };
        // It costs nothing until a program uses the instruction.
        if cpus.pt.contains(PtCapabilities::PTWRITE) {
            config.options |= PtOptions::PTWRITE;
        }
        self.timing
            .suited(self.is_filtered())
            .apply(session, &mut config)?;
        Ok((config, cpus.pt_ranges))
    }
}
