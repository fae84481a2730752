// SPDX-License-Identifier: MIT OR Apache-2.0

//! The packets of gdb's remote serial protocol.
//!
//! The `gdbstub` crate does not serve: it has no branch-trace packets, and no way to add any.

use std::io::{self, BufRead, Write};

/// The next packet. A pipe loses nothing, so checksums and acknowledgements are passed over.
pub fn read(input: &mut impl BufRead) -> io::Result<Option<String>> {
    let mut packet = Vec::new();
    input.skip_until(b'$')?;
    input.read_until(b'#', &mut packet)?;
    Ok(packet
        .pop_if(|last| *last == b'#')
        .map(|_| String::from_utf8_lossy(&packet).into()))
}

pub fn write(output: &mut impl Write, is_acknowledged: bool, body: &[u8]) -> io::Result<()> {
    let mut escaped = Vec::with_capacity(body.len());
    for &byte in body {
        match byte {
            b'$' | b'#' | b'}' | b'*' => escaped.extend([b'}', byte ^ 0x20]),
            _ => escaped.push(byte),
        }
    }
    let sum = escaped
        .iter()
        .fold(0u8, |sum, &byte| sum.wrapping_add(byte));
    let start: &[u8] = if is_acknowledged { b"+$" } else { b"$" };
    output.write_all(&[start, &escaped, format!("#{sum:02x}").as_bytes()].concat())?;
    output.flush()
}

/// `OFFSET,LENGTH`, in hexadecimal.
pub fn range(text: &str) -> Option<(u64, usize)> {
    let (offset, length) = text.split_once(',')?;
    Some((
        u64::from_str_radix(offset, 16).ok()?,
        usize::from_str_radix(length, 16).ok()?,
    ))
}

/// The reply to a request for a part of `object`.
pub fn part(object: &[u8], (offset, length): (u64, usize)) -> Vec<u8> {
    let rest = object.get(offset as usize..).unwrap_or_default();
    [
        if rest.len() > length { b"m" } else { b"l" },
        &rest[..rest.len().min(length)],
    ]
    .concat()
}

/// Makes a name safe for an attribute in XML.
pub fn attribute(name: &str) -> String {
    crate::terminal::escape(name)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('"', "&quot;")
}
