// SPDX-License-Identifier: MIT OR Apache-2.0

//! The one place that issues ioctls.

use std::io;
use std::os::fd::AsRawFd;

use crate::uapi::*;
use crate::{Error, Result, Session};

/// A structure that an ioctl takes.
///
/// # Safety
///
/// It must consist of integers and begin with a `hypertrace_header`.
pub(crate) unsafe trait Request: Default {}

macro_rules! requests {
    ($($name:ident),*) => {$(
        const _: () = assert!(std::mem::offset_of!($name, header) == 0);
        // SAFETY: The ABI has only integers, and the assertion places the header.
        unsafe impl Request for $name {}
    )*};
}

// SAFETY: It is the header.
unsafe impl Request for hypertrace_header {}

requests!(
    hypertrace_cpu_info,
    hypertrace_event,
    hypertrace_follow,
    hypertrace_info,
    hypertrace_lbr_cpu,
    hypertrace_lbr_dump,
    hypertrace_lbr_filter,
    hypertrace_lbr_support,
    hypertrace_pt_advance,
    hypertrace_pt_filter,
    hypertrace_pt_mmap,
    hypertrace_pt_size,
    hypertrace_record_crash,
    hypertrace_session_id,
    hypertrace_session_info,
    hypertrace_set_cpus,
    hypertrace_trigger_add,
    hypertrace_trigger_remove
);

impl Session {
    /// Issues `command` with a request that `fill` has completed, and returns the answer.
    #[inline]
    pub(crate) fn request<R: Request>(
        &self,
        command: hypertrace_command,
        flags: u32,
        fill: impl FnOnce(&mut R),
    ) -> Result<R> {
        let mut request = R::default();
        fill(&mut request);
        let header = (&raw mut request).cast::<hypertrace_header>();
        let number = HYPERTRACE_TYPE << 8 | command;
        // SAFETY: A `Request` begins with the header. The kernel writes integers within the size
        // given there, and behind a pointer only where the caller has stored one for that purpose.
        unsafe {
            (*header).size = size_of::<R>() as u32;
            (*header).flags = flags;
            while libc::ioctl(self.file.as_raw_fd(), number.into(), header) != 0 {
                let error = io::Error::last_os_error();
                if error.kind() != io::ErrorKind::Interrupted {
                    return Err(Error::refused(&error, &*header));
                }
            }
        }
        Ok(request)
    }

    /// Issues a `command` that takes the header alone.
    pub(crate) fn command(&self, command: hypertrace_command, flags: u32) -> Result<()> {
        self.request(command, flags, |_: &mut hypertrace_header| ())
            .map(drop)
    }
}

/// A task's name, which the kernel pads with zeros.
pub(crate) fn task_name(comm: &[u8]) -> String {
    let name = comm.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}
