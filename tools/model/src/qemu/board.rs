// SPDX-License-Identifier: GPL-2.0-or-later
//! The scoreboard: the memory that translated code updates and tests without calling the model.
//!
//! A block adds its length to its ring's meter just before its last instruction, and calls the
//! model on entry if that meter has reached [`ALARM`]. The model shifts a meter to set when that
//! happens: at once while tracing, or when a counter may overflow. So an idle model costs one
//! addition and one comparison per block.

use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::api::{self, Field};
use super::vcpu::Vcpu;
use crate::counters::ByRing;

/// Small enough for an immediate operand on the host.
pub const ALARM: u64 = 1 << 30;

/// One CPU's part of the scoreboard.
#[repr(C)]
pub struct Entry {
    meters: ByRing,
    /// What has been added to each meter besides instructions.
    shifts: ByRing,
    /// How many more of the guest's RDTSC results to learn from.
    pub clock_samples: u64,
    pub vcpu: *mut Vcpu,
    /// Keeps the CPUs out of each other's cache lines.
    padding: [u64; 18],
}

static SCOREBOARD: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(null_mut());
static ENTRIES: AtomicPtr<Entry> = AtomicPtr::new(null_mut());

pub fn create() {
    // SAFETY: The function has no preconditions.
    SCOREBOARD.store(
        unsafe { api::qemu_plugin_scoreboard_new(size_of::<Entry>()) },
        Relaxed,
    );
}

/// Finds the entries, which move when QEMU makes room for more CPUs.
///
/// # Safety
///
/// The scoreboard and a CPU must exist.
pub unsafe fn locate() {
    // SAFETY: By the caller's promise.
    ENTRIES.store(
        unsafe { api::qemu_plugin_scoreboard_find(SCOREBOARD.load(Relaxed), 0) }.cast(),
        Relaxed,
    );
}

pub fn is_located() -> bool {
    !ENTRIES.load(Relaxed).is_null()
}

/// # Safety
///
/// Only for a callback on the thread of `cpu`, after [`locate`], and until that callback returns.
#[inline(always)]
pub unsafe fn entry<'a>(cpu: u32) -> &'a mut Entry {
    // SAFETY: QEMU keeps a zeroed entry for each CPU, and only that CPU's thread touches it.
    unsafe { &mut *ENTRIES.load(Relaxed).add(cpu as usize) }
}

fn field(offset: usize) -> Field {
    Field {
        scoreboard: SCOREBOARD.load(Relaxed),
        offset,
    }
}

pub fn meter(user: bool) -> Field {
    field(offset_of!(Entry, meters) + usize::from(user) * size_of::<u64>())
}

pub fn clock_samples() -> Field {
    field(offset_of!(Entry, clock_samples))
}

impl Entry {
    #[inline(always)]
    pub fn instructions(&self) -> ByRing {
        [0, 1].map(|ring| self.meters[ring].wrapping_sub(self.shifts[ring]))
    }

    #[inline(always)]
    pub fn total(&self) -> u64 {
        let [kernel, user] = self.instructions();
        kernel + user
    }

    /// Has each ring's blocks call the model once its count of instructions reaches `deadline`.
    pub fn set_alarms(&mut self, deadline: ByRing) {
        for (ring, count) in self.instructions().into_iter().enumerate() {
            self.meters[ring] = ALARM.saturating_sub(deadline[ring].saturating_sub(count));
            self.shifts[ring] = self.meters[ring].wrapping_sub(count);
        }
    }
}
