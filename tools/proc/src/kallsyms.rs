// SPDX-License-Identifier: MIT OR Apache-2.0

//! The lines of `/proc/kallsyms`.

/// A symbol of the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line<'t> {
    /// The whole line, with its end.
    pub text: &'t str,
    pub address: u64,
    /// The letter of `nm`.
    pub kind: u8,
    pub name: &'t str,
    /// The module's name in brackets.
    pub module: Option<&'t str>,
}

impl Line<'_> {
    pub fn is_code(&self) -> bool {
        matches!(self.kind, b't' | b'T' | b'w' | b'W')
    }
}

/// The symbols that have an address. Readers without privilege see only zeros.
pub fn parse(text: &str) -> impl Iterator<Item = Line<'_>> {
    text.split_inclusive('\n').filter_map(|text| {
        let mut words = text.split_ascii_whitespace();
        let address = u64::from_str_radix(words.next()?, 16).ok()?;
        Some(Line {
            text,
            address: Some(address).filter(|&address| address != 0)?,
            kind: *words.next()?.as_bytes().first()?,
            name: words.next()?,
            module: words.next(),
        })
    })
}
