// SPDX-License-Identifier: GPL-2.0

//! Intel's architectural LBR: described by CPUID, with the newest record in slot 0.

use kernel::{
    bitfield,
    prelude::*, //
};

use super::{
    prediction,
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
    common::flag_if,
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

const CTL: Msr = Msr(0x14ce);
/// Any write clears the records.
const DEPTH: Msr = Msr(0x14cf);
const INFO: Msr = Msr(0x1200);
const FROM: Msr = Msr(0x1500);
const TO: Msr = Msr(0x1600);

bitfield! {
    /// `LBR_CTL`. Unlike the filter word's bits, these enable.
    struct Ctl(u64) {
        22:22 other => bool;
        21:21 near_return => bool;
        20:20 indirect_call => bool;
        19:19 direct_call => bool;
        18:18 indirect_jump => bool;
        17:17 direct_jump => bool;
        16:16 conditional => bool;
        3:3 call_stack => bool;
        2:2 user => bool;
        1:1 os => bool;
        0:0 enable => bool;
    }
}

bitfield! {
    /// CPUID leaf 0x1C, EBX.
    struct Filters(u32) {
        2:2 call_stack => bool;
        1:1 branch_type => bool;
        0:0 privilege => bool;
    }
}

bitfield! {
    /// CPUID leaf 0x1C, ECX.
    struct Fields(u32) {
        2:2 branch_type => bool;
        1:1 cycles => bool;
        0:0 prediction => bool;
    }
}

#[derive(Clone, Copy)]
pub(in crate::lbr) struct Arch {
    /// The largest depth that fits a snapshot.
    depth: u32,
    largest_depth: u32,
    filters: Filters,
    fields: Fields,
}

impl Arch {
    pub(super) fn detect(local: &Local) -> Option<Self> {
        const LEAF_7_EDX_ARCH_LBR: u32 = 1 << 19;

        let [.., leaf_7] = local.cpuid(7, 0);
        let [depths, filters, fields, _] = local.cpuid(0x1c, 0);
        // Bit n stands for 8 * (n + 1) records.
        let largest = |mask: u32| Some((depths & mask).checked_ilog2()?.wrapping_add(1) << 3);
        (leaf_7 & LEAF_7_EDX_ARCH_LBR != 0).then_some(Self {
            depth: largest((1 << (uapi::LBR_MAX_RECORDS / 8)) - 1)?,
            largest_depth: largest(0xff)?,
            filters: Filters::from_raw(filters),
            fields: Fields::from_raw(fields),
        })
    }
}

impl Backend for Arch {
    fn describe(&self) -> uapi::lbr_support {
        const RINGS: u32 = uapi::LBR_HIDE_KERNEL | uapi::LBR_HIDE_USER;

        uapi::lbr_support {
            kind: uapi::LBR_INTEL_ARCH,
            depth: self.depth,
            filters: flag_if(self.filters.privilege(), RINGS)
                | flag_if(self.filters.branch_type(), HIDING & !RINGS)
                | flag_if(self.filters.call_stack(), uapi::LBR_CALL_STACK),
            record_flags: flag_if(self.fields.prediction(), prediction(true))
                | flag_if(self.fields.cycles(), uapi::LBR_HAS_CYCLES)
                | flag_if(self.fields.branch_type(), uapi::LBR_HAS_TYPE),
            ..uapi::zeroed()
        }
    }

    fn settings(&self, filter: Filter) -> Settings {
        let mut ctl = Ctl::zeroed().with_call_stack(filter.call_stack());
        // The bits of a filter that the CPU lacks are reserved.
        if self.filters.privilege() {
            ctl = ctl
                .with_os(!filter.hide_kernel())
                .with_user(!filter.hide_user());
        }
        if self.filters.branch_type() {
            ctl = ctl
                .with_conditional(!filter.hide_conditional())
                .with_direct_jump(!filter.hide_direct_jump())
                .with_indirect_jump(!filter.hide_indirect_jump())
                .with_direct_call(!filter.hide_direct_call())
                .with_indirect_call(!filter.hide_indirect_call())
                .with_near_return(!filter.hide_return())
                .with_other(!filter.hide_far());
        }
        Settings {
            control: Setting {
                msr: CTL,
                mask: u64::MAX,
                value: ctl.into(),
            },
            enable: Ctl::ENABLE_MASK,
            other: Some(Setting {
                msr: DEBUGCTL,
                mask: DEBUGCTL_FREEZE_ON_PMI,
                value: 0,
            }),
        }
    }

    fn scratch_register(&self) -> Msr {
        TO
    }

    fn read(&self, local: &Local, stack: &mut Stack) -> Result<(), Fault> {
        stack.fill(self.depth, |slot| match FROM.plus(slot).read(local)? {
            0 => Ok(None),
            from => Ok(Some(Raw {
                from,
                to: TO.plus(slot).read(local)?,
                info: INFO.plus(slot).read(local)?,
            })),
        })
    }

    fn write(&self, local: &Local, stack: &Stack) -> Result<(), Fault> {
        DEPTH.write(local, self.depth.into())?;
        for (slot, raw) in (0..self.depth).zip(stack.records()) {
            FROM.plus(slot).write(local, raw.from)?;
            TO.plus(slot).write(local, raw.to)?;
            INFO.plus(slot).write(local, raw.info)?;
        }
        Ok(())
    }

    /// perf sets the largest depth at boot and assumes that it stays.
    fn release(&self, local: &Local) -> Result<(), Fault> {
        if self.depth != self.largest_depth {
            DEPTH.write(local, self.largest_depth.into())?;
        }
        Ok(())
    }

    fn decode(&self, raw: &Raw) -> Option<uapi::lbr_record> {
        let info = Info::from_raw(raw.info);
        let has_cycles = self.fields.cycles() && info.has_cycles();
        let has_type = self.fields.branch_type();
        Some(uapi::lbr_record {
            from: raw.from,
            to: raw.to,
            flags: flag_if(self.fields.prediction(), prediction(info.mispredicted()))
                | flag_if(has_cycles, uapi::LBR_HAS_CYCLES)
                | flag_if(has_type, uapi::LBR_HAS_TYPE),
            cycles: if has_cycles { info.cycles() } else { 0 },
            type_: match info.branch_type().get() as u16 {
                _ if !has_type => 0,
                known if u32::from(known) <= uapi::BRANCH_RETURN => known,
                _ => uapi::BRANCH_OTHER as u16,
            },
        })
    }
}
