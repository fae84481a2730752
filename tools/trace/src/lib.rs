// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes Intel PT and LBR recordings into instructions, calls and time.

#[allow(dead_code, unused_imports)]
mod code;

pub use code::{Binary, Function, Location, Module, Search, SourceLine, Sources, Symbolizer, View};
