// SPDX-License-Identifier: MIT OR Apache-2.0

//! The names of generated code, from the `START SIZE NAME` lines of `/tmp/perf-PID.map`.
//!
//! The lines have no time. Where one takes another's addresses, it goes with a change of the code.

use std::ops::Range;

use hypertrace_perfdata::extra::Window;
use rangemap::RangeMap;

use super::module::Module;
use super::space::{Content, Mapping, Space, is_filler};
use super::symbols::{Binding, Symbol};

fn parse(line: &str) -> Option<Symbol> {
    let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok();
    let mut words = line.splitn(3, ' ');
    Some(Symbol {
        address: hex(words.next()?)?,
        size: hex(words.next()?)?.max(1),
        name: words.next()?.into(),
        binding: Binding::Global,
    })
}

fn range(symbol: &Symbol) -> Range<u64> {
    symbol.address..symbol.address.saturating_add(symbol.size)
}

/// When the code of a symbol came, which was after `earlier` code. Its line was not there at `unseen`.
fn arrival(space: &Space, symbol: &Symbol, earlier: Option<Window>, unseen: u64) -> Option<Window> {
    let mut changes = Vec::new();
    for (part, versions) in space.contents.within(range(symbol)) {
        let mut before: &[u8] = &[];
        for version in versions {
            let code = match &version.value {
                Content::Copied(copy) => {
                    &copy.bytes[(part.start - copy.address) as usize..]
                        [..(part.end - part.start) as usize]
                }
                _ => &[],
            };
            let is_new = version.value == Content::Unknown || code != before && !is_filler(code);
            changes.extend(is_new.then_some(version.since));
            before = code;
        }
    }
    changes.retain(|change| earlier.is_none_or(|earlier| change.latest > earlier.latest));
    changes.sort_by_key(|change| change.latest);
    // A compiler writes the line just before or just after it finishes the code.
    let first_since = changes.iter().find(|change| change.latest >= unseen);
    first_since.or(changes.last()).copied()
}

/// Names the code of `space`. Each text comes with a time at which it had not been written yet.
pub(crate) fn name_generated<'t>(space: &mut Space, texts: impl Iterator<Item = (u64, &'t [u8])>) {
    // Each with its generation: those of one generation do not overlap.
    let mut symbols: Vec<(Symbol, usize, Option<Window>)> = Vec::new();
    let mut owners = RangeMap::<u64, usize>::new();
    for (unseen, text) in texts {
        for mut symbol in String::from_utf8_lossy(text).lines().filter_map(parse) {
            let addresses = range(&symbol);
            if addresses.is_empty() {
                continue;
            }
            let rivals = || {
                owners
                    .overlapping(&addresses)
                    .map(|(_, &index)| &symbols[index])
            };
            if rivals()
                .any(|(rival, ..)| (rival.address, &rival.name) == (symbol.address, &symbol.name))
            {
                continue;
            }
            let generation = rivals()
                .map(|(_, generation, _)| generation + 1)
                .max()
                .unwrap_or(0);
            let earlier = rivals()
                .filter_map(|(.., since)| *since)
                .max_by_key(|since| since.latest);
            let since = arrival(space, &symbol, earlier, unseen);
            if let (None, Some((rival, ..))) = (since, rivals().next()) {
                symbol.name = format!(
                    "{} or {}",
                    symbol.name,
                    rival.name.split(" or ").next().unwrap_or_default()
                )
                .into();
            }
            owners.insert(addresses, symbols.len());
            symbols.push((symbol, generation, since.or(earlier)));
        }
    }

    let mut generations: Vec<Vec<Symbol>> = Vec::new();
    for (symbol, generation, _) in &symbols {
        generations.resize_with(generations.len().max(generation + 1), Vec::new);
        generations[*generation].push(symbol.clone());
    }
    let module = |symbols| Mapping::memory(Module::memory("[anon]", 0, symbols));
    let modules = Vec::from_iter(generations.into_iter().map(module));
    for (symbol, generation, since) in &symbols {
        space.name(
            range(symbol),
            since.unwrap_or_default(),
            &modules[*generation],
        );
    }
}
