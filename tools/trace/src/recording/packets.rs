// SPDX-License-Identifier: MIT OR Apache-2.0

//! The packets of a trace, for which no code is needed.

use std::io;

use super::{Stream, Stretch, Trace};
use crate::flow::{NoPacket, Packet, Parser, Position, Segment};
use crate::{Cause, Last, Selection};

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
        offset: u64,
    ) -> impl Iterator<Item = (u64, u64, Result<Packet, (Cause, u64)>)> + 'a {
        let packets = Segment::all_from(stretch, offset).flat_map(move |segment| {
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
            .filter(|_| offset == 0)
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

    /// The selected packets of `stream` from `start` on.
    fn stream_packets<'a>(
        &'a self,
        stream: &'a Stream,
        start: Position,
        selection: &'a Selection,
    ) -> impl Iterator<Item = PacketAt> + 'a {
        let mut now = self.first_time(stream).unwrap_or(0);
        let stretches = stream.stretches.iter().enumerate().skip(start.stretch);
        let packets = stretches.flat_map(move |(index, stretch)| {
            let offset = if index == start.stretch {
                start.offset
            } else {
                0
            };
            let packets = self.stretch_packets(stretch, offset);
            packets.map(|(position, time, packet)| {
                (stretch.offset.wrapping_add(position), time, packet)
            })
        });
        let timed = packets.map(move |(offset, time, packet)| {
            now = now.max(time);
            PacketAt {
                cpu: stream.cpu,
                offset,
                time: Some(now).filter(|&now| now != 0),
                packet,
            }
        });
        let window = selection.window();
        timed
            .take_while(move |at| at.time < Some(window.end))
            .filter(move |at| {
                let now = at.time.unwrap_or(0);
                let thread = || &self.tasks.threads[self.tasks.running(stream, now) as usize];
                now >= window.start
                    && (selection.threads.is_empty() || selection.has_thread(thread()))
            })
    }

    /// Where to begin in `stream` for its last `wanted` packets, and how many come from there on.
    fn packets_near_end(
        &self,
        stream: &Stream,
        start: Position,
        selection: &Selection,
        wanted: u64,
    ) -> (Position, u64) {
        // Until its header has given the time, the first PSB's packets lack that.
        const HEADER: u64 = 64;
        let mut distance = wanted.max(4 << 10);
        loop {
            let near = Position::back_from(stream, self.timing, selection.window().end, distance);
            let position = near.map_or(start, |near| near.max(start));
            let packets = self.stream_packets(stream, position, selection);
            let count = packets.filter(|at| at.packet != Ok(Packet::Pad)).count() as u64;
            if position == start || count > wanted.saturating_add(HEADER) {
                return (position, count);
            }
            distance = distance.saturating_mul(8);
        }
    }

    /// Shows `visit` the packets of one stream after another.
    ///
    /// Of the selection, the threads, CPUs, time, snapshot and [`Last::Packets`] apply.
    pub fn packets(
        &self,
        selection: &Selection,
        mut visit: impl FnMut(&PacketAt) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = |stream| match &selection.time {
            Some(time) => (
                stream,
                Position::before_time(stream, self.timing, time.start),
            ),
            None => (stream, Position::default()),
        };
        let mut streams = Vec::from_iter(
            self.streams
                .iter()
                .filter(|it| selection.has_stream(it))
                .map(start),
        );
        let mut skip = 0;
        if let Some(Last::Packets(mut wanted)) = selection.last {
            let mut first = streams.len();
            while wanted > 0 && first > 0 {
                first -= 1;
                let (stream, start) = &mut streams[first];
                let count;
                (*start, count) = self.packets_near_end(stream, *start, selection, wanted);
                (skip, wanted) = (count.saturating_sub(wanted), wanted.saturating_sub(count));
            }
            streams.drain(..first);
        }
        for (stream, start) in streams {
            for at in self.stream_packets(stream, start, selection) {
                match skip {
                    0 => visit(&at)?,
                    _ => skip -= u64::from(at.packet != Ok(Packet::Pad)),
                }
            }
        }
        Ok(())
    }
}
