// SPDX-License-Identifier: GPL-2.0-or-later
//! The current CPU's local APIC, which QEMU emulates but never tells of a performance interrupt.

use super::guest::Guest;
use crate::machine::Machine;

/// The performance entry of the local vector table, as an x2APIC register.
pub const PERFORMANCE_ENTRY_MSR: u32 = 0x834;

const BASE: u64 = 0xfee0_0000;
const IN_SERVICE: u64 = BASE + 0x100;
const TIMER_ENTRY: u64 = BASE + 0x320;
const PERFORMANCE_ENTRY: u64 = BASE + 0x340;
const MASKED: u32 = 1 << 16;
const VECTOR_AND_MODE: u32 = 0x7ff;

pub struct Apic {
    id: u64,
    /// The performance entry in x2APIC mode, where it cannot be read through memory.
    pub entry: u32,
}

/// `None` in x2APIC mode.
fn read(guest: &mut Guest, address: u64) -> Option<u32> {
    guest
        .physical(address, 4)
        .map(|value| value as u32)
        .filter(|&value| value != u32::MAX)
}

impl Apic {
    /// With one socket, QEMU numbers the APICs like the CPUs.
    pub fn new(cpu: usize) -> Self {
        Self {
            id: cpu as u64,
            entry: MASKED,
        }
    }

    /// Delivers a performance interrupt unless it is masked. Intel's APIC then masks it.
    pub fn interrupt(&mut self, guest: &mut Guest, masks: bool) {
        let entry = read(guest, PERFORMANCE_ENTRY).unwrap_or(self.entry);
        if entry & MASKED != 0 {
            return;
        }
        if masks {
            self.entry = entry | MASKED;
            guest.store(PERFORMANCE_ENTRY, &self.entry.to_le_bytes());
        }
        // A message-signalled interrupt to ourselves.
        guest.store(
            BASE | self.id << 12,
            &(entry & VECTOR_AND_MODE).to_le_bytes(),
        );
    }

    pub fn timer_vector(guest: &mut Guest) -> Option<usize> {
        read(guest, TIMER_ENTRY).map(|entry| entry as usize & 0xff)
    }

    /// The vector of the interrupt that was accepted last.
    pub fn in_service(guest: &mut Guest) -> Option<usize> {
        (0..8).rev().find_map(|word| {
            let highest = read(guest, IN_SERVICE + 16 * word)?.checked_ilog2()?;
            Some(32 * word as usize + highest as usize)
        })
    }
}
