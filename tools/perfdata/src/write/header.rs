// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a file says about the machine and the events.

use super::records::{
    LBR_EVENT, PT_EVENT, Records, SAMPLE_TYPE, SIDE_BAND_EVENT, pair, string, words,
};
use crate::format::*;

pub(super) const ATTRIBUTE_SIZE: u32 = 128;
/// Any number above the fixed ones will do for the PT PMU.
const PT_PMU: u32 = 8;
const SOFTWARE_PMU: u32 = 1;
const DUMMY: u64 = 9;

const SAMPLE_IP: u64 = 1;
const SAMPLE_BRANCH_STACK: u64 = 1 << 11;
const BRANCH_ANY_WITH_TYPE: u64 = 1 << 3 | 1 << 16;

const EXCLUDE_USER: u64 = 1 << 4;
const EXCLUDE_KERNEL: u64 = 1 << 5;
/// mmap, comm, task, mmap2, comm_exec, context_switch, ksymbol, text_poke and build_id.
const SIDE_BAND: u64 =
    1 << 8 | 1 << 9 | 1 << 13 | 1 << 23 | 1 << 24 | 1 << 26 | 1 << 29 | 1 << 33 | 1 << 34;

// Bits of IA32_RTIT_CTL. perf's `config` has those that it lets users choose in the same places.
const CONTROL_CYC: u64 = 1 << 1;
const CONTROL_KERNEL: u64 = 1 << 2;
const CONTROL_USER: u64 = 1 << 3;
const CONTROL_MTC: u64 = 1 << 9;
const CONTROL_TSC: u64 = 1 << 10;
const CONTROL_NO_RETURN_COMPRESSION: u64 = 1 << 11;
const CONTROL_MTC_PERIOD: u64 = 0xf << 14;
const CONFIG_BITS: u64 = 0x0f7b_fe32;
/// In `config`: the branch bit means what it says.
const CONFIG_PASS_THROUGH: u64 = 1;

/// The relation of the time-stamp counter to the file's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "see `time`")]
pub struct Clock {
    pub zero: u64,
    pub mult: u32,
    pub shift: u16,
}

impl Clock {
    /// The clock of a counter with this frequency, which read `tsc` at `time`.
    pub fn from_frequency(khz: u64, tsc: u64, time: u64) -> Self {
        let shift = 28;
        let mult = ((1_000_000 << shift) / khz.max(100_000)) as u32;
        let zero = time.wrapping_sub(
            Self {
                zero: 0,
                mult,
                shift,
            }
            .time(tsc),
        );
        Self { zero, mult, shift }
    }

    /// Nanoseconds: `zero + (tsc * mult >> shift)`.
    pub fn time(&self, tsc: u64) -> u64 {
        let scaled = (u128::from(tsc) * u128::from(self.mult)) >> self.shift;
        self.zero.wrapping_add(scaled as u64)
    }
}

/// How Intel PT was set up.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PtHeader {
    /// The value of IA32_RTIT_CTL.
    pub control: u64,
    /// Turns the trace's time stamps into the times of the records.
    pub clock: Clock,
    /// TSC ticks per crystal tick, as numerator and denominator.
    pub tsc_per_crystal: (u32, u32),
    /// The ratio of the TSC to the bus clock.
    pub nominal_ratio: u32,
    /// Whether each piece of trace is a copy of a ring.
    pub ring: bool,
}

/// What is known as a file is begun.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Header {
    /// The vendor, such as `GenuineIntel`.
    pub vendor: String,
    /// CPUID leaf 1, EAX.
    pub signature: u32,
    /// One more than the highest CPU number.
    pub cpu_count: u32,
    /// For a file with a PT trace.
    pub pt: Option<PtHeader>,
    /// Whether the file has LBR stacks.
    pub lbr: bool,
    /// The build ids of what mappings cannot describe: `[vdso]` and `[kernel.kallsyms]`.
    pub build_ids: Vec<(String, Vec<u8>)>,
}

/// A `perf_event_attr`.
fn attribute(pmu: u32, config: u64, sample_type: u64, flags: u64) -> Vec<u8> {
    let mut fields = [0; ATTRIBUTE_SIZE as usize / 8];
    let (period, sample_type) = (1, SAMPLE_IP | SAMPLE_TYPE | sample_type);
    fields[..6].copy_from_slice(&[
        pair(pmu, ATTRIBUTE_SIZE),
        config,
        period,
        sample_type,
        0,
        flags | SAMPLE_ID_ALL,
    ]);
    if sample_type & SAMPLE_BRANCH_STACK != 0 {
        fields[9] = BRANCH_ANY_WITH_TYPE;
    }
    words(&fields)
}

fn sized_string(text: &str) -> Vec<u8> {
    let padded = string(text.as_bytes());
    [&(padded.len() as u32).to_le_bytes(), &padded[..]].concat()
}

impl Header {
    /// The events: their attributes, ids and names.
    pub(super) fn events(&self) -> Vec<(Vec<u8>, u64, &'static str)> {
        let mut events = Vec::new();
        if let Some(PtHeader { control, .. }) = self.pt {
            let unless = |traced, excluded| if control & traced == 0 { excluded } else { 0 };
            let flags = unless(CONTROL_USER, EXCLUDE_USER) | unless(CONTROL_KERNEL, EXCLUDE_KERNEL);
            let config = control & CONFIG_BITS | CONFIG_PASS_THROUGH;
            events.push((attribute(PT_PMU, config, 0, flags), PT_EVENT, "intel_pt//"));
        }
        if self.lbr {
            // perf shows no samples of a dummy event, so these pass for those of the cycle counter.
            events.push((attribute(0, 0, SAMPLE_BRANCH_STACK, 0), LBR_EVENT, "lbr"));
        }
        events.push((
            attribute(SOFTWARE_PMU, DUMMY, 0, SIDE_BAND),
            SIDE_BAND_EVENT,
            "dummy",
        ));
        events
    }

    fn cpuid(&self) -> String {
        let field = |shift: u32, mask: u32| self.signature >> shift & mask;
        let family = field(8, 15)
            + if field(8, 15) == 15 {
                field(20, 255)
            } else {
                0
            };
        let model = field(4, 15) | if family >= 6 { field(16, 15) << 4 } else { 0 };
        format!("{},{family},{model},{}", self.vendor, field(0, 15))
    }

    fn build_id_records(&self) -> Records {
        let mut records = Records::default();
        for (name, id) in &self.build_ids {
            records.build_id(name.as_bytes(), id);
        }
        records
    }

    /// The sections that end a file, in the order of their numbers.
    pub(super) fn features(&self) -> Vec<(u64, Vec<u8>)> {
        let events = self.events();
        let mut names = words(&[pair(events.len() as u32, ATTRIBUTE_SIZE)]);
        for (attribute, id, name) in events {
            names.extend(
                [
                    attribute,
                    1u32.to_le_bytes().into(),
                    sized_string(name),
                    words(&[id]),
                ]
                .concat(),
            );
        }
        let mut features = vec![
            (FEATURE_BUILD_ID, self.build_id_records().0),
            (FEATURE_ARCH, sized_string("x86_64")),
            (
                FEATURE_CPU_COUNT,
                words(&[pair(self.cpu_count, self.cpu_count)]),
            ),
            (FEATURE_CPUID, sized_string(&self.cpuid())),
            (FEATURE_EVENT_NAMES, names),
        ];
        features.extend(self.lbr.then_some((FEATURE_BRANCH_STACK, Vec::new())));
        // An index of the trace's pieces. perf finds them by itself if it is empty.
        features.extend(self.pt.map(|_| (FEATURE_AUXTRACE, words(&[0]))));
        features
    }

    /// The first records. They repeat what a decoder needs of the features, in case the end of
    /// the file is never written.
    pub(super) fn first_records(&self) -> Records {
        let mut records = self.build_id_records();
        for (feature, content) in [
            (FEATURE_ARCH, sized_string("x86_64")),
            (FEATURE_CPUID, sized_string(&self.cpuid())),
        ] {
            records.push(HEADER_FEATURE, 0, &[&words(&[feature]), &content, &[0; 4]]);
        }
        if let Some(pt) = self.pt {
            let (per_task_switches, per_cpu_buffers, no_filter) = (2, 1, 0);
            let info = [
                AUXTRACE_INTEL_PT.into(),
                PT_PMU.into(),
                pt.clock.shift.into(),
                pt.clock.mult.into(),
                pt.clock.zero,
                (pt.clock.mult != 0).into(),
                CONTROL_TSC,
                CONTROL_NO_RETURN_COMPRESSION,
                per_task_switches,
                pt.ring.into(),
                per_cpu_buffers,
                CONTROL_MTC,
                CONTROL_MTC_PERIOD,
                pt.tsc_per_crystal.0.into(),
                pt.tsc_per_crystal.1.into(),
                CONTROL_CYC,
                pt.nominal_ratio.into(),
                no_filter,
            ];
            records.push(AUXTRACE_INFO, 0, &[&words(&info)]);
        }
        records
    }
}
