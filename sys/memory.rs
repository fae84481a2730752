// SPDX-License-Identifier: GPL-2.0

//! Physically contiguous memory that the CPU or user space may access behind Rust's back.

use core::ptr::NonNull;
use kernel::{
    num::casts::arch::u64_as_usize,
    page::PAGE_SHIFT,
    prelude::*,
    sync::Arc, //
};

extern "C" {
    fn hypertrace_alloc_block(cpu: u32, order: u32) -> *mut c_void;
    fn hypertrace_free_block(block: *mut c_void, size: usize);
    fn hypertrace_zero_block(block: *mut c_void, size: usize);
    fn hypertrace_physical_address(block: *mut c_void) -> u64;
}

// Safe to call in any context, with any arguments.
unsafe extern "C" {
    /// Returns the largest order that the page allocator serves.
    #[link_name = "hypertrace_max_page_order"]
    pub(crate) safe fn max_page_order() -> u32;
    /// Returns the machine's memory in bytes.
    #[link_name = "hypertrace_total_memory"]
    pub(crate) safe fn total() -> u64;
    /// Tells whether the caller's memory counts against a control group.
    #[link_name = "hypertrace_has_memory_cgroup"]
    pub(crate) safe fn has_cgroup() -> bool;
}

pub(crate) const PAGE_SIZE: u64 = 1 << PAGE_SHIFT;

/// The largest block is 1 GiB.
const MAX_ORDER: u32 = 18;

/// `2^order` zeroed pages, aligned to their size. Each page has a reference count of its own, so
/// a mapping keeps its pages after the block is dropped.
///
/// # Invariants
///
/// `start` is the kernel address of that many pages, on each of which the block has a reference.
/// No Rust reference to their contents is ever made.
pub(crate) struct Block {
    start: NonNull<c_void>,
    physical: u64,
    order: u32,
}

// SAFETY: Pages belong to no thread.
unsafe impl Send for Block {}
// SAFETY: Every access is volatile or made in C, so concurrent ones are no data race.
unsafe impl Sync for Block {}

impl Block {
    /// Allocates near `cpu`, charging the caller's control group up to [`max_page_order`].
    pub(crate) fn new(cpu: u32, order: u32) -> Result<Self> {
        if cpu >= kernel::cpu::nr_cpu_ids() || order > MAX_ORDER {
            return Err(EINVAL);
        }
        // SAFETY: The CPU's number is valid.
        let start = NonNull::new(unsafe { hypertrace_alloc_block(cpu, order) }).ok_or(ENOMEM)?;
        // INVARIANT: The shim returned that many pages, each with one reference.
        let block = Self {
            start,
            // SAFETY: `start` is in the kernel's direct mapping.
            physical: unsafe { hypertrace_physical_address(start.as_ptr()) },
            order,
        };
        block.zero();
        Ok(block)
    }

    pub(crate) fn physical_address(&self) -> u64 {
        self.physical
    }

    pub(crate) fn size(&self) -> u64 {
        PAGE_SIZE.wrapping_shl(self.order)
    }

    pub(super) fn as_ptr(&self) -> *mut c_void {
        self.start.as_ptr()
    }

    /// Fills the block with zeros. May sleep.
    pub(crate) fn zero(&self) {
        // SAFETY: By the invariant, the range is ours and no reference to it exists.
        unsafe { hypertrace_zero_block(self.as_ptr(), u64_as_usize(self.size())) }
    }

    /// Returns the `N` 64-bit words from byte `offset` on, if they are aligned and inside.
    pub(crate) fn words<const N: usize>(&self, offset: u64) -> Option<&[Word; N]> {
        let offset = u64_as_usize(offset);
        let end = offset.checked_add(size_of::<[Word; N]>())?;
        if offset % 8 != 0 || end > u64_as_usize(self.size()) {
            return None;
        }
        // SAFETY: The range is aligned and inside the block, and a `Word` may change at any time.
        Some(unsafe { self.start.byte_add(offset).cast().as_ref() })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the block has a reference on each page.
        unsafe { hypertrace_free_block(self.as_ptr(), u64_as_usize(self.size())) }
    }
}

/// Some words of a block that were looked up once, with the owner that keeps the block.
pub(crate) struct Window<T, const N: usize> {
    words: NonNull<[Word; N]>,
    _owner: Arc<T>,
}

// SAFETY: The words belong to a `Block`, which is `Send` and `Sync`.
unsafe impl<T: Send + Sync, const N: usize> Send for Window<T, N> {}

impl<T, const N: usize> Window<T, N> {
    pub(crate) fn new(owner: &Arc<T>, find: impl FnOnce(&T) -> Option<&[Word; N]>) -> Option<Self> {
        Some(Self {
            words: find(owner)?.into(),
            _owner: owner.clone(),
        })
    }

    #[inline]
    pub(crate) fn words(&self) -> &[Word; N] {
        // SAFETY: `find` borrowed them from the owner, which is still there and is never mutated.
        unsafe { self.words.as_ref() }
    }
}

/// A word of shared memory, accessed as by `READ_ONCE()` and `WRITE_ONCE()`.
///
/// On x86 other CPUs see such stores in the order in which they were made.
#[repr(transparent)]
pub(crate) struct Word(core::cell::UnsafeCell<u64>);

impl Word {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        // SAFETY: The word is valid and aligned, so the kernel's memory model makes this atomic.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        // SAFETY: The word is valid and aligned, so the kernel's memory model makes this atomic.
        unsafe { self.0.get().write_volatile(value) }
    }
}
