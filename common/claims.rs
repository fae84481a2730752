// SPDX-License-Identifier: GPL-2.0

//! Which session has which CPU's PT and LBR.

use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    }, //
};

use super::{
    boxed_mutex,
    identity::Identity,
    BoxedMutex,
    Outcome,
    Refusal, //
};
use crate::sys::{
    cpu::{
        CpuSet,
        Local,
        PerCpu, //
    },
    uapi, //
};

#[derive(Clone, Copy)]
pub(crate) enum Facility {
    Pt,
    Lbr,
}

/// The owners' session ids, or zeros.
struct Owners {
    pt: Atomic<u32>,
    lbr: Atomic<u32>,
}

impl Owners {
    fn of(&self, facility: Facility) -> &Atomic<u32> {
        match facility {
            Facility::Pt => &self.pt,
            Facility::Lbr => &self.lbr,
        }
    }
}

pub(crate) struct Claims {
    owners: PerCpu<Owners>,
    /// Held while claiming. Reading and giving up need no lock.
    claiming: BoxedMutex<()>,
    exclusive: bool,
}

impl Claims {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            owners: PerCpu::new(|| Owners {
                pt: Atomic::new(0),
                lbr: Atomic::new(0),
            })?,
            claiming: boxed_mutex!(())?,
            exclusive: Local::with(Identity::read).has_exclusive_pt(),
        })
    }

    /// Tells whether PT and LBR exclude each other. perf makes that machine-wide, so we do too.
    pub(crate) fn are_exclusive(&self) -> bool {
        self.exclusive
    }

    /// Returns the owning session's id, or 0. Any context.
    pub(crate) fn owner(&self, facility: Facility, cpu: u32) -> u32 {
        self.owners
            .get(cpu)
            .map_or(0, |owners| owners.of(facility).load(Relaxed))
    }

    pub(crate) fn claim(
        self: &Arc<Self>,
        facility: Facility,
        cpus: &Arc<CpuSet>,
        session: u32,
    ) -> Outcome<Claim> {
        let _claiming = self.claiming.lock();
        let refuse_if_owned = |facility, cpu, reason| {
            let owner = self.owner(facility, cpu);
            Refusal::new(reason).with(owner).on(cpu).unless(owner == 0)
        };

        for cpu in cpus.iter() {
            refuse_if_owned(facility, cpu, uapi::REASON_OWNED)?;
        }
        if self.exclusive {
            let other = match facility {
                Facility::Pt => Facility::Lbr,
                Facility::Lbr => Facility::Pt,
            };
            for cpu in 0..kernel::cpu::nr_cpu_ids() {
                refuse_if_owned(other, cpu, uapi::REASON_EXCLUSIVE)?;
            }
        }

        let claim = Claim {
            claims: self.clone(),
            facility,
            cpus: cpus.clone(),
        };
        claim.set_owner(session);
        Ok(claim)
    }
}

/// The sole right to one facility on some CPUs.
pub(crate) struct Claim {
    claims: Arc<Claims>,
    facility: Facility,
    cpus: Arc<CpuSet>,
}

impl Claim {
    pub(crate) fn cpus(&self) -> &CpuSet {
        &self.cpus
    }

    fn set_owner(&self, session: u32) {
        for owners in self.cpus.iter().filter_map(|c| self.claims.owners.get(c)) {
            owners.of(self.facility).store(session, Relaxed);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.set_owner(0);
    }
}
