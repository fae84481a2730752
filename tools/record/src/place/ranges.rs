// SPDX-License-Identifier: MIT OR Apache-2.0

//! Fits pieces of code into the few address ranges of a processor.

use anyhow::anyhow;
use hypertrace_device::{AddressRange, RangeKind};

pub fn too_many_ranges(needed: usize, most: u32) -> anyhow::Error {
    if most == 0 {
        return anyhow!("this processor cannot filter or stop by address");
    }
    anyhow!("the filters and stops need {needed} address ranges, and the processor has {most}")
}

/// Joins the ranges that touch, and keeps their order otherwise, with a filter first. With
/// `filters`, the result has one even before any code is found, or everything would be traced.
pub fn merged(ranges: impl Iterator<Item = AddressRange>, filters: bool) -> Vec<AddressRange> {
    let mut merged: Vec<AddressRange> = Vec::new();
    for mut range in ranges {
        let mut position = merged.len();
        while let Some(index) = merged.iter().position(|other| {
            other.kind == range.kind
                && other.first <= range.last.saturating_add(1)
                && range.first <= other.last.saturating_add(1)
        }) {
            let other = merged.remove(index);
            (range.first, range.last) = (range.first.min(other.first), range.last.max(other.last));
            position = position.min(index);
        }
        merged.insert(position, range);
    }
    if filters {
        let first = merged
            .iter()
            .position(|range| range.kind == RangeKind::Filter);
        let nothing = AddressRange {
            first: 0,
            last: 0,
            kind: RangeKind::Filter,
        };
        let filter = first.map_or(nothing, |index| merged.remove(index));
        merged.insert(0, filter);
    }
    merged
}

/// Joins the filters that lie closest until `most` ranges are left, or no more can be joined.
pub fn widened(mut ranges: Vec<AddressRange>, most: usize) -> Vec<AddressRange> {
    ranges.sort_by_key(|range| (range.kind != RangeKind::Filter, range.first));
    while ranges.len() > most {
        let pairs = (1..ranges.len()).filter(|&next| ranges[next].kind == RangeKind::Filter);
        let Some(next) = pairs.min_by_key(|&next| ranges[next].first - ranges[next - 1].last)
        else {
            break;
        };
        ranges[next - 1].last = ranges.remove(next).last;
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_keeps_the_same_addresses_in_the_fewest_ranges() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let mut range = |_| {
                let (first, kind) = (
                    random.u64(1..40),
                    [RangeKind::Filter, RangeKind::Stop][random.usize(..2)],
                );
                AddressRange {
                    first,
                    last: first + random.u64(..6),
                    kind,
                }
            };
            let ranges: Vec<_> = (0..6).map(&mut range).collect();
            let result = merged(ranges.iter().copied(), false);
            let mut runs = 0;
            for kind in [RangeKind::Filter, RangeKind::Stop] {
                let has = |ranges: &[AddressRange], at| {
                    ranges
                        .iter()
                        .any(|range| range.kind == kind && (range.first..=range.last).contains(&at))
                };
                assert!((0..50).all(|at| has(&ranges, at) == has(&result, at)));
                runs += (1..50)
                    .filter(|&at| has(&ranges, at) && !has(&ranges, at - 1))
                    .count();
            }
            assert_eq!(result.len(), runs);
        }
    }

    #[test]
    fn a_filter_that_is_not_found_yet_traces_nothing() {
        assert_eq!(
            merged([].into_iter(), true),
            [AddressRange {
                first: 0,
                last: 0,
                kind: RangeKind::Filter
            }]
        );
    }
}
