// SPDX-License-Identifier: MIT OR Apache-2.0

//! The columns and remarks that all listings share.

use std::fs::File;
use std::io::{self, Write};

use hypertrace_trace::{Cause, Context, Event, State};

use crate::reading::{self, Reading};
use crate::terminal::{self, escape};

const BUFFER_SIZE: usize = 32 << 10;

/// The text of the time and thread columns, which most lines share with the line before.
struct Stamp {
    time: Option<u64>,
    tid: Option<u32>,
    text: [u8; 23],
}

/// Writes `value` at the end of `field`, with at least `digits` digits, as far as it fits.
fn put_decimal(field: &mut [u8], mut value: u64, digits: usize) {
    for (place, byte) in field.iter_mut().rev().enumerate() {
        *byte = if value != 0 || place < digits {
            b'0' + (value % 10) as u8
        } else {
            b' '
        };
        value /= 10;
    }
}

impl Stamp {
    fn new(time: Option<u64>, tid: Option<u32>) -> Self {
        let mut text = *b"              -       -";
        if let Some(time) = time {
            put_decimal(&mut text[..5], time / 1_000_000_000, 1);
            text[5] = b'.';
            put_decimal(&mut text[6..15], time % 1_000_000_000, 9);
        }
        if let Some(tid) = tid {
            put_decimal(&mut text[16..], tid.into(), 1);
        }
        Self { time, tid, text }
    }
}

pub struct Listing<'r> {
    pub reading: &'r Reading,
    out: File,
    buffer: Vec<u8>,
    stamp: Stamp,
}

impl Write for Listing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.put(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let written = self.out.write_all(&self.buffer);
        self.buffer.clear();
        written
    }
}

impl<'r> Listing<'r> {
    pub fn new(reading: &'r Reading, out: File) -> Self {
        Self {
            reading,
            out,
            buffer: Vec::new(),
            stamp: Stamp::new(None, None),
        }
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    #[inline]
    pub fn end_line(&mut self) -> io::Result<()> {
        self.buffer.push(b'\n');
        if self.buffer.len() < BUFFER_SIZE {
            Ok(())
        } else {
            self.flush()
        }
    }

    /// Writes the seconds since the start of the trace, and a thread's or CPU's number.
    #[inline]
    pub fn stamp(&mut self, time: Option<u64>, number: Option<u32>) {
        let time = self.reading.since_start(time);
        if (time, number) != (self.stamp.time, self.stamp.tid) {
            self.stamp = Stamp::new(time, number);
        }
        self.buffer.extend_from_slice(&self.stamp.text);
    }

    /// Writes `gap: CAUSE, SIZE`.
    pub fn gap(&mut self, cause: Cause, bytes: Option<u64>) -> io::Result<()> {
        match bytes {
            Some(bytes) => write!(self, "gap: {cause}, {bytes} bytes of trace"),
            None => write!(self, "gap: {cause}, unknown amount of trace"),
        }
    }

    /// Writes a line that begins with `#` for an event that is no part of the flow.
    #[cold]
    pub fn remark(&mut self, context: &Context, event: &Event) -> io::Result<()> {
        let begin = |listing: &mut Self, time| {
            listing.put(b"#");
            listing.stamp(time, context.thread.tid);
            listing.put(b"  ");
        };
        match *event {
            Event::Gap(gap) => {
                begin(self, context.time);
                self.gap(gap.cause, gap.bytes)?;
                if let Some(duration) = gap.duration {
                    write!(self, ", {}", terminal::duration(duration))?;
                }
                if let Some(address) = gap.address {
                    write!(
                        self,
                        ", at {address:x} {}",
                        escape(&context.locate(address).to_string())
                    )?;
                }
            }
            Event::Elapsed(ns, state) => {
                begin(self, context.time.map(|end| end - ns));
                let what = if state == State::Held {
                    "held"
                } else {
                    "descheduled"
                };
                write!(self, "{what} for {}", terminal::duration(ns))?;
            }
            Event::Ptwrite { payload, .. } => {
                begin(self, context.time);
                write!(self, "ptwrite {payload:#x}")?;
            }
            // A lone ring needs no heading.
            Event::Snapshot(snapshot)
                if snapshot.time.is_some() || self.reading.trace.snapshots().len() > 1 =>
            {
                self.put(b"#");
                self.stamp(snapshot.time, snapshot.tid);
                write!(self, "  {}", reading::describe(snapshot))?;
            }
            _ => return Ok(()),
        }
        self.end_line()
    }
}
