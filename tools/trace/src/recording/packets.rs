// SPDX-License-Identifier: MIT OR Apache-2.0

//! The packets of a trace, for which no code is needed.

use std::io;

use super::{Stream, Stretch, Trace};
use crate::flow::{NoPacket, Packet, Parser, Segment};
use crate::{Cause, Selection};

/// A packet, or the lack of one, and its place.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PacketAt {
    /// The CPU whose stream this is.
    pub cpu: Option<u32>,
    /// The position in the stream.
    pub offset: u64,
    /// The time, as the packets so far give it.
    pub time: Option<u64>,
    /// The packet, or else a cause and the number of bytes lost, which is zero if unknown.
    pub packet: Result<Packet, (Cause, u64)>,
}

impl Trace {
    /// The packets of a stretch, with their positions and times. Zero is an unknown time.
    fn stretch_packets<'a>(
        &'a self,
        stretch: &'a Stretch,
    ) -> impl Iterator<Item = (u64, u64, Result<Packet, (Cause, u64)>)> + 'a {
        let packets = Segment::all(stretch).flat_map(move |segment| {
            let mut clock = segment.clock(stretch, self.timing);
            let Segment { bytes, size, start } = segment;
            let (mut parser, mut position) = (Parser::default(), 0);
            std::iter::from_fn(move || {
                let (packet, length) = match parser.parse(&bytes[position..size]) {
                    Ok((packet, length)) => (Ok(packet), length),
                    Err(NoPacket::End) if position == size || size == bytes.len() => return None,
                    Err(_) => (
                        Err((Cause::BadPacket, (size - position) as u64)),
                        size - position,
                    ),
                };
                clock.update(packet.unwrap_or(Packet::Pad));
                position += length;
                Some((start + (position - length) as u64, clock.time(), packet))
            })
        });
        stretch
            .opening_gap()
            .map(|gap| (0, 0, Err(gap)))
            .into_iter()
            .chain(packets)
    }

    pub(crate) fn first_time(&self, stream: &Stream) -> Option<u64> {
        self.first_time_in(&stream.stretches)
    }

    /// The time of the last timing packet.
    pub(super) fn last_time_in(&self, stretch: &Stretch) -> Option<u64> {
        let segment = Segment::before(stretch, u64::MAX)?;
        let mut clock = segment.clock(stretch, self.timing);
        segment.packets().for_each(|packet| clock.update(packet));
        Some(clock.time()).filter(|&time| time != 0)
    }

    pub(super) fn first_time_in(&self, stretches: &[Stretch]) -> Option<u64> {
        self.timing.to_time?;
        let segments = stretches.iter().flat_map(Segment::all);
        // A trace with time has it in the header of each PSB, unless an overflow cuts that short.
        segments
            .filter(|segment| !segment.begins_in_guest())
            .take(4)
            .find_map(|segment| segment.time(self.timing))
    }

    /// Shows `visit` the packets of one stream after another.
    ///
    /// Of the selection, the threads, CPUs, time and snapshot apply.
    pub fn packets(
        &self,
        selection: &Selection,
        mut visit: impl FnMut(&PacketAt) -> io::Result<()>,
    ) -> io::Result<()> {
        for stream in self
            .streams
            .iter()
            .filter(|stream| selection.has_stream(stream))
        {
            let mut now = self.first_time(stream).unwrap_or(0);
            for stretch in &stream.stretches {
                for (position, time, packet) in self.stretch_packets(stretch) {
                    now = now.max(time);
                    let thread = || &self.tasks.threads[self.tasks.running(stream, now) as usize];
                    if selection.has_time(now)
                        && (selection.threads.is_empty() || selection.has_thread(thread()))
                    {
                        let (offset, time) = (
                            stretch.offset.wrapping_add(position),
                            Some(now).filter(|&now| now != 0),
                        );
                        visit(&PacketAt {
                            cpu: stream.cpu,
                            offset,
                            time,
                            packet,
                        })?;
                    }
                }
            }
        }
        Ok(())
    }
}
