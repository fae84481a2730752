// SPDX-License-Identifier: MIT OR Apache-2.0

//! The host's standard streams and terminal.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::process::getpgrp;
use rustix::termios::{self, OptionalActions, Termios};

use crate::wire::Message;

fn in_foreground() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group == getpgrp())
}

/// Which of the command's descriptors should be terminals. Its input is one only if we can take
/// over ours, and that would garble the output of any other program in a pipeline.
pub fn terminals() -> [bool; 3] {
    let output = io::stdout().is_terminal();
    [
        output && in_foreground(),
        output,
        io::stderr().is_terminal(),
    ]
}

/// Whether to read standard input. Keys may be meant for the shell, or for a pager that we feed.
pub fn input_is_ours() -> bool {
    let feeds_a_pipe = || {
        fstat(io::stdout()).is_ok_and(|out| FileType::from_raw_mode(out.st_mode) == FileType::Fifo)
    };
    !io::stdin().is_terminal() || (in_foreground() && !feeds_a_pipe())
}

pub fn window_size() -> Option<Message> {
    let size = termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stderr()));
    size.ok()
        .map(|size| Message::Resize(size.ws_row, size.ws_col))
}

/// Repeats `attempt` until it neither is interrupted nor would block: whoever shares a stream
/// with us may have made it non-blocking.
fn patiently(
    stream: BorrowedFd<'_>,
    readiness: PollFlags,
    mut attempt: impl FnMut() -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        match attempt() {
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&stream, readiness)], None)),
            Err(Errno::INTR) => {}
            result => return Ok(result?),
        }
    }
}

/// Reads standard input without buffering.
pub fn read(buffer: &mut [u8]) -> io::Result<usize> {
    let input = io::stdin();
    patiently(input.as_fd(), PollFlags::IN, || {
        rustix::io::read(&input, &mut *buffer)
    })
}

/// Writes to descriptor 1 or 2 without buffering.
pub fn write(descriptor: u8, mut bytes: &[u8]) -> io::Result<()> {
    let (output, error) = (io::stdout(), io::stderr());
    let stream = match descriptor {
        1 => output.as_fd(),
        _ => error.as_fd(),
    };
    while !bytes.is_empty() {
        let written = patiently(stream, PollFlags::OUT, || rustix::io::write(stream, bytes))?;
        bytes = &bytes[written..];
    }
    Ok(())
}

/// While this lives, every key goes to the guest's terminal as it is.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
