// SPDX-License-Identifier: MIT OR Apache-2.0

//! Live processes, CPUs and kernel symbols, as `/proc` and `/sys` show them. A process that has gone
//! looks empty.
//!
//! The `procfs` crate does not serve: it reads `maps` and `status` as UTF-8, and so fails on a
//! process that has one file or thread name in another encoding.
//!
//! This crate is shared by the hypertrace tools, and is not meant for other programs.

pub mod cpus;
pub mod kallsyms;
mod layout;
mod maps;
mod memory;
mod tasks;

use std::fs::{self, File};
use std::path::Path;

pub use layout::{Layout, Object};
pub use maps::{Map, all_maps, mapped_file_names, maps, program_link, root_of};
pub use memory::{Memory, PAGE_SIZE, Pages, vdso};
pub use tasks::*;

/// Opens a regular file. Anything else might block, or act on being opened.
pub fn open_regular(path: &Path) -> Option<File> {
    File::open(Some(path).filter(|path| path.is_file())?).ok()
}

/// A setting such as `kernel/osrelease`.
pub fn sysctl(name: &str) -> Option<String> {
    let text = fs::read_to_string(Path::new("/proc/sys").join(name)).ok()?;
    Some(text.trim().to_owned())
}
