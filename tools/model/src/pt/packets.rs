// SPDX-License-Identifier: GPL-2.0-or-later
//! The encoding of packets.

use fastrand::Rng;

use super::style::Style;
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
const EMPTY_TNT: u64 = 1;
const FULL_SHORT_TNT: u64 = EMPTY_TNT << 6;
const FULL_LONG_TNT: u64 = EMPTY_TNT << 47;
const PAD: u8 = 0;

/// Packets that have not reached memory yet.
pub struct Packets {
    pub bytes: Vec<u8>,
    tnt: u64,
    /// The least value of `tnt` that is sent without waiting for more.
    full_tnt: u64,
    /// The targets of the TIPs that follow `tnt`, although some of its branches came later.
    deferred: Vec<u64>,
    /// What the next address is compressed against.
    last_ip: Option<u64>,
    random: Rng,
    style: Style,
    is_plain: bool,
    /// The packets until the next PADs.
    unpadded: u32,
}

impl Packets {
    pub fn new(random: Rng, is_plain: bool) -> Self {
        Self {
            bytes: Vec::new(),
            tnt: EMPTY_TNT,
            full_tnt: FULL_SHORT_TNT,
            deferred: Vec::new(),
            last_ip: None,
            random,
            style: Style::default(),
            is_plain,
            unpadded: 0,
        }
    }

    /// Chooses anew how packets are written.
    pub fn restyle(&mut self) {
        self.style = Style::choose(&mut self.random);
        if self.is_plain {
            (self.style.long_tnts, self.style.deferred_tips) = (false, 0);
        }
        self.unpadded = self.random.u32(..=self.style.unpadded);
        self.full_tnt = if self.style.long_tnts {
            FULL_LONG_TNT
        } else {
            FULL_SHORT_TNT
        };
    }

    /// Begins a packet with these bytes.
    #[inline(always)]
    pub fn put(&mut self, header: &[u8]) {
        match self.unpadded.checked_sub(1) {
            Some(left) => self.unpadded = left,
            None => self.pad(),
        }
        self.bytes.extend_from_slice(header);
    }

    #[cold]
    fn pad(&mut self) {
        let length = self.bytes.len() + self.random.usize(1..=10);
        self.bytes.resize(length, PAD);
        self.unpadded = self.random.u32(..=self.style.unpadded);
        // Compression is optional too.
        if self.random.u8(..4) == 0 {
            self.last_ip = None;
        }
    }

    /// Ends a trace, perhaps with PADs.
    pub fn finish(&mut self) {
        if self.random.bool() {
            self.pad();
        }
    }

    /// Appends the low `length` bytes of `value`.
    fn put_low(&mut self, value: u64, length: usize) {
        // A copy of fixed size is much quicker.
        let end = self.bytes.len() + length;
        self.bytes.extend_from_slice(&value.to_le_bytes());
        self.bytes.truncate(end);
    }

    /// Notes whether a branch was taken, and tells whether that filled the TNT.
    #[inline(always)]
    pub fn note(&mut self, taken: bool) -> bool {
        self.tnt = self.tnt << 1 | u64::from(taken);
        self.tnt >= self.full_tnt
    }

    /// Whether the unfinished TNT holds more than a short one can, or TIPs wait behind it.
    pub fn holds_much(&self) -> bool {
        self.tnt >= FULL_SHORT_TNT << 1 || !self.deferred.is_empty()
    }

    /// Whether a TIP can wait behind the unfinished TNT.
    pub fn can_defer(&self) -> bool {
        self.tnt != EMPTY_TNT && self.deferred.len() < self.style.deferred_tips
    }

    pub fn defer_tip(&mut self, ip: u64) {
        self.deferred.push(ip);
    }

    /// Sends the TNT, and the TIPs that wait behind it.
    pub fn flush_tnt(&mut self) {
        match std::mem::replace(&mut self.tnt, EMPTY_TNT) {
            EMPTY_TNT => return,
            tnt if tnt < FULL_SHORT_TNT << 1 => self.put(&[(tnt as u8) << 1]),
            tnt => {
                self.put(&[0x02, 0xa3]);
                self.put_low(tnt, 6);
            }
        }
        for index in 0..self.deferred.len() {
            self.ip(IpPacket::Tip, self.deferred[index]);
        }
        self.deferred.clear();
    }

    /// Drops the unfinished TNT and its TIPs, and makes the next address a whole one.
    pub fn forget(&mut self) {
        (self.tnt, self.last_ip) = (EMPTY_TNT, None);
        self.deferred.clear();
    }

    pub fn ip(&mut self, packet: IpPacket, ip: u64) {
        let (code, length) = match self.last_ip.map(|last| last ^ ip) {
            Some(..=0xffff) => (1, 2),
            Some(..=0xffff_ffff) => (2, 4),
            Some(..=0xffff_ffff_ffff) if self.style.keeps_top => (4, 6),
            _ if ip == canonical(ip) => (3, 6),
            _ => (6, 8),
        };
        self.put(&[code << 5 | packet as u8]);
        self.put_low(ip, length);
        self.last_ip = Some(ip);
    }

    /// A TIP.PGD that does not say where execution went.
    pub fn disable_without_ip(&mut self) {
        self.put(&[IpPacket::Disable as u8]);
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
        self.put(&[0x19]);
        self.put_low(tsc, 7);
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
        self.put(&[(cycles as u8) << 3 | u8::from(rest != 0) << 2 | 3]);
        while rest != 0 {
            self.bytes
                .push((rest as u8) << 1 | u8::from(rest >> 7 != 0));
            rest >>= 7;
        }
    }
}
