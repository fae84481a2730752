// SPDX-License-Identifier: GPL-2.0

//! Copies of plain structures to and from user space.

use core::mem::MaybeUninit;
use kernel::{
    bindings,
    prelude::*,
    transmute,
    uaccess::UserSlice, //
};

extern "C" {
    fn hypertrace_read_writable(to: *mut c_void, from: *mut c_void, size: usize) -> bool;
}

/// Lets zerocopy's derived traits stand in for the `kernel` crate's, which are `unsafe`.
#[repr(transparent)]
struct Plain<T>(T);

// SAFETY: The two traits promise the same: every bit pattern is valid.
unsafe impl<T: FromBytes> transmute::FromBytes for Plain<T> {}
// SAFETY: The two traits promise the same: there is no padding.
unsafe impl<T: IntoBytes + Copy> transmute::AsBytes for Plain<T> {}

#[inline]
pub(crate) fn read<T: FromBytes>(from: UserPtr) -> Result<T> {
    let plain: Plain<T> = UserSlice::new(from, size_of::<T>()).reader().read()?;
    Ok(plain.0)
}

/// Reads a structure, and fails unless it can also be written.
#[inline]
pub(crate) fn read_writable<T: FromBytes>(from: UserPtr) -> Result<T> {
    let mut value = MaybeUninit::<T>::uninit();
    let (to, from) = (value.as_mut_ptr().cast(), from.as_mut_ptr());
    // SAFETY: `to` has room for the bytes, and the shim checks the user's range.
    if !unsafe { hypertrace_read_writable(to, from, size_of::<T>()) } {
        return Err(EFAULT);
    }
    // SAFETY: Every byte was copied, and any bytes are a valid `T`.
    Ok(unsafe { value.assume_init() })
}

#[inline]
pub(crate) fn write<T: IntoBytes + Copy>(to: UserPtr, value: &T) -> Result {
    // SAFETY: `Plain` is transparent.
    let plain = unsafe { &*core::ptr::from_ref(value).cast::<Plain<T>>() };
    UserSlice::new(to, size_of::<T>()).writer().write(plain)
}

/// Tells whether `size` bytes of user memory are all zero.
pub(crate) fn is_zero(start: UserPtr, size: usize) -> Result<bool> {
    // SAFETY: The function checks the range and recovers from faults.
    match unsafe { bindings::check_zeroed_user(start.as_const_ptr(), size) } {
        0 => Ok(false),
        1 => Ok(true),
        _ => Err(EFAULT),
    }
}
