// SPDX-License-Identifier: GPL-2.0-or-later
//! Where trace bytes go: the regions of a table of physical addresses (ToPA), or a single range.

use super::registers::{ERROR, Registers, STOPPED, TOPA};
use crate::control::Panel;
use crate::machine::{Machine, PHYSICAL_BITS};

const END: u64 = 1 << 0;
const INT: u64 = 1 << 2;
const STOP: u64 = 1 << 4;
const SIZE_SHIFT: u32 = 6;
const ADDRESS: u64 = (1 << PHYSICAL_BITS) - 0x1000;
const INDEX_SHIFT: u32 = 7;
const FIRST_ENTRY: u32 = 0x7f;

/// A processor with single-entry tables interrupts this many bytes before its region is full.
const SINGLE_ENTRY_WARNING: u64 = 512;

/// The region being filled. The position in it lives in the registers.
#[derive(Default)]
pub struct Output {
    address: u64,
    size: u64,
    stops: bool,
    /// The offset at which this region asks for an interrupt.
    interrupt_at: Option<u64>,
    /// The bytes until an interrupt that has been asked for arrives.
    late: Option<u64>,
}

impl Output {
    /// Finds the region that the registers name, or sets Error.
    pub fn open(&mut self, registers: &mut Registers, machine: &mut impl Machine) {
        let found = if registers.ctl.has(TOPA) {
            self.open_entry(registers, machine)
        } else {
            self.open_range(registers)
        };
        if found.is_none()
            || self.address & (self.size - 1) != 0
            || self.size <= registers.offset.into()
        {
            registers.status |= ERROR;
        }
    }

    fn open_range(&mut self, registers: &Registers) -> Option<()> {
        let size = u64::from(registers.mask) + 1;
        *self = Self {
            address: registers.base,
            size,
            ..Self::default()
        };
        size.is_power_of_two().then_some(())
    }

    fn open_entry(&mut self, registers: &mut Registers, machine: &mut impl Machine) -> Option<()> {
        let many = registers.features.many_entries();
        loop {
            let index = u64::from(registers.mask >> INDEX_SHIFT);
            let entry = machine.load(registers.base + 8 * index)?;
            let reserved = entry & !(END | INT | STOP | 15 << SIZE_SHIFT | ADDRESS);
            if registers.base & !ADDRESS != 0 || reserved != 0 {
                return None;
            }
            if entry & END == 0 {
                self.address = entry & ADDRESS;
                self.size = 0x1000 << (entry >> SIZE_SHIFT & 15);
                self.stops = entry & STOP != 0;
                let early = if many { 0 } else { SINGLE_ENTRY_WARNING };
                self.interrupt_at = (entry & INT != 0).then_some(self.size - early);
                return (many || index == 0).then_some(());
            }
            if index == 0 || entry & (INT | STOP) != 0 || !many && entry & ADDRESS != registers.base
            {
                return None;
            }
            (registers.base, registers.mask) = (entry & ADDRESS, FIRST_ENTRY);
        }
    }

    /// The bytes that can be written before anything else happens.
    pub fn room(&self, registers: &Registers) -> u64 {
        let offset = u64::from(registers.offset);
        let boundary = self
            .interrupt_at
            .filter(|&at| at > offset)
            .unwrap_or(self.size);
        boundary
            .saturating_sub(offset)
            .min(self.late.unwrap_or(u64::MAX))
    }

    /// Takes the interrupt that is on its way, if any.
    pub fn take_late_interrupt(&mut self) -> bool {
        self.late.take().is_some()
    }

    /// Writes as much of `bytes` as the regions take, and tells whether an interrupt arrived.
    pub fn write(
        &mut self,
        mut bytes: &[u8],
        lateness: u64,
        registers: &mut Registers,
        machine: &mut impl Machine,
        panel: &Panel,
    ) -> bool {
        let mut interrupt = false;
        while !bytes.is_empty() && registers.triggered() {
            let length = self.room(registers).min(bytes.len() as u64);
            let part;
            (part, bytes) = bytes.split_at(length as usize);
            let address = self.address + u64::from(registers.offset);
            if !machine.store(address, part) {
                registers.status |= ERROR;
                break;
            }
            panel.trace_bytes.add(length);
            panel.last_address.set(address + length - 1);
            let offset = u64::from(registers.offset) + length;
            registers.offset = offset as u32;

            self.late = self.late.map(|late| late - length);
            if self.interrupt_at == Some(offset) {
                self.late.get_or_insert(lateness);
            }
            interrupt |= self.late.take_if(|late| *late == 0).is_some();
            if offset == self.size {
                self.next_region(registers, machine);
            }
        }
        interrupt
    }

    fn next_region(&mut self, registers: &mut Registers, machine: &mut impl Machine) {
        if self.stops {
            registers.status |= STOPPED;
            return;
        }
        registers.offset = 0;
        if registers.ctl.has(TOPA) {
            registers.mask = registers.mask.wrapping_add(1 << INDEX_SHIFT);
            self.open(registers, machine);
        }
    }
}
