// SPDX-License-Identifier: GPL-2.0-or-later
//! The encoding of packets.

use crate::machine::canonical;

/// The headers of the packets that carry an instruction pointer.
#[derive(Clone, Copy)]
pub enum IpPacket {
    Tip = 0x0d,
    Enable = 0x11,
    Disable = 0x01,
    Fup = 0x1d,
}

pub const PSB_END: [u8; 2] = [0x02, 0x23];
pub const TRACE_STOP: [u8; 2] = [0x02, 0x83];

/// A TNT with no branches yet: just the bit that marks their start.
const EMPTY_TNT: u8 = 1;

/// Packets that have not reached memory yet.
pub struct Packets {
    pub bytes: Vec<u8>,
    tnt: u8,
    /// What the next address is compressed against.
    last_ip: Option<u64>,
}

impl Packets {
    pub fn new() -> Self {
        Self {
            bytes: Vec::new(),
            tnt: EMPTY_TNT,
            last_ip: None,
        }
    }

    pub fn put(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Appends the low `length` bytes of `value`.
    fn put_low(&mut self, value: u64, length: usize) {
        // A copy of fixed size is much quicker.
        let end = self.bytes.len() + length;
        self.put(&value.to_le_bytes());
        self.bytes.truncate(end);
    }

    /// Notes whether a branch was taken, and tells whether that filled the TNT.
    #[inline(always)]
    pub fn note(&mut self, taken: bool) -> bool {
        self.tnt = self.tnt << 1 | u8::from(taken);
        self.tnt >= EMPTY_TNT << 6
    }

    pub fn flush_tnt(&mut self) {
        if self.tnt != EMPTY_TNT {
            self.bytes.push(self.tnt << 1);
            self.tnt = EMPTY_TNT;
        }
    }

    /// Drops the unfinished TNT, and makes the next address a whole one.
    pub fn forget(&mut self) {
        (self.tnt, self.last_ip) = (EMPTY_TNT, None);
    }

    pub fn ip(&mut self, packet: IpPacket, ip: u64) {
        let (code, length) = match self.last_ip.replace(ip).map(|last| last ^ ip) {
            Some(..=0xffff) => (1, 2),
            Some(..=0xffff_ffff) => (2, 4),
            _ if ip == canonical(ip) => (3, 6),
            _ => (6, 8),
        };
        self.bytes.push(code << 5 | packet as u8);
        self.put_low(ip, length);
    }

    /// A TIP.PGD that does not say where execution went.
    pub fn disable_without_ip(&mut self) {
        self.bytes.push(IpPacket::Disable as u8);
    }

    pub fn psb(&mut self) {
        self.put([[0x02, 0x82]; 8].as_flattened());
        // perf expands the FUP that follows from the address before the PSB, so it must be whole.
        self.last_ip = None;
    }

    pub fn overflow(&mut self) {
        self.put(&[0x02, 0xf3]);
    }

    pub fn mode(&mut self, wide: bool) {
        self.put(&[0x99, if wide { 1 } else { 2 }]);
    }

    pub fn pip(&mut self, cr3: u64) {
        self.put(&[0x02, 0x43]);
        self.put_low(cr3 >> 5 << 1, 6);
    }

    pub fn ptw(&mut self, value: u64, size: usize, fup_follows: bool) {
        self.put(&[
            0x02,
            0x12 | u8::from(size == 8) << 5 | u8::from(fup_follows) << 7,
        ]);
        self.put_low(value, size);
    }

    pub fn tsc(&mut self, tsc: u64) {
        self.put_low(tsc << 8 | 0x19, 8);
    }

    pub fn tma(&mut self, crystal: u64, fast_counter: u64) {
        self.put(&[0x02, 0x73]);
        self.put_low(crystal & 0xffff | fast_counter << 24, 5);
    }

    pub fn mtc(&mut self, count: u64) {
        self.put(&[0x59, count as u8]);
    }

    pub fn cbr(&mut self, ratio: u8) {
        self.put(&[0x02, 0x03, ratio, 0]);
    }

    pub fn cyc(&mut self, cycles: u64) {
        let mut rest = cycles >> 5;
        self.bytes
            .push((cycles as u8) << 3 | u8::from(rest != 0) << 2 | 3);
        while rest != 0 {
            self.bytes
                .push((rest as u8) << 1 | u8::from(rest >> 7 != 0));
            rest >>= 7;
        }
    }
}
