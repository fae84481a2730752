// SPDX-License-Identifier: MIT OR Apache-2.0

//! Text for a terminal.
//!
//! Write results with `writeln!` and `?`, not `println!`, which panics on a closed pipe.

use std::borrow::Cow;
use std::cmp::Ordering;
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

/// The columns of the terminal, if the standard output is one.
pub fn width() -> Option<usize> {
    Some(console::Term::stdout().size_checked()?.1.into())
}

/// `name` with the template arguments beyond `depth` left out.
fn with_templates_to(name: &str, depth: usize) -> String {
    let (mut short, mut level) = (String::new(), 0usize);
    for (at, c) in name.char_indices() {
        let before = &name[..at];
        let is_operator =
            before.trim_end_matches(['<', '>']).ends_with("operator") || before.ends_with('-');
        match c {
            // One that begins with the bracket is Rust's `<Type as Trait>`, and no template.
            '<' if !is_operator && at > 0 => {
                level += 1;
                match level.cmp(&(depth + 1)) {
                    Ordering::Less => short.push(c),
                    Ordering::Equal => short += "<…",
                    Ordering::Greater => {}
                }
            }
            '>' if !is_operator && level > 0 => {
                level -= 1;
                short.extend((level <= depth).then_some(c));
            }
            _ => short.extend((level <= depth).then_some(c)),
        }
    }
    short
}

/// Makes a function's name safe and at most `width` characters long. Template arguments go first, the
/// innermost before the others, and then its start.
pub fn shorten(name: &str, width: usize) -> String {
    const DEEPEST: usize = 4;
    let name = escape(name);
    let shorter = (0..=DEEPEST)
        .rev()
        .map(|depth| with_templates_to(&name, depth));
    let mut all = std::iter::once(name.to_string()).chain(shorter);
    all.find(|text| text.chars().count() <= width)
        .unwrap_or_else(|| {
            let shortest = with_templates_to(&name, 0);
            let end = shortest
                .chars()
                .skip(shortest.chars().count() + 1 - width.max(1));
            std::iter::once('…').chain(end).collect()
        })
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
    fn templates_give_way_from_the_inside() {
        let name = "std::map<int, std::vector<char>>::operator<<";
        let expected = [
            name,
            "std::map<int, std::vector<…>>::operator<<",
            "std::map<…>::operator<<",
            "…operator<<",
        ];
        assert_eq!([44, 43, 40, 11].map(|width| shorten(name, width)), expected);
        assert_eq!(
            shorten("<Vec<fn() -> u8> as Drop>::drop", 25),
            "<Vec<…> as Drop>::drop"
        );
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let name = String::from_iter(
                (0..random.usize(..40)).filter_map(|_| random.choice(['<', '>', 'é', '-', '\n'])),
            );
            let width = random.usize(1..30);
            assert!(shorten(&name, width).chars().count() <= width);
        }
    }

    #[test]
    fn figures_get_a_unit() {
        assert_eq!([0, 1536, 2 << 20].map(size), ["0 B", "1.5 KiB", "2 MiB"]);
        assert_eq!([850, 1_250_000].map(duration), ["850ns", "1.25ms"]);
    }
}
