// SPDX-License-Identifier: MIT OR Apache-2.0

//! The machine's CPUs.

use std::arch::x86_64::{__cpuid, _rdtsc};
use std::{fs, io};

/// One bit for each of the 8192 CPUs that a kernel can have.
type Mask = [u64; 128];

/// The numbers of the online CPUs, in ascending order.
pub fn online_cpus() -> io::Result<Vec<u32>> {
    let list = fs::read_to_string("/sys/devices/system/cpu/online")?;
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    Ok(list.trim().split(',').filter_map(range).flatten().collect())
}

fn set_affinity(tid: u32, mask: &Mask) -> io::Result<()> {
    // SAFETY: The mask has the size that is given.
    super::checked(unsafe {
        libc::sched_setaffinity(tid as i32, size_of::<Mask>(), mask.as_ptr().cast())
    })
    .map(drop)
}

/// Confines a thread, where 0 is the caller, to `cpus`.
pub fn pin(tid: u32, cpus: &[u32]) -> io::Result<()> {
    let mut mask: Mask = [0; _];
    for &cpu in cpus {
        *mask
            .get_mut(cpu as usize / 64)
            .ok_or(io::ErrorKind::InvalidInput)? |= 1 << (cpu % 64);
    }
    set_affinity(tid, &mask)
}

/// Runs for a moment on each of `cpus` that allows it, which switches out whoever was there.
pub fn visit(cpus: &[u32]) -> io::Result<()> {
    let mut home: Mask = [0; _];
    // SAFETY: The mask has the size that is given.
    super::checked(unsafe {
        libc::sched_getaffinity(0, size_of::<Mask>(), home.as_mut_ptr().cast())
    })?;
    for &cpu in cpus {
        let _ = pin(0, &[cpu]);
    }
    set_affinity(0, &home)
}

/// EAX, EBX, ECX and EDX of a leaf of CPUID, or zeros if the processor lacks it.
#[allow(unused_unsafe, reason = "the intrinsic is safe in newer Rust")]
pub fn cpuid(leaf: u32) -> [u32; 4] {
    // SAFETY: Every x86-64 processor has CPUID.
    let (limit, answer) = unsafe { (__cpuid(leaf & 1 << 31).eax, __cpuid(leaf)) };
    if leaf > limit {
        [0; 4]
    } else {
        [answer.eax, answer.ebx, answer.ecx, answer.edx]
    }
}

/// The processor's vendor, such as `GenuineIntel`.
pub fn vendor() -> String {
    let [_, first, third, second] = cpuid(0);
    String::from_utf8_lossy([first, second, third].map(u32::to_le_bytes).as_flattened()).into()
}

pub fn tsc() -> u64 {
    // SAFETY: Every x86-64 processor has RDTSC.
    unsafe { _rdtsc() }
}
