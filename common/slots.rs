// SPDX-License-Identifier: GPL-2.0

//! A place on each CPU for the engine that drives it.

use kernel::prelude::*;

use crate::sys::{
    cpu::{
        Local,
        PerCpu, //
    },
    lock::NmiLock, //
};

pub(crate) struct Slots<T>(PerCpu<NmiLock<Option<KBox<T>>>>);

impl<T> Slots<T> {
    pub(crate) fn new() -> Result<Self> {
        PerCpu::new(|| NmiLock::new(None)).map(Self)
    }

    /// Calls `f` with the engine of `cpu`. `EBADFD` means that there is none, and `EBUSY` that
    /// this has interrupted another user of it.
    #[inline(always)]
    pub(crate) fn with<R>(
        &self,
        local: &Local,
        cpu: u32,
        f: impl FnOnce(&mut T) -> R,
    ) -> Result<R> {
        let mut engine = self.0.get(cpu).ok_or(EBADFD)?.lock(local).ok_or(EBUSY)?;
        Ok(f(engine.as_mut().ok_or(EBADFD)?))
    }

    /// Returns the old engine, so that it is dropped with interrupts on. Task context only.
    pub(crate) fn replace(&self, cpu: u32, engine: Option<KBox<T>>) -> Option<KBox<T>> {
        Local::with(|local| core::mem::replace(&mut *self.0.get(cpu)?.lock(local)?, engine))
    }
}
