// SPDX-License-Identifier: GPL-2.0

//! A spinlock that an NMI may try.

use core::{
    cell::UnsafeCell,
    ops::{
        Deref,
        DerefMut, //
    }, //
};
use kernel::{
    processor::cpu_relax,
    sync::atomic::{
        Acquire,
        Atomic,
        Release, //
    }, //
};

use super::cpu::{
    in_nmi,
    Local, //
};

const UNLOCKED: u32 = u32::MAX;

/// How long an NMI waits for another CPU, which may itself be stuck in an NMI or have crashed.
const NMI_SPINS: u32 = 1 << 20;

/// A spinlock that fails where it would deadlock.
///
/// # Invariants
///
/// `holder` is the CPU that has the only [`Guard`], or [`UNLOCKED`].
pub(crate) struct NmiLock<T> {
    holder: Atomic<u32>,
    value: UnsafeCell<T>,
}

// SAFETY: By the invariant, one thread at a time reaches the value.
unsafe impl<T: Send> Sync for NmiLock<T> {}

impl<T> NmiLock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self {
            holder: Atomic::new(UNLOCKED),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes the lock. This fails only in an NMI or exception that has interrupted a holder.
    #[inline(always)]
    pub(crate) fn lock<'a>(&'a self, local: &'a Local) -> Option<Guard<'a, T>> {
        let taken = self.holder.cmpxchg(UNLOCKED, local.cpu(), Acquire).is_ok();
        // INVARIANT: The guard is made only after this CPU became the holder.
        (taken || wait_for(&self.holder, local)).then(|| Guard(self, local))
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

#[cold]
fn wait_for(holder: &Atomic<u32>, local: &Local) -> bool {
    let mut spins = NMI_SPINS;
    while let Err(cpu) = holder.cmpxchg(UNLOCKED, local.cpu(), Acquire) {
        spins = spins.saturating_sub(1);
        if cpu == local.cpu() || (spins == 0 && in_nmi()) {
            return false;
        }
        cpu_relax();
    }
    true
}

/// Access to an [`NmiLock`]'s value, which cannot outlast the time that interrupts are off.
pub(crate) struct Guard<'a, T>(&'a NmiLock<T>, #[expect(dead_code)] &'a Local);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: By the lock's invariant, this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: By the lock's invariant, this is the only guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.0.holder.store(UNLOCKED, Release);
    }
}
