// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads and writes perf.data files that hold Intel PT traces and LBR samples.

#![warn(missing_docs)]

pub mod extra;
mod format;
pub mod read;
pub mod write;
