// SPDX-License-Identifier: GPL-2.0-or-later
//! What the model needs from the computer around it, and rules that all its registers share.

/// The width of a physical address on QEMU's software CPU.
pub const PHYSICAL_BITS: u32 = 40;

/// The surroundings of one CPU.
pub trait Machine {
    /// Reads eight bytes of physical memory, if there is any at `address`.
    fn load(&mut self, address: u64) -> Option<u64>;
    /// Writes physical memory, and tells whether there was any.
    fn store(&mut self, address: u64, bytes: &[u8]) -> bool;
    /// The guest's time-stamp counter.
    fn tsc(&mut self) -> u64;
}

/// A register access that raises a general-protection fault.
#[derive(Debug, PartialEq, Eq)]
pub struct Fault;

/// Faults unless `legal`.
pub fn require(legal: bool) -> Result<(), Fault> {
    if legal { Ok(()) } else { Err(Fault) }
}

/// Copies bit 47 into all higher bits.
pub fn canonical(address: u64) -> u64 {
    ((address << 16) as i64 >> 16) as u64
}

/// Whether bit `n` of `value` is set.
pub fn bit(value: impl Into<u64>, n: u32) -> bool {
    value.into() >> n & 1 != 0
}
