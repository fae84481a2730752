// SPDX-License-Identifier: GPL-2.0

//! The tables that lead the CPU through a buffer.
//!
//! A *lap* is a chain of tables that names every region of the buffer once.
//!
//! ```text
//! stop      lap --> itself          the last region has STOP
//! ring      lap --> lap --> itself  being in the second lap proves a wrap
//! stream    lap --> itself          each quarter ends with INT; one of them also with STOP
//! ```
//!
//! A CPU without multiple entries allows only one table that links to itself, so its ring has
//! one lap.

use kernel::{
    num::casts::{
        arch::u64_as_usize,
        usize_as_u64, //
    },
    prelude::*, //
};

use super::{
    buffer::Buffer,
    config::Mode,
    regs::{
        OutputPointers,
        TopaEntry, //
    }, //
};
use crate::sys::{
    file::Blocks,
    memory::{
        Block,
        Word,
        PAGE_SIZE, //
    },
    uapi, //
};

/// A table is a page, and its last entry is the link.
const REGIONS_PER_TABLE: usize = 511;

/// The values of `OUTPUT_BASE` and `OUTPUT_MASK_PTRS`.
#[derive(Clone, Copy)]
pub(super) struct Pointer {
    pub(super) base: u64,
    pub(super) pointers: u64,
}

/// Where in the buffer the CPU would write next.
pub(super) struct Place {
    /// Up to and including the buffer's size.
    pub(super) offset: u64,
    pub(super) in_second_lap: bool,
}

pub(super) struct Topa {
    tables: KVVec<Block>,
    tables_per_lap: usize,
    /// Each region's offset in the buffer.
    starts: KVVec<u64>,
    size: u64,
    /// The region that has STOP.
    stop: Option<usize>,
    /// The pointer to position 0, which a fuzzer needs for each input.
    first: Option<Pointer>,
}

impl Topa {
    pub(super) fn new(cpu: &uapi::cpu_info, buffer: &Buffer, mode: Mode) -> Result<Self> {
        let size = buffer.size();
        let largest = if mode == Mode::Stream { size / 4 } else { size };
        // Each region's address and size.
        let regions = || {
            buffer.blocks().iter().flat_map(move |block| {
                let (start, length) = (block.physical_address(), block.size().min(largest));
                let count = block.size().checked_div(length).unwrap_or(0);
                (0..count).map(move |n| (start.wrapping_add(n.wrapping_mul(length)), length))
            })
        };

        let mut starts = KVVec::new();
        let mut offset = 0_u64;
        for (_, length) in regions() {
            starts.push(offset, GFP_KERNEL_ACCOUNT)?;
            offset = offset.saturating_add(length);
        }

        let tables_per_lap = starts.len().div_ceil(REGIONS_PER_TABLE);
        let may_chain = cpu.pt_capabilities & uapi::PT_CAP_MULTI_REGION != 0;
        let laps = if mode == Mode::Ring && may_chain {
            2
        } else {
            1
        };
        let mut tables = KVVec::new();
        for _ in 0..tables_per_lap.saturating_mul(laps) {
            tables.push(Block::new(cpu.cpu, 0)?, GFP_KERNEL_ACCOUNT)?;
        }

        let last_lap = tables.chunks(tables_per_lap).last().ok_or(EINVAL)?;
        let mut successors = Iterator::chain(tables.iter().skip(1), last_lap.first());
        for lap in tables.chunks(tables_per_lap) {
            let mut regions = regions().zip(&starts);
            for (table, next) in lap.iter().zip(&mut successors) {
                let mut words = table.words::<512>(0).ok_or(EINVAL)?.iter();
                let these = regions.by_ref().take(REGIONS_PER_TABLE);
                for (((address, length), start), word) in these.zip(&mut words) {
                    let ends_quarter = start.wrapping_add(length).checked_rem(largest) == Some(0);
                    let entry = entry_for(address, length)?;
                    word.set(entry.with_int(mode == Mode::Stream && ends_quarter).into());
                }
                let link = entry_for(next.physical_address(), PAGE_SIZE)?.with_end(true);
                words.next().ok_or(EINVAL)?.set(link.into());
            }
        }

        let mut topa = Self {
            tables,
            tables_per_lap,
            starts,
            size,
            stop: None,
            first: None,
        };
        topa.first = topa.find_pointer(0);
        if mode == Mode::Stop {
            topa.stop_at(size);
        }
        Ok(topa)
    }

    /// Returns the table's address if there is but one, so that `OUTPUT_BASE` cannot change.
    #[inline]
    pub(super) fn only_table(&self) -> Option<u64> {
        match &*self.tables {
            [table] => Some(table.physical_address()),
            _ => None,
        }
    }

    pub(super) fn has_second_lap(&self) -> bool {
        self.tables.len() > self.tables_per_lap
    }

    /// Returns the region that holds a position, and the position's offset in it.
    #[inline]
    fn region_at(&self, position: u64) -> Option<(usize, u64)> {
        let offset = position & self.size.wrapping_sub(1);
        let after = self.starts.partition_point(|&start| start <= offset);
        let region = after.checked_sub(1)?;
        Some((region, offset.wrapping_sub(*self.starts.get(region)?)))
    }

    fn entry(&self, region: usize) -> Option<&Word> {
        let table = self.tables.get(region / REGIONS_PER_TABLE)?;
        table.words::<512>(0)?.get(region % REGIONS_PER_TABLE)
    }

    /// Makes output stop at `position`, the end of a region. The CPU caches entries while it
    /// traces, so it must be stopped.
    pub(super) fn stop_at(&mut self, position: u64) {
        let region = self.region_at(position.wrapping_sub(1)).map(|(at, _)| at);
        for (region, stop) in [(self.stop, false), (region, true)] {
            if let Some(word) = region.and_then(|region| self.entry(region)) {
                word.set(TopaEntry::from_raw(word.get()).with_stop(stop).into());
            }
        }
        self.stop = region;
    }

    /// Returns the register values that make the CPU write at `position`.
    #[inline]
    pub(super) fn pointer(&self, position: u64) -> Option<Pointer> {
        match position {
            0 => self.first,
            _ => self.find_pointer(position),
        }
    }

    #[inline(never)]
    fn find_pointer(&self, position: u64) -> Option<Pointer> {
        let (region, offset) = self.region_at(position)?;
        let mut table = region / REGIONS_PER_TABLE;
        if position >= self.size && self.has_second_lap() {
            table = table.wrapping_add(self.tables_per_lap);
        }
        let pointers = OutputPointers::zeroed()
            .with_const_ones::<0x7f>()
            .try_with_index(usize_as_u64(region % REGIONS_PER_TABLE))
            .and_then(|pointers| pointers.try_with_offset(offset));
        Some(Pointer {
            base: self.tables.get(table)?.physical_address(),
            pointers: pointers.ok()?.into_raw(),
        })
    }

    /// The reverse of [`Self::pointer`]. Gives `None` for values that lead elsewhere.
    #[inline(always)]
    pub(super) fn place(&self, pointer: Pointer) -> Option<Place> {
        let pointers = OutputPointers::from_raw(pointer.pointers);
        let (first_region, in_second_lap) = match self.only_table() {
            Some(_) => (0, false),
            None => self.find_table(pointer.base)?,
        };
        let region = first_region.wrapping_add(u64_as_usize(pointers.index().get()));
        // The CPU may rest on the link after the last region.
        let start = match self.starts.get(region) {
            Some(&start) => start,
            None => (region == self.starts.len()).then_some(self.size)?,
        };
        let offset = start.wrapping_add(pointers.offset().get());
        (offset <= self.size).then_some(Place {
            offset,
            in_second_lap,
        })
    }

    /// Returns the first region of the table at `base`, and whether that is in the second lap.
    fn find_table(&self, base: u64) -> Option<(usize, bool)> {
        let is_it = |table: &Block| table.physical_address() == base;
        let table = self.tables.iter().position(is_it)?;
        let in_lap = table.checked_rem(self.tables_per_lap)?;
        Some((in_lap.wrapping_mul(REGIONS_PER_TABLE), in_lap != table))
    }

    /// Tells whether the CPU rests at the very end of the region that has STOP.
    pub(super) fn is_at_stop(&self, pointer: Pointer, place: &Place) -> bool {
        let filled = OutputPointers::from_raw(pointer.pointers).offset() != 0;
        let end = |region: usize| self.starts.get(region.wrapping_add(1)).copied();
        filled && self.stop.map(|stop| end(stop).unwrap_or(self.size)) == Some(place.offset)
    }
}

fn entry_for(address: u64, length: u64) -> Result<TopaEntry> {
    TopaEntry::zeroed()
        .try_with_page(address / PAGE_SIZE)?
        .try_with_order((length / PAGE_SIZE).trailing_zeros())
}
