// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a file says about the machine and the events.

use std::mem::offset_of;

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};

use super::records::{
    LBR_EVENT, PT_EVENT, Records, SAMPLE_TYPE, SIDE_BAND_EVENT, pair, string, words,
};
use crate::format::*;

pub(super) const ATTRIBUTE_SIZE: u32 = 128;
/// Any number above the fixed ones will do for the PT PMU.
const PT_PMU: u32 = 8;
/// The room for the text of the address filters, which is only known later.
pub(super) const FILTER_SIZE: usize = 8 << 10;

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
    /// Whether [`Writer::set_filter`](super::Writer::set_filter) will describe address filters.
    pub is_filtered: bool,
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

/// Asks for the records that tell of tasks and their code.
pub fn request_tasks(event: &mut perf_event_attr) {
    event.set_mmap(1);
    event.set_mmap2(1);
    event.set_build_id(1);
    event.set_comm(1);
    event.set_comm_exec(1);
    event.set_task(1);
}

/// The first bytes of a `perf_event_attr`, after `fill` has had its say.
fn attribute(pmu: u32, config: u64, fill: impl FnOnce(&mut perf_event_attr)) -> Vec<u8> {
    let mut event = perf_event_attr {
        sample_type: u64::from(sys::PERF_SAMPLE_IP) | SAMPLE_TYPE,
        ..Default::default()
    };
    event.set_sample_id_all(1);
    fill(&mut event);
    let mut fields = [0; ATTRIBUTE_SIZE as usize / 8];
    let (period, flags) = (1, event._bitfield_1.get(0, 64));
    fields[..6].copy_from_slice(&[
        pair(pmu, ATTRIBUTE_SIZE),
        config,
        period,
        event.sample_type,
        0,
        flags,
    ]);
    fields[offset_of!(perf_event_attr, branch_sample_type) / 8] = event.branch_sample_type;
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
            let config = control & CONFIG_BITS | CONFIG_PASS_THROUGH;
            let event = attribute(PT_PMU, config, |event| {
                event.set_exclude_user((control & CONTROL_USER == 0).into());
                event.set_exclude_kernel((control & CONTROL_KERNEL == 0).into());
            });
            events.push((event, PT_EVENT, "intel_pt//"));
        }
        if self.lbr {
            // perf shows no samples of a dummy event, so these pass for those of the cycle counter.
            let cycles = sys::PERF_COUNT_HW_CPU_CYCLES.into();
            let event = attribute(sys::PERF_TYPE_HARDWARE, cycles, |event| {
                event.sample_type |= u64::from(sys::PERF_SAMPLE_BRANCH_STACK);
                event.branch_sample_type =
                    (sys::PERF_SAMPLE_BRANCH_ANY | sys::PERF_SAMPLE_BRANCH_TYPE_SAVE).into();
            });
            events.push((event, LBR_EVENT, "lbr"));
        }
        let event = attribute(
            sys::PERF_TYPE_SOFTWARE,
            sys::PERF_COUNT_SW_DUMMY.into(),
            |event| {
                request_tasks(event);
                event.set_context_switch(1);
                event.set_ksymbol(1);
                event.set_text_poke(1);
            },
        );
        events.push((event, SIDE_BAND_EVENT, "dummy"));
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
    pub(super) fn features(&self, binaries: &Records) -> Vec<(u64, Vec<u8>)> {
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
            (
                FEATURE_BUILD_ID,
                [&self.build_id_records().0[..], &binaries.0].concat(),
            ),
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
        records
    }

    /// How PT was set up, in a record whose size does not depend on `filter`.
    pub(super) fn pt_record(&self, filter: &[u8]) -> Records {
        let mut records = Records::default();
        if let Some(pt) = self.pt {
            let (per_task_switches, per_cpu_buffers) = (2, 1);
            let mut text = filter.to_vec();
            text.resize(if pt.is_filtered { FILTER_SIZE } else { 0 }, 0);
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
                filter.len() as u64,
            ];
            records.push(AUXTRACE_INFO, 0, &[&words(&info), &text]);
        }
        records
    }
}
