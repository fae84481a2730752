// SPDX-License-Identifier: MIT OR Apache-2.0

//! Places in code, as people write them.

use std::fmt;
use std::str::FromStr;

use crate::system::signals;

/// The part of a function or a module that is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Whole,
    At(u64),
    /// From the first offset to the second, inclusive.
    Between(u64, u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    /// A function or, without `module`, also a module.
    pub name: String,
    pub module: Option<String>,
    pub part: Part,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Meaning {
    Address(u64),
    Addresses(u64, u64),
    Name(Name),
    Signal(i32),
    FatalSignal,
}

/// Where a filter applies or a trigger fires.
///
/// | Text | Meaning |
/// |---|---|
/// | `parse`, `parse@libxml2`, `vfs_read@kernel` | a function |
/// | `libz`, `./plugin.so`, `ext4`, `kernel` | a program, a library, a kernel module, the kernel |
/// | `libz+0x4a10`, `parse+0x1c`, `libz+0x4a10-0x4aff` | offsets in either |
/// | `0x401000`, `0x401000-0x401fff` | run-time addresses |
/// | `SIGUSR1`, `signal:10`, `signal:fatal` | a signal, for triggers |
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    text: String,
    pub(crate) meaning: Meaning,
}

fn hex(text: &str) -> Option<u64> {
    let digits = text
        .strip_prefix("0x")
        .or(text.strip_prefix("0X"))
        .unwrap_or(text);
    let plain = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    u64::from_str_radix(digits, 16).ok().filter(|_| plain)
}

fn part(text: &str) -> Option<Part> {
    match text.split_once('-') {
        Some((first, last)) => Some(Part::Between(hex(first)?, hex(last)?)),
        None => hex(text).map(Part::At),
    }
}

fn meaning(text: &str) -> Result<Meaning, String> {
    if let Some(signal) = text.to_lowercase().strip_prefix("signal:") {
        return match signals::number(signal) {
            None if signal == "fatal" => Ok(Meaning::FatalSignal),
            signal => signal.map(Meaning::Signal).ok_or("no such signal".into()),
        };
    }
    if let Some(signal) = signals::number(text).filter(|_| text.starts_with("SIG")) {
        return Ok(Meaning::Signal(signal));
    }
    // "add" and "face" are names, but nobody calls a function "ffffffff81000000".
    let looks_numeric = text.starts_with(|c: char| c.is_ascii_digit()) || text.len() > 11;
    let (name, part) = match part(text).filter(|_| looks_numeric) {
        Some(part) => (None, part),
        None if text.to_lowercase().starts_with("0x") => {
            return Err("expected an address, or two as FIRST-LAST".into());
        }
        None => match text
            .rsplit_once('+')
            .and_then(|(name, rest)| Some((name, part(rest)?)))
        {
            Some((name, part)) => (Some(name), part),
            None => (Some(text), Part::Whole),
        },
    };
    Ok(match (name, part) {
        (_, Part::Between(first, last)) if first > last => {
            return Err("the range ends before it begins".into());
        }
        (None, Part::At(address)) => Meaning::Address(address),
        (None, Part::Between(first, last)) => Meaning::Addresses(first, last),
        (name, part) => {
            let name = name.unwrap_or_default();
            let (name, module) = match name.split_once('@') {
                Some((function, module)) if module != "plt" && !function.contains('/') => {
                    (function, Some(module.to_owned()))
                }
                _ => (name, None),
            };
            if name.is_empty() || module.as_deref() == Some("") {
                return Err("expected a function, a module or an address".into());
            }
            Meaning::Name(Name {
                name: name.into(),
                module,
                part,
            })
        }
    })
}

impl Place {
    /// The name of the function or the module, if it has one.
    pub(crate) fn name(&self) -> Option<&str> {
        match &self.meaning {
            Meaning::Name(name) => Some(&name.name),
            _ => None,
        }
    }
}

impl FromStr for Place {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Ok(Self {
            meaning: meaning(text)?,
            text: text.into(),
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(name: &str, module: Option<&str>, part: Part) -> Meaning {
        Meaning::Name(Name {
            name: name.into(),
            module: module.map(String::from),
            part,
        })
    }

    #[test]
    fn every_form_has_its_meaning() {
        for (text, expected) in [
            ("face", name("face", None, Part::Whole)),
            ("7z", name("7z", None, Part::Whole)),
            ("ld-linux", name("ld-linux", None, Part::Whole)),
            ("libstdc++", name("libstdc++", None, Part::Whole)),
            (
                "libstdc++.so.6+1A0",
                name("libstdc++.so.6", None, Part::At(0x1a0)),
            ),
            ("Vec::operator+", name("Vec::operator+", None, Part::Whole)),
            ("read@kernel+0x4", name("read", Some("kernel"), Part::At(4))),
            ("puts@plt", name("puts@plt", None, Part::Whole)),
            (
                "a.out+0x10-2f",
                name("a.out", None, Part::Between(0x10, 0x2f)),
            ),
            ("401000", Meaning::Address(0x40_1000)),
            ("FFFFFFFF81000000", Meaning::Address(0xffff_ffff_8100_0000)),
            ("0X10-0x1f", Meaning::Addresses(0x10, 0x1f)),
            ("SIGUSR1", Meaning::Signal(libc::SIGUSR1)),
            ("Signal:usr2", Meaning::Signal(libc::SIGUSR2)),
            ("signal:fatal", Meaning::FatalSignal),
            ("sigsys", name("sigsys", None, Part::Whole)),
        ] {
            assert_eq!(meaning(text), Ok(expected), "{text}");
        }
        for text in [
            "",
            "0x20-0x10",
            "0xg",
            "0x10-",
            "f@",
            "@libc",
            "+10",
            "signal:99",
        ] {
            assert!(meaning(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_text_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..20))
                .filter_map(|_| random.choice("0xf+-@/é:".chars().collect::<Vec<_>>()))
                .collect();
            assert!(
                text.parse::<Place>()
                    .map_or(true, |place| place.to_string() == text)
            );
        }
    }
}
