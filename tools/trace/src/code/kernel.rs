// SPDX-License-Identifier: MIT OR Apache-2.0

//! The kernel's code and symbols, which change while it runs.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use hypertrace_perfdata::extra::Window;

use super::binary::Binary;
use super::bytes::Bytes;
use super::module::{Identity, Module};
use super::search::Search;
use super::space::{Captured, Content, Cuts, Mapping, Space, span};
use super::symbols::{Symbol, parse_kallsyms};
use super::timeline::Span;

pub(crate) const KERNEL: &str = "[kernel]";

/// How far the last symbol of a module is taken to reach.
const LAST_SYMBOL_SIZE: u64 = 64 << 10;

#[inline]
pub(crate) fn is_kernel(address: u64) -> bool {
    address >> 63 != 0
}

/// A change that the kernel made to its own code.
#[derive(Clone)]
pub(crate) struct Poke {
    pub address: u64,
    pub old: Bytes,
    pub new: Bytes,
}

/// What happened to the kernel's code during the recording.
pub(crate) enum KernelChange {
    Poke(Poke),
    /// It generated a function, such as a BPF program.
    Generated(Symbol),
    /// It freed one.
    Gone(Range<u64>),
    Content(Range<u64>, Content),
    /// Lines of `/proc/kallsyms`.
    Symbols(Bytes),
}

/// What a recording says about the kernel. It is only worked through if the kernel was traced.
#[derive(Default)]
pub(crate) struct Kernel {
    pub build_id: Vec<u8>,
    /// A symbol and its address, which tell one boot from another.
    pub anchor: Option<(String, u64)>,
    /// The `kcore_dir` of `perf record --kcore`.
    pub folder: Option<PathBuf>,
    /// Pieces of whole lines.
    pub kallsyms: Vec<Bytes>,
    pub modules: Vec<(Range<u64>, String)>,
    /// The build ids of modules, by when their symbols were read and by an address in them.
    pub module_ids: BTreeMap<(u64, u64), Vec<u8>>,
    /// Copies of which it is not known since when they hold.
    pub originals: Vec<Captured>,
    /// In the order of time.
    changes: Vec<(Window, KernelChange)>,
    pub cuts: Cuts,
    has_pokes: bool,
    loaded: OnceLock<Loaded>,
}

pub(super) struct Loaded {
    pub space: Space,
    /// Each with its time and number, in the order of their addresses.
    pokes: Vec<((u64, usize), Poke)>,
    longest_poke: u64,
}

fn read_text(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&Bytes::map(path).ok()?).into_owned())
}

impl Kernel {
    pub fn change(&mut self, since: Window, change: KernelChange) {
        self.cuts.add(since);
        self.has_pokes |= matches!(change, KernelChange::Poke(_));
        self.changes.push((since, change));
    }

    pub(super) fn has_pokes(&self) -> bool {
        self.has_pokes
    }

    /// How far KASLR moved the traced kernel from the one that `kallsyms` describes.
    fn slide(&self, kallsyms: &str) -> u64 {
        let slide = self.anchor.as_ref().and_then(|(name, address)| {
            let (symbol, _) =
                parse_kallsyms(kallsyms).find(|(symbol, _)| *symbol.name == **name)?;
            Some(address.wrapping_sub(symbol.address))
        });
        slide.unwrap_or(0)
    }

    /// The folder with perf's copies of `kcore` and `kallsyms` from the traced boot.
    fn find_folder(&self, search: &Search) -> Option<PathBuf> {
        self.folder.clone().or_else(|| {
            let copies = search
                .cache
                .as_ref()?
                .join("[kernel.kcore]")
                .join(hex::encode(&self.build_id));
            let folders = fs::read_dir(copies)
                .ok()?
                .flatten()
                .map(|entry| entry.path());
            folders
                .filter(|folder| {
                    read_text(&folder.join("kallsyms")).is_some_and(|text| self.slide(&text) == 0)
                })
                .max()
        })
    }

    /// The module of `symbols`, which are in order and were read at `time`.
    fn module(&self, name: &str, symbols: Vec<Symbol>, time: u64, search: &Arc<Search>) -> Mapping {
        let (first, last) = (symbols[0].address, symbols[symbols.len() - 1].address);
        let build_id = match name {
            KERNEL => Some(&self.build_id),
            _ => self
                .module_ids
                .range((time, first)..=(time, last))
                .next()
                .map(|(_, id)| id),
        };
        let identity = build_id.filter(|id| !id.is_empty());
        let identity = identity.map(|id| Identity::new(id.clone(), search));
        Mapping::memory(Module::memory(name, first, symbols).built_as(identity))
    }

    fn map_symbols(&self, kallsyms: &str, since: Window, search: &Arc<Search>, space: &mut Space) {
        let slide = self.slide(kallsyms);
        let mut symbols: Vec<_> = parse_kallsyms(kallsyms)
            // Another boot says nothing about where modules are in this one.
            .filter(|(_, module)| slide == 0 || module.is_none())
            .map(|(symbol, module)| {
                let address = symbol.address.wrapping_add(slide);
                (Symbol { address, ..symbol }, module.unwrap_or(KERNEL))
            })
            .collect();
        symbols.sort_by_key(|(symbol, _)| symbol.address);

        // The code of a module need not be in one piece.
        let mut ranges = Vec::new();
        for run in symbols.chunk_by(|a, b| a.1 == b.1) {
            ranges.push((run[0].0.address, run[run.len() - 1].0.address, run[0].1));
        }
        let mut members: BTreeMap<&str, Vec<Symbol>> = BTreeMap::new();
        for (symbol, name) in symbols {
            members.entry(name).or_default().push(symbol);
        }
        let module = |(name, symbols)| (name, self.module(name, symbols, since.latest, search));
        let modules = BTreeMap::from_iter(members.into_iter().map(module));
        for (first, last, name) in ranges {
            let end = match since.latest {
                0 => last.saturating_add(LAST_SYMBOL_SIZE),
                // It must not cover a module that is there already. Its own code has just come.
                _ => space.contents.during(last, Span::at(since.latest)).1,
            };
            space.map(
                first..end.min(last.saturating_add(LAST_SYMBOL_SIZE)),
                since,
                &modules[name],
            );
        }
    }

    fn replay(&self, search: &Arc<Search>, space: &mut Space) {
        let mut generated = BTreeMap::new();
        for (since, change) in &self.changes {
            match change {
                KernelChange::Poke(Poke { address, old, new }) if old.is_empty() => {
                    let copy = Captured {
                        address: *address,
                        bytes: new.clone(),
                    };
                    generated.remove(address);
                    space.change(copy.range(), *since, &Content::Copied(copy));
                }
                KernelChange::Poke(_) => {}
                KernelChange::Generated(symbol) => {
                    let range = span(symbol.address, symbol.size as usize);
                    let module = Module::memory("[bpf]", symbol.address, vec![symbol.clone()]);
                    space.map(range.clone(), *since, &Mapping::memory(module));
                    space.change(range, *since, &Content::Original);
                    generated.insert(symbol.address, *since);
                }
                KernelChange::Gone(range) => {
                    // The copy of the whole kernel may be from after this.
                    if let Some(uncopied) = generated.remove(&range.start) {
                        space.change(range.clone(), uncopied, &Content::Unknown);
                    }
                    space.change(range.clone(), *since, &Content::Freed);
                }
                KernelChange::Content(range, content) => {
                    generated.remove(&range.start);
                    space.change(range.clone(), *since, content);
                }
                KernelChange::Symbols(text) => {
                    self.map_symbols(&String::from_utf8_lossy(text), *since, search, space)
                }
            }
        }
    }

    fn load(&self, search: &Arc<Search>) -> Loaded {
        let mut space = Space::default();
        let folder = self.find_folder(search);
        let saved = || {
            let beside = folder.iter().map(|folder| folder.join("kallsyms"));
            (beside.chain(search.cached(&self.build_id, "kallsyms")))
                .find_map(|path| read_text(&path))
        };
        let kallsyms = match &self.kallsyms[..] {
            [] => saved().unwrap_or_default(),
            pieces => pieces
                .iter()
                .map(|piece| String::from_utf8_lossy(piece))
                .collect(),
        };
        self.map_symbols(&kallsyms, Window::default(), search, &mut space);
        if let Some(Ok(core)) = folder.map(|folder| Binary::open(folder.join("kcore"))) {
            for segment in &core.segments {
                let bytes = core
                    .bytes
                    .slice(segment.file.start as usize..segment.file.end as usize);
                space.add_original(Captured {
                    address: segment.address,
                    bytes,
                });
            }
        }
        self.originals
            .iter()
            .for_each(|copy| space.add_original(copy.clone()));
        self.replay(search, &mut space);
        for (range, name) in self.modules.iter().rev() {
            let module = Module::memory(name, range.start, Vec::new());
            space.map_rest(range.clone(), &Mapping::memory(module));
        }

        let numbered = self.changes.iter().enumerate();
        let mut pokes = Vec::from_iter(numbered.filter_map(
            |(number, (since, change))| match change {
                KernelChange::Poke(poke) if !poke.old.is_empty() && !poke.new.is_empty() => {
                    Some(((since.latest, number), poke.clone()))
                }
                _ => None,
            },
        ));
        pokes.sort_by_key(|(_, poke)| poke.address);
        let sizes = pokes
            .iter()
            .map(|(_, poke)| poke.old.len().max(poke.new.len()));
        let longest_poke = sizes.max().unwrap_or(0) as u64;
        Loaded {
            space,
            pokes,
            longest_poke,
        }
    }

    pub(super) fn loaded(&self, search: &Arc<Search>) -> &Loaded {
        self.loaded.get_or_init(|| self.load(search))
    }
}

impl Loaded {
    /// Turns `code`, whenever it was copied, into what it was during `time`. Returns how much of it
    /// stayed the same all that time.
    pub fn patch(&self, time: Span, address: u64, code: &mut [u8]) -> usize {
        let range = span(address, code.len());
        let position = |limit| self.pokes.partition_point(|(_, poke)| poke.address < limit);
        let near = position(address.saturating_sub(self.longest_poke))..position(range.end);
        // A poke is of the code that was there at its time, which other code may have replaced.
        let version = |at, time| self.space.contents.during(at, Span::at(time)).0.as_ptr();
        let is_current = |((when, _), poke): &&((u64, usize), Poke)| {
            version(poke.address, *when) == version(poke.address, time.from)
        };
        let mut near = Vec::from_iter(self.pokes[near].iter().filter(is_current));
        near.sort_unstable_by_key(|(order, _)| *order);
        let (past, future) =
            near.split_at(near.partition_point(|((when, _), _)| *when <= time.from));
        let undone = future
            .iter()
            .rev()
            .map(|(_, poke)| (poke.address, &poke.old));
        for (start, bytes) in undone.chain(past.iter().map(|(_, poke)| (poke.address, &poke.new))) {
            for (at, &byte) in span(start, bytes.len()).zip(bytes.iter()) {
                if range.contains(&at) {
                    code[(at - address) as usize] = byte;
                }
            }
        }
        let meanwhile = future.iter().take_while(|((when, _), _)| *when <= time.to);
        let changed = meanwhile.map(|(_, poke)| span(poke.address, poke.new.len()));
        let first = changed
            .filter(|poke| poke.end > address)
            .map(|poke| poke.start)
            .min();
        first.map_or(code.len(), |first| first.saturating_sub(address) as usize)
    }
}
