// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the packets of one segment say about the flow.

use super::clock::{Clock, Timing};
use super::packet::{NoPacket, Packet, Parser};

/// A packet that bears on the flow, or a group of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    /// Outcomes of conditional branches and compressed returns, the oldest highest.
    Branches {
        bits: u64,
        count: u8,
    },
    Target(u64),
    Enable(u64),
    Disable(Option<u64>),
    /// The flow was diverted before the instruction `at`, out of the trace if `to` is `None`.
    Async {
        at: u64,
        to: Option<u64>,
    },
    Ptwrite(u64),
    /// Packets were dropped. Tracing resumes at this address, or is off.
    Overflow(Option<u64>),
    /// A PSB, with the next instruction if tracing is on.
    Sync(Option<u64>),
    End,
    Invalid,
}

#[derive(Clone)]
pub(super) struct Signals {
    parser: Parser,
    pub position: usize,
    pub clock: Clock,
    /// The operand size of the code at the last address.
    pub bits: u8,
}

impl Signals {
    pub fn new(timing: Timing) -> Self {
        Self {
            parser: Parser::default(),
            position: 0,
            clock: Clock::new(timing),
            bits: 64,
        }
    }

    /// The next packet that is not about time or mode.
    #[inline(always)]
    fn packet(&mut self, bytes: &[u8]) -> Result<Packet, NoPacket> {
        loop {
            let (packet, size) = self.parser.parse(&bytes[self.position..])?;
            self.position += size;
            match packet {
                Packet::Pad | Packet::Pip { .. } | Packet::Vmcs(_) | Packet::TraceStop => {}
                Packet::Cyc(_)
                | Packet::Mtc(_)
                | Packet::Tsc(_)
                | Packet::Tma { .. }
                | Packet::Cbr(_) => {
                    self.clock.update(packet);
                }
                Packet::ModeExec(bits) => self.bits = bits,
                _ => return Ok(packet),
            }
        }
    }

    /// Consumes the next packet if `accept` makes something of it.
    fn packet_if<T>(&mut self, bytes: &[u8], accept: fn(Packet) -> Option<T>) -> Option<T> {
        let before = self.clone();
        let accepted = self.packet(bytes).ok().and_then(accept);
        if accepted.is_none() {
            *self = before;
        }
        accepted
    }

    fn fup(&mut self, bytes: &[u8]) -> Option<u64> {
        self.packet_if(bytes, |packet| match packet {
            Packet::Fup(ip) => ip,
            _ => None,
        })
    }

    #[inline(always)]
    pub fn next(&mut self, bytes: &[u8]) -> Signal {
        loop {
            let signal = match self.packet(bytes) {
                Ok(Packet::Tnt {
                    bits,
                    count: count @ 1..,
                }) => return Signal::Branches { bits, count },
                Ok(Packet::Tip(Some(ip))) => return Signal::Target(ip),
                Ok(packet) => self.rare(packet, bytes),
                Err(NoPacket::End) => return Signal::End,
                Err(NoPacket::Invalid) => return Signal::Invalid,
            };
            if let Some(signal) = signal {
                return signal;
            }
        }
    }

    #[inline(never)]
    fn rare(&mut self, packet: Packet, bytes: &[u8]) -> Option<Signal> {
        match packet {
            Packet::TipPge(Some(ip)) => Some(Signal::Enable(ip)),
            Packet::TipPgd(ip) => Some(Signal::Disable(ip)),
            Packet::Fup(Some(at)) => self
                .packet_if(bytes, |packet| match packet {
                    Packet::Tip(to @ Some(_)) => Some(to),
                    Packet::TipPgd(_) => Some(None),
                    _ => None,
                })
                .map(|to| Signal::Async { at, to }),
            Packet::Ptw { payload, has_fup } => {
                if has_fup {
                    self.fup(bytes);
                }
                Some(Signal::Ptwrite(payload))
            }
            Packet::Ovf => Some(Signal::Overflow(self.fup(bytes))),
            Packet::Psb => Some(self.header(bytes)),
            // An interrupt's FUP is followed by its TIP. All these others only mark a place.
            Packet::Other {
                name: "CFE",
                payload,
                ..
            } if payload & 0x1f != 2 => None,
            Packet::Other { has_fup: true, .. } | Packet::ModeTsx { abort: false, .. } => {
                self.fup(bytes);
                None
            }
            Packet::Tip(None) | Packet::TipPge(None) | Packet::PsbEnd => Some(Signal::Invalid),
            _ => None,
        }
    }

    /// Takes the commonest packet, a short TNT, if it comes next.
    #[inline(always)]
    pub fn short_branches(&mut self, bytes: &[u8]) -> Option<(u64, u8)> {
        let outcomes = self.parser.short_tnt(*bytes.get(self.position)?)?;
        self.position += 1;
        Some(outcomes)
    }

    /// Reads the status packets that follow a PSB.
    fn header(&mut self, bytes: &[u8]) -> Signal {
        let mut next = None;
        loop {
            match self.packet(bytes) {
                Ok(Packet::Fup(ip)) => next = ip,
                Ok(Packet::ModeTsx { .. } | Packet::Other { .. }) => {}
                Ok(Packet::PsbEnd) => return Signal::Sync(next),
                Ok(Packet::Ovf) => return Signal::Overflow(self.fup(bytes)),
                Err(NoPacket::End) => return Signal::End,
                _ => return Signal::Invalid,
            }
        }
    }

    /// Whether tracing is switched on next. Many processors then put a FUP into the PSB before,
    /// as if it were on already (erratum BDM70).
    pub fn enable_follows(&self, bytes: &[u8]) -> bool {
        matches!(self.clone().packet(bytes), Ok(Packet::TipPge(_)))
    }
}
