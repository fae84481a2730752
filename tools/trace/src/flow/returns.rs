// SPDX-License-Identifier: MIT OR Apache-2.0

//! The processor's stack of return addresses, which compressed returns refer to.

use super::cache::NO_BLOCK;

/// How many return addresses the processor keeps for compressing returns.
const RETURN_DEPTH: usize = 64;

/// Return addresses, each with the block that made the call, as a hint.
pub(super) struct Returns {
    entries: [(u64, u32); RETURN_DEPTH],
    top: usize,
    depth: usize,
}

impl Returns {
    pub fn new() -> Self {
        Self {
            entries: [(0, NO_BLOCK); RETURN_DEPTH],
            top: 0,
            depth: 0,
        }
    }

    /// Removes all the addresses, the latest first.
    pub fn drain(&mut self) -> impl Iterator<Item = u64> {
        std::iter::from_fn(|| Some(self.pop()?.0))
    }

    pub fn forget_callers(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.1 = NO_BLOCK);
    }

    #[inline]
    pub fn push(&mut self, address: u64, caller: u32) {
        self.top = (self.top + 1) % RETURN_DEPTH;
        self.entries[self.top] = (address, caller);
        self.depth = (self.depth + 1).min(RETURN_DEPTH);
    }

    #[inline]
    pub fn peek(&self) -> Option<(u64, u32)> {
        (self.depth > 0).then(|| self.entries[self.top % RETURN_DEPTH])
    }

    #[inline]
    pub fn pop(&mut self) -> Option<(u64, u32)> {
        let entry = self.peek()?;
        (self.top, self.depth) = ((self.top + RETURN_DEPTH - 1) % RETURN_DEPTH, self.depth - 1);
        Some(entry)
    }
}
