// SPDX-License-Identifier: GPL-2.0

//! What the functions exported to other modules do.

use kernel::prelude::*;

use super::Driver;
use crate::{
    common::Outcome,
    lbr::{
        Engine,
        Filter,
        Occasion, //
    },
    sys::{
        cpu::Local,
        exports::{
            Api,
            Hypervisor, //
        },
        uapi, //
    }, //
};

impl Driver {
    fn with_lbr<R>(&self, local: &Local, f: impl FnOnce(&mut Engine) -> Outcome<R>) -> Result<R> {
        let outcome = self.lbr.engines.here(local, f)?;
        outcome.map_err(|refusal| refusal.errno)
    }
}

impl Api for Driver {
    fn lbr_check(&self, local: &Local) -> bool {
        self.with_lbr(local, |engine| engine.is_recording(local)) == Ok(true)
    }

    fn lbr_save(
        &self,
        local: &Local,
        frozen: Option<u64>,
        copy: Option<&mut uapi::lbr_snapshot>,
        print: bool,
    ) -> Result {
        self.with_lbr(local, |engine| {
            let occasion = Occasion {
                frozen,
                ..Occasion::of(uapi::LBR_CAUSE_REQUEST)
            };
            if !engine.save(local, occasion)? {
                return Err(ESRCH.into());
            }
            let recorder = &engine.recorder;
            if let Some(copy) = copy {
                recorder.with_snapshot(local, Some(local.cpu()), |snapshot| *copy = *snapshot);
            }
            if print {
                recorder.print(local, local.cpu());
            }
            Ok(())
        })
    }

    fn lbr_restore(&self, local: &Local, filter: Option<u32>) -> Result {
        let filter = filter.map(|word| Filter::new(word).ok_or(EINVAL));
        let filter = filter.transpose()?;
        self.with_lbr(local, |engine| engine.restart(local, filter))
    }

    fn lbr_uses_vm_controls(&self, cpu: u32) -> bool {
        let uses = Local::with(|local| self.lbr.engines.with(local, cpu, |e| e.uses_vm_controls()));
        // When in doubt the controls must stay.
        uses.unwrap_or_else(|error| error == EBUSY)
    }

    fn pt_set_paused(&self, local: &Local, paused: bool) -> Result {
        let engines = &self.pt.engines;
        engines.here(local, |e| e.set_paused(local, paused))
    }

    fn register_hypervisor(&self, hypervisor: Hypervisor, is_guest: bool) -> Result {
        self.lbr.register_hypervisor(hypervisor, is_guest)
    }

    fn unregister_hypervisor(&self) {
        self.lbr.forget_hypervisor();
        for session in self.each_session() {
            let _ = session.with(|state| {
                if state.lbr.uses_hypervisor() {
                    state.lbr.disable()?;
                }
                Ok(())
            });
        }
    }
}
