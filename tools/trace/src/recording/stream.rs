// SPDX-License-Identifier: MIT OR Apache-2.0

//! The bytes that one trace buffer produced, put together from their pieces.

use std::ops::Range;
use std::sync::OnceLock;

use memchr::memmem;

use crate::Cause;
use crate::code::Bytes;
use crate::flow::{Clock, PSB, find_psb};

/// Pieces are padded to a multiple of this.
const ALIGNMENT: u64 = 8;

/// Bytes without a hole.
#[derive(Default)]
pub(crate) struct Stretch {
    /// The position in the stream.
    pub offset: u64,
    /// Each with its position in the stretch.
    pieces: Vec<(u64, Bytes)>,
    /// Why data is missing before it, and how many bytes, or zero if that is unknown.
    pub loss: Option<(Cause, u64)>,
    /// Whether it comes from a ring, and may thus begin anywhere.
    from_ring: bool,
    /// See [`Segment::clock`](crate::flow::Segment::clock).
    pub host_clocks: OnceLock<Vec<(u64, Clock)>>,
}

impl Stretch {
    pub fn size(&self) -> u64 {
        self.pieces
            .last()
            .map_or(0, |(start, bytes)| start + bytes.len() as u64)
    }

    fn append(&mut self, bytes: Bytes) {
        if !bytes.is_empty() {
            self.pieces.push((self.size(), bytes));
        }
    }

    /// The part of `range` that exists. It is only copied if it spans pieces.
    pub fn bytes(&self, range: Range<u64>) -> Bytes {
        let first = self
            .pieces
            .partition_point(|(start, _)| *start <= range.start)
            .saturating_sub(1);
        let pieces = self.pieces[first..]
            .iter()
            .take_while(|(start, _)| *start < range.end);
        let mut parts: Vec<_> = pieces
            .map(|(start, bytes)| {
                bytes.slice(
                    range.start.saturating_sub(*start) as usize..(range.end - start) as usize,
                )
            })
            .collect();
        match parts.len() {
            1 => parts.remove(0),
            _ => Bytes::new(
                parts
                    .iter()
                    .map(|part| &**part)
                    .collect::<Vec<_>>()
                    .concat(),
            ),
        }
    }

    /// What cannot be decoded before the first PSB, with its size.
    pub fn opening_gap(&self) -> Option<(Cause, u64)> {
        let first = find_psb(self, 0..u64::MAX);
        let skipped = first.unwrap_or(self.size());
        let is_padding = || {
            self.bytes(0..skipped.min(1 << 20))
                .iter()
                .all(|&byte| byte == 0)
        };
        match self.loss {
            Some((cause, 0)) => Some((cause, 0)),
            Some((cause, lost)) => Some((cause, lost.saturating_add(skipped))),
            None if self.from_ring && first.is_some() || is_padding() => None,
            None => Some((Cause::NoSync, skipped)),
        }
    }
}

/// The trace of one CPU or thread, within one snapshot.
#[derive(Default)]
pub(crate) struct Stream {
    pub cpu: Option<u32>,
    /// The index of the only thread that it traces.
    pub thread: Option<u32>,
    pub snapshot: usize,
    /// Whether it is a ring's, which had overwritten older trace.
    pub has_wrapped: bool,
    /// A time by which it had ended.
    pub collected: Option<u64>,
    pub stretches: Vec<Stretch>,
}

/// A place in a stream at which data is known to be missing.
#[derive(Clone, Copy)]
pub(super) struct Loss {
    pub offset: u64,
    pub cause: Cause,
    pub bytes: u64,
}

/// Joins pieces, each with its position in the stream, and parts them again at `losses`.
pub(super) fn assemble(
    pieces: &[(u64, Bytes)],
    losses: &mut [Loss],
    from_ring: bool,
) -> Vec<Stretch> {
    losses.sort_by_key(|loss| loss.offset);
    let mut losses = losses.iter().peekable();
    let mut stretches: Vec<Stretch> = Vec::new();
    let end = |stretch: &Stretch| stretch.offset.wrapping_add(stretch.size());
    for (index, (offset, bytes)) in pieces.iter().enumerate() {
        let (mut offset, mut bytes) = (*offset, bytes.clone());
        // Only the next piece tells padding from data.
        if let Some(size) = pieces
            .get(index + 1)
            .and_then(|(next, _)| next.checked_sub(offset))
            && (bytes.len() as u64)
                .checked_sub(size)
                .is_some_and(|padding| padding < ALIGNMENT)
        {
            bytes = bytes.slice(0..size as usize);
        }
        while !bytes.is_empty() {
            let mut known = None;
            while let Some(loss) = losses.next_if(|loss| loss.offset <= offset) {
                known = Some((loss.cause, loss.bytes));
            }
            let expected = stretches.last().map(end);
            let loss = match (known, expected.filter(|&expected| expected != offset)) {
                (known @ Some((_, 1..)), _) | (known, None) => known,
                (known, Some(expected)) => Some((
                    known.map_or(Cause::LostData, |known| known.0),
                    offset.saturating_sub(expected),
                )),
            };
            if loss.is_some() || stretches.is_empty() {
                stretches.push(Stretch {
                    offset,
                    loss,
                    from_ring: from_ring || offset != 0,
                    ..Stretch::default()
                });
            }
            let size = losses
                .peek()
                .map_or(u64::MAX, |loss| loss.offset - offset)
                .min(bytes.len() as u64);
            stretches
                .last_mut()
                .expect("one was just added")
                .append(bytes.slice(0..size as usize));
            (offset, bytes) = (
                offset.wrapping_add(size),
                bytes.slice(size as usize..usize::MAX),
            );
        }
    }
    if let Some(loss) = losses.next() {
        stretches.push(Stretch {
            offset: loss.offset,
            loss: Some((loss.cause, loss.bytes)),
            ..Stretch::default()
        });
    }
    stretches
}

/// How many bytes at the start of a ring's copy the copy before held already, if they overlap.
pub(super) fn overlap(earlier: &[u8], later: &[u8]) -> Option<usize> {
    // With the time stamp that follows it, a PSB is unique.
    let tail = &earlier[memmem::rfind(earlier, &PSB)?..];
    let unpadded = &tail[..tail
        .len()
        .saturating_sub(ALIGNMENT as usize - 1)
        .max(PSB.len())];
    let found = memmem::rfind(later, unpadded)?;
    Some(
        found
            + tail
                .iter()
                .zip(&later[found..])
                .take_while(|(a, b)| a == b)
                .count(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_pieces_join_and_losses_part_them() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let data: Vec<u8> = (0..300).map(|_| random.u8(1..)).collect();
            let (mut pieces, mut start) = (Vec::new(), 0);
            while start < data.len() {
                let end = (start + random.usize(1..60)).min(data.len());
                let mut piece = data[start..end].to_vec();
                if end < data.len() {
                    piece.resize(piece.len().next_multiple_of(8), 0);
                }
                pieces.push((start as u64, Bytes::new(piece)));
                start = end;
            }
            let cut = random.usize(1..300);
            let loss = Loss {
                offset: cut as u64,
                cause: Cause::LostData,
                bytes: 0,
            };
            let stretches = assemble(&pieces, &mut [loss], false);
            let joined: Vec<_> = stretches
                .iter()
                .map(|stretch| stretch.bytes(0..1000).to_vec())
                .collect();
            assert_eq!(joined, [&data[..cut], &data[cut..]]);
            assert_eq!(stretches[1].opening_gap(), Some((Cause::LostData, 0)));
        }
    }

    #[test]
    fn a_jump_in_the_offsets_is_a_loss_of_that_size() {
        let pieces = [
            (0, Bytes::new(PSB)),
            (116, Bytes::new([&[6; 4][..], &PSB].concat())),
        ];
        let gaps: Vec<_> = assemble(&pieces, &mut [], false)
            .iter()
            .map(Stretch::opening_gap)
            .collect();
        assert_eq!(gaps, [None, Some((Cause::LostData, 104))]);
    }

    #[test]
    fn copies_of_a_ring_overlap() {
        let ring = [&[6; 9][..], &PSB, b"\x19unique stamp", &[4; 30]].concat();
        let earlier = [&ring[..45], &[0; 3]].concat();
        assert_eq!(overlap(&earlier, &ring[5..]), Some(40));
        assert_eq!(overlap(&earlier, &[&PSB[..], &[6; 40]].concat()), None);
    }
}
