// SPDX-License-Identifier: MIT OR Apache-2.0

//! Time, from timing packets.
//!
//! A TSC packet gives the time. A TMA packet ties it to the crystal clock, some bits of which MTC
//! packets repeat. CYC packets count core cycles since whichever of these came last.
//!
//! In a virtual machine, TSC packets carry the guest's offset and are ignored. The crystal and the
//! core's cycles are the host's there too.

use super::packet::Packet;

/// How the clocks of the recording machine relate.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// Nanoseconds are `zero + (tsc * mult >> shift)`. Without it a trace has no time.
    pub to_time: Option<(u64, u64, u64)>,
    /// A TSC value from about the time of the trace, since packets lack the top byte.
    pub reference: u64,
    pub has_mtc: bool,
    /// The lowest bit of the crystal clock that an MTC packet holds.
    pub mtc_shift: u8,
    pub tsc_per_crystal: (u64, u64),
    pub nominal_ratio: u64,
}

impl Timing {
    /// The nanoseconds between two MTC packets, or zero if unknown.
    pub fn mtc_period(&self) -> u64 {
        let ((numerator, denominator), (_, mult, shift)) =
            (self.tsc_per_crystal, self.to_time.unwrap_or_default());
        let ticks = (numerator << (self.mtc_shift & 15)).checked_div(denominator);
        ticks.unwrap_or(0).saturating_mul(mult) >> (shift & 63)
    }

    /// Nanoseconds, or zero if unknown.
    #[inline]
    pub fn time(&self, tsc: u64) -> u64 {
        let Some((zero, mult, shift)) = self.to_time.filter(|_| tsc != 0) else {
            return 0;
        };
        let distance = (tsc.wrapping_sub(self.reference) << 8) as i64 >> 8;
        let tsc = self
            .reference
            .checked_add_signed(distance)
            .filter(|_| self.reference != 0)
            .unwrap_or(tsc);
        zero.wrapping_add(((u128::from(tsc) * u128::from(mult)) >> (shift & 63)) as u64)
    }
}

/// The crystal clock since the last TMA packet.
#[derive(Clone, Copy)]
struct Crystal {
    /// The TSC at the tick that the TMA packet names.
    tsc: u64,
    start: u64,
    now: u64,
    /// The bits of `now` that agree with the processor's.
    known: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    timing: Timing,
    /// The TSC at the last TSC or MTC packet.
    anchor: u64,
    crystal: Option<Crystal>,
    cycles: u64,
    /// TSC ticks per core cycle, times 2^16.
    cycle_length: u64,
    /// Whether the time may have moved since this was last cleared.
    pub moved: bool,
    pub in_guest: bool,
    ignored_tsc: bool,
}

impl Clock {
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            anchor: 0,
            crystal: None,
            cycles: 0,
            cycle_length: 0,
            moved: false,
            in_guest: false,
            ignored_tsc: false,
        }
    }

    /// Whether the trace has time, but so far only a guest's.
    pub fn is_adrift(&self) -> bool {
        self.ignored_tsc && self.anchor == 0 && self.timing.to_time.is_some()
    }

    #[inline]
    fn tsc(&self) -> u64 {
        self.anchor
            .wrapping_add(self.cycles.wrapping_mul(self.cycle_length) >> 16)
    }

    pub fn time(&self) -> u64 {
        if self.anchor == 0 {
            0
        } else {
            self.timing.time(self.tsc())
        }
    }

    #[inline]
    fn set(&mut self, tsc: u64) {
        (self.anchor, self.cycles, self.moved) = (tsc, 0, true);
    }

    #[inline]
    pub fn update(&mut self, packet: Packet) {
        match packet {
            Packet::Cyc(cycles) => {
                (self.cycles, self.moved) = (self.cycles.wrapping_add(cycles), true)
            }
            Packet::Mtc(bits) => self.mtc(bits),
            Packet::Pip { guest, .. } => self.in_guest = guest,
            Packet::Tsc(_) | Packet::Tma { .. } if self.in_guest => self.ignored_tsc = true,
            Packet::Tsc(tsc) => {
                self.set(tsc);
                self.crystal = None;
            }
            Packet::Tma { crystal, fast } => {
                let (tsc, start) = (self.anchor.wrapping_sub(fast.into()), crystal.into());
                self.crystal = Some(Crystal {
                    tsc,
                    start,
                    now: start,
                    known: 0xffff,
                });
            }
            Packet::Cbr(ratio) => {
                if self.anchor != 0 {
                    self.set(self.tsc());
                }
                self.cycle_length = (self.timing.nominal_ratio << 16)
                    .checked_div(ratio.into())
                    .unwrap_or(0);
            }
            _ => {}
        }
    }

    fn mtc(&mut self, bits: u8) {
        let (Some(crystal), (numerator, denominator @ 1..)) =
            (&mut self.crystal, self.timing.tsc_per_crystal)
        else {
            return;
        };
        let shift = self.timing.mtc_shift & 15;
        let (before, bits) = (crystal.now >> shift, u64::from(bits));
        let periods = bits.wrapping_sub(before) & 0xff & crystal.known >> shift;
        // With a long period, the packet reaches above the 16 bits of the TMA packet.
        let correction = (bits.wrapping_sub(before + periods) & 0xff) << shift;
        crystal.start += correction;
        crystal.now = ((before + periods) << shift) + correction;
        crystal.known = u64::MAX;
        let ticks = crystal
            .now
            .saturating_sub(crystal.start)
            .wrapping_mul(numerator)
            / denominator;
        let tsc = crystal.tsc.wrapping_add(ticks);
        self.set(tsc);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mtc_packets_give_the_time_of_their_crystal_tick() {
        let mut random = fastrand::Rng::with_seed(7);
        for mtc_shift in 0..16 {
            let timing = Timing {
                to_time: Some((0, 1, 0)),
                mtc_shift,
                tsc_per_crystal: (100, 1),
                ..Timing::default()
            };
            let mut clock = Clock::new(timing);
            let start = random.u64(1 << 20..1 << 40);
            clock.update(Packet::Tsc(start * 100 + 42));
            clock.update(Packet::Tma {
                crystal: start as u16,
                fast: 42,
            });
            let mut period = (start >> mtc_shift) + 1;
            for _ in 0..500 {
                clock.update(Packet::Mtc(period as u8));
                assert_eq!(
                    clock.time(),
                    (period << mtc_shift) * 100,
                    "shift {mtc_shift}"
                );
                period += random.u64(1..256);
            }
        }
    }

    #[test]
    fn cycles_are_scaled_by_the_core_frequency() {
        let mut clock = Clock::new(Timing {
            to_time: Some((5, 1, 1)),
            nominal_ratio: 20,
            ..Timing::default()
        });
        for packet in [
            Packet::Tsc(1000),
            Packet::Cbr(40),
            Packet::Cyc(400),
            Packet::Cbr(10),
            Packet::Cyc(100),
        ] {
            clock.update(packet);
        }
        assert_eq!(clock.time(), 5 + (1000 + 200 + 200) / 2);
    }
}
