// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keys for the states of the code.

use std::sync::{Mutex, PoisonError};

use foldhash::HashMap;

use super::kernel::is_kernel;
use super::timeline::Span;

/// One state of all the code that a thread can reach. Equal views show equal code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct View {
    /// Numbers from [`Moments`].
    pub(crate) user: u32,
    pub(crate) kernel: u32,
}

impl View {
    /// The part of the view that matters at `address`.
    #[inline]
    pub(crate) fn at(self, address: u64) -> u32 {
        if is_kernel(address) {
            self.kernel
        } else {
            self.user
        }
    }
}

/// Numbers below this are those of address spaces, before any of their code was replaced.
const FIRST_LATER: u32 = 1 << 31;

/// Numbers the pairs of an address space and a span of time.
#[derive(Default)]
pub(super) struct Moments {
    later: boxcar::Vec<(u32, Span)>,
    numbers: Mutex<HashMap<(u32, Span), u32>>,
}

impl Moments {
    pub fn number(&self, space: u32, span: Span) -> u32 {
        if span == Span::default() {
            return space;
        }
        let mut numbers = self.numbers.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || FIRST_LATER + self.later.push((space, span)) as u32;
        *numbers.entry((space, span)).or_insert_with(new)
    }

    pub fn get(&self, number: u32) -> (u32, Span) {
        match number.checked_sub(FIRST_LATER) {
            Some(index) => self.later[index as usize],
            None => (number, Span::default()),
        }
    }
}
