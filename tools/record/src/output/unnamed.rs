// SPDX-License-Identifier: MIT OR Apache-2.0

//! The kernel's code that no symbol leads to, such as thunks and seccomp filters.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::ops::Range;

use crate::system::PAGE_SIZE;

/// The unit in which the kernel hands out memory for small programs.
const CHUNK: usize = 64;
const INT3: u8 = 0xcc;

fn is_code(chunk: &[u8]) -> bool {
    chunk != [INT3; CHUNK] && chunk != [0; CHUNK]
}

fn hash(chunk: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(chunk)
}

/// Remembers what has been copied.
#[derive(Default)]
pub struct UnnamedCode {
    /// By the chunks' addresses.
    hashes: HashMap<u64, u64>,
}

impl UnnamedCode {
    pub fn forget(&mut self, range: Range<u64>) {
        self.hashes.retain(|address, _| !range.contains(address));
    }

    /// The parts of the `bytes` at `address` that a recording lacks. A page is first copied whole.
    /// After that, code that is freed stays in the recording, where the trace may still need it.
    pub fn news(&mut self, address: u64, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut news: Vec<Range<usize>> = Vec::new();
        let page_size = PAGE_SIZE as usize;
        for (start, page) in (0..).step_by(page_size).zip(bytes.chunks(page_size)) {
            if !page.chunks(CHUNK).any(is_code) {
                continue;
            }
            for (at, chunk) in (start..).step_by(CHUNK).zip(page.chunks(CHUNK)) {
                let (key, hash) = (address + at as u64, hash(chunk));
                let known = self.hashes.get(&key);
                if known.is_some_and(|&known| known == hash || !is_code(chunk)) {
                    continue;
                }
                self.hashes.insert(key, hash);
                match news.last_mut() {
                    Some(last) if last.end == at => last.end += chunk.len(),
                    _ => news.push(at..at + chunk.len()),
                }
            }
        }
        news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_code_is_copied_once_and_freed_code_is_kept() {
        let (mut copied, mut pool) = (UnnamedCode::default(), vec![INT3; 0x4000]);
        let mut news = |pool: &[u8]| {
            let news = copied.news(0xffff_ffff_c000_0000, pool).into_iter();
            Vec::from_iter(news.map(|range| (range.start, range.end)))
        };
        pool[..0x1000].fill(0);
        assert_eq!(news(&pool), []);
        pool[0x1020] = 0xff;
        pool[0x3fff] = 0xc3;
        assert_eq!(news(&pool), [(0x1000, 0x2000), (0x3000, 0x4000)]);
        assert_eq!(news(&pool), []);
        pool[0x1020] = INT3;
        pool[0x1070..0x1090].fill(0x90);
        assert_eq!(news(&pool), [(0x1040, 0x10c0)]);
    }
}
