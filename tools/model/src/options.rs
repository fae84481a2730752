// SPDX-License-Identifier: GPL-2.0-or-later
//! The plugin's `NAME=VALUE` options.

const DEFAULT_PROFILE: &str = "sapphirerapids";
const DEFAULT_SEED: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    pub profile: String,
    /// Decides every choice that the manuals leave to a processor.
    pub seed: u64,
    /// Whether dense code overflows PT's internal buffer.
    pub overflows: bool,
    /// Whether the counter unit's registers work, as under some hypervisors they do not.
    pub counters: bool,
    /// Whether every TNT is short and no TIP is deferred, as some other decoders need.
    pub plain: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            profile: DEFAULT_PROFILE.into(),
            seed: DEFAULT_SEED,
            overflows: false,
            counters: true,
            plain: false,
        }
    }
}

impl Options {
    /// Of two options with one name, the later counts.
    pub fn parse(arguments: &[String]) -> Result<Self, String> {
        let mut options = Self::default();
        for argument in arguments {
            match argument.split_once('=') {
                Some(("profile", name)) => options.profile = name.into(),
                Some(("seed", number)) => {
                    options.seed = number.parse().map_err(|_| {
                        format!("the seed must be a decimal number below 2^64, not {number:?}")
                    })?;
                }
                Some(("overflows", "on")) => options.overflows = true,
                Some(("overflows", "off")) => options.overflows = false,
                Some(("plain", "on")) => options.plain = true,
                Some(("plain", "off")) => options.plain = false,
                Some(("counters", "on")) => options.counters = true,
                Some(("counters", "off")) => options.counters = false,
                _ => {
                    return Err(format!(
                        "unknown option {argument:?}: there are profile=NAME, seed=N, \
                         overflows=on|off, plain=on|off and counters=on|off"
                    ));
                }
            }
        }
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Options, String> {
        Options::parse(&Vec::from_iter(text.split(',').map(String::from)))
    }

    #[test]
    fn the_last_of_each_name_counts() {
        let options = parse("seed=3,overflows=on,profile=zen4,seed=18446744073709551615").unwrap();
        assert_eq!(
            (&*options.profile, options.seed, options.overflows),
            ("zen4", u64::MAX, true)
        );
        assert!(!parse("overflows=on,overflows=off").unwrap().overflows);
    }

    #[test]
    fn a_bad_option_is_named() {
        for (text, named) in [
            ("seed=-1", "\"-1\""),
            ("seed=", "\"\""),
            ("seed", "\"seed\""),
            ("overflows=2", "\"overflows=2\""),
        ] {
            assert!(parse(text).unwrap_err().contains(named), "{text}");
        }
    }
}
