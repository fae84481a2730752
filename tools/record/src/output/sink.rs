// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes to a pipe or socket so that its reader cannot keep a recording from ending.
//!
//! A write waits for the reader, and so the target is held. Once the recording is due to end,
//! writes are queued instead: the recorder gets to release the target, and only then waits.

use std::borrow::Borrow;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::FileTypeExt;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Instant;

use crate::ending::{Ending, GRACE, TICK};

/// A pipe's usual capacity. Each block that is taken shows that the reader is alive.
const BLOCK: usize = 64 << 10;

struct Queue {
    blocks: Sender<Vec<u8>>,
    results: Receiver<io::Result<()>>,
    unwritten: usize,
    ending: Ending,
}

impl Queue {
    fn new(mut file: File, ending: Ending) -> Self {
        let (blocks, inbox) = mpsc::channel::<Vec<u8>>();
        let (outbox, results) = mpsc::channel();
        thread::spawn(move || {
            inbox
                .iter()
                .try_for_each(|block| outbox.send(file.write_all(&block)))
        });
        Self {
            blocks,
            results,
            unwritten: 0,
            ending,
        }
    }

    /// Waits a tick at most for a block to be written, and tells whether one was.
    fn advance(&mut self) -> io::Result<bool> {
        match self.results.recv_timeout(TICK) {
            Ok(result) => {
                self.unwritten -= 1;
                result.map(|()| true)
            }
            Err(RecvTimeoutError::Timeout) => Ok(false),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    fn write(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        let mut block = Vec::new();
        for part in parts {
            block.extend_from_slice(&part[..part.len().min(BLOCK - block.len())]);
        }
        let size = block.len();
        self.blocks.send(block).map_err(io::Error::other)?;
        self.unwritten += 1;
        while self.unwritten > 0 && !self.ending.is_due() {
            self.advance()?;
        }
        Ok(size)
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut since = Instant::now();
        while self.unwritten > 0 {
            if self.advance()? || !self.ending.is_signalled() {
                since = Instant::now();
            } else if since.elapsed() > GRACE {
                return Err(io::Error::other("its reader takes no more"));
            }
        }
        Ok(())
    }
}

pub struct Sink {
    pub file: File,
    queue: Option<Queue>,
}

impl Sink {
    /// Without an `ending`, or for a file that has no reader, it writes directly.
    pub fn new(file: File, ending: Option<&Ending>) -> io::Result<Self> {
        let kind = file.metadata()?.file_type();
        let queue = match ending.filter(|_| kind.is_fifo() || kind.is_socket()) {
            Some(ending) => Some(Queue::new(file.try_clone()?, ending.clone())),
            None => None,
        };
        Ok(Self { file, queue })
    }
}

impl Borrow<File> for Sink {
    fn borrow(&self) -> &File {
        &self.file
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        match &mut self.queue {
            Some(queue) => queue.write(parts),
            None => self.file.write_vectored(parts),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.queue.as_mut().map_or(Ok(()), Queue::flush)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;

    use super::*;

    fn piped(ending: &Ending) -> (io::PipeReader, Sink) {
        let (reader, writer) = io::pipe().unwrap();
        (
            reader,
            Sink::new(OwnedFd::from(writer).into(), Some(ending)).unwrap(),
        )
    }

    #[test]
    fn once_the_time_is_up_nothing_blocks_and_nothing_is_lost() {
        let ending = Ending::default();
        let (mut reader, mut sink) = piped(&ending);
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<_> = (0..10 * BLOCK + 7).map(|_| random.u8(..)).collect();
        ending.set_time(Instant::now() + TICK);
        sink.write_all(&bytes).unwrap();
        let flusher = thread::spawn(move || sink.flush());
        let mut read = Vec::new();
        reader.read_to_end(&mut read).unwrap();
        assert!(flusher.join().unwrap().is_ok() && read == bytes);
    }

    #[test]
    fn a_reader_that_has_gone_is_an_error() {
        let (_, mut sink) = piped(&Ending::default());
        assert_eq!(
            sink.write(b"x").unwrap_err().kind(),
            io::ErrorKind::BrokenPipe
        );
    }
}
