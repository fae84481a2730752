// SPDX-License-Identifier: MIT OR Apache-2.0

//! The memory of a process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::{folder_of, maps};

pub const PAGE_SIZE: u64 = 4096;

const PAGES_PER_READ: u64 = 4096;
// Bits of an entry of `/proc/PID/pagemap`.
const PRESENT_OR_SWAPPED: u64 = 3 << 62;
const FILE_OR_SHARED: u64 = 1 << 61;

/// Which pages are of interest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pages {
    /// Those that have been touched. JIT compilers reserve far more than they use.
    Resident,
    /// Those of a file that the process has written to.
    Modified,
}

pub struct Memory {
    bytes: File,
    pagemap: Option<File>,
}

impl Memory {
    pub fn open(pid: u32) -> io::Result<Self> {
        let folder = folder_of(pid);
        Ok(Self {
            bytes: File::open(folder.join("mem"))?,
            pagemap: File::open(folder.join("pagemap")).ok(),
        })
    }

    pub fn read(&self, range: &Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.bytes.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    /// The addresses of the `wanted` pages of `range`. Fails once the process has gone.
    pub fn pages(&self, range: &Range<u64>, wanted: Pages) -> io::Result<Vec<u64>> {
        let (mut pages, end) = (Vec::new(), range.end.div_ceil(PAGE_SIZE));
        let is_wanted = |entry: u64| {
            entry & PRESENT_OR_SWAPPED != 0
                && (wanted == Pages::Resident || entry & FILE_OR_SHARED == 0)
        };
        for first in (range.start / PAGE_SIZE..end).step_by(PAGES_PER_READ as usize) {
            let mut entries = vec![0xff; (end - first).min(PAGES_PER_READ) as usize * 8];
            if let Some(pagemap) = &self.pagemap {
                pagemap.read_exact_at(&mut entries, first * 8)?;
            }
            let numbered = (first..).zip(entries.as_chunks().0);
            let found = numbered.filter(|(_, entry)| is_wanted(u64::from_le_bytes(**entry)));
            pages.extend(found.map(|(page, _)| page * PAGE_SIZE));
        }
        Ok(pages)
    }
}

/// The vDSO of this process, which is that of every 64-bit process.
pub fn vdso() -> Option<Vec<u8>> {
    let pid = std::process::id();
    let is_vdso = |map: &crate::Map| map.path == Path::new("[vdso]");
    let map = maps(pid).into_iter().find(is_vdso)?;
    Memory::open(pid).ok()?.read(&map.range).ok()
}
