// SPDX-License-Identifier: GPL-2.0

//! Which processor this is.

use kernel::bitfield;

use crate::sys::cpu::Local;

bitfield! {
    /// CPUID leaf 1, EAX.
    pub(crate) struct Signature(u32) {
        19:16 extended_model;
        11:8 family;
        7:4 model;
        3:0 stepping;
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Vendor {
    Intel,
    Amd,
    Other,
}

#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) vendor: Vendor,
    pub(crate) signature: Signature,
}

impl Identity {
    pub(crate) fn read(local: &Local) -> Self {
        let [_, name, ..] = local.cpuid(0, 0);
        let [signature, ..] = local.cpuid(1, 0);
        Self {
            vendor: match &name.to_le_bytes() {
                b"Genu" => Vendor::Intel,
                b"Auth" => Vendor::Amd,
                _ => Vendor::Other,
            },
            signature: Signature::from_raw(signature),
        }
    }

    /// Returns the model number of an Intel processor of family 6.
    pub(crate) fn intel_model(self) -> Option<u32> {
        (self.vendor == Vendor::Intel && self.signature.family() == 6)
            .then(|| (self.signature.extended_model().get() << 4) | self.signature.model().get())
    }

    pub(crate) fn is_broadwell(self) -> bool {
        matches!(self.intel_model(), Some(0x3d | 0x47 | 0x4f | 0x56))
    }

    /// Tells whether PT and LBR exclude each other, as they do from Broadwell to Comet Lake.
    pub(crate) fn has_exclusive_pt(self) -> bool {
        self.is_broadwell()
            || matches!(
                self.intel_model(),
                Some(0x4e | 0x55 | 0x5e | 0x66 | 0x8e | 0x9e | 0xa5 | 0xa6)
            )
    }
}
