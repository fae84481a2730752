// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the crash recorder's lines in a kernel log, however it was captured.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hypertrace_device::{Branch, Session};

const MARK: &str = "hypertrace_rs: crash ";

/// The `KEY=VALUE` words of a line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields<'l>(&'l str);

impl<'l> Fields<'l> {
    pub fn text(self, key: &str) -> Option<&'l str> {
        self.0
            .split_whitespace()
            .find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn number<T: TryFrom<u64>>(self, key: &str) -> Option<T> {
        u64::from_str_radix(self.text(key)?, 16)
            .ok()?
            .try_into()
            .ok()
    }
}

#[derive(Debug, Default)]
pub struct Cpu<'l> {
    pub pt: Option<Fields<'l>>,
    pub lbr: Option<Fields<'l>>,
    /// By offset.
    data: BTreeMap<u64, Vec<u8>>,
    /// By index, so newest first.
    pub branches: BTreeMap<u32, Branch>,
}

impl Cpu<'_> {
    /// The runs of trace that have no line missing, with their offsets.
    pub fn pieces(&self) -> Vec<(u64, Vec<u8>)> {
        let mut pieces: Vec<(u64, Vec<u8>)> = Vec::new();
        for (&offset, bytes) in &self.data {
            match pieces
                .last_mut()
                .map(|(start, piece)| (*start + piece.len() as u64, piece))
            {
                Some((end, piece)) if end == offset => piece.extend(bytes),
                Some((end, _)) if end > offset => {}
                _ => pieces.push((offset, bytes.clone())),
            }
        }
        pieces
    }
}

#[derive(Debug, Default)]
pub struct Crash<'l> {
    pub begin: Option<Fields<'l>>,
    pub cpus: BTreeMap<u32, Cpu<'l>>,
    pub has_end: bool,
}

impl<'l> Crash<'l> {
    /// `None` for a line that is damaged or unknown, which then counts as missing.
    fn add(&mut self, kind: &str, fields: Fields<'l>) -> Option<()> {
        let number = || fields.number("cpu").filter(|&cpu: &u32| cpu < 8192);
        match kind {
            "begin" => self.begin = Some(fields),
            "end" => self.has_end = true,
            "pt" => self.cpus.entry(number()?).or_default().pt = Some(fields),
            "lbr" => self.cpus.entry(number()?).or_default().lbr = Some(fields),
            "data" => {
                let offset = fields
                    .number("offset")
                    .filter(|&offset: &u64| offset < Session::MAX_CRASH_BYTES.into())?;
                let is_field = |word: &&str| word.trim_end_matches('=').contains('=');
                let bytes = BASE64
                    .decode(fields.0.split_whitespace().find(|word| !is_field(word))?)
                    .ok()?;
                let known = self
                    .cpus
                    .entry(number()?)
                    .or_default()
                    .data
                    .entry(offset)
                    .or_default();
                // Of two captures of a line, one may have been cut.
                if bytes.len() > known.len() {
                    *known = bytes;
                }
            }
            "branch" => {
                let (from, to) = (fields.number("from")?, fields.number("to")?);
                let branch = Branch::from_raw(
                    from,
                    to,
                    fields.number("flags")?,
                    fields.number("cycles")?,
                    fields.number("type")?,
                );
                self.cpus
                    .entry(number()?)
                    .or_default()
                    .branches
                    .insert(fields.number("index")?, branch);
            }
            _ => return None,
        }
        Some(())
    }
}

/// The crashes in `log`, oldest first. The lines of one may come in any order, as pstore's parts do.
pub fn crashes(log: &str) -> Vec<Crash<'_>> {
    let mut crashes = vec![Crash::default()];
    // Another message may have cut in before the mark.
    for line in log
        .split(['\n', '\r'])
        .filter_map(|line| Some(line.rsplit_once(MARK)?.1))
    {
        // A console may end a line with a colour.
        let line = line
            .split(['\x1b', '\0'])
            .next()
            .unwrap_or_default()
            .trim_end();
        let (kind, fields) = line.split_once(' ').unwrap_or((line, ""));
        let begun = crashes.last().and_then(|crash| crash.begin);
        if kind == "begin"
            && begun.is_some_and(|begun| begun.text("tsc") != Fields(fields).text("tsc"))
        {
            crashes.push(Crash::default());
        }
        crashes
            .last_mut()
            .and_then(|crash| crash.add(kind, Fields(fields)));
    }
    crashes.retain(|crash| !crash.cpus.is_empty());
    crashes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(trace: &[u8]) -> Vec<String> {
        let mut lines = vec![
            "begin version=1 cause=oops cpu=a tsc=5 later=1".to_owned(),
            "pt cpu=a bytes=0".into(),
        ];
        for (index, piece) in trace.chunks(96).enumerate() {
            lines.push(format!(
                "data cpu=a offset={:x} {}",
                index * 96,
                BASE64.encode(piece)
            ));
        }
        lines.push("branch cpu=a index=0 from=10 to=20 flags=d cycles=1f type=5".into());
        lines.push("end".into());
        lines
    }

    #[test]
    fn a_trace_survives_any_capture() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let trace: Vec<u8> = (0..random.usize(1..2000)).map(|_| random.u8(..)).collect();
            let mut lines = lines(&trace);
            lines.extend_from_within(..random.usize(..lines.len()));
            random.shuffle(&mut lines);
            let mut log = String::new();
            for line in lines {
                let before = [
                    "",
                    "[   12.5] ",
                    "<0>[ 1.0][  T77] ",
                    "Dec 25 host kernel: ",
                    "login: \x1b[31m",
                ][random.usize(..5)];
                let after =
                    ["\n", "\r\n", "\r\r\n", "\x1b[0m\nBUG: something else\n"][random.usize(..4)];
                log += &format!("{before}{MARK}{line}{after}");
            }
            let [crash] = &crashes(&log)[..] else {
                panic!("{log}")
            };
            assert_eq!(crash.cpus[&10].pieces(), [(0, trace)]);
            assert_eq!(crash.cpus[&10].branches[&0].cycles, Some(31));
            assert!(crash.has_end && crash.begin.unwrap().text("cause") == Some("oops"));
        }
    }

    #[test]
    fn a_damaged_line_leaves_a_hole_and_a_second_crash_stands_apart() {
        let mut lines = lines(&[7; 300]);
        lines[3].insert_str(40, "[ 3.1] eth0: up");
        lines.extend([
            "begin cpu=1 tsc=6".into(),
            "data cpu=1 offset=0 AAAA".into(),
        ]);
        let log: String = lines.iter().map(|line| format!("{MARK}{line}\n")).collect();
        let found = crashes(&log);
        assert_eq!(
            found[0].cpus[&10].pieces(),
            [(0, vec![7; 96]), (192, vec![7; 108])]
        );
        assert_eq!(found[1].cpus[&1].pieces(), [(0, vec![0; 3])]);
    }
}
