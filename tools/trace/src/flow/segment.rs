// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts a stream at its PSB packets, where decoding can begin afresh.

use std::ops::Range;

use memchr::memmem;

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
        }
    }
}
