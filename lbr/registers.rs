// SPDX-License-Identifier: GPL-2.0

//! One CPU's LBR control registers, reached directly or through a hypervisor's guest state.

use super::{
    backend::{
        Backend,
        Setting,
        Settings,
        Unit, //
    },
    filter::Filter, //
};
use crate::{
    common::{
        refusal::ensure,
        Outcome, //
    },
    sys::{
        cpu::Local,
        exports::{
            set_lbr_switch,
            Hypervisor, //
        },
        msr::{
            insist,
            Fault,
            Msr, //
        },
        uapi, //
    }, //
};

/// The registers from when they were taken until [`Registers::give_back`].
pub(super) struct Registers {
    unit: Unit,
    hypervisor: Option<Hypervisor>,
    settings: Settings,
    /// What the control register and the other held before.
    saved: (u64, u64),
}

impl Registers {
    /// Takes this CPU's registers, unless someone records with them.
    pub(super) fn take(local: &Local, hypervisor: Option<Hypervisor>) -> Outcome<Self> {
        let unit = Unit::detect(local)?;
        unit.probe(local)?;
        let settings = unit.backend().settings(Filter::default());
        let mut this = Self {
            unit,
            hypervisor,
            settings,
            saved: (0, 0),
        };

        let control = this.read(local, settings.control.msr)?;
        ensure!(control & settings.enable == 0, uapi::REASON_FOREIGN);
        let other = settings.other.map(|other| this.read(local, other.msr));
        this.saved = (control, other.transpose()?.unwrap_or(0));

        match hypervisor {
            Some(hypervisor) => {
                let kind = this.backend().describe().kind;
                ensure!(
                    hypervisor.has_vm_controls(local, kind)
                        && hypervisor.set_vm_controls(local, kind, true).is_ok(),
                    uapi::REASON_VM_CONTROLS
                );
            }
            None => set_lbr_switch(local, Some((settings.control.msr, settings.enable))),
        }
        Ok(this)
    }

    /// Puts back what [`Self::take`] found, unless perf has begun to record meanwhile.
    pub(super) fn give_back(self, local: &Local) {
        set_lbr_switch(local, None);
        let Settings { control, other, .. } = self.settings;
        let restored = |setting, value| Setting { value, ..setting };
        let _ = insist(|| {
            let present = self.read(local, control.msr)?;
            if present & self.settings.enable != 0 && self.is_disturbed(local, present)? {
                return Ok(());
            }
            self.apply(local, restored(control, self.saved.0))?;
            if let Some(other) = other {
                self.apply(local, restored(other, self.saved.1))?;
            }
            self.backend().release(local)
        });
        if let Some(hypervisor) = self.hypervisor {
            let _ = hypervisor.set_vm_controls(local, self.backend().describe().kind, false);
        }
    }

    pub(super) fn unit(&self) -> &Unit {
        &self.unit
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        self.unit.backend()
    }

    pub(super) fn uses_hypervisor(&self) -> bool {
        self.hypervisor.is_some()
    }

    fn read(&self, local: &Local, msr: Msr) -> Result<u64, Fault> {
        match &self.hypervisor {
            Some(hypervisor) => hypervisor.read(local, msr),
            None => msr.read(local),
        }
    }

    fn write(&self, local: &Local, msr: Msr, value: u64) -> Result<(), Fault> {
        match &self.hypervisor {
            Some(hypervisor) => hypervisor.write(local, msr, value),
            None => msr.write(local, value),
        }
    }

    fn apply(&self, local: &Local, setting: Setting) -> Result<(), Fault> {
        let old = self.read(local, setting.msr)?;
        self.write(local, setting.msr, setting.applied_to(old))
    }

    /// Chooses the filter of the next [`Self::configure`].
    pub(super) fn select(&mut self, filter: Filter) {
        self.settings = self.backend().settings(filter);
    }

    /// Writes every setting, and the enable bit last.
    pub(super) fn configure(&self, local: &Local, enable: bool) -> Result<(), Fault> {
        let Settings {
            mut control, other, ..
        } = self.settings;
        if let Some(other) = other {
            self.apply(local, other)?;
        }
        if enable {
            control.value |= self.settings.enable;
        }
        self.apply(local, control)
    }

    pub(super) fn control(&self, local: &Local) -> Result<u64, Fault> {
        self.read(local, self.settings.control.msr)
    }

    pub(super) fn is_enabled(&self, control: u64) -> bool {
        control & self.settings.enable != 0
    }

    /// Stops recording, and returns what the control register held.
    pub(super) fn freeze(&self, local: &Local) -> Result<u64, Fault> {
        let control = self.control(local)?;
        self.thaw(local, control & !self.settings.enable)?;
        Ok(control)
    }

    /// Undoes [`Self::freeze`].
    pub(super) fn thaw(&self, local: &Local, control: u64) -> Result<(), Fault> {
        insist(|| self.write(local, self.settings.control.msr, control))
    }

    /// Tells whether any setting but the enable bit is not ours.
    pub(super) fn is_disturbed(&self, local: &Local, control: u64) -> Result<bool, Fault> {
        let differs = |setting: Setting, value| setting.applied_to(value) != value;
        if differs(self.settings.control, control & !self.settings.enable) {
            return Ok(true);
        }
        self.settings.other.map_or(Ok(false), |other| {
            Ok(differs(other, self.read(local, other.msr)?))
        })
    }
}
