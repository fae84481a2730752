// SPDX-License-Identifier: MIT OR Apache-2.0

//! What Linux tells and does: the kernel's memory, perf events, signals, child processes.

pub mod cpus;
pub mod elf;
pub mod hotplug;
pub mod kallsyms;
pub mod kcore;
pub mod launch;
pub mod perf;
pub mod signals;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub use hypertrace_proc::{self as proc, PAGE_SIZE};

/// Waits until one of `files` is readable or the time is up, and tells which are.
pub fn wait<'f>(
    files: impl IntoIterator<Item = BorrowedFd<'f>>,
    time: Duration,
) -> io::Result<Vec<bool>> {
    let watch = |file| PollFd::from_borrowed_fd(file, PollFlags::IN);
    let mut watched: Vec<_> = files.into_iter().map(watch).collect();
    match poll(&mut watched, Timespec::try_from(time).ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(watched
        .iter()
        .map(|file| !file.revents().is_empty())
        .collect())
}

/// Turns the -1 of a C function into its errno.
fn checked<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// The bytes of a file, of a pipe, or for `-` of standard input.
pub fn read_file(path: &Path) -> anyhow::Result<Vec<u8>> {
    const LIMIT: u64 = 1 << 30;
    let mut bytes = Vec::new();
    let source = if path == Path::new("-") {
        Path::new("/dev/stdin")
    } else {
        path
    };
    File::open(source)
        .and_then(|file| file.take(LIMIT + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    anyhow::ensure!(
        bytes.len() as u64 <= LIMIT,
        "{} is larger than the limit of 1 GiB",
        path.display()
    );
    Ok(bytes)
}
