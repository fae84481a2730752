// SPDX-License-Identifier: MIT OR Apache-2.0

//! The numbers of perf.data that reading and writing share, without their `PERF_` prefixes.

pub const MAGIC: [u8; 8] = *b"PERFILE2";
pub const PIPE_HEADER_SIZE: u64 = 16;
pub const MAX_BUILD_ID: usize = 20;

// Kinds of record. Those from 64 on are made by perf, not by the kernel.
pub const MMAP: u32 = 1;
pub const LOST: u32 = 2;
pub const COMM: u32 = 3;
pub const EXIT: u32 = 4;
pub const FORK: u32 = 7;
pub const SAMPLE: u32 = 9;
pub const MMAP2: u32 = 10;
pub const AUX: u32 = 11;
pub const ITRACE_START: u32 = 12;
pub const SWITCH: u32 = 14;
pub const SWITCH_CPU_WIDE: u32 = 15;
pub const KSYMBOL: u32 = 17;
pub const TEXT_POKE: u32 = 20;
pub const HEADER_ATTR: u32 = 64;
pub const HEADER_EVENT_TYPE: u32 = 65;
pub const HEADER_TRACING_DATA: u32 = 66;
pub const HEADER_BUILD_ID: u32 = 67;
pub const FINISHED_ROUND: u32 = 68;
pub const AUXTRACE_INFO: u32 = 70;
pub const AUXTRACE: u32 = 71;
pub const HEADER_FEATURE: u32 = 80;
pub const COMPRESSED: u32 = 81;
pub const COMPRESSED2: u32 = 83;

// A record's `misc` field. The upper bits depend on its kind.
pub const MISC_KERNEL: u16 = 1;
pub const MISC_USER: u16 = 2;
pub const MISC_MMAP_DATA: u16 = 1 << 13;
pub const MISC_COMM_EXEC: u16 = 1 << 13;
pub const MISC_SWITCH_OUT: u16 = 1 << 13;
pub const MISC_MMAP_BUILD_ID: u16 = 1 << 14;
pub const MISC_BUILD_ID_SIZE: u16 = 1 << 15;

// The sections that end a file.
pub const FEATURE_BUILD_ID: u64 = 2;
pub const FEATURE_OSRELEASE: u64 = 4;
pub const FEATURE_ARCH: u64 = 6;
pub const FEATURE_CPU_COUNT: u64 = 7;
pub const FEATURE_CPUID: u64 = 9;
pub const FEATURE_EVENT_NAMES: u64 = 12;
pub const FEATURE_BRANCH_STACK: u64 = 15;
pub const FEATURE_AUXTRACE: u64 = 18;

pub const AUXTRACE_INTEL_PT: u32 = 1;
pub const AUX_TRUNCATED: u64 = 1;
pub const KSYMBOL_UNREGISTER: u16 = 1;
/// In the flags of an attribute.
pub const SAMPLE_ID_ALL: u64 = 1 << 18;

// The protection and the flags of a mapping.
pub const READ_AND_EXECUTE: u32 = 5;
pub const PROT_WRITE: u32 = 2;
pub const MAP_SHARED: u32 = 1;
pub const MAP_PRIVATE: u32 = 2;
