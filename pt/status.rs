// SPDX-License-Identifier: GPL-2.0

//! The pages through which user space reads each CPU's `struct hypertrace_pt_status`.

use kernel::{
    num::casts::usize_as_u64,
    prelude::*, //
};

use crate::sys::{
    cpu::Local,
    file::Blocks,
    memory::{
        Block,
        Word,
        PAGE_SIZE, //
    },
    uapi::pt_status, //
};

const ENTRY_SIZE: u64 = usize_as_u64(size_of::<pt_status>());

pub(crate) struct StatusPages(KVec<Block>);

impl StatusPages {
    pub(super) fn new() -> Result<Self> {
        let size = u64::from(kernel::cpu::nr_cpu_ids()).saturating_mul(ENTRY_SIZE);
        let mut pages = KVec::new();
        for _ in 0..size.div_ceil(PAGE_SIZE) {
            pages.push(Block::new(Local::with(Local::cpu), 0)?, GFP_KERNEL_ACCOUNT)?;
        }
        Ok(Self(pages))
    }

    pub(crate) fn size(&self) -> u64 {
        usize_as_u64(self.0.len()).saturating_mul(PAGE_SIZE)
    }

    pub(super) fn words(&self, cpu: u32) -> Option<&[Word; 8]> {
        let offset = u64::from(cpu).wrapping_mul(ENTRY_SIZE);
        let page = self.0.get((offset / PAGE_SIZE) as usize)?;
        page.words(offset % PAGE_SIZE)
    }

    pub(super) fn entry(&self, cpu: u32) -> Option<Entry<'_>> {
        self.words(cpu).map(Entry)
    }
}

impl Blocks for StatusPages {
    fn blocks(&self) -> &[Block] {
        &self.0
    }
}

/// One CPU's status. Whoever has its engine locked writes it, except for a stream's tail.
pub(super) struct Entry<'a>(pub(super) &'a [Word; 8]);

impl Entry<'_> {
    /// Reads without the sequence count: each field is sound, but they may differ in age.
    #[inline]
    pub(super) fn read(&self) -> pt_status {
        let [sequence, generation, state, size, head, tail, losses, _] = self.0;
        let state = state.get();
        pt_status {
            sequence: sequence.get(),
            generation: generation.get(),
            state: state as u32,
            conditions: (state >> 32) as u32,
            buffer_size: size.get(),
            head: head.get(),
            tail: tail.get(),
            losses: losses.get(),
            reserved: 0,
        }
    }

    #[inline]
    pub(super) fn tail(&self) -> &Word {
        let [.., tail, _, _] = self.0;
        tail
    }

    /// Writes `status`, and its tail only if `with_tail`, between two steps of the sequence count.
    #[inline]
    pub(super) fn write(&self, status: &pt_status, with_tail: bool) {
        let [sequence, generation, state, size, head, tail, losses, _] = self.0;
        let count = sequence.get();
        sequence.set(count.wrapping_add(1));
        generation.set(status.generation);
        state.set(u64::from(status.state) | (u64::from(status.conditions) << 32));
        size.set(status.buffer_size);
        head.set(status.head);
        if with_tail {
            tail.set(status.tail);
        }
        losses.set(status.losses);
        sequence.set(count.wrapping_add(2));
    }
}
