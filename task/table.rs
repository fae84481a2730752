// SPDX-License-Identifier: GPL-2.0

//! Storage per thread, for contexts that cannot allocate.

use kernel::{
    num::casts::u32_as_usize,
    prelude::*,
    sync::atomic::{
        Acquire,
        Atomic,
        Relaxed,
        Release, //
    }, //
};

use crate::sys::{
    cpu::Local,
    lock::{
        nmi_lock,
        Guard,
        NmiLock, //
    },
    table_of,
    task::current_tid, //
};

const THREADS: usize = 512;
/// How many entries, from the one that its id selects, a thread may use.
const CHOICES: usize = 16;

struct Entry<T> {
    /// The thread that has the entry, or 0.
    tid: Atomic<u32>,
    value: NmiLock<T>,
}

/// A `T` for each of about [`THREADS`] threads. Only a thread itself uses its entry.
pub(crate) struct ThreadTable<T>(KVVec<Entry<T>>);

impl<T: Default> ThreadTable<T> {
    pub(crate) fn new() -> Result<Self> {
        let entry = || Entry {
            tid: Atomic::new(0),
            value: nmi_lock!(c"hypertrace thread", T::default()),
        };
        table_of(THREADS + CHOICES, entry).map(Self)
    }

    fn choices(&self, tid: u32) -> impl Iterator<Item = &Entry<T>> {
        let first = u32_as_usize(tid) % THREADS;
        self.0.iter().skip(first).take(CHOICES)
    }

    fn find(&self, tid: u32) -> Option<&Entry<T>> {
        // The idle task's id is that of a free entry.
        self.choices(tid)
            .find(|entry| tid != 0 && entry.tid.load(Relaxed) == tid)
    }

    /// Returns the current thread's value, if it has one.
    pub(crate) fn get<'a>(&'a self, local: &'a Local) -> Option<Guard<'a, T>> {
        self.get_for(local, current_tid())
    }

    /// The same for a coroutine that the current thread runs, whose `id` stands in for a thread's.
    pub(crate) fn get_for<'a>(&'a self, local: &'a Local, id: u32) -> Option<Guard<'a, T>> {
        self.find(id)?.value.lock(local)
    }

    /// Returns the current thread's value for overwriting, or `None` if there is no room.
    pub(crate) fn insert<'a>(&'a self, local: &'a Local) -> Option<Guard<'a, T>> {
        self.insert_for(local, current_tid())
    }

    /// The same for a coroutine.
    pub(crate) fn insert_for<'a>(&'a self, local: &'a Local, tid: u32) -> Option<Guard<'a, T>> {
        let is_won = |entry: &&Entry<T>| entry.tid.cmpxchg(0, tid, Acquire).is_ok();
        let entry = self.find(tid).or_else(|| self.choices(tid).find(is_won))?;
        entry.value.lock(local)
    }

    pub(crate) fn remove(&self, tid: u32) {
        if let Some(entry) = self.find(tid) {
            entry.tid.store(0, Release);
        }
    }
}
