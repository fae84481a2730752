// SPDX-License-Identifier: GPL-2.0-or-later
//! The instructions that the model carries out or amends.
//!
//! Where QEMU can run an instruction harmlessly, it does, and the model corrects the registers
//! afterwards. Only those that QEMU lacks are skipped.

use super::apic::PERFORMANCE_ENTRY_MSR;
use super::board::Entry;
use super::detour::Detour;
use super::guest::{CR3, CR4, RAX, RBX, RCX, RDX, RIP};
use super::vcpu::{Position, Vcpu};
use crate::block::{Block, PAGE_OFFSET};
use crate::clock;
use crate::control::Control;
use crate::flow::Running;
use crate::instruction::{self, Operand};
use crate::machine::{Fault, bit};
use crate::pt::Context;

/// An x2APIC register that does not exist: the one kind of MSR for which QEMU raises #GP.
const FAULTING_MSR: u64 = 0x8ff;
const CR4_USER_RDPMC: u32 = 8;
const LONGEST_INSTRUCTION: usize = 15;

/// A correction to make once QEMU has run the current instruction, or faulted on it.
#[derive(Clone, Copy)]
pub enum Fixup {
    Cpuid {
        leaf: u32,
        subleaf: u32,
    },
    /// EAX, EBX, ECX and EDX.
    Answer([u32; 4]),
    /// EDX:EAX.
    Pair(u64),
    Rcx(u64),
    /// Changes nothing, but learns from the result of RDTSC.
    ObserveClock,
}

impl Vcpu {
    pub fn apply_fixup(&mut self) {
        let answer = match self.fixup.take() {
            None => return,
            Some(Fixup::ObserveClock) if self.exception => return,
            Some(Fixup::ObserveClock) => return clock::observe(self.guest.pair()),
            Some(Fixup::Pair(value)) => return self.guest.set_pair(value),
            Some(Fixup::Rcx(value)) => return self.guest.set(RCX, value),
            Some(Fixup::Answer(answer)) => answer,
            Some(Fixup::Cpuid { leaf, subleaf }) => {
                self.cpu.core.cpuid(leaf, subleaf, self.cpuid_registers())
            }
        };
        for (register, value) in [RAX, RBX, RCX, RDX].into_iter().zip(answer) {
            self.guest.set(register, value.into());
        }
    }

    fn cpuid_registers(&mut self) -> [u32; 4] {
        [RAX, RBX, RCX, RDX].map(|register| self.guest.get(register) as u32)
    }

    /// `unmetered` corrects the count of instructions to those before this one.
    pub fn cpuid(&mut self, board: &Entry, unmetered: i64) {
        let registers @ [leaf, _, subleaf, _] = self.cpuid_registers();
        if !Control::owns(leaf) {
            self.fixup = Some(Fixup::Cpuid { leaf, subleaf });
            return;
        }
        self.publish(board, unmetered);
        self.fixup = Some(Fixup::Answer(self.control.serve(self.index, registers)));
        if let Some(pt) = &mut self.cpu.pt {
            pt.plan();
        }
    }

    fn fault(&mut self, rcx: u64) {
        self.guest.set(RCX, FAULTING_MSR);
        self.fixup = Some(Fixup::Rcx(rcx));
    }

    pub fn rdmsr(&mut self, board: &mut Entry) {
        let rcx = self.guest.get(RCX);
        let Some(owner) = self.cpu.access(rcx as u32) else {
            return;
        };
        self.settle(board);
        match owner.and_then(|owner| self.cpu.read_msr(owner, rcx as u32)) {
            Ok(value) => self.fixup = Some(Fixup::Pair(value)),
            Err(Fault) => self.fault(rcx),
        }
    }

    /// Locates `block` from inside it, where QEMU's instruction pointer is only sure of the page.
    fn locate(&mut self, block: Block) -> Running {
        Running {
            block,
            start: self.guest.get(RIP) & !PAGE_OFFSET | block.offset(),
        }
    }

    /// WRMSR is always the last instruction of its `block`.
    pub fn wrmsr(&mut self, board: &mut Entry, block: Block) {
        let rcx = self.guest.get(RCX);
        let msr = rcx as u32;
        if msr == PERFORMANCE_ENTRY_MSR {
            self.apic.entry = self.guest.get(RAX) as u32;
        }
        let Some(owner) = self.cpu.access(msr) else {
            return;
        };
        self.cpu.settle(board.instructions());

        let (value, running) = (self.guest.pair(), self.locate(block));
        let written = owner.and_then(|owner| {
            let context = || Context {
                mode: block.mode(),
                cr3: self.guest.get(CR3),
            };
            self.cpu
                .write_msr(owner, msr, value, [running.last(), running.end()], context)
        });
        if written.is_err() {
            self.fault(rcx);
        }
        (self.position, self.running) = (Position::InBlock, running);
        self.settle(board);
    }

    /// Returns where to go on, or `None` to let QEMU fault. RDPMC ends its `block`.
    pub fn rdpmc(&mut self, board: &mut Entry, block: Block) -> Option<u64> {
        if block.mode().user && !bit(self.guest.get(CR4), CR4_USER_RDPMC) {
            return None;
        }
        self.settle(board);
        let count = self.cpu.counters.rdpmc(self.guest.get(RCX) as u32)?;
        self.guest.set_pair(count);
        let next = self.locate(block).end();
        self.step_over(board, block, next)
    }

    /// Returns where to go on, or `None` to let QEMU fault. PTWRITE ends its `block`.
    pub fn ptwrite(&mut self, board: &mut Entry, block: Block) -> Option<u64> {
        self.cpu.core.pt.filter(|features| features.ptwrite())?;
        // QEMU may have given up before the instruction's end, so read it again.
        let ip = self.locate(block).last();
        let in_page = (PAGE_OFFSET + 1 - (ip & PAGE_OFFSET)) as usize;
        let bytes = [LONGEST_INSTRUCTION, in_page]
            .into_iter()
            .find_map(|length| self.guest.bytes(ip, length).map(<[u8]>::to_vec))?;
        let decoded = instruction::ptwrite(&bytes, ip, block.mode().wide, |source| {
            self.guest.get(source.into())
        })?;
        let value = match decoded.operand {
            Operand::Value(value) => value,
            Operand::Memory(address) => self.guest.number(address, decoded.size)?,
        };
        let next = ip + decoded.length;
        self.cpu
            .pt
            .as_mut()?
            .ptwrite(value, decoded.size, [ip, next]);
        self.step_over(board, block, next)
    }

    fn step_over(&mut self, board: &mut Entry, block: Block, next: u64) -> Option<u64> {
        let detour = block.last() != 0 && self.detour.is_none();
        if detour {
            self.detour = Some(Detour::begin(&mut self.guest, next));
        }
        self.settle(board);
        (!detour).then_some(next)
    }
}
