// SPDX-License-Identifier: GPL-2.0

//! The PT registers as their last user left them.
//!
//! perf remembers what it wrote and skips a write of the same value, so a register that is not
//! put back would send its next trace through our freed tables.

use super::regs;
use crate::{
    common::{
        refusal::ensure,
        Outcome, //
    },
    sys::{
        cpu::Local,
        msr::{
            insist,
            Fault,
            Msr, //
        },
        uapi, //
    }, //
};

const MAX_REGISTERS: usize = 5 + 2 * uapi::PT_MAX_RANGES as usize;

pub(super) struct Saved([u64; MAX_REGISTERS]);

/// The registers that the CPU has, `CTL` first.
fn registers(cpu: &uapi::cpu_info) -> impl Iterator<Item = Msr> {
    let has_cr3 = cpu.pt_capabilities & uapi::PT_CAP_CR3_FILTER != 0;
    let ranges = (0..cpu.pt_ranges.saturating_mul(2)).map(|index| regs::ADDR0_A.plus(index));
    [
        regs::CTL,
        regs::STATUS,
        regs::OUTPUT_BASE,
        regs::OUTPUT_MASK_PTRS,
    ]
    .into_iter()
    .chain(has_cr3.then_some(regs::CR3_MATCH))
    .chain(ranges)
}

impl Saved {
    /// Reads the registers, unless someone is tracing with them.
    pub(super) fn read(local: &Local, cpu: &uapi::cpu_info) -> Outcome<Self> {
        let mut values = [0; MAX_REGISTERS];
        for (value, register) in values.iter_mut().zip(registers(cpu)) {
            *value = register.read(local)?;
        }
        let [ctl, ..] = values;
        ensure!(!regs::Ctl::from_raw(ctl).trace_en(), uapi::REASON_FOREIGN);
        Ok(Self(values))
    }

    /// Writes them back. The first write also ends any trace.
    pub(super) fn restore(&self, local: &Local, cpu: &uapi::cpu_info) -> Result<(), Fault> {
        registers(cpu)
            .zip(self.0)
            .try_for_each(|(register, value)| insist(|| register.write(local, value)))
    }
}
