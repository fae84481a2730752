// SPDX-License-Identifier: GPL-2.0

//! The PT ioctls.

use crate::{
    common::{
        refusal::ensure_field,
        Outcome, //
    },
    device::file::{
        buffer_page_offset,
        DeviceFile, //
    },
    pt::Switch,
    sys::{
        file::Blocks,
        memory::PAGE_SIZE,
        uapi, //
    }, //
};

pub(super) fn enable(file: &DeviceFile, request: &mut uapi::header) -> Outcome {
    let paused = request.flags & uapi::PT_ENABLE_PAUSED != 0;
    file.session().with(|state| {
        let target = state.target();
        state.pt.enable(&state.cpus, target.as_ref(), paused)
    })
}

pub(super) fn disable(file: &DeviceFile, _: &mut uapi::header) -> Outcome {
    file.session().with(|state| state.pt.disable())
}

#[inline(always)]
fn sync(file: &DeviceFile, request: &mut uapi::pt_size, switch: Option<Switch>) -> Outcome {
    ensure_field!(request.reserved == 0, uapi::pt_size, reserved);
    let rewind = request.header.flags & uapi::PT_RESUME_RESET != 0;
    let session = file.session();
    let quick = switch.and_then(|state| session.tracer.switch_alone(state, rewind));
    (request.bytes, request.conditions) = match quick {
        Some(size) => size,
        None => session.with(|state| state.pt.sync(switch, rewind))?,
    };
    Ok(())
}

#[inline(always)]
pub(super) fn pause(file: &DeviceFile, request: &mut uapi::pt_size) -> Outcome {
    sync(file, request, Some(Switch::PAUSED))
}

#[inline(always)]
pub(super) fn resume(file: &DeviceFile, request: &mut uapi::pt_size) -> Outcome {
    sync(file, request, Some(Switch::RUNNING))
}

pub(super) fn size(file: &DeviceFile, request: &mut uapi::pt_size) -> Outcome {
    sync(file, request, None)
}

pub(super) fn flush(file: &DeviceFile, _: &mut uapi::header) -> Outcome {
    file.session().with(|state| state.pt.flush())
}

pub(super) fn dump(file: &DeviceFile, _: &mut uapi::header) -> Outcome {
    file.session().with(|state| state.pt.dump())
}

pub(super) fn filter(file: &DeviceFile, request: &mut uapi::pt_filter) -> Outcome {
    let keep = request.header.flags & uapi::PT_FILTER_KEEP != 0;
    file.session().with(|state| {
        state.pt.filter(&state.cpus, request, keep)?;
        *request = state.pt.config().describe();
        Ok(())
    })
}

pub(super) fn get_filter(file: &DeviceFile, request: &mut uapi::pt_filter) -> Outcome {
    *request = file.session().with(|s| Ok(s.pt.config().describe()))?;
    Ok(())
}

pub(super) fn mmap(file: &DeviceFile, request: &mut uapi::pt_mmap) -> Outcome {
    let session = file.session();
    let buffer = session.with(|state| state.pt.buffer(request.cpu))?;
    request.regions = u32::try_from(buffer.blocks().len()).unwrap_or(u32::MAX);
    request.generation = buffer.generation;
    request.buffer_offset =
        buffer_page_offset(request.cpu, buffer.generation).saturating_mul(PAGE_SIZE);
    request.buffer_size = buffer.size();
    request.status_offset = 0;
    request.status_size = session.tracer.status_pages.size();
    Ok(())
}

pub(super) fn advance(file: &DeviceFile, request: &mut uapi::pt_advance) -> Outcome {
    ensure_field!(request.reserved == 0, uapi::pt_advance, reserved);
    let session = file.session();
    session.with(|state| state.pt.advance(request.cpu, request.tail))
}
