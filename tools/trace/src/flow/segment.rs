// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts a stream at its PSB packets, where decoding can begin afresh.

use std::iter;
use std::ops::Range;

use memchr::memmem;

use super::clock::{Clock, Timing};
use super::packet::{PSB, Packet, Parser};
use crate::code::Bytes;
use crate::recording::Stretch;

/// More than any PSB and its status packets take.
const MAX_HEADER: u64 = 512;
const SEARCH_WINDOW: u64 = 32 << 10;

/// The packets from one PSB up to the next.
#[derive(Clone)]
pub(crate) struct Segment {
    /// Goes on through the next PSB's header, which tells where this segment's flow ends.
    pub bytes: Bytes,
    pub size: usize,
    /// The position in the stretch.
    pub start: u64,
}

/// The first PSB that begins in `range`.
pub(crate) fn find_psb(stretch: &Stretch, range: Range<u64>) -> Option<u64> {
    let end = range.end.min(stretch.size());
    (range.start..end)
        .step_by(SEARCH_WINDOW as usize)
        .find_map(|start| {
            let size = SEARCH_WINDOW.min(end - start);
            let window = stretch.bytes(start..start + size + PSB.len() as u64 + 2);
            let mut found = memmem::find(&window, &PSB)?;
            // The packet before may end in the same two bytes.
            while window[found + PSB.len()..].starts_with(&PSB[..2]) {
                found += 2;
            }
            Some(found as u64)
                .filter(|&found| found < size)
                .map(|found| start + found)
        })
}

impl Segment {
    /// The segment whose PSB is at `start`.
    pub fn at(stretch: &Stretch, start: u64) -> Self {
        let end = find_psb(stretch, start + 1..u64::MAX).unwrap_or(stretch.size());
        let (bytes, size) = (
            stretch.bytes(start..end + MAX_HEADER),
            (end - start) as usize,
        );
        let (mut parser, mut header_end) = (Parser::default(), size);
        while let Ok((packet, length)) = parser.parse(&bytes[header_end..]) {
            header_end += length;
            if matches!(packet, Packet::PsbEnd | Packet::Ovf) {
                break;
            }
        }
        Self {
            bytes: bytes.slice(0..header_end),
            size,
            start,
        }
    }

    /// The last segment that begins before `position`.
    pub fn before(stretch: &Stretch, position: u64) -> Option<Self> {
        let mut end = position.min(stretch.size());
        while end > 0 {
            let start = end.saturating_sub(SEARCH_WINDOW);
            let next = |&psb: &u64| find_psb(stretch, psb + 1..end);
            if let Some(last) = iter::successors(find_psb(stretch, start..end), next).last() {
                return Some(Self::at(stretch, last));
            }
            end = start;
        }
        None
    }

    /// The time in the next segment's header.
    pub fn end_time(&self, timing: Timing) -> Option<u64> {
        let next = Self {
            bytes: self.bytes.slice(self.size..usize::MAX),
            size: self.bytes.len() - self.size,
            start: 0,
        };
        next.time(timing)
    }

    /// The time in the header, unless that is a virtual machine's.
    pub fn time(&self, timing: Timing) -> Option<u64> {
        let tsc = self.header().find_map(|packet| match packet {
            Packet::Tsc(tsc) => Some(tsc),
            _ => None,
        });
        Some(timing.time(tsc?)).filter(|&time| time != 0 && !self.begins_in_guest())
    }

    /// All the segments of `stretch`.
    pub fn all(stretch: &Stretch) -> impl Iterator<Item = Self> {
        Self::all_from(stretch, 0)
    }

    pub fn all_from(stretch: &Stretch, offset: u64) -> impl Iterator<Item = Self> {
        let first = find_psb(stretch, offset..u64::MAX).map(|start| Self::at(stretch, start));
        iter::successors(first, move |segment| {
            let next = segment.start + segment.size as u64;
            (next < stretch.size()).then(|| Self::at(stretch, next))
        })
    }

    /// The packets, up to a bad one.
    pub fn packets(&self) -> impl Iterator<Item = Packet> {
        let (mut parser, mut rest) = (Parser::default(), &self.bytes[..self.size]);
        iter::from_fn(move || {
            let (packet, length) = parser.parse(rest).ok()?;
            rest = &rest[length..];
            Some(packet)
        })
    }

    pub fn header(&self) -> impl Iterator<Item = Packet> {
        self.packets()
            .take_while(|packet| !matches!(packet, Packet::PsbEnd | Packet::Ovf))
    }

    pub fn begins_in_guest(&self) -> bool {
        self.header()
            .any(|packet| matches!(packet, Packet::Pip { guest: true, .. }))
    }

    /// The clock before the first packet. A PSB in a virtual machine does not give the host's
    /// time, so that has to come from the segments before.
    pub fn clock(&self, stretch: &Stretch, timing: Timing) -> Clock {
        if !self.begins_in_guest() {
            return Clock::new(timing);
        }
        let clocks = stretch
            .host_clocks
            .get_or_init(|| host_clocks(stretch, timing));
        match clocks.binary_search_by_key(&self.start, |&(start, _)| start) {
            Ok(index) => clocks[index].1,
            Err(_) => Clock::new(timing),
        }
    }
}

/// The start of each segment that begins in a virtual machine, and the host's clock there.
fn host_clocks(stretch: &Stretch, timing: Timing) -> Vec<(u64, Clock)> {
    let (mut clocks, mut clock) = (Vec::new(), Clock::new(timing));
    for segment in Segment::all(stretch) {
        clock.in_guest = segment.begins_in_guest();
        if clock.in_guest {
            clocks.push((segment.start, clock));
        }
        segment.packets().for_each(|packet| clock.update(packet));
    }
    clocks
}
