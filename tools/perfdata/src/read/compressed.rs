// SPDX-License-Identifier: MIT OR Apache-2.0

//! The records that `perf record -z` compresses. Trace data is not among them.

use std::io::{self, Write};

use super::cursor::Cursor;
use super::{Reader, Record};
use crate::format::{COMPRESSED, COMPRESSED2};

/// Writes the records that are compressed in the file `bytes` to `out`, for
/// [`Reader::with_unpacked`]. After an error, `out` has those before the damage.
pub fn unpack(bytes: &[u8], out: impl Write) -> io::Result<()> {
    // All of them are one stream, which is flushed but never ended.
    let mut stream = zstd::stream::write::Decoder::new(out)?;
    let reader = Reader::new(bytes).map_err(io::Error::other)?;
    for (_, record) in reader.with_unpacked(&[]).flatten() {
        let part = match record {
            Record::Other {
                kind: COMPRESSED,
                body,
                ..
            } => body,
            Record::Other {
                kind: COMPRESSED2,
                body,
                ..
            } => {
                let mut body = Cursor::new(body);
                let part = body.u64().and_then(|size| body.take(size as usize));
                part.ok_or(io::ErrorKind::InvalidData)?
            }
            _ => continue,
        };
        stream.write_all(part)?;
    }
    stream.flush()
}
