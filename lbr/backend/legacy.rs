// SPDX-License-Identifier: GPL-2.0

//! Intel's model-specific LBR: a ring of registers with a top-of-stack index.

use super::{
    models::{
        is_xeon_phi,
        Filtering,
        Model, //
    },
    prediction,
    sign_extend,
    Backend,
    Info,
    Raw,
    Setting,
    Settings,
    Stack,
    DEBUGCTL,
    DEBUGCTL_FREEZE_ON_PMI, //
};
use crate::{
    common::{
        flag_if,
        identity::Identity,
        Outcome,
        Refusal, //
    },
    lbr::filter::{
        Filter,
        HIDING, //
    },
    sys::{
        cpu::Local,
        msr::{
            Fault,
            Msr, //
        },
        uapi, //
    }, //
};

const SELECT: Msr = Msr(0x1c8);
const TOS: Msr = Msr(0x1c9);
const PERF_CAPABILITIES: Msr = Msr(0x345);
const INFO: Msr = Msr(0xdc0);
const DEBUGCTL_LBR: u64 = 1;

/// The layouts of a record, with their numbers in `PERF_CAPABILITIES`.
#[derive(Clone, Copy, PartialEq)]
enum Format {
    /// 0: both addresses in one register.
    Packed,
    /// 1 and 2.
    Plain,
    /// 3: bit 63 of FROM tells a misprediction.
    Flagged,
    /// 4: bits 62 and 61 of FROM also tell about transactions.
    Transactional { has_tsx: bool },
    /// 5 and 7: plain addresses and an INFO register.
    Info,
    /// 6: as 3, with the cycles in bits 63:48 of TO.
    Timed,
}

#[derive(Clone, Copy)]
pub(in crate::lbr) struct Legacy {
    model: Model,
    format: Format,
}

impl Legacy {
    pub(super) fn detect(local: &Local, identity: Identity) -> Outcome<Option<Self>> {
        const LEAF_1_ECX_PDCM: u32 = 1 << 15;
        const LEAF_7_EBX_HLE_OR_RTM: u32 = (1 << 4) | (1 << 11);

        let Some(model) = Model::of(identity) else {
            return Ok(None);
        };
        let ([_, _, leaf_1, _], [_, leaf_7, ..]) = (local.cpuid(1, 0), local.cpuid(7, 0));
        let capabilities = match leaf_1 & LEAF_1_ECX_PDCM {
            0 => 0,
            _ => PERF_CAPABILITIES
                .read(local)
                .map_err(|_| Refusal::new(uapi::REASON_DEAD_LBR))?,
        };
        let format = match capabilities & 0x3f {
            // A hypervisor that hides LBR reports 0, which no processor with a filter has.
            0 if model.filtering != Filtering::None => {
                return Err(Refusal::new(uapi::REASON_DEAD_LBR));
            }
            0 => Format::Packed,
            1 if is_xeon_phi(identity) => Format::Flagged,
            1 | 2 => Format::Plain,
            3 => Format::Flagged,
            4 => Format::Transactional {
                has_tsx: leaf_7 & LEAF_7_EBX_HLE_OR_RTM != 0,
            },
            5 | 7 => Format::Info,
            6 => Format::Timed,
            _ => return Ok(None),
        };
        Ok(Some(Self { model, format }))
    }

    /// Returns what gives the slot of the record of each age.
    fn slots(&self, local: &Local) -> Result<impl Fn(u32) -> u32, Fault> {
        let (top, depth) = (TOS.read(local)? as u32, self.model.depth);
        Ok(move |age| top.wrapping_sub(age) & depth.wrapping_sub(1))
    }
}

impl Backend for Legacy {
    fn describe(&self) -> uapi::lbr_support {
        let (format, filtering) = (self.format, self.model.filtering);
        let has_prediction = !matches!(format, Format::Packed | Format::Plain);
        let has_cycles = matches!(format, Format::Info | Format::Timed);
        uapi::lbr_support {
            kind: uapi::LBR_INTEL_LEGACY,
            depth: self.model.depth,
            filters: flag_if(filtering != Filtering::None, HIDING)
                | flag_if(filtering == Filtering::WithCallStack, uapi::LBR_CALL_STACK),
            record_flags: flag_if(has_prediction, prediction(true))
                | flag_if(has_cycles, uapi::LBR_HAS_CYCLES),
            ..uapi::zeroed()
        }
    }

    fn missing(&self, filter: Filter) -> u32 {
        let lost_calls = flag_if(!filter.hide_direct_call(), uapi::LBR_HIDE_DIRECT_JUMP)
            | flag_if(!filter.hide_indirect_call(), uapi::LBR_HIDE_INDIRECT_JUMP);
        let erratum = flag_if(
            self.model.filtering == Filtering::CallsNeedJumps,
            lost_calls,
        );
        let absent = filter.into_raw() & !self.describe().filters;
        match absent {
            0 => filter.into_raw() & erratum,
            _ => absent,
        }
    }

    fn settings(&self, filter: Filter) -> Settings {
        Settings {
            control: Setting {
                msr: DEBUGCTL,
                mask: DEBUGCTL_LBR | DEBUGCTL_FREEZE_ON_PMI,
                value: 0,
            },
            enable: DEBUGCTL_LBR,
            other: (self.model.filtering != Filtering::None).then_some(Setting {
                msr: SELECT,
                mask: (HIDING | uapi::LBR_CALL_STACK).into(),
                value: filter.into_raw().into(),
            }),
        }
    }

    fn scratch_register(&self) -> Msr {
        match self.format {
            Format::Packed => self.model.from,
            _ => self.model.to,
        }
    }

    fn read(&self, local: &Local, stack: &mut Stack) -> Result<(), Fault> {
        let slot_of = self.slots(local)?;
        stack.fill(self.model.depth, |age| {
            let slot = slot_of(age);
            let mut raw = Raw {
                from: self.model.from.plus(slot).read(local)?,
                ..Raw::default()
            };
            if raw.from == 0 {
                return Ok(None);
            }
            if self.format != Format::Packed {
                raw.to = self.model.to.plus(slot).read(local)?;
            }
            if self.format == Format::Info {
                raw.info = INFO.plus(slot).read(local)?;
            }
            Ok(Some(raw))
        })
    }

    /// Leaves the top of the stack where it is, because older processors cannot write it.
    fn write(&self, local: &Local, stack: &Stack) -> Result<(), Fault> {
        const MISPREDICTED: u64 = 1 << 63;

        let slot_of = self.slots(local)?;
        for (age, mut raw) in stack.padded(self.model.depth) {
            let slot = slot_of(age);
            // Without TSX the transaction bits read as zero, but must be written as sign bits.
            if self.format == (Format::Transactional { has_tsx: false }) {
                raw.from = (raw.from & MISPREDICTED) | (sign_extend(raw.from, 61) & !MISPREDICTED);
            }
            self.model.from.plus(slot).write(local, raw.from)?;
            if self.format != Format::Packed {
                self.model.to.plus(slot).write(local, raw.to)?;
            }
            if self.format == Format::Info {
                INFO.plus(slot).write(local, raw.info)?;
            }
        }
        Ok(())
    }

    fn decode(&self, &Raw { from, to, info }: &Raw) -> Option<uapi::lbr_record> {
        let (flagged, info) = (prediction(from >> 63 != 0), Info::from_raw(info));
        let (from, to, flags, cycles) = match self.format {
            Format::Packed => (from & 0xffff_ffff, from >> 32, 0, 0),
            Format::Plain => (from, to, 0, 0),
            Format::Flagged => (sign_extend(from, 63), to, flagged, 0),
            Format::Transactional { .. } => (sign_extend(from, 61), to, flagged, 0),
            Format::Info => (from, to, prediction(info.mispredicted()), info.cycles()),
            Format::Timed => {
                let cycles = (to >> 48) as u16;
                (sign_extend(from, 63), sign_extend(to, 48), flagged, cycles)
            }
        };
        Some(uapi::lbr_record {
            from,
            to,
            // These formats have no valid bit: zero cycles means that they were not counted.
            flags: flags | flag_if(cycles != 0, uapi::LBR_HAS_CYCLES),
            cycles,
            type_: 0,
        })
    }
}
