// SPDX-License-Identifier: GPL-2.0

//! The ioctls about triggers and events.

use kernel::num::casts::u32_as_usize;

use crate::{
    common::{
        refusal::{
            ensure,
            ensure_field, //
        },
        Outcome,
        Refusal, //
    },
    device::file::DeviceFile,
    sys::{
        memory::CHARGED,
        uapi, //
    },
    trigger::{
        Context,
        Trigger, //
    }, //
};

pub(super) fn add(file: &DeviceFile, request: &mut uapi::trigger_add) -> Outcome {
    let session = file.session();
    session.with(|state| {
        ensure!(
            state.triggers.len() < u32_as_usize(uapi::MAX_TRIGGERS),
            uapi::REASON_TRIGGER_COUNT
        );
        let needs_task_work = request.kind == uapi::ON_CODE;
        ensure!(
            !needs_task_work || file.driver.has(uapi::FEATURE_HOLD),
            uapi::REASON_FEATURE,
            uapi::FEATURE_HOLD
        );
        let id = state.last_trigger.checked_add(1);
        request.id = id.ok_or_else(|| Refusal::new(uapi::REASON_TRIGGER_COUNT))?;
        // Once armed the trigger may act, so nothing may fail after that.
        state.triggers.reserve(1, CHARGED)?;

        let context = Context {
            cpus: state.cpus.clone(),
            target: state.target(),
            pt: session.pt.clone(),
            lbr: session.lbr.clone(),
        };
        let hotplug = state.arm(&file.driver)?.hotplug()?;
        let trigger = Trigger::new(request, context, &hotplug)?;
        state.last_trigger = request.id;
        Ok(state.triggers.push(trigger, CHARGED)?)
    })
}

pub(super) fn remove(file: &DeviceFile, request: &mut uapi::trigger_remove) -> Outcome {
    ensure_field!(request.reserved == 0, uapi::trigger_remove, reserved);
    file.session().with(|state| {
        let index = state.triggers.iter().position(|t| t.id() == request.id);
        let trigger = index.and_then(|index| state.triggers.remove(index).ok());
        let trigger =
            trigger.ok_or_else(|| Refusal::new(uapi::REASON_NOT_FOUND).with(request.id))?;
        (request.fired, request.missed) = trigger.disarm();
        Ok(())
    })
}

pub(super) fn next_event(file: &DeviceFile, request: &mut uapi::event) -> Outcome {
    let session = file.session();
    session.with(|_| {
        let taken = session.core.next_event(request);
        taken.ok_or_else(|| Refusal::new(uapi::REASON_NO_EVENT))
    })
}

pub(super) fn release(file: &DeviceFile, _: &mut uapi::header) -> Outcome {
    let session = file.session();
    session.with(|_| {
        session.core.release();
        Ok(())
    })
}
