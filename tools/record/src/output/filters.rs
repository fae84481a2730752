// SPDX-License-Identifier: MIT OR Apache-2.0

//! Describes address filters as `perf record --filter` would, for perf's decoder.

use std::collections::BTreeSet;

use hypertrace_device::{AddressRange, RangeKind};
use hypertrace_perfdata::read::Mapping;

/// perf knows filters by file and offset, so it takes the mappings that they fell into.
#[derive(Default)]
pub struct Filters {
    /// Every filter that has been in force, by its first and its last address.
    ranges: BTreeSet<(u64, u64)>,
    /// The start, the end, the offset and the path.
    mappings: BTreeSet<(u64, u64, u64, Vec<u8>)>,
}

impl Filters {
    pub fn add(&mut self, ranges: &[AddressRange]) {
        let filters = ranges
            .iter()
            .filter(|range| range.kind == RangeKind::Filter);
        self.ranges
            .extend(filters.map(|range| (range.first, range.last)));
    }

    pub fn observe(&mut self, mapping: &Mapping) {
        let end = mapping.start.saturating_add(mapping.size);
        self.mappings
            .insert((mapping.start, end, mapping.offset, mapping.path.into()));
    }

    pub fn text(&self) -> Vec<u8> {
        let mut filters = BTreeSet::new();
        for &(first, last) in self.ranges.iter().filter(|(first, _)| first >> 63 != 0) {
            filters.insert(format!("filter {first:#x}/{:#x}", last - first + 1).into_bytes());
        }
        for (start, end, offset, path) in &self.mappings {
            for &(first, last) in self
                .ranges
                .range(..(*end, 0))
                .filter(|(_, last)| last >= start)
            {
                // perf's syntax cannot quote these, and a filter that it lacks would mislead it.
                if path.iter().any(|byte| b" ,\t\n".contains(byte)) {
                    return Vec::new();
                }
                let (first, end) = (first.max(*start), last.saturating_add(1).min(*end));
                let place = format!(
                    "filter {:#x}/{:#x}@",
                    offset.wrapping_add(first - start),
                    end - first
                );
                filters.insert([place.as_bytes(), path].concat());
            }
        }
        Vec::from_iter(filters).join(&b',')
    }
}
