// SPDX-License-Identifier: MIT OR Apache-2.0

//! Choices of packets that suit the CPUs.

use anyhow::Result;
use hypertrace_device::{CpuInfo, PtCapabilities, PtConfig, PtOptions, Session};

use crate::system::cpus::online_cpus;

/// What perf uses: an MTC packet every 8 ticks of the crystal, and a PSB every 16 KiB.
const USUAL_PERIOD: u32 = 3;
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
    #[default]
    Fine,
    /// To the cycle.
    Cycles,
}

/// What all the online CPUs of `session` can do.
pub(crate) fn common_abilities(session: &Session) -> Result<CpuInfo> {
    let online = online_cpus()?;
    let mut cpus = session
        .describe()?
        .cpus
        .into_iter()
        .filter(|cpu| online.contains(cpu));
    let mut common = session.cpu_info(cpus.next().unwrap_or_default())?;
    for cpu in cpus {
        let other = session.cpu_info(cpu)?;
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

impl Timing {
    /// Adds its packets to `config`, and chooses periods that the CPUs of `session` have.
    pub fn apply(self, session: &Session, config: &mut PtConfig) -> Result<()> {
        let cpus = common_abilities(session)?;
        config.options.set(PtOptions::TSC, self != Self::None);
        if matches!(self, Self::Fine | Self::Cycles) && cpus.pt.contains(PtCapabilities::MTC) {
            config.options |= PtOptions::MTC;
            config.mtc_period = nearest(cpus.mtc_periods, USUAL_PERIOD);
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
