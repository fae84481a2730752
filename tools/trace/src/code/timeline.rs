// SPDX-License-Identifier: MIT OR Apache-2.0

//! What each address has held, and when.

use std::collections::BTreeMap;
use std::ops::Range;

use hypertrace_perfdata::extra::Window;

/// The time within which something ran, from the earliest to the latest that it may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub from: u64,
    pub to: u64,
}

impl Span {
    pub fn at(time: u64) -> Self {
        Self {
            from: time,
            to: time,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Version<T> {
    pub since: Window,
    pub value: T,
}

#[derive(Clone)]
struct Piece<T> {
    end: u64,
    /// The oldest first. There is at least one.
    versions: Vec<Version<T>>,
}

/// Values for ranges of addresses. Each lasts until the next, and the first is there from the start.
#[derive(Clone)]
pub(crate) struct Timeline<T> {
    pieces: BTreeMap<u64, Piece<T>>,
    /// How many versions it holds.
    pub weight: usize,
}

impl<T> Default for Timeline<T> {
    fn default() -> Self {
        Self {
            pieces: BTreeMap::new(),
            weight: 0,
        }
    }
}

impl<T: Clone> Timeline<T> {
    fn split(&mut self, at: u64) {
        let before = self.pieces.range_mut(..at).next_back();
        if let Some((_, piece)) = before.filter(|(_, piece)| piece.end > at) {
            let rest = piece.clone();
            piece.end = at;
            self.weight += rest.versions.len();
            self.pieces.insert(at, rest);
        }
    }

    /// The pieces that overlap `range`, cut down to it, with all their versions.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &[Version<T>])> {
        let before = self.pieces.range(..=range.start).next_back();
        let first = before.map_or(range.start, |(&start, _)| start);
        let pieces = self.pieces.range(first..range.end.max(first));
        pieces
            .map(move |(&start, piece)| {
                (
                    start.max(range.start)..piece.end.min(range.end),
                    &*piece.versions,
                )
            })
            .filter(|(range, _)| !range.is_empty())
    }

    /// Gives the parts of `range` that never had a value this one.
    pub fn fill(&mut self, range: Range<u64>, since: Window, value: &T) {
        let taken = Vec::from_iter(self.within(range.clone()).map(|(taken, _)| taken));
        let mut start = range.start;
        for next in taken
            .into_iter()
            .chain(std::iter::once(range.end..range.end))
        {
            if start < next.start {
                let versions = vec![Version {
                    since,
                    value: value.clone(),
                }];
                self.pieces.insert(
                    start,
                    Piece {
                        end: next.start,
                        versions,
                    },
                );
                self.weight += 1;
            }
            start = next.end;
        }
    }

    /// Makes `value` the newest of `range`, wherever `differs` says that it is news. Tells whether it
    /// has replaced anything.
    pub fn insert(
        &mut self,
        range: Range<u64>,
        since: Window,
        value: &T,
        differs: impl Fn(&T, &Range<u64>) -> bool,
    ) -> bool {
        let is_stale = |(part, versions): &(Range<u64>, &[Version<T>])| {
            versions
                .last()
                .is_some_and(|newest| differs(&newest.value, part))
        };
        let stale = Vec::from_iter(
            self.within(range.clone())
                .filter(is_stale)
                .map(|(part, _)| part),
        );
        for part in &stale {
            self.split(part.start);
            self.split(part.end);
            let versions = &mut self
                .pieces
                .get_mut(&part.start)
                .expect("it was split off")
                .versions;
            // What came at the very same moment never ran.
            versions.pop_if(|newest| newest.since == since && since.earliest == since.latest);
            let before = versions
                .last()
                .map_or(Window::default(), |newest| newest.since);
            let since = Window {
                earliest: since.earliest.max(before.earliest),
                latest: since.latest.max(before.latest),
            };
            versions.push(Version {
                since,
                value: value.clone(),
            });
            self.weight += 1;
        }
        self.fill(range, since, value);
        !stale.is_empty()
    }

    /// The versions that `address` may have had during `span`, and up to where the same goes.
    pub fn during(&self, address: u64, span: Span) -> (&[Version<T>], u64) {
        match self.pieces.range(..=address).next_back() {
            Some((_, piece)) if address < piece.end => (possible(&piece.versions, span), piece.end),
            _ => {
                let next = self.pieces.range(address..).next();
                (&[], next.map_or(u64::MAX, |(&start, _)| start))
            }
        }
    }

    /// A copy of what was certain at `time`, without its past.
    pub fn as_of(&self, time: u64) -> Self {
        let pieces = self.pieces.iter().filter_map(|(&start, piece)| {
            let past = piece
                .versions
                .partition_point(|version| version.since.latest <= time);
            let value = piece.versions[..past].last()?.value.clone();
            let versions = vec![Version {
                since: Window::default(),
                value,
            }];
            Some((
                start,
                Piece {
                    end: piece.end,
                    versions,
                },
            ))
        });
        let pieces = BTreeMap::from_iter(pieces);
        Self {
            weight: pieces.len(),
            pieces,
        }
    }
}

fn possible<T>(versions: &[Version<T>], span: Span) -> &[Version<T>] {
    let first = versions[1..].partition_point(|next| next.since.latest <= span.from);
    let last = versions[1..].partition_point(|next| next.since.earliest <= span.to);
    &versions[first..=last.max(first)]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Against a list of changes for each address.
    #[test]
    fn every_value_that_may_have_held_is_found() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let (mut timeline, mut lists) = (Timeline::default(), vec![Vec::new(); 24]);
            for step in 1..12 {
                let since = Window {
                    earliest: 10 * step - random.u64(..10),
                    latest: 10 * step,
                };
                let (start, value) = (random.u64(..16), random.u8(..4));
                let range = start..start + random.u64(1..8);
                timeline.insert(range.clone(), since, &value, |old, _| *old != value);
                for list in range.map(|address| address as usize) {
                    if lists[list].last().is_none_or(|&(_, old)| old != value) {
                        lists[list].push((since, value));
                    }
                }
            }
            for (address, list) in (0..).zip(&lists) {
                let from = random.u64(..120);
                let span = Span {
                    from,
                    to: from + random.u64(..20),
                };
                let may_hold = |&index: &usize| {
                    (index == 0 || list[index].0.earliest <= span.to)
                        && list
                            .get(index + 1)
                            .is_none_or(|next| next.0.latest > span.from)
                };
                let expected = (0..list.len()).filter(may_hold).map(|index| list[index].1);
                let found = timeline.during(address, span).0.iter();
                assert!(found.map(|version| version.value).eq(expected));
            }
        }
    }
}
