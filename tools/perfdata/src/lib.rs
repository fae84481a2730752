// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads and writes perf.data files that hold Intel PT traces and LBR samples.
//!
//! The `linux-perf-data` crate does not serve. It copies each record, trace data included, where a
//! decoder must seek in gigabytes that stay mapped. And it cannot write.

#![warn(missing_docs)]

pub mod extra;
mod format;
pub mod read;
pub mod write;
