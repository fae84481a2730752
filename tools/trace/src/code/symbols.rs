// SPDX-License-Identifier: MIT OR Apache-2.0

//! The functions of one module, by address.

use std::ops::Range;
use std::sync::OnceLock;

use foldhash::HashMap;

use super::names;

/// Where a symbol came from. At one address, the earliest kind gives the name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Binding {
    Global,
    Local,
    /// Unwind information, which has bounds but no name.
    Unnamed,
}

#[derive(Clone)]
pub(crate) struct Symbol {
    pub address: u64,
    /// Zero for a symbol that reaches to the next.
    pub size: u64,
    pub name: Box<str>,
    pub binding: Binding,
}

/// The code at one address, under all its names.
pub(super) struct Entry {
    pub range: Range<u64>,
    /// The best name first. Empty in stripped code.
    pub names: Vec<Box<str>>,
    /// The entry of the function that this is a part of, most often itself.
    owner: usize,
    /// The function's number, once one has been asked for.
    pub function: OnceLock<u32>,
}

#[derive(Default)]
pub(super) struct Table {
    entries: Vec<Entry>,
}

impl Table {
    pub fn new(mut symbols: Vec<Symbol>) -> Self {
        // `malloc` is a better name than `__libc_malloc`.
        let rank = |symbol: &Symbol| {
            let underscores = symbol.name.bytes().take_while(|&byte| byte == b'_').count();
            let unnamed = symbol.binding == Binding::Unnamed;
            (unnamed, underscores, symbol.binding, symbol.name.len())
        };
        symbols.sort_by(|a, b| {
            a.address
                .cmp(&b.address)
                .then_with(|| rank(a).cmp(&rank(b)))
        });

        let mut entries: Vec<Entry> = Vec::new();
        for symbol in symbols {
            let range = symbol.address..symbol.address.saturating_add(symbol.size);
            let name = (symbol.binding != Binding::Unnamed).then_some(symbol.name);
            match entries.last_mut() {
                Some(last) if last.range.start == range.start => {
                    last.range.end = last.range.end.max(range.end);
                    last.names
                        .extend(name.filter(|name| !last.names.contains(name)));
                }
                Some(last) if name.is_none() && last.range.contains(&range.start) => {}
                _ => entries.push(Entry {
                    range,
                    names: Vec::from_iter(name),
                    owner: entries.len(),
                    function: OnceLock::new(),
                }),
            }
        }
        let mut next = u64::MAX;
        for Entry { range, .. } in entries.iter_mut().rev() {
            range.end = if range.is_empty() {
                next
            } else {
                range.end.min(next)
            };
            next = range.start;
        }
        join_cold_parts(&mut entries);
        Self { entries }
    }

    /// The function that holds `address`, if any, and the end of this stretch of it.
    pub fn find(&self, address: u64) -> (Option<&Entry>, u64) {
        let after = self
            .entries
            .partition_point(|entry| entry.range.start <= address);
        match self.entries[..after].last() {
            Some(entry) if address < entry.range.end => {
                (Some(&self.entries[entry.owner]), entry.range.end)
            }
            _ => (
                None,
                self.entries
                    .get(after)
                    .map_or(u64::MAX, |next| next.range.start),
            ),
        }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }
}

/// Makes `name.cold` a part of `name`, unless several functions have that name.
fn join_cold_parts(entries: &mut [Entry]) {
    let mut cold_parts = Vec::new();
    let mut owners: HashMap<Box<str>, Vec<usize>> = HashMap::default();
    for (index, entry) in entries.iter().enumerate() {
        if let Some(hot) = entry.names.first().and_then(|name| names::hot_part(name)) {
            cold_parts.push((index, Box::from(hot)));
            owners.insert(hot.into(), Vec::new());
        }
    }
    for (index, entry) in entries.iter().enumerate() {
        for name in &entry.names {
            if let Some(owners) = owners.get_mut(name) {
                owners.push(index);
            }
        }
    }
    for (index, hot) in cold_parts {
        if let [owner] = owners[&hot][..] {
            entries[index].owner = owner;
        }
    }
}

fn hex(word: &str) -> Option<u64> {
    u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}

/// Reads the `START SIZE NAME` lines that a JIT compiler writes to `/tmp/perf-PID.map`.
pub(crate) fn parse_jit_map(text: &str) -> impl Iterator<Item = Symbol> {
    text.lines().filter_map(|line| {
        let mut words = line.splitn(3, ' ');
        Some(Symbol {
            address: hex(words.next()?)?,
            size: hex(words.next()?)?,
            name: words.next()?.into(),
            binding: Binding::Global,
        })
    })
}

/// Reads the code symbols of `/proc/kallsyms`, each with its module's name in brackets, if any.
pub(crate) fn parse_kallsyms(text: &str) -> impl Iterator<Item = (Symbol, Option<&str>)> {
    text.lines().filter_map(|line| {
        let mut words = line.split_ascii_whitespace();
        // Readers without privilege see only zeros.
        let address = hex(words.next()?).filter(|&address| address != 0)?;
        let binding = match words.next()? {
            "T" | "W" => Binding::Global,
            "t" | "w" => Binding::Local,
            _ => return None,
        };
        let name = words.next()?.into();
        Some((
            Symbol {
                address,
                size: 0,
                name,
                binding,
            },
            words.next(),
        ))
    })
}
