// SPDX-License-Identifier: GPL-2.0

//! The table of ioctls.

mod command;
mod lbr;
mod pt;
mod session;
mod trigger;

use kernel::prelude::*;

use super::file::DeviceFile;
use crate::{
    common::{
        Outcome,
        Refusal, //
    },
    sys::{
        cpu,
        uapi, //
    }, //
};
use command::{
    Command,
    Direction, //
};

const FOLLOW_FLAGS: u32 = (uapi::FOLLOW_HOLD << 1) - 1;

/// Serves the listed ioctls. Each row has the handler, the last field of the first version of its
/// structure, which never changes, the direction, and the known flags.
macro_rules! table {
    ($(
        $number:ident => $handler:path, $type:ident.$last:ident, $direction:ident, $flags:expr;
    )*) => {
        pub(super) fn dispatch(file: &DeviceFile, command: u32, argument: UserPtr) -> Result {
            match command ^ (uapi::TYPE << 8) {
                $(uapi::$number => {
                    const LEAST_SIZE: usize = core::mem::offset_of!(uapi::$type, $last)
                        + size_of_field(|request: &uapi::$type| &request.$last);
                    let command = Command {
                        least_size: LEAST_SIZE,
                        direction: Direction::$direction,
                        flags: $flags,
                    };
                    command.serve::<uapi::$type>(argument, |request| $handler(file, request))
                })*
                _ => Err(ENOTTY),
            }
        }
    };
}

const TRIGGER_FLAGS: u32 = uapi::TRIGGER_HOLD | uapi::TRIGGER_RESULT;

const fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

table! {
    CMD_INFO => session::info, info.tsc_khz, InOut, 0;
    CMD_CPU_INFO => session::cpu_info, cpu_info.lbr_owner, InOut, 0;
    CMD_SESSION_INFO => session::describe, session_info.cpus, InOut, uapi::SESSION_INFO_NEXT;
    CMD_SET_CPUS => session::set_cpus, set_cpus.reserved, In, uapi::SET_CPUS_OFFLINE;
    CMD_PERSIST => session::persist, session_id.reserved, InOut, 0;
    CMD_ATTACH => session::attach, session_id.reserved, In, 0;
    CMD_DESTROY => session::destroy, header.detail, In, 0;
    CMD_FOLLOW => session::follow, follow.cr3, In, FOLLOW_FLAGS;
    CMD_RECORD_CRASH => session::record_crash, record_crash.reserved, In, 0;

    CMD_TRIGGER_ADD => trigger::add, trigger_add.id, InOut, TRIGGER_FLAGS;
    CMD_TRIGGER_REMOVE => trigger::remove, trigger_remove.missed, InOut, 0;
    CMD_NEXT_EVENT => trigger::next_event, event.lbr, InOut, 0;
    CMD_RELEASE => trigger::release, header.detail, In, 0;

    CMD_PT_ENABLE => pt::enable, header.detail, In, uapi::PT_ENABLE_PAUSED;
    CMD_PT_DISABLE => pt::disable, header.detail, In, 0;
    CMD_PT_PAUSE => pt::pause, pt_size.reserved, InOut, 0;
    CMD_PT_RESUME => pt::resume, pt_size.reserved, InOut, uapi::PT_RESUME_RESET;
    CMD_PT_SIZE => pt::size, pt_size.reserved, InOut, 0;
    CMD_PT_FLUSH => pt::flush, header.detail, In, 0;
    CMD_PT_DUMP => pt::dump, header.detail, In, 0;
    CMD_PT_FILTER => pt::filter, pt_filter.matched_cr3, InOut, uapi::PT_FILTER_KEEP;
    CMD_PT_GET_FILTER => pt::get_filter, pt_filter.matched_cr3, InOut, 0;
    CMD_PT_MMAP => pt::mmap, pt_mmap.status_size, InOut, 0;
    CMD_PT_ADVANCE => pt::advance, pt_advance.tail, In, 0;

    CMD_LBR_IS_SUPPORTED => lbr::is_supported, lbr_support.reserved, InOut, 0;
    CMD_LBR_ENABLE => lbr::enable, header.detail, In, 0;
    CMD_LBR_DISABLE => lbr::disable, header.detail, In, 0;
    CMD_LBR_FLUSH => lbr::flush, header.detail, In, 0;
    CMD_LBR_FILTER => lbr::filter, lbr_filter.reserved, InOut, 0;
    CMD_LBR_CHECK => lbr::check, lbr_cpu.value, InOut, 0;
    CMD_LBR_SAVE => lbr::save, lbr_cpu.value, In, 0;
    CMD_LBR_PRINT => lbr::print, lbr_cpu.value, In, 0;
    CMD_LBR_DUMP => lbr::dump, lbr_dump.snapshot, InOut, uapi::LBR_DUMP_FATAL;
    CMD_LBR_RESTORE => lbr::restore, lbr_cpu.value, In, 0;
    CMD_LBR_RESTORE_BY_FILTER => lbr::restore_by_filter, lbr_cpu.value, In, 0;
    CMD_LBR_VM_CONTROLS => lbr::vm_controls, lbr_cpu.value, InOut, 0;
}

/// Resolves `HYPERTRACE_CPU_CURRENT`.
fn resolve_cpu(cpu: u32) -> u32 {
    match cpu {
        uapi::CPU_CURRENT => cpu::current(),
        _ => cpu,
    }
}

/// The same, for a request that takes any online CPU.
fn online_cpu(cpu: u32) -> Outcome<u32> {
    let cpu = resolve_cpu(cpu);
    let refusal = Refusal::new(uapi::REASON_CPU).on(cpu);
    refusal.unless(cpu::is_online(cpu)).map(|()| cpu)
}
