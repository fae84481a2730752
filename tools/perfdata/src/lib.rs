// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads and writes perf.data files that hold Intel PT traces and LBR samples.

pub mod extra;
pub mod read;
pub mod write;
