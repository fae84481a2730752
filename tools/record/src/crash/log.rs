// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the crash recorder's lines in a kernel log, however it was captured.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hypertrace_device::{Branch, Session};

pub const MARK: &str = "hypertrace_rs: crash ";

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

    /// The trace in a `data` line.
    fn data(self) -> Option<Vec<u8>> {
        let is_field = |word: &&str| word.trim_end_matches('=').contains('=');
        let mut words = self.0.split_whitespace().filter(|word| !is_field(word));
        let bytes = BASE64.decode(words.next()?).ok()?;
        (bytes.len() <= LINE_BYTES && words.next().is_none()).then_some(bytes)
    }
}

/// The bytes of trace in a line.
const LINE_BYTES: usize = 96;

/// Whether `line` is one of the recorder's, with all its fields and nothing else.
pub fn is_whole(line: &str) -> bool {
    let line = line.strip_prefix(MARK).unwrap_or_default();
    let (kind, fields) = line.split_once(' ').unwrap_or((line, ""));
    let last = match kind {
        "end" => return fields.is_empty(),
        "data" => return Fields(fields).data().is_some(),
        // It must get as far as saying that a later version needs a later reader.
        "begin"
            if Fields(fields)
                .number("version")
                .is_some_and(|version: u64| version != 1) =>
        {
            return true;
        }
        "begin" => "anchor",
        "pt" => "bytes",
        "lbr" => "count",
        "branch" => "type",
        _ => return false,
    };
    Fields(fields).number::<u64>(last).is_some() && fields.split(' ').all(|word| word.contains('='))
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

    fn logged(&self) -> Option<u64> {
        self.pt?.number("bytes")
    }

    fn end(&self) -> u64 {
        self.data
            .last_key_value()
            .map_or(0, |(offset, bytes)| offset + bytes.len() as u64)
    }

    /// Whether the newest trace is known to be lost.
    pub fn lacks_end(&self) -> bool {
        self.logged().is_some_and(|logged| self.end() < logged)
    }

    fn losses(&self, number: u32) -> impl Iterator<Item = String> {
        let size: u64 = self
            .pieces()
            .iter()
            .map(|(_, bytes)| bytes.len() as u64)
            .sum();
        let trace = match self.logged() {
            Some(logged) => (size < logged).then(|| {
                format!("the log has lost {} of CPU {number}'s {logged} bytes of trace", logged - size)
            }),
            None => (size > 0).then(|| {
                format!(
                    "the log has lost the \"crash pt\" line of CPU {number}, with its task and the size of \
                     its trace: {size} bytes are there, and at least {} are not",
                    self.end() - size
                )
            }),
        };
        let (count, seen) = (
            self.branches.len() as u32,
            self.branches
                .keys()
                .last()
                .map(|last| last.saturating_add(1)),
        );
        let branches = match (self.lbr.and_then(|lbr| lbr.number::<u32>("count")), seen) {
            (Some(logged), _) => (count < logged).then(|| {
                format!("the log has lost {} of CPU {number}'s {logged} branches", logged - count)
            }),
            (None, seen) => seen.map(|seen| {
                format!(
                    "the log has lost the \"crash lbr\" line of CPU {number}, with its task and the number of \
                     its branches: {count} are there, and at least {} are not",
                    seen - count
                )
            }),
        };
        trace.into_iter().chain(branches)
    }
}

#[derive(Debug, Default)]
pub struct Crash<'l> {
    pub begin: Option<Fields<'l>>,
    pub cpus: BTreeMap<u32, Cpu<'l>>,
    pub has_end: bool,
}

impl<'l> Crash<'l> {
    /// What the log is known to have lost.
    pub fn losses(&self) -> Vec<String> {
        let frame = (self.begin.is_none() || !self.has_end).then(|| {
            "the log has lost the start or the end of the crash recorder's lines".to_owned()
        });
        let cpus = self
            .cpus
            .iter()
            .flat_map(|(&number, cpu)| cpu.losses(number));
        frame.into_iter().chain(cpus).collect()
    }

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
                let bytes = fields.data()?;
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

/// The crashes in the whole lines of `log`, oldest first. The lines of one may come in any order, as
/// pstore's parts do.
pub fn crashes(log: &str) -> Vec<Crash<'_>> {
    let mut crashes = vec![Crash::default()];
    for line in log.lines().filter_map(|line| line.strip_prefix(MARK)) {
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
    use super::super::text::unwrapped;
    use super::*;

    /// As a terminal of this width shows it, which may drop spaces at the ends of its rows.
    fn wrapped(log: &str, width: usize, trims: bool) -> String {
        let rows = log
            .lines()
            .flat_map(|line| line.trim_end().as_bytes().chunks(width));
        let rows = rows.map(|row| if trims { row.trim_ascii_end() } else { row });
        String::from_utf8(Vec::from_iter(rows).join(&b'\n')).unwrap()
    }

    fn lines(trace: &[u8]) -> Vec<String> {
        let mut lines = vec![
            "begin version=1 cause=oops cpu=a tsc=5 anchor=ff later=1".to_owned(),
            format!("pt cpu=a bytes={:x}", trace.len()),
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
            if random.bool() {
                log = wrapped(
                    &log.replace("\x1b[31m", "").replace("\x1b[0m", ""),
                    random.usize(40..133),
                    random.bool(),
                );
            }
            let log = unwrapped(&log);
            let [crash] = &crashes(&log)[..] else {
                panic!("{log}")
            };
            assert_eq!(crash.cpus[&10].pieces(), [(0, trace)]);
            assert!(!crash.losses().iter().any(|loss| loss.contains("of trace")));
            assert_eq!(crash.cpus[&10].branches[&0].cycles, Some(31));
            assert!(crash.has_end && crash.begin.unwrap().text("cause") == Some("oops"));
        }
    }

    #[test]
    fn a_damaged_line_leaves_a_hole_and_a_second_crash_stands_apart() {
        let mut lines = lines(&[7; 300]);
        lines[3].insert_str(40, "[ 3.1] eth0: up");
        lines.extend([
            "begin cpu=1 tsc=6 anchor=ff".into(),
            "data cpu=1 offset=0 AAAA".into(),
        ]);
        let log: String = lines.iter().map(|line| format!("{MARK}{line}\n")).collect();
        let log = unwrapped(&log);
        let found = crashes(&log);
        assert_eq!(
            found[0].losses()[0],
            "the log has lost 96 of CPU 10's 300 bytes of trace"
        );
        assert_eq!(
            found[0].cpus[&10].pieces(),
            [(0, vec![7; 96]), (192, vec![7; 108])]
        );
        assert_eq!(found[1].cpus[&1].pieces(), [(0, vec![0; 3])]);
    }
}
