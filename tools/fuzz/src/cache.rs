// SPDX-License-Identifier: MIT OR Apache-2.0

//! Remembers what each packet did at each address.
//!
//! Without return compression, the edges that a packet stands for depend only on where execution
//! was. So a packet seen before costs one look-up and one increment, however many instructions it
//! covers, and its edges reach the map once per run.
//!
//! All memory is reserved at the start and touched as needed. A table that fills up is emptied
//! and enlarged, to a limit; learning its contents again costs no more than it did the first time.

use crate::Gap;
use crate::code::{Branch, Code, slot};

const FIRST_SLOTS: usize = 1 << 12;
const MAX_SLOTS: usize = 1 << 22;
const GROWTH: usize = 4;
const BLOCKS: usize = 1 << 16;
/// Slots per entry. At this load a look-up seldom needs a second probe, which mispredicts.
const SPARSENESS: usize = 4;

/// The most outcomes in one step: those of a short TNT packet.
pub const MAX_OUTCOMES: u32 = 6;
/// The address while tracing is off, or after the way was lost.
pub const NOWHERE: u64 = 0;

/// A packet, as a key: its payload, above a bit for its kind and one for 32-bit code.
#[derive(Clone, Copy, PartialEq)]
pub struct Symbol(u64);

impl Symbol {
    const TARGET: u64 = 2;

    /// Up to six outcomes of conditional branches, oldest highest, under a leading one.
    #[inline]
    pub fn outcomes(bits: u64, is_32_bit: bool) -> Self {
        Self(bits << 2 | u64::from(is_32_bit))
    }

    /// The target of an indirect branch.
    #[inline]
    pub fn target(address: u64, is_32_bit: bool) -> Self {
        Self(address << 2 | Self::TARGET | u64::from(is_32_bit))
    }

    fn payload(self) -> u64 {
        (self.0 as i64 >> 2) as u64
    }
}

/// The part of an entry that every packet touches.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Slot {
    from: u64,
    symbol: Symbol,
    to: u64,
    hits: u32,
    /// An index into the effects, above three bits that count the outcomes left over.
    effect: u32,
}

/// No symbol is zero.
const EMPTY: Slot = Slot {
    from: 0,
    symbol: Symbol(0),
    to: 0,
    hits: 0,
    effect: 0,
};

/// The part that a run touches once.
#[derive(Default)]
struct Effect {
    edges: [u32; MAX_OUTCOMES as usize],
    count: u8,
    gap: Option<Gap>,
}

impl Effect {
    fn add(&mut self, edge: Option<u32>) {
        if let Some(edge) = edge {
            self.edges[usize::from(self.count)] = edge;
            self.count += 1;
        }
    }
}

pub struct Cache {
    pub code: Code,
    /// Open addressing; the length is a power of two.
    slots: Vec<Slot>,
    effects: Vec<Effect>,
    /// The slots with hits.
    touched: Vec<u32>,
    /// The branch after each address seen of late, with the code's width. Neighbours in the code
    /// are neighbours here.
    blocks: Vec<((u64, u32), Branch)>,
    /// The gravest gap of this run.
    pub gap: Option<Gap>,
}

/// A hash table is visited in no order, which small pages make dear.
fn prefer_huge_pages<T>(memory: &mut [T]) {
    const PAGE: usize = 4096;
    let (start, size) = (memory.as_mut_ptr().cast::<u8>(), size_of_val(memory));
    let skipped = start.align_offset(PAGE).min(size);
    // SAFETY: The range lies within `memory`, and the advice leaves its contents alone.
    unsafe {
        libc::madvise(
            start.add(skipped).cast(),
            (size - skipped) / PAGE * PAGE,
            libc::MADV_HUGEPAGE,
        )
    };
}

impl Cache {
    pub fn new(code: Code) -> Self {
        let mut slots = Vec::with_capacity(MAX_SLOTS);
        prefer_huge_pages(slots.spare_capacity_mut());
        slots.resize(FIRST_SLOTS, EMPTY);
        Self {
            code,
            slots,
            effects: Vec::with_capacity(MAX_SLOTS / SPARSENESS),
            touched: Vec::with_capacity(MAX_SLOTS / SPARSENESS),
            blocks: vec![((NOWHERE, 0), Branch::Unknown); BLOCKS],
            gap: None,
        }
    }

    pub fn note(&mut self, gap: Gap) {
        self.gap = self.gap.max(Some(gap));
    }

    #[inline(always)]
    fn home(&self, from: u64, symbol: Symbol) -> usize {
        let key = from ^ symbol.0.wrapping_mul(0xd6e8_feb8_6659_fd93);
        (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize & (self.slots.len() - 1)
    }

    /// Counts `symbol` at `from`. Returns where it leads, and how many of its outcomes belong to
    /// branches after an indirect one.
    #[inline(always)]
    pub fn step(&mut self, from: u64, symbol: Symbol, map: &mut [u8]) -> (u64, u32) {
        let mut index = self.home(from, symbol);
        if self.slots[index].from != from || self.slots[index].symbol != symbol {
            index = self.find_or_learn(from, symbol, map);
        }
        let slot = &mut self.slots[index];
        if slot.hits == 0 {
            self.touched.push(index as u32);
        }
        slot.hits = slot.hits.saturating_add(1);
        (slot.to, slot.effect & 7)
    }

    #[inline(never)]
    fn find_or_learn(&mut self, from: u64, symbol: Symbol, map: &mut [u8]) -> usize {
        let mut index = self.home(from, symbol);
        while self.slots[index].symbol != EMPTY.symbol {
            if self.slots[index].from == from && self.slots[index].symbol == symbol {
                return index;
            }
            index = (index + 1) & (self.slots.len() - 1);
        }
        if self.effects.len() == self.slots.len() / SPARSENESS {
            self.flush(map);
            let length = MAX_SLOTS.min(GROWTH * self.slots.len());
            self.effects.clear();
            self.slots.clear();
            self.slots.resize(length, EMPTY);
            index = self.home(from, symbol);
        }
        let mut effect = Effect::default();
        let (to, left_over) = self
            .follow(from, symbol, &mut effect)
            .unwrap_or_else(|gap| {
                effect.gap = Some(gap);
                (NOWHERE, 0)
            });
        self.slots[index] = Slot {
            from,
            symbol,
            to,
            hits: 0,
            effect: (self.effects.len() as u32) << 3 | left_over,
        };
        self.effects.push(effect);
        index
    }

    #[inline]
    fn branch_after(&mut self, address: u64, symbol: Symbol) -> Branch {
        let bitness = if symbol.0 & 1 != 0 { 32 } else { 64 };
        let (key, branch) = &mut self.blocks[(address >> 1 ^ address >> 17) as usize % BLOCKS];
        if *key != (address, bitness) {
            *key = (address, bitness);
            *branch = self.code.next_branch(address, bitness);
        }
        *branch
    }

    /// Works a step out from the code.
    fn follow(
        &mut self,
        from: u64,
        symbol: Symbol,
        effect: &mut Effect,
    ) -> Result<(u64, u32), Gap> {
        let payload = symbol.payload();
        if symbol.0 & Symbol::TARGET != 0 {
            match self.branch_after(from, symbol) {
                Branch::Indirect { at } => effect.add(self.code.edge(at, payload)),
                Branch::Far => {}
                Branch::Unknown => return Err(Gap::UnknownCode),
                Branch::Conditional { .. } | Branch::DeadEnd => return Err(Gap::Mismatch),
            }
            return Ok((payload, 0));
        }
        let mut address = from;
        for position in (0..payload.ilog2()).rev() {
            match self.branch_after(address, symbol) {
                Branch::Conditional {
                    at,
                    taken,
                    not_taken,
                } => {
                    address = [not_taken, taken][(payload >> position & 1) as usize];
                    effect.add(self.code.edge(at, address));
                }
                Branch::Indirect { .. } | Branch::Far => return Ok((address, position + 1)),
                Branch::Unknown if from != NOWHERE => return Err(Gap::UnknownCode),
                Branch::Unknown | Branch::DeadEnd => return Err(Gap::Mismatch),
            }
        }
        Ok((address, 0))
    }

    /// Whether an indirect branch comes next: only then can leaving the traced code be an edge.
    #[inline]
    pub fn is_before_indirect(&mut self, address: u64, symbol: Symbol) -> bool {
        matches!(self.branch_after(address, symbol), Branch::Indirect { .. })
    }

    /// Adds the hits so far to `map`.
    pub fn flush(&mut self, map: &mut [u8]) {
        for index in self.touched.drain(..) {
            let entry = &mut self.slots[index as usize];
            let hits = u8::try_from(std::mem::take(&mut entry.hits)).unwrap_or(u8::MAX);
            let effect = &self.effects[(entry.effect >> 3) as usize];
            self.gap = self.gap.max(effect.gap);
            for &edge in &effect.edges[..usize::from(effect.count)] {
                if let Some(counter) = map.get_mut(slot(edge, map.len())) {
                    *counter = counter.saturating_add(hits);
                }
            }
        }
    }
}
