// SPDX-License-Identifier: MIT OR Apache-2.0

//! The machine's CPUs, and which of them a thread may use.

use std::{fs, io};

/// One bit for each of the 8192 CPUs that a kernel can have. The C library's set has 1024.
type Mask = [u64; 128];

fn listed(name: &str) -> io::Result<Vec<u32>> {
    let list = fs::read_to_string(format!("/sys/devices/system/cpu/{name}"))?;
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    Ok(list.trim().split(',').filter_map(range).flatten().collect())
}

/// The CPUs that are online, in ascending order.
pub fn online() -> io::Result<Vec<u32>> {
    listed("online")
}

/// Those that are plugged in, online or not.
pub fn present() -> io::Result<Vec<u32>> {
    listed("present")
}

/// Those that the calling thread may run on.
pub fn allowed() -> io::Result<Vec<u32>> {
    let mut mask: Mask = [0; _];
    // SAFETY: The mask has the size that is given.
    if unsafe { libc::sched_getaffinity(0, size_of::<Mask>(), mask.as_mut_ptr().cast()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let is_set = |cpu: &u32| mask[*cpu as usize / 64] >> (cpu % 64) & 1 != 0;
    Ok((0..64 * mask.len() as u32).filter(is_set).collect())
}

/// Confines a thread, where 0 is the caller, to `cpus`.
pub fn pin(tid: u32, cpus: &[u32]) -> io::Result<()> {
    let mut mask: Mask = [0; _];
    for &cpu in cpus {
        let word = mask.get_mut(cpu as usize / 64);
        *word.ok_or(io::ErrorKind::InvalidInput)? |= 1 << (cpu % 64);
    }
    // SAFETY: The mask has the size that is given.
    match unsafe { libc::sched_setaffinity(tid as i32, size_of::<Mask>(), mask.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Confines every thread of a process. Its later threads and children inherit that.
pub fn pin_process(pid: u32, cpus: &[u32]) -> io::Result<()> {
    for thread in crate::threads(pid) {
        match pin(thread, cpus) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            result => result?,
        }
    }
    Ok(())
}

/// Runs for a moment on each of `cpus` that allows it, which switches out whoever was there.
pub fn visit(cpus: &[u32]) -> io::Result<()> {
    let home = allowed()?;
    for &cpu in cpus {
        // One that is offline, or not in our cpuset, cannot be visited.
        let _ = pin(0, &[cpu]);
    }
    pin(0, &home)
}
