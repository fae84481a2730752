// SPDX-License-Identifier: MIT OR Apache-2.0

//! The machine's CPUs.

use std::arch::x86_64::{__cpuid, _rdtsc};
use std::io;

/// The numbers of the online CPUs, in ascending order.
pub fn online_cpus() -> io::Result<Vec<u32>> {
    hypertrace_proc::cpus::online()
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
