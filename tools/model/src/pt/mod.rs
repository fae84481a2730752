// SPDX-License-Identifier: GPL-2.0-or-later
//! Intel Processor Trace: starting and stopping, and what falls due as the trace grows.

mod backlog;
mod branches;
mod output;
mod packets;
mod registers;
mod returns;
mod style;
mod timing;

use fastrand::Rng;

use backlog::Backlog;
use output::Output;
use packets::{IpPacket, PSB_END, Packets};
use registers::*;
pub use registers::{REGISTERS, is_register};
use returns::Returns;
use timing::Timing;

use crate::block::Mode;
use crate::control::{Control, Panel};
use crate::machine::{Fault, Machine};
use crate::profile::PtFeatures;

/// The bytes that may wait inside the processor while it traces.
const INTERNAL_BUFFER: u64 = 512;
/// The fewest instructions between two calls of `look`.
const SHORTEST_LOOK: u64 = 400;
/// How many bytes early a PSB may come.
const PSB_SLACK: u64 = 256;

/// The state that the ring and CR3 filters look at.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub mode: Mode,
    pub cr3: u64,
}

pub struct Pt<M> {
    machine: M,
    control: &'static Control,
    panel: &'static Panel,
    registers: Registers,
    output: Output,
    packets: Packets,
    timing: Timing,
    returns: Returns,
    context: Context,
    /// ContextEn.
    in_context: bool,
    /// FilterEn.
    in_filter: bool,
    /// PacketEn: branches are being traced.
    live: bool,
    /// Live, and no near branch can change that.
    unfiltered: bool,
    /// The width of code that the decoder was last told.
    announced_wide: Option<bool>,
    /// The branches that an overflow is still to drop.
    to_drop: u32,
    /// The number of waiting bytes at which something other than a packet is due.
    attention_at: usize,
    interrupt: bool,
    full_tnts: u8,
    random: Rng,
    /// Whether the core has erratum BDM70.
    stray_fups: bool,
    /// Only if dense code overflows.
    backlog: Option<Backlog>,
    /// The count of instructions at which `look` is due.
    look_at: u64,
}

impl<M: Machine> Pt<M> {
    pub fn new(
        features: PtFeatures,
        stray_fups: bool,
        machine: M,
        control: &'static Control,
        cpu: usize,
    ) -> Self {
        let mut random = control.random(cpu);
        let pt = Self {
            machine,
            control,
            panel: &control.panels[cpu],
            registers: Registers::new(features),
            output: Output::default(),
            packets: Packets::new(random.fork(), control.options.plain),
            timing: Timing::default(),
            returns: Returns::new(),
            context: Context::default(),
            in_context: false,
            in_filter: false,
            live: false,
            unfiltered: false,
            announced_wide: None,
            to_drop: 0,
            attention_at: 0,
            interrupt: false,
            full_tnts: 0,
            stray_fups,
            backlog: control
                .options
                .overflows
                .then(|| Backlog::new(random.fork())),
            look_at: 0,
            random,
        };
        pt.publish();
        pt
    }

    /// TraceEn.
    pub fn enabled(&self) -> bool {
        self.registers.ctl.has(TRACE_EN)
    }

    /// TriggerEn.
    pub fn triggered(&self) -> bool {
        self.registers.triggered()
    }

    pub fn unfiltered(&self) -> bool {
        self.unfiltered
    }

    /// Whether anything can be traced before the ring changes.
    pub fn watches_this_ring(&self) -> bool {
        let may_load_cr3 = !self.context.mode.user && self.registers.ctl.has(OS);
        self.triggered() && (self.in_context || may_load_cr3)
    }

    /// Whether the ToPA interrupt has arrived and not been taken.
    pub fn interrupting(&self) -> bool {
        self.interrupt
    }

    pub fn take_interrupt(&mut self) -> bool {
        std::mem::take(&mut self.interrupt)
    }

    /// While tracing, the output registers lag by what has not reached memory.
    pub fn read(&self, msr: u32) -> Result<u64, Fault> {
        let mut value = self.registers.read(msr)?;
        if msr == STATUS && self.enabled() {
            let filter = self.in_filter && self.registers.features.ranges() > 0;
            value |= u64::from(filter)
                | u64::from(self.in_context) << 1
                | u64::from(self.triggered()) << 2;
        }
        Ok(value)
    }

    /// Carries out the WRMSR that lies from `ip` up to `next`.
    pub fn write(
        &mut self,
        msr: u32,
        value: u64,
        [ip, next]: [u64; 2],
        context: impl FnOnce() -> Context,
    ) -> Result<(), Fault> {
        if msr == CTL {
            let (was_enabled, ctl) = (self.enabled(), self.registers.check_ctl(value)?);
            if was_enabled && !ctl.has(TRACE_EN) {
                self.stop(ip);
            }
            self.registers.ctl = ctl;
            if self.enabled() && !was_enabled {
                self.start([ip, next], context());
            }
            self.update_live();
        } else {
            self.registers.write(msr, value)?;
        }
        self.publish();
        Ok(())
    }

    fn publish(&self) {
        for (gauge, msr) in self.panel.pt_registers.iter().zip(REGISTERS) {
            gauge.set(self.read(msr).unwrap_or(0));
        }
    }

    fn start(&mut self, [ip, next]: [u64; 2], context: Context) {
        self.set_context(context);
        self.set_ip(next);
        if self.triggered() {
            self.output.open(&mut self.registers, &mut self.machine);
        }
        if !self.triggered() {
            return;
        }
        self.packets.forget();
        self.packets.restyle();
        self.returns.clear();
        self.announced_wide = None;
        self.update_live();
        self.timing.start(self.machine.tsc());

        let registers = &self.registers;
        let pending = if registers.ctl.has(INJECT_ON_ENABLE) {
            registers.status
        } else {
            0
        };
        self.interrupt |= pending & PENDING_PMI != 0;
        if registers.byte_count == 0
            || !registers.features.psb_and_cyc()
            || pending & PENDING_PSB != 0
        {
            let stray = self.live && self.has_stray_fup();
            self.synchronise(stray.then_some(ip));
            self.packets.forget();
        } else {
            self.timing.synchronise(registers.ctl, &mut self.packets);
        }
        if self.live {
            self.enter(next);
        }
        self.plan();
    }

    fn stop(&mut self, ip: u64) {
        if self.to_drop > 0 {
            self.end_overflow();
        } else if self.live {
            self.begin_packet();
            self.packets.ip(IpPacket::Fup, ip);
            self.packets.disable_without_ip();
        }
        self.packets.finish();
        self.drain();
        if self.output.take_late_interrupt() {
            self.raise_interrupt();
        }
    }

    fn set_context(&mut self, context: Context) {
        self.context = context;
        self.in_context = self.registers.admits(context.mode.user, context.cr3);
    }

    fn set_ip(&mut self, ip: u64) {
        self.in_filter = self
            .registers
            .in_range(RangeUse::Filter, ip)
            .unwrap_or(true);
    }

    /// Whether the filters and the output let packets through.
    fn passes(&self) -> bool {
        self.triggered() && self.in_context && self.in_filter && self.to_drop == 0
    }

    fn update_live(&mut self) {
        self.live = self.passes() && self.registers.ctl.has(BRANCH_EN);
        let ctl = self.registers.ctl;
        self.unfiltered = self.live && !ctl.uses_ranges() && ctl.sends_tnts();
    }

    /// Carries out the PTWRITE that lies from `ip` up to `next`.
    pub fn ptwrite(&mut self, value: u64, size: usize, [ip, next]: [u64; 2]) {
        let ctl = self.registers.ctl;
        if self.passes() && ctl.has(PTW_EN) {
            self.begin_packet();
            self.packets.ptw(value, size, ctl.has(FUP_ON_PTW));
            if ctl.has(FUP_ON_PTW) {
                self.packets.ip(IpPacket::Fup, ip);
            }
            self.attend(next);
        }
    }

    fn begin_packet(&mut self) {
        self.packets.flush_tnt();
        self.stamp();
    }

    #[inline(always)]
    fn stamp(&mut self) {
        if self.registers.ctl.has(MTC_EN | CYC_EN) {
            self.timing
                .stamp(self.machine.tsc(), self.registers.ctl, &mut self.packets);
        }
    }

    fn mtc_is_due(&mut self) -> bool {
        self.registers.ctl.has(MTC_EN) && self.timing.mtc_is_due(self.machine.tsc())
    }

    /// The count of instructions at which `look` is due, whatever the filters say.
    pub fn next_look(&self) -> Option<u64> {
        let wanted = self.registers.ctl.has(MTC_EN) || self.backlog.is_some();
        (wanted && self.triggered()).then_some(self.look_at)
    }

    /// Does what the passing of time asks for, if it is due with `instructions` run and `ip` next.
    pub fn look(&mut self, instructions: u64, ip: u64) {
        if self.next_look().is_none_or(|due| instructions < due) {
            return;
        }
        let ctl = self.registers.ctl;
        // An instruction stands for a cycle, so a piece of work gets as many MTCs as on silicon.
        self.look_at = instructions + timing::mtc_period(ctl).max(SHORTEST_LOOK);
        if self.to_drop > 0 {
            return;
        }
        let made = self.panel.trace_bytes.get() + self.packets.bytes.len() as u64;
        let dropped = self
            .backlog
            .as_mut()
            .and_then(|backlog| backlog.update(made, instructions));
        if let Some(branches) = dropped.filter(|_| self.live) {
            self.to_drop = branches;
            self.update_live();
        } else if self.mtc_is_due() {
            self.packets.flush_tnt();
            self.timing.tick(self.machine.tsc(), ctl, &mut self.packets);
            self.attend(ip);
        }
    }

    /// Whether the PSB+ before a TIP.PGE is to say that branches are traced already.
    fn has_stray_fup(&mut self) -> bool {
        self.stray_fups && self.random.u8(..4) != 0
    }

    fn psb_is_near(&self) -> bool {
        let count = self.registers.byte_count + self.packets.bytes.len() as u64;
        count + PSB_SLACK >= self.registers.ctl.psb_period()
    }

    /// Sends a PSB and the status packets after it, which come in no fixed order. `ip` is for
    /// their FUP.
    fn synchronise(&mut self, ip: Option<u64>) {
        self.registers.byte_count = 0;
        self.registers.status &= !PENDING_PSB;
        self.returns.clear();
        self.announced_wide = None;
        self.packets.psb();
        let first = self.random.u8(..3);
        for part in first..first + 3 {
            match (part % 3, ip) {
                (0, _) => self
                    .timing
                    .synchronise(self.registers.ctl, &mut self.packets),
                (1, Some(ip)) => {
                    self.announce_width();
                    self.packets.ip(IpPacket::Fup, ip);
                }
                (2, _) if self.in_context && self.registers.ctl.has(OS) => {
                    self.packets.pip(self.context.cr3);
                }
                _ => {}
            }
        }
        self.packets.put(&PSB_END);
    }

    /// Does what is due after a packet that leaves the decoder at `ip`.
    #[inline(always)]
    fn attend(&mut self, ip: u64) {
        if self.packets.bytes.len() >= self.attention_at {
            self.service(ip);
        }
    }

    #[cold]
    fn service(&mut self, ip: u64) {
        self.packets.flush_tnt();
        self.drain();
        if !self.triggered() {
            return;
        }
        self.packets.restyle();
        if self.live && self.panel.bytes_to_overflow() == Some(0) {
            self.to_drop = self.panel.take_overflow();
            self.update_live();
        } else if self.registers.byte_count >= self.registers.ctl.psb_period() {
            self.timing
                .stamp(self.machine.tsc(), self.registers.ctl, &mut self.packets);
            self.synchronise(self.live.then_some(ip));
        }
        self.plan();
    }

    /// Works out when `service` is next needed. A request from the control channel changes that.
    pub fn plan(&mut self) {
        let to_psb = self
            .registers
            .ctl
            .psb_period()
            .saturating_sub(self.registers.byte_count);
        let to_overflow = self.panel.bytes_to_overflow().unwrap_or(u64::MAX);
        let room = self.output.room(&self.registers);
        self.attention_at = INTERNAL_BUFFER
            .min(room)
            .min(to_psb)
            .min(to_overflow)
            .max(1) as usize;
    }

    fn end_overflow(&mut self) {
        self.to_drop = 0;
        self.packets.forget();
        self.packets.overflow();
        self.returns.clear();
        self.panel.overflows.add(1);
    }

    /// Moves the waiting bytes to memory.
    fn drain(&mut self) {
        let chosen = || style::lateness(&mut self.random, &self.registers.features);
        let lateness = self.control.lateness().unwrap_or_else(chosen);
        let bytes = &self.packets.bytes;
        self.registers.byte_count += bytes.len() as u64;
        let arrived = self.output.write(
            bytes,
            lateness,
            &mut self.registers,
            &mut self.machine,
            self.panel,
        );
        self.packets.bytes.clear();
        if arrived | (!self.triggered() && self.output.take_late_interrupt()) {
            self.raise_interrupt();
        }
        self.update_live();
        self.publish();
    }

    fn raise_interrupt(&mut self) {
        self.interrupt = true;
        self.panel.topa_interrupts.add(1);
        if self.registers.ctl.has(INJECT_ON_ENABLE) {
            self.registers.status |= PENDING_PMI;
        }
    }
}
