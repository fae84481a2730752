// SPDX-License-Identifier: MIT OR Apache-2.0

//! Choices of packets that suit the CPUs.

use anyhow::Result;
use hypertrace_device::{CpuInfo, Follow, PtCapabilities, PtConfig, PtOptions, RangeKind, Session};

/// What perf uses: an MTC packet every 8 ticks of the crystal, and a PSB every 16 KiB.
const USUAL_PERIOD: u32 = 3;
/// The longest MTC period of the processors so far.
const SPARSE_PERIOD: u32 = 9;
const DEFAULT_SIZE: u64 = 2 << 20;

/// How finely a trace tells the time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timing {
    /// Not at all, so that threads and CPUs cannot be told apart or ordered.
    None,
    /// At each start and synchronisation point.
    Coarse,
    /// About every 300 ns where the CPUs have MTC packets, and otherwise coarsely.
    Fine,
    /// To the cycle.
    Cycles,
    /// About every 20 µs where the CPUs have MTC packets, in a 64th of the bytes of `Fine`.
    Sparse,
    /// `Sparse` under a CR3 or address filter, and otherwise `Fine`. No filter stops MTC packets,
    /// so at the finer period they would be most of a filtered trace.
    #[default]
    Auto,
}

/// What each of the online CPUs of `session` can do.
pub(crate) fn online_abilities(session: &Session) -> Result<Vec<CpuInfo>> {
    let is_online = |answer: &hypertrace_device::Result<_>| {
        !answer
            .as_ref()
            .is_err_and(|error| error.errno() == libc::ENXIO)
    };
    let answers = session
        .describe()?
        .cpus
        .into_iter()
        .map(|cpu| session.cpu_info(cpu));
    Ok(answers.filter(is_online).collect::<Result<_, _>>()?)
}

/// What all the online CPUs of `session` can do.
pub(crate) fn common_abilities(session: &Session) -> Result<CpuInfo> {
    let mut cpus = online_abilities(session)?.into_iter();
    let mut common = cpus.next().map_or_else(|| session.cpu_info(0), Ok)?;
    for other in cpus {
        common.pt &= other.pt;
        common.pt_ranges = common.pt_ranges.min(other.pt_ranges);
        common.mtc_periods &= other.mtc_periods;
        common.cyc_thresholds &= other.cyc_thresholds;
        common.psb_periods &= other.psb_periods;
    }
    Ok(common)
}

/// The valid value that is nearest to `wanted`, given a bit for each valid one.
fn nearest(valid: u32, wanted: u32) -> u8 {
    (0..16)
        .filter(|value| valid >> value & 1 != 0)
        .min_by_key(|value: &u32| value.abs_diff(wanted))
        .unwrap_or(0) as u8
}

pub(crate) fn is_sparse(config: &PtConfig) -> bool {
    config.options.contains(PtOptions::MTC)
        && !config.options.contains(PtOptions::CYC)
        && u32::from(config.mtc_period) > USUAL_PERIOD
}

/// Warns if the time is too coarse to say which side of a context switch some code is on. A
/// session that follows tasks restarts the trace at each switch, which gives the time afresh.
pub(crate) fn note_of_lag(config: &PtConfig, follow: Follow, note: &dyn Fn(String)) {
    if follow == Follow::Everything && is_sparse(config) {
        note(
            "with sparse timing, code just after a context switch may be given to the thread \
             before it; to tell threads apart, follow a task or use --timing fine"
                .into(),
        );
    }
}

impl Timing {
    /// Resolves `Auto`.
    pub(crate) fn suited(self, is_filtered: bool) -> Self {
        match self {
            Self::Auto if is_filtered => Self::Sparse,
            Self::Auto => Self::Fine,
            chosen => chosen,
        }
    }

    /// Adds its packets to `config`, and chooses periods that the CPUs of `session` have.
    /// Call this once `config` has its filters.
    pub fn apply(self, session: &Session, config: &mut PtConfig) -> Result<()> {
        let cpus = common_abilities(session)?;
        config.options.set(PtOptions::TSC, self != Self::None);
        let has_range = config
            .ranges
            .iter()
            .any(|range| range.kind == RangeKind::Filter);
        let period = match self.suited(has_range || config.cr3 != 0 || config.pid != 0) {
            Self::None | Self::Coarse => None,
            Self::Sparse => Some(SPARSE_PERIOD),
            _ => Some(USUAL_PERIOD),
        };
        if let Some(period) = period.filter(|_| cpus.pt.contains(PtCapabilities::MTC)) {
            config.options |= PtOptions::MTC;
            config.mtc_period = nearest(cpus.mtc_periods, period);
        }
        if self == Self::Cycles {
            config.options |= PtOptions::CYC;
            config.cyc_threshold = nearest(cpus.cyc_thresholds, 0);
        }
        // Decoding begins at a PSB, so a small buffer should have many.
        let size = if config.buffer_size == 0 {
            DEFAULT_SIZE
        } else {
            config.buffer_size
        };
        config.psb_period = nearest(
            cpus.psb_periods,
            size.ilog2().saturating_sub(16).min(USUAL_PERIOD),
        );
        Ok(())
    }
}
