// SPDX-License-Identifier: GPL-2.0-or-later
//! Steps over an instruction that QEMU lacks.
//!
//! Setting the instruction pointer in the middle of a block would corrupt the arithmetic flags,
//! which QEMU brings up to date only when it leaves a block by itself. So the model lets it
//! raise #UD, and takes the exception back before the handler's first instruction.

use super::guest::{CS, FLAGS, Guest, RIP, RSP, Register, SS};

/// What delivering an exception changes. RSP is first, while the CPU is still in 64-bit mode.
const SAVED: [Register; 4] = [RSP, FLAGS, CS, SS];

pub struct Detour {
    /// The instruction after the one stepped over.
    pub next: u64,
    saved: [u64; SAVED.len()],
    /// Where the exception was delivered, and with what stack pointer.
    handler: Option<[u64; 2]>,
}

impl Detour {
    pub fn begin(guest: &mut Guest, next: u64) -> Self {
        Self {
            next,
            saved: SAVED.map(|register| guest.get(register)),
            handler: None,
        }
    }

    /// Notes an exception or interrupt, and tells whether it is the expected one.
    pub fn claims_delivery(&mut self, guest: &mut Guest) -> bool {
        let expected = self.handler.is_none();
        self.handler
            .get_or_insert_with(|| [guest.get(RIP), guest.get(RSP)]);
        expected
    }

    /// Whether `ip` is the handler's. An NMI can arrive there, and will return there.
    pub fn leads_to(&self, ip: u64) -> bool {
        self.handler.is_some_and(|[handler, _]| handler == ip)
    }

    /// Restores the registers if the handler is about to start.
    pub fn take_back(&self, guest: &mut Guest) -> bool {
        let arrived = self.handler == Some([guest.get(RIP), guest.get(RSP)]);
        if arrived {
            SAVED
                .into_iter()
                .zip(self.saved)
                .for_each(|(register, value)| guest.set(register, value));
        }
        arrived
    }
}
