// SPDX-License-Identifier: MIT OR Apache-2.0

//! The columns and remarks that all listings share.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, PoisonError};

use hypertrace_trace::{Cause, Context, Event, State};
use serde_json::Value;

use super::json;
use crate::reading::{self, Reading};
use crate::terminal::{self, escape};

/// How much text waits before it is written, where slices do not decide that.
const BUFFER_SIZE: usize = 32 << 10;
/// The most that Linux gives anybody by default.
const PIPE_SIZE: libc::c_int = 1 << 20;

/// As `write!`, for a [`Listing`], which cannot fail.
macro_rules! put {
    ($listing:expr, $($format:tt)*) => {{
        _ = std::io::Write::write_fmt(&mut $listing.buffer, format_args!($($format)*));
    }};
}
pub(super) use put;

/// The standard output. Unlike `Stdout`, a file does not search what it gets for line ends.
pub struct Output {
    pub file: File,
    /// Buffers to use again, since fresh pages cost more than filling them does.
    spares: Mutex<Vec<Vec<u8>>>,
}

impl Output {
    pub fn new() -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        // SAFETY: This takes no memory, and fails harmlessly for anything but a pipe.
        unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETPIPE_SZ, PIPE_SIZE) };
        Ok(Self {
            file,
            spares: Mutex::default(),
        })
    }

    pub fn write(&self, mut text: Vec<u8>) -> io::Result<()> {
        (&self.file).write_all(&text)?;
        text.clear();
        self.spares
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(text);
        Ok(())
    }
}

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
    pub is_json: bool,
    pub buffer: Vec<u8>,
    output: &'r Output,
    stamp: Stamp,
}

impl<'r> Listing<'r> {
    pub fn new(reading: &'r Reading, output: &'r Output, is_json: bool) -> Self {
        Self {
            reading,
            is_json,
            buffer: Vec::new(),
            output,
            stamp: Stamp::new(None, None),
        }
    }

    /// The text so far.
    pub fn take(&mut self) -> Vec<u8> {
        let spare = self
            .output
            .spares
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop();
        std::mem::replace(&mut self.buffer, spare.unwrap_or_default())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.write(self.take())
    }

    pub fn flush_if_full(&mut self) -> io::Result<()> {
        if self.buffer.len() < BUFFER_SIZE {
            Ok(())
        } else {
            self.flush()
        }
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    #[inline]
    pub fn end_line(&mut self) {
        self.buffer.push(b'\n');
    }

    pub fn object(&mut self, object: &Value) {
        put!(self, "{object}\n");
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
    pub fn gap(&mut self, cause: Cause, bytes: Option<u64>) {
        match bytes {
            Some(bytes) => put!(self, "gap: {cause}, {bytes} bytes of trace"),
            None => put!(self, "gap: {cause}, unknown amount of trace"),
        }
    }

    /// Writes a line that begins with `#` for an event that is no part of the flow.
    #[cold]
    pub fn remark(&mut self, context: &Context, event: &Event) {
        if self.is_json {
            return json::remark(self.reading, context, event)
                .map_or((), |remark| self.object(&remark));
        }
        let begin = |listing: &mut Self, time| {
            listing.put(b"#");
            listing.stamp(time, context.thread.tid);
            listing.put(b"  ");
        };
        match *event {
            Event::Gap(gap) => {
                begin(self, context.time);
                self.gap(gap.cause, gap.bytes);
                if let Some(duration) = gap.duration {
                    put!(self, ", {}", terminal::duration(duration));
                }
                if let Some(address) = gap.address {
                    put!(
                        self,
                        ", at {address:x} {}",
                        escape(&context.locate(address).to_string())
                    );
                }
            }
            Event::Elapsed(ns, state) => {
                begin(self, context.time.map(|end| end - ns));
                let what = if state == State::Held {
                    "held"
                } else {
                    "descheduled"
                };
                put!(self, "{what} for {}", terminal::duration(ns));
            }
            Event::Ptwrite { payload, .. } => {
                begin(self, context.time);
                put!(self, "ptwrite {payload:#x}");
            }
            // A lone ring needs no heading.
            Event::Snapshot(snapshot)
                if snapshot.time.is_some() || self.reading.trace.snapshots().len() > 1 =>
            {
                self.put(b"#");
                self.stamp(snapshot.time, snapshot.tid);
                put!(self, "  {}", reading::describe(snapshot));
            }
            _ => return,
        }
        self.end_line()
    }
}
