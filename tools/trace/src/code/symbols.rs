// SPDX-License-Identifier: MIT OR Apache-2.0

//! The functions of one module, by address.

use std::ops::Range;
use std::sync::OnceLock;

use foldhash::HashMap;
use hypertrace_proc::kallsyms;

use super::names;

/// Where a symbol came from. At one address, the earliest kind gives the name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Binding {
    Global,
    /// With the number of its source file.
    Local(u32),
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
    binding: Binding,
    /// The function's number, once one has been asked for.
    pub function: OnceLock<u32>,
}

#[derive(Default)]
pub(super) struct Table {
    entries: Vec<Entry>,
    /// Pairs of an entry and one of its cold parts, in order.
    cold_parts: Vec<(usize, usize)>,
}

impl Table {
    pub fn new(mut symbols: Vec<Symbol>) -> Self {
        // `malloc` is a better name than `__libc_malloc`.
        let rank = |symbol: &Symbol| {
            let underscores = symbol.name.bytes().take_while(|&byte| byte == b'_').count();
            let unnamed = symbol.binding == Binding::Unnamed;
            (
                unnamed,
                underscores,
                symbol.binding != Binding::Global,
                symbol.name.len(),
            )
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
                    binding: symbol.binding,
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
        let cold_parts = join_cold_parts(&mut entries);
        Self {
            entries,
            cold_parts,
        }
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

    /// The code of an entry, and then that of its cold parts.
    pub fn parts(&self, index: usize) -> impl Iterator<Item = &Range<u64>> {
        let rest = &self.cold_parts[self.cold_parts.partition_point(|&(owner, _)| owner < index)..];
        let cold = rest.iter().take_while(move |&&(owner, _)| owner == index);
        (std::iter::once(index).chain(cold.map(|&(_, part)| part)))
            .map(|part| &self.entries[part].range)
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }
}

/// Makes `name.cold` a part of `name`: that of the same source file, if there are several.
fn join_cold_parts(entries: &mut [Entry]) -> Vec<(usize, usize)> {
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
    let mut joined = Vec::new();
    for (index, hot) in cold_parts {
        let only = |binding: Option<Binding>| {
            let fits = |&&owner: &&usize| binding.is_none_or(|it| it == entries[owner].binding);
            let mut found = owners[&hot].iter().filter(fits);
            found.next().copied().filter(|_| found.next().is_none())
        };
        let bindings = [None, Some(entries[index].binding), Some(Binding::Global)];
        if let Some(owner) = bindings.into_iter().find_map(only) {
            entries[index].owner = owner;
            joined.push((owner, index));
        }
    }
    joined.sort_unstable();
    joined
}

/// Reads the code symbols of `/proc/kallsyms`, each with its module's name in brackets, if any.
pub(crate) fn parse_kallsyms(text: &str) -> impl Iterator<Item = (Symbol, Option<&str>)> {
    kallsyms::parse(text)
        .filter(kallsyms::Line::is_code)
        .map(|line| {
            let binding = if line.kind.is_ascii_uppercase() {
                Binding::Global
            } else {
                Binding::Local(0)
            };
            let symbol = Symbol {
                address: line.address,
                size: 0,
                name: line.name.into(),
                binding,
            };
            (symbol, line.module)
        })
}
