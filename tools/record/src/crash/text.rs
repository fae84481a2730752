// SPDX-License-Identifier: MIT OR Apache-2.0

//! The text of a kernel log, however it was saved.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};

use super::log::{MARK, is_whole};
use crate::system::read_file;

/// The most rows that a terminal makes of one of the recorder's lines.
const MOST_ROWS: usize = 12;

/// Reads a log, with each of the crash recorder's lines on one line.
pub fn read(path: &Path) -> Result<String> {
    let bytes = read_file(path)?;
    // This goes by the byte order mark, which Windows writes.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    let lines = unwrapped(&text);
    let is_binary = |c: &char| matches!(*c, '\0' | char::REPLACEMENT_CHARACTER);
    ensure!(
        !lines.is_empty() || text.chars().filter(is_binary).count() * 20 <= text.len(),
        "{} is not text; if it is compressed, unpack it first",
        path.display()
    );
    Ok(lines)
}

/// The recorder's lines in `text`, from their marks on.
pub fn unwrapped(text: &str) -> String {
    let rows = Vec::from_iter(text.split(['\n', '\r']).filter(|row| !row.is_empty()));
    let widths = Vec::from_iter(rows.iter().map(|row| row.chars().count()));
    let mut counts = HashMap::<usize, usize>::new();
    widths
        .iter()
        .for_each(|&width| *counts.entry(width).or_default() += width);
    // If a terminal has wrapped the log, most of it is in rows that are as wide as that was.
    let full = counts
        .into_iter()
        .max_by_key(|&(width, count)| (count, width))
        .map_or(0, |(width, _)| width);
    let joint = |index: usize| match widths[index] {
        width if width == full || rows[index].ends_with(' ') => Some(""),
        // A terminal may drop the space at the end of a row.
        width if width + 1 == full => Some(" "),
        _ => None,
    };

    let mut lines = String::new();
    for first in 0..rows.len() {
        let (mut line, mut best) = (rows[first].to_owned(), None);
        for last in first..rows.len().min(first + MOST_ROWS) {
            // Another message may have cut in before the mark.
            match line.rfind(MARK) {
                Some(mark) if mark >= rows[first].len() => break,
                Some(mark) => {
                    // A console may end a line with a colour.
                    let own = line[mark..]
                        .split(['\x1b', '\0'])
                        .next()
                        .unwrap_or_default()
                        .trim_end();
                    best = is_whole(own).then(|| own.to_owned()).or(best);
                }
                None if last > first => break,
                None => {}
            }
            let Some((joint, next)) = joint(last).zip(rows.get(last + 1)) else {
                break;
            };
            line.extend([joint, next]);
        }
        lines.extend(best.map(|line| line + "\n"));
    }
    lines
}
