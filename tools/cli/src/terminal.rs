// SPDX-License-Identifier: MIT OR Apache-2.0

//! Text for a terminal.
//!
//! Write results with `writeln!` and `?`, not `println!`, which panics on a closed pipe.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};

/// Whether a terminal would act on `c`, or reorder its neighbours, instead of showing it, or XML
/// forbids it.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Makes a name from a traced program safe to show on one line.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_active(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

/// Writes `hypertrace: KIND: TEXT` to standard error. The text may span lines.
pub fn message(kind: &str, text: impl Display) {
    let text = text.to_string();
    let lines: Vec<_> = text.lines().map(escape).collect();
    // There is nowhere left to report a failure of standard error.
    let _ = writeln!(io::stderr(), "hypertrace: {kind}: {}", lines.join("\n"));
}

/// Tells the user of something that does not stop the command.
pub fn warn(text: impl Display) {
    message("warning", text);
}

/// Formats a byte count, such as `2 MiB` or `1.5 KiB`.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let name = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let unit = 1u64 << (10 * power);
    if bytes.is_multiple_of(unit) {
        format!("{} {name}", bytes / unit)
    } else {
        format!("{:.1} {name}", bytes as f64 / unit as f64)
    }
}

/// Formats nanoseconds, such as `850ns` or `1.25ms`.
pub fn duration(ns: u64) -> String {
    match ns {
        0..1_000 => format!("{ns}ns"),
        1_000..1_000_000 => format!("{:.2}us", ns as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.2}ms", ns as f64 / 1e6),
        _ => format!("{:.3}s", ns as f64 / 1e9),
    }
}

/// `1 thing` or `2 things`.
pub fn count(number: impl Into<u64>, thing: &str) -> String {
    match number.into() {
        1 => format!("1 {thing}"),
        number => format!("{number} {thing}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_text() {
        assert_eq!(escape("größe<T>"), "größe<T>");
        assert_eq!(escape("a\x1b[2J\n\u{202e}"), r"a\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn figures_get_a_unit() {
        assert_eq!([0, 1536, 2 << 20].map(size), ["0 B", "1.5 KiB", "2 MiB"]);
        assert_eq!([850, 1_250_000].map(duration), ["850ns", "1.25ms"]);
    }
}
