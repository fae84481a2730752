// SPDX-License-Identifier: GPL-2.0

//! The ioctls about the machine and about sessions.

use kernel::{
    cpu::nr_cpu_ids,
    num::casts::{
        arch::u64_as_usize,
        u32_as_usize, //
    },
    prelude::*,
    sync::{
        atomic::Relaxed,
        Arc, //
    },
    uaccess::UserSlice, //
};

use super::online_cpu;
use crate::{
    common::{
        claims::Facility,
        flag_if,
        refusal::{
            ensure,
            ensure_field, //
        },
        Outcome,
        Refusal, //
    },
    device::{
        file::DeviceFile,
        follow::Following, //
    },
    sys::{
        cpu::{
            self,
            CpuSet, //
        },
        memory::CHARGED,
        task,
        uapi, //
    }, //
};

pub(super) fn info(file: &DeviceFile, request: &mut uapi::info) -> Outcome {
    let driver = &file.driver;
    request.abi_version = uapi::ABI_VERSION;
    request.features = driver.features.load(Relaxed);
    request.system = flag_if(cpu::has_page_table_isolation(), uapi::SYSTEM_ISOLATION)
        | flag_if(task::hides_kernel_addresses(), uapi::SYSTEM_LOCKDOWN)
        | flag_if(driver.lbr.has_hypervisor(), uapi::SYSTEM_HYPERVISOR);
    request.cpu_count = nr_cpu_ids();
    request.memory_limit = driver.pt.budget.limit;
    request.memory_used = driver.pt.budget.used();
    request.tsc_khz = cpu::tsc_khz().into();
    Ok(())
}

pub(super) fn cpu_info(file: &DeviceFile, request: &mut uapi::cpu_info) -> Outcome {
    let (driver, cpu) = (&file.driver, online_cpu(request.cpu)?);
    *request = uapi::cpu_info {
        pt_owner: driver.claims.owner(Facility::Pt, cpu),
        lbr_owner: driver.claims.owner(Facility::Lbr, cpu),
        ..driver.pt.info(cpu)
    };
    Ok(())
}

fn bitmap_at(address: u64, size: u32) -> UserSlice {
    UserSlice::new(
        UserPtr::from_addr(u64_as_usize(address)),
        u32_as_usize(size),
    )
}

/// Returns a CPU's byte and bit in a bitmap.
fn bit_of(cpu: u32) -> (usize, u8) {
    (u32_as_usize(cpu / 8), 1 << (cpu % 8))
}

pub(super) fn describe(file: &DeviceFile, request: &mut uapi::session_info) -> Outcome {
    let sizes = nr_cpu_ids().div_ceil(8)..=uapi::MAX_STRUCT_SIZE;
    ensure_field!(
        request.cpus_size == 0 || sizes.contains(&request.cpus_size),
        uapi::session_info,
        cpus_size
    );

    let id = request.id;
    let cpus = if request.header.flags & uapi::SESSION_INFO_NEXT != 0 {
        // A session may be destroyed after it was found, and must not end the list then.
        let mut later = file.driver.each_session().filter(|other| other.id() > id);
        later.find_map(|session| session.describe(request).ok())
    } else if id == 0 {
        Some(file.session().describe(request)?)
    } else {
        let session = file.driver.session_from(id).filter(|s| s.id() == id);
        session.and_then(|session| session.describe(request).ok())
    };
    let cpus = cpus.ok_or_else(|| Refusal::new(uapi::REASON_NOT_FOUND).with(id))?;

    let mut bitmap = KVec::from_elem(0_u8, u32_as_usize(request.cpus_size), GFP_KERNEL)?;
    for (byte, bit) in cpus.iter().map(bit_of) {
        if let Some(byte) = bitmap.get_mut(byte) {
            *byte |= bit;
        }
    }
    let mut writer = bitmap_at(request.cpus, request.cpus_size).writer();
    Ok(writer.write_slice(&bitmap)?)
}

pub(super) fn set_cpus(file: &DeviceFile, request: &mut uapi::set_cpus) -> Outcome {
    let is_size_sound = (1..=uapi::MAX_STRUCT_SIZE).contains(&request.cpus_size);
    ensure_field!(is_size_sound, uapi::set_cpus, cpus_size);
    ensure_field!(request.reserved == 0, uapi::set_cpus, reserved);
    let mut bitmap = KVec::new();
    bitmap_at(request.cpus, request.cpus_size).read_all(&mut bitmap, GFP_KERNEL)?;
    ensure_field!(bitmap.iter().any(|&byte| byte != 0), uapi::set_cpus, cpus);

    let is_wanted = |cpu| {
        let (byte, bit) = bit_of(cpu);
        bitmap.get(byte).is_some_and(|byte| byte & bit != 0)
    };
    for cpu in (0..request.cpus_size.saturating_mul(8)).filter(|&cpu| is_wanted(cpu)) {
        if request.header.flags & uapi::SET_CPUS_OFFLINE == 0 || !cpu::is_possible(cpu) {
            online_cpu(cpu)?;
        }
    }
    let cpus = Arc::new(CpuSet::new(is_wanted)?, CHARGED)?;
    file.driver.pt.meet(&cpus);
    file.session().with(|state| {
        state.ensure_idle()?;
        state.cpus = cpus;
        Ok(())
    })
}

pub(super) fn persist(file: &DeviceFile, request: &mut uapi::session_id) -> Outcome {
    ensure_field!(request.reserved == 0, uapi::session_id, reserved);
    let session = file.session();
    request.id = session.id();
    session.with(|state| {
        state.persistent = true;
        Ok(())
    })
}

pub(super) fn attach(file: &DeviceFile, request: &mut uapi::session_id) -> Outcome {
    ensure_field!(request.reserved == 0, uapi::session_id, reserved);
    file.attach(request.id)
}

pub(super) fn destroy(file: &DeviceFile, _: &mut uapi::header) -> Outcome {
    let session = file.session();
    ensure!(!session.is_destroyed(), uapi::REASON_DESTROYED);
    session.destroy(&file.driver);
    Ok(())
}

pub(super) fn follow(file: &DeviceFile, request: &mut uapi::follow) -> Outcome {
    let session = file.session();
    session.with(|state| {
        state.ensure_idle()?;
        state.following = Following::new(&file.driver, session, request)?;
        Ok(())
    })
}

pub(super) fn record_crash(file: &DeviceFile, request: &mut uapi::record_crash) -> Outcome {
    let is_size_sound = request.tail_bytes <= uapi::MAX_CRASH_BYTES;
    ensure_field!(is_size_sound, uapi::record_crash, tail_bytes);
    ensure_field!(request.reserved == 0, uapi::record_crash, reserved);
    let session = file.session();
    session.with(|state| {
        // Only arming shows whether the kernel's crash paths can be probed.
        state.arm(&file.driver)?;
        let feature = uapi::FEATURE_CRASH_RECORDER;
        ensure!(file.driver.has(feature), uapi::REASON_FEATURE, feature);
        session.core.crash_bytes.store(request.tail_bytes, Relaxed);
        Ok(())
    })
}
