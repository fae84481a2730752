// SPDX-License-Identifier: MIT OR Apache-2.0

//! Detects a cycle of direct branches, which no packet would ever end (Brent's method).

#[derive(Default)]
pub(super) struct CycleCheck {
    length: u64,
    marker: u64,
}

impl CycleCheck {
    /// A packet was used, so what came before was no such cycle.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.length = 0;
    }

    #[inline(always)]
    pub fn is_endless(&mut self, address: u64) -> bool {
        let repeated = self.length > 0 && self.marker == address;
        self.length += 1;
        if self.length.is_power_of_two() {
            self.marker = address;
        }
        repeated
    }
}
