// SPDX-License-Identifier: MIT OR Apache-2.0

//! The functions of `include/hypertrace_fuzz.h`, which documents them.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::{ptr, slice};

use crate::{Coverage, Gap, Options, Target};

const ERROR: c_int = -1;
const ANY_CPU: i32 = -1;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

#[repr(C)]
struct COptions {
    size: u32,
    target: u32,
    pid: i32,
    cpu: i32,
    buffer_size: u64,
    modules: *const *const c_char,
}

fn fail(cause: impl Display) -> c_int {
    LAST_ERROR.set(CString::new(cause.to_string()).unwrap_or_default());
    ERROR
}

/// # Safety
///
/// `options` is null or points to as many bytes as its first field says, and its list of modules
/// is as the header describes.
unsafe fn convert(options: *const COptions) -> Result<Options, &'static str> {
    // SAFETY: The caller promises the first field.
    if unsafe { options.cast::<u32>().as_ref() } != Some(&(size_of::<COptions>() as u32)) {
        return Err("the options are NULL or of an unknown size: use HYPERTRACE_FUZZ_DEFAULTS");
    }
    // SAFETY: By its size, the whole structure is there.
    let options = unsafe { &*options };
    let mut converted = Options::new(match (options.target, options.pid) {
        (0, 0) => Target::ThisThread,
        (0, _) => return Err("HYPERTRACE_FUZZ_THIS_THREAD takes no pid"),
        (1, pid @ 1..) => Target::Process(pid as u32),
        (2, pid @ 1..) => Target::Children(pid as u32),
        (1 | 2, _) => return Err("this target needs a positive pid"),
        _ => return Err("the target is unknown"),
    });
    converted.cpu = match options.cpu {
        ANY_CPU => None,
        cpu => Some(cpu.try_into().map_err(|_| "the CPU is negative")?),
    };
    if options.buffer_size != 0 {
        converted.buffer_size = options.buffer_size;
    }
    let mut next = options.modules;
    // SAFETY: The list, if there is one, holds strings up to a null pointer.
    unsafe {
        while let Some(&name) = next.as_ref().filter(|name| !name.is_null()) {
            let name = OsStr::from_bytes(CStr::from_ptr(name).to_bytes());
            converted.modules.push(name.into());
            next = next.add(1);
        }
    }
    Ok(converted)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hypertrace_fuzz_open(options: *const COptions) -> *mut Coverage {
    // SAFETY: The header asks the same of our caller.
    let options = unsafe { convert(options) }.map_err(fail);
    let coverage = options.and_then(|options| Coverage::open(&options).map_err(fail));
    coverage.map_or(ptr::null_mut(), |coverage| Box::into_raw(coverage.into()))
}

#[unsafe(no_mangle)]
extern "C" fn hypertrace_fuzz_start(coverage: Option<&mut Coverage>) -> c_int {
    match coverage {
        Some(coverage) => coverage.start().map_or_else(fail, |()| 0),
        None => fail("the handle is NULL"),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hypertrace_fuzz_stop(
    coverage: Option<&mut Coverage>,
    map: *mut u8,
    size: usize,
) -> c_int {
    let Some(coverage) = coverage.filter(|_| !map.is_null()) else {
        return fail("the handle or the map is NULL");
    };
    // SAFETY: The header asks for `size` counters at `map`.
    match coverage.stop(unsafe { slice::from_raw_parts_mut(map, size) }) {
        Ok(None) => 0,
        Ok(Some(Gap::Mismatch)) => 1,
        Ok(Some(Gap::UnknownCode)) => 2,
        Ok(Some(Gap::Corrupt)) => 3,
        Ok(Some(Gap::Overflow)) => 4,
        Ok(Some(Gap::BufferFull)) => 5,
        Err(error) => fail(error),
    }
}

#[unsafe(no_mangle)]
extern "C" fn hypertrace_fuzz_close(coverage: Option<Box<Coverage>>) {
    drop(coverage);
}

#[unsafe(no_mangle)]
extern "C" fn hypertrace_fuzz_error() -> *const c_char {
    LAST_ERROR.with_borrow(|text| text.as_ptr())
}
