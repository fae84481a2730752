// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shared, immutable bytes from a mapped file or from memory.

use std::fs::{self, File};
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct Bytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl Bytes {
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let range = 0..owner.as_ref().len();
        let owner = Arc::new(owner);
        Self { owner, range }
    }

    /// Maps a regular file. A recording may name any path, and opening a FIFO would block.
    pub fn map(path: &Path) -> io::Result<Self> {
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Self::map_file(&File::open(path)?)
    }

    pub fn map_file(file: &File) -> io::Result<Self> {
        // SAFETY: The mapping is private to us and read-only. As for every tool that maps its
        // input, the file must not be rewritten while it is being read.
        Ok(Self::new(unsafe { memmap2::Mmap::map(file) }?))
    }

    /// The part of `range` that exists.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len());
        Self {
            owner: self.owner.clone(),
            range: self.range.start + range.start.min(end)..self.range.start + end,
        }
    }

    /// Shares `part` if it is borrowed from `self`, and otherwise copies it.
    pub fn share(&self, part: &[u8]) -> Self {
        let start = part.as_ptr().addr().wrapping_sub(self.as_ptr().addr());
        match start < self.len() {
            true => self.slice(start..start + part.len()),
            false => Self::new(part.to_vec()),
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}
