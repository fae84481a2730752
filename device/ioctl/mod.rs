// SPDX-License-Identifier: GPL-2.0

//! The table of ioctls, and the one place that copies their structures.

mod lbr;
mod pt;
mod session;
mod trigger;

use kernel::{
    num::casts::{
        u32_as_usize,
        usize_as_u64, //
    },
    prelude::*, //
};

use super::file::DeviceFile;
use crate::{
    common::{
        refusal::ensure,
        Outcome,
        Refusal, //
    },
    sys::{
        cpu::{
            self,
            Local, //
        },
        uapi::{
            self,
            header, //
        },
        user, //
    }, //
};

/// The structure of an ioctl.
trait Request: FromBytes + IntoBytes + Copy {
    fn header(&mut self) -> &mut header;
}

impl Request for header {
    fn header(&mut self) -> &mut header {
        self
    }
}

macro_rules! requests {
    ($($name:ident)*) => {$(
        impl Request for uapi::$name {
            #[inline]
            fn header(&mut self) -> &mut header {
                &mut self.header
            }
        }
    )*};
}

requests! {
    info cpu_info session_info set_cpus session_id follow record_crash
    trigger_add trigger_remove event
    pt_filter pt_size pt_mmap pt_advance
    lbr_support lbr_filter lbr_cpu lbr_dump
}

/// The directions of a request: whether its structure is copied back.
const IN: bool = false;
const IN_OUT: bool = true;

/// Makes a function that serves the listed ioctls, each with its direction and its known flags.
macro_rules! table {
    (
        $(#[$attribute:meta])* $visibility:vis fn $name:ident, else $otherwise:expr;
        $($number:ident => $handler:path, $direction:ident, $flags:expr;)*
    ) => {
        $(#[$attribute])*
        $visibility fn $name(file: &DeviceFile, command: u32, argument: UserPtr) -> Result {
            match command ^ (uapi::TYPE << 8) {
                $(uapi::$number => serve::<_, $direction, { $flags }>(file, argument, $handler),)*
                _ => $otherwise(file, command, argument),
            }
        }
    };
}

const FOLLOW_FLAGS: u32 = (uapi::FOLLOW_HOLD << 1) - 1;

table! {
    /// A fuzzer's cycle comes first, because the kernel has no jump tables.
    #[inline]
    pub(super) fn dispatch, else dispatch_rest;
    CMD_PT_PAUSE => pt::pause, IN_OUT, 0;
    CMD_PT_RESUME => pt::resume, IN_OUT, uapi::PT_RESUME_RESET;
}

table! {
    #[inline(never)]
    fn dispatch_rest, else |_, _, _| Err(ENOTTY);
    CMD_INFO => session::info, IN_OUT, 0;
    CMD_CPU_INFO => session::cpu_info, IN_OUT, 0;
    CMD_SESSION_INFO => session::describe, IN_OUT, uapi::SESSION_INFO_NEXT;
    CMD_SET_CPUS => session::set_cpus, IN, 0;
    CMD_PERSIST => session::persist, IN_OUT, 0;
    CMD_ATTACH => session::attach, IN, 0;
    CMD_DESTROY => session::destroy, IN, 0;
    CMD_FOLLOW => session::follow, IN, FOLLOW_FLAGS;
    CMD_RECORD_CRASH => session::record_crash, IN, 0;

    CMD_TRIGGER_ADD => trigger::add, IN_OUT, uapi::TRIGGER_HOLD;
    CMD_TRIGGER_REMOVE => trigger::remove, IN_OUT, 0;
    CMD_NEXT_EVENT => trigger::next_event, IN_OUT, 0;
    CMD_RELEASE => trigger::release, IN, 0;

    CMD_PT_ENABLE => pt::enable, IN, uapi::PT_ENABLE_PAUSED;
    CMD_PT_DISABLE => pt::disable, IN, 0;
    CMD_PT_SIZE => pt::size, IN_OUT, 0;
    CMD_PT_FLUSH => pt::flush, IN, 0;
    CMD_PT_DUMP => pt::dump, IN, 0;
    CMD_PT_FILTER => pt::filter, IN_OUT, uapi::PT_FILTER_KEEP;
    CMD_PT_GET_FILTER => pt::get_filter, IN_OUT, 0;
    CMD_PT_MMAP => pt::mmap, IN_OUT, 0;
    CMD_PT_ADVANCE => pt::advance, IN, 0;

    CMD_LBR_IS_SUPPORTED => lbr::is_supported, IN_OUT, 0;
    CMD_LBR_ENABLE => lbr::enable, IN, 0;
    CMD_LBR_DISABLE => lbr::disable, IN, 0;
    CMD_LBR_FLUSH => lbr::flush, IN, 0;
    CMD_LBR_FILTER => lbr::filter, IN_OUT, 0;
    CMD_LBR_CHECK => lbr::check, IN_OUT, 0;
    CMD_LBR_SAVE => lbr::save, IN, 0;
    CMD_LBR_PRINT => lbr::print, IN, 0;
    CMD_LBR_DUMP => lbr::dump, IN_OUT, uapi::LBR_DUMP_FATAL;
    CMD_LBR_RESTORE => lbr::restore, IN, 0;
    CMD_LBR_RESTORE_BY_FILTER => lbr::restore_by_filter, IN, 0;
    CMD_LBR_VM_CONTROLS => lbr::vm_controls, IN_OUT, 0;
}

/// Copies a request in, handles it, and copies the answer or the refusal out.
///
/// Not inlined, so that a small request does not pay for the stack frame of a large one.
#[inline(never)]
fn serve<T: Request, const ANSWERS: bool, const FLAGS: u32>(
    file: &DeviceFile,
    argument: UserPtr,
    handler: impl FnOnce(&DeviceFile, &mut T) -> Outcome,
) -> Result {
    let handle = || -> Outcome {
        // Find out that an answer cannot be delivered while that still changes nothing.
        let request = if ANSWERS {
            user::read_writable::<T>(argument)
        } else {
            user::read::<T>(argument)
        };
        let mut request = request.map_err(|_| unreadable::<T>(argument))?;
        let header = *request.header();
        if u32_as_usize(header.size) != size_of::<T>() {
            check_size(argument, header.size, size_of::<T>())?;
        }
        ensure!(
            header.flags & !FLAGS == 0,
            uapi::REASON_FLAGS,
            header.flags & !FLAGS
        );

        handler(file, &mut request)?;
        if ANSWERS {
            *request.header() = header;
            user::write(argument, &request)?;
        }
        Ok(())
    };
    handle().map_err(|refusal| explain(argument, refusal))
}

/// A structure that is too short may end at the end of a mapping.
#[cold]
fn unreadable<T>(argument: UserPtr) -> Refusal {
    match user::read::<u32>(argument) {
        Ok(size) if u32_as_usize(size) < size_of::<T>() => wrong_size(size_of::<T>()),
        _ => EFAULT.into(),
    }
}

fn wrong_size(known: usize) -> Refusal {
    Refusal::new(uapi::REASON_STRUCT_SIZE).with(usize_as_u64(known))
}

/// Accepts a structure from a newer header, if it asks for nothing new.
#[cold]
fn check_size(argument: UserPtr, size: u32, known: usize) -> Outcome {
    let excess = u32_as_usize(size).checked_sub(known);
    let excess = excess.filter(|_| size <= uapi::MAX_STRUCT_SIZE);
    let excess = excess.ok_or_else(|| wrong_size(known))?;
    ensure!(
        user::is_zero(argument.wrapping_byte_add(known), excess)?,
        uapi::REASON_STRUCT_TAIL,
        usize_as_u64(known)
    );
    Ok(())
}

/// Stores the refusal in the caller's header, if there is a whole one, and returns its errno.
#[cold]
fn explain(argument: UserPtr, refusal: Refusal) -> Error {
    let old = user::read::<header>(argument).ok();
    if let Some(old) = old.filter(|old| u32_as_usize(old.size) >= size_of::<header>()) {
        let header = header {
            reason: refusal.reason,
            cpu: refusal.cpu,
            detail: refusal.detail,
            ..old
        };
        // The errno says enough to a caller whose structure is read-only.
        let _ = user::write(argument, &header);
    }
    refusal.errno
}

/// Resolves `HYPERTRACE_CPU_CURRENT`.
fn resolve_cpu(cpu: u32) -> u32 {
    match cpu {
        uapi::CPU_CURRENT => Local::with(Local::cpu),
        _ => cpu,
    }
}

/// The same, for a request that takes any online CPU.
fn online_cpu(cpu: u32) -> Outcome<u32> {
    let cpu = resolve_cpu(cpu);
    let refusal = Refusal::new(uapi::REASON_CPU).on(cpu);
    refusal.unless(cpu::is_online(cpu)).map(|()| cpu)
}
