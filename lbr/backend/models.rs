// SPDX-License-Identifier: GPL-2.0

//! Intel's legacy LBR by model number, since CPUID does not describe it.

use crate::{
    common::identity::Identity,
    sys::msr::Msr, //
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filtering {
    None,
    /// By an erratum, calls are recorded only while jumps of the same kind are.
    CallsNeedJumps,
    Full,
    WithCallStack,
}

#[derive(Clone, Copy)]
pub(super) struct Model {
    /// A power of two.
    pub(super) depth: u32,
    pub(super) from: Msr,
    pub(super) to: Msr,
    pub(super) filtering: Filtering,
}

impl Model {
    pub(super) fn of(identity: Identity) -> Option<Self> {
        const CORE: (Msr, Msr) = (Msr(0x40), Msr(0x60));
        const NEHALEM: (Msr, Msr) = (Msr(0x680), Msr(0x6c0));

        let (depth, (from, to), filtering) = match identity.intel_model()? {
            // Core 2.
            0x0f | 0x16 | 0x17 | 0x1d => (4, CORE, Filtering::None),
            // The first Bonnell steppings have a broken LBR.
            0x1c if identity.signature.stepping().get() < 10 => return None,
            // Bonnell and Saltwell.
            0x1c | 0x26 | 0x27 | 0x35 | 0x36 => (8, CORE, Filtering::None),
            // Silvermont and Airmont.
            0x37 | 0x4a | 0x4c | 0x4d | 0x5a | 0x75 => (8, CORE, Filtering::CallsNeedJumps),
            _ if is_xeon_phi(identity) => (8, NEHALEM, Filtering::Full),
            // Nehalem and Westmere.
            0x1a | 0x1e | 0x25 | 0x2c | 0x2e | 0x2f => (16, NEHALEM, Filtering::CallsNeedJumps),
            // Sandy Bridge and Ivy Bridge.
            0x2a | 0x2d | 0x3a | 0x3e => (16, NEHALEM, Filtering::Full),
            // Haswell.
            0x3c | 0x3f | 0x45 | 0x46 => (16, NEHALEM, Filtering::WithCallStack),
            _ if identity.is_broadwell() => (16, NEHALEM, Filtering::WithCallStack),
            // Skylake to Comet Lake.
            0x4e | 0x55 | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6
            // Ice Lake, Tiger Lake and Rocket Lake.
            | 0x6a | 0x6c | 0x7d | 0x7e | 0x8c | 0x8d | 0xa7
            // Goldmont, Goldmont Plus and Tremont.
            | 0x5c | 0x5f | 0x7a | 0x86 | 0x96 | 0x9c => (32, NEHALEM, Filtering::WithCallStack),
            _ => return None,
        };
        Some(Self {
            depth,
            from,
            to,
            filtering,
        })
    }
}

pub(super) fn is_xeon_phi(identity: Identity) -> bool {
    matches!(identity.intel_model(), Some(0x57 | 0x85))
}
