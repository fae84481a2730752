// SPDX-License-Identifier: GPL-2.0-or-later
//! The stack of calls behind return compression.

const DEPTH: usize = 64;

/// The latest return addresses that a decoder is sure to know as well.
pub struct Returns {
    addresses: [u64; DEPTH],
    top: usize,
    held: usize,
}

impl Returns {
    pub fn new() -> Self {
        Self {
            addresses: [0; DEPTH],
            top: 0,
            held: 0,
        }
    }

    pub fn clear(&mut self) {
        self.held = 0;
    }

    pub fn push(&mut self, address: u64) {
        self.top = (self.top + 1) % DEPTH;
        self.addresses[self.top] = address;
        self.held = DEPTH.min(self.held + 1);
    }

    /// Whether a return to `target` can be compressed. Decoders disagree on whether any other
    /// return pops their stack, so after one nothing older is relied on.
    pub fn pop(&mut self, target: u64) -> bool {
        let matches = self.held > 0 && self.addresses[self.top % DEPTH] == target;
        self.held = if matches { self.held - 1 } else { 0 };
        self.top = (self.top + DEPTH - 1) % DEPTH;
        matches
    }
}
