// SPDX-License-Identifier: MIT OR Apache-2.0

//! The code in one address space.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;

use super::bytes::Bytes;
use super::module::Module;

#[derive(Clone)]
pub(crate) struct Mapping {
    pub module: Arc<Module>,
    /// The address minus the file offset. Zero for a module without a file.
    pub bias: u64,
}

impl PartialEq for Mapping {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.module, &other.module) && self.bias == other.bias
    }
}

/// Code that was copied from memory.
#[derive(Clone)]
struct Captured {
    address: u64,
    bytes: Bytes,
}

impl Captured {
    fn part(&self, range: Range<u64>) -> &[u8] {
        &self.bytes[(range.start - self.address) as usize..(range.end - self.address) as usize]
    }
}

impl PartialEq for Captured {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address && self.bytes.as_ptr() == other.bytes.as_ptr()
    }
}

pub(crate) fn span(address: u64, size: usize) -> Range<u64> {
    address..address.saturating_add(size as u64)
}

#[derive(Clone, Default)]
pub(crate) struct Space {
    mappings: RangeMap<u64, Mapping>,
    /// Takes precedence over the files.
    captured: RangeMap<u64, Captured>,
}

impl Space {
    /// The number of entries that a clone copies.
    pub fn weight(&self) -> usize {
        self.mappings.len() + self.captured.len()
    }

    pub fn mapping(&self, address: u64) -> Option<(&Range<u64>, &Mapping)> {
        self.mappings.get_key_value(&address)
    }

    /// Whether mapping this would change what an address means.
    pub fn is_replaced_by(&self, range: &Range<u64>, mapping: &Mapping) -> bool {
        self.mappings
            .overlapping(range)
            .any(|(_, old)| old != mapping)
    }

    pub fn map(&mut self, range: Range<u64>, mapping: Mapping) {
        if range.is_empty() {
            return;
        }
        if self.is_replaced_by(&range, &mapping) {
            self.captured.remove(range.clone());
        }
        self.mappings.insert(range, mapping);
    }

    /// Whether other code has been captured at these addresses.
    pub fn is_rewritten_by(&self, address: u64, bytes: &Bytes) -> bool {
        let range = span(address, bytes.len());
        let new = Captured {
            address,
            bytes: bytes.clone(),
        };
        self.captured.overlapping(&range).any(|(held, old)| {
            let shared = held.start.max(range.start)..held.end.min(range.end);
            old.part(shared.clone()) != new.part(shared)
        })
    }

    pub fn capture(&mut self, address: u64, bytes: Bytes) {
        let range = span(address, bytes.len());
        if !range.is_empty() {
            self.captured.insert(range, Captured { address, bytes });
        }
    }

    /// The code from `address` to the end of the piece that holds it.
    pub fn code(&self, address: u64) -> Option<&[u8]> {
        if let Some((range, captured)) = self.captured.get_key_value(&address) {
            return Some(captured.part(address..range.end));
        }
        let (range, mapping) = self.mapping(address)?;
        let file = &mapping.module.binary()?.bytes;
        let code = file.get(address.wrapping_sub(mapping.bias) as usize..)?;
        Some(&code[..code.len().min((range.end - address) as usize)])
            .filter(|code| !code.is_empty())
    }

    /// Fills as much of `buffer` as there is code for, and returns that size.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < buffer.len()
            && let Some(code) = self.code(address + filled as u64)
        {
            let size = code.len().min(buffer.len() - filled);
            buffer[filled..][..size].copy_from_slice(&code[..size]);
            filled += size;
        }
        filled
    }
}
