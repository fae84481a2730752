// SPDX-License-Identifier: GPL-2.0

//! The filter word, whose layout is that of Intel's and AMD's `LBR_SELECT`.

use kernel::bitfield;

use crate::{
    common::{
        refusal::ensure,
        Outcome, //
    },
    sys::{
        task,
        uapi, //
    }, //
};

/// Every bit but call-stack mode.
pub(super) const HIDING: u32 = uapi::LBR_CALL_STACK - 1;

bitfield! {
    /// A well-formed filter. The default records everything.
    #[derive(Default)]
    pub(crate) struct Filter(u32) {
        9:9 call_stack => bool;
        8:8 hide_far => bool;
        7:7 hide_direct_jump => bool;
        6:6 hide_indirect_jump => bool;
        5:5 hide_return => bool;
        4:4 hide_indirect_call => bool;
        3:3 hide_direct_call => bool;
        2:2 hide_conditional => bool;
        1:1 hide_user => bool;
        0:0 hide_kernel => bool;
    }
}

impl Filter {
    /// Checks a word, and adds the bits that call-stack mode implies.
    pub(crate) fn new(word: u32) -> Option<Self> {
        let filter = Self::from_raw(word);
        if word & !(HIDING | uapi::LBR_CALL_STACK) != 0 {
            return None;
        }
        if !filter.call_stack() {
            return Some(filter);
        }
        let hides_stack =
            filter.hide_direct_call() || filter.hide_indirect_call() || filter.hide_return();
        (!hides_stack).then(|| {
            filter
                .with_hide_conditional(true)
                .with_hide_indirect_jump(true)
                .with_hide_direct_jump(true)
                .with_hide_far(true)
        })
    }

    /// Checks that the caller may see what the records would show.
    pub(super) fn check_lockdown(self) -> Outcome {
        ensure!(
            self.hide_kernel() || !task::hides_kernel_addresses(),
            uapi::REASON_LOCKDOWN
        );
        Ok(())
    }

    /// Tells whether a record may be shown. The hardware filters by the ring in which a branch
    /// ends, so it lets the kernel's returns to user mode through.
    pub(super) fn shows(self, record: &uapi::lbr_record) -> bool {
        let has_kernel_address = (record.from | record.to) >> 63 != 0;
        !(self.hide_kernel() && has_kernel_address)
    }
}
