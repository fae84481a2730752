// SPDX-License-Identifier: MIT OR Apache-2.0

//! Parsers for what people type, for use as clap's `value_parser`.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::time::Duration;

/// The most CPUs that an x86-64 kernel can be configured for.
const MAX_CPUS: u32 = 8192;

/// Parses a number with a unit. `scale` gives the value of a unit, which it gets in lower case.
fn quantity(text: &str, scale: fn(&str) -> Option<u64>, examples: &str) -> Result<u64, String> {
    let malformed = || format!("expected {examples}");
    let text = text.trim().to_lowercase();
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let (number, unit) = text.split_at(text.find(|c| !is_numeric(c)).unwrap_or(text.len()));
    let scale = scale(unit.trim_start()).ok_or_else(malformed)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.len() > 18 {
        return Err(malformed());
    }
    let digits: u128 = [whole, fraction]
        .concat()
        .parse()
        .map_err(|_| malformed())?;
    let scaled = digits.checked_mul(scale.into()).ok_or("too large")?;
    let divisor = 10u128.pow(fraction.len() as u32);
    if !scaled.is_multiple_of(divisor) {
        return Err("not a whole number of the smallest unit".into());
    }
    u64::try_from(scaled / divisor).map_err(|_| "too large".into())
}

fn strip_hex_prefix(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

/// A size in bytes: `4096`, `0x1000`, `64K`, `2MiB`, `1.5g`. Units are powers of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    if strip_hex_prefix(text.trim()).is_some() {
        return address(text);
    }
    let scale = |unit: &str| match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        "t" | "tb" | "tib" => Some(1 << 40),
        _ => None,
    };
    quantity(text, scale, "a size such as 4096, 64K or 2MiB")
}

/// A duration with its unit: `50ns`, `200us`, `1.5ms`, `2s`, `1m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    if text.trim() == "0" {
        return Ok(Duration::ZERO);
    }
    let scale = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" | "μs" => Some(1_000),
        "ms" => Some(1_000_000),
        "s" | "sec" => Some(1_000_000_000),
        "m" | "min" => Some(60_000_000_000),
        "h" => Some(3_600_000_000_000),
        _ => None,
    };
    quantity(text, scale, "a duration with a unit, such as 200us or 1.5s").map(Duration::from_nanos)
}

/// A hexadecimal address, with or without `0x`. Digits may be grouped by `_` or a backtick.
pub fn address(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let digits = strip_hex_prefix(text)
        .unwrap_or(text)
        .replace(['_', '`'], "");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err("expected a hexadecimal number such as 0x401000".into());
    }
    u64::from_str_radix(&digits, 16).map_err(|_| "more than 64 bits".into())
}

/// CPU numbers in ascending order, typed as `0-3,8`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub Vec<u32>);

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cpu = |word: &str| match word.trim().parse::<u32>() {
            Ok(cpu) if cpu < MAX_CPUS => Ok(cpu),
            Ok(cpu) => Err(format!("CPU {cpu} is beyond the limit of {MAX_CPUS} CPUs")),
            Err(_) => Err("expected a list of CPUs such as 0-3,8".to_owned()),
        };
        let mut cpus = BTreeSet::new();
        for range in text.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (cpu(first)?, cpu(last)?);
            if first > last {
                return Err(format!("the range {first}-{last} runs backwards"));
            }
            cpus.extend(first..=last);
        }
        Ok(Self(cpus.into_iter().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["65536", "64K", "64 kib", "64KB", "0X10000", "0.0625m"] {
            assert_eq!(size(text), Ok(65536), "{text}");
        }
        for text in ["", "K", "-1", "1.5", "1..5K", "64Q", "99999999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for text in ["1500us", "1500µs", "1.5MS", "0.0015 s"] {
            assert_eq!(duration(text), Ok(Duration::from_micros(1500)), "{text}");
        }
        for text in ["200", "ms", "0.5ns"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn addresses() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let value = random.u64(..);
            assert_eq!(address(&format!("{value:#x}")), Ok(value));
            assert_eq!(address(&format!("{value:X}")), Ok(value));
        }
        for text in ["", "0x", "+1", "main", "10000000000000000"] {
            assert!(address(text).is_err(), "{text}");
        }
    }

    #[test]
    fn cpu_lists() {
        assert_eq!("8, 0-2,1".parse(), Ok(CpuList(vec![0, 1, 2, 8])));
        for text in ["", "3-1", "0,", "0-4000000000", "a"] {
            assert!(text.parse::<CpuList>().is_err(), "{text}");
        }
    }
}
