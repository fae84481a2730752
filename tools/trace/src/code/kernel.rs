// SPDX-License-Identifier: MIT OR Apache-2.0

//! The kernel's code and symbols, which change while it runs.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::binary::Binary;
use super::bytes::Bytes;
use super::module::Module;
use super::search::{Search, hex};
use super::space::{Mapping, Space, span};
use super::symbols::{Symbol, parse_kallsyms};

pub(crate) const KERNEL: &str = "[kernel]";
/// How far the last symbol of a module is taken to reach.
const LAST_SYMBOL_SIZE: u64 = 64 << 10;

#[inline]
pub(crate) fn is_kernel(address: u64) -> bool {
    address >> 63 != 0
}

/// A change that the kernel made to its own code.
pub(crate) struct Poke {
    pub time: u64,
    pub address: u64,
    pub old: Bytes,
    pub new: Bytes,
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
    pub generated: Vec<Symbol>,
    pub modules: Vec<(Range<u64>, String)>,
    pub captured: Vec<(u64, Bytes)>,
    /// Files that the user named.
    pub overrides: Vec<(Range<u64>, Mapping)>,
    /// In the order of time.
    pub pokes: Vec<Poke>,
    pub(super) loaded: OnceLock<Loaded>,
}

pub(super) struct Loaded {
    pub space: Space,
    /// Indices of `pokes`, in the order of their addresses.
    by_address: Vec<usize>,
    longest_poke: u64,
}

fn read_text(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&Bytes::map(path).ok()?).into_owned())
}

impl Kernel {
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
                .join(hex(&self.build_id));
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

    fn map_symbols(&self, kallsyms: &str, space: &mut Space) {
        let slide = self.slide(kallsyms);
        let mut symbols: Vec<_> = parse_kallsyms(kallsyms)
            // Another boot says nothing about where modules are in this one.
            .filter(|(_, module)| slide == 0 || module.is_none())
            .map(|(symbol, module)| {
                let address = symbol.address.wrapping_add(slide);
                (Symbol { address, ..symbol }, module.unwrap_or(KERNEL))
            })
            .chain(
                self.generated
                    .iter()
                    .map(|symbol| (symbol.clone(), "[bpf]")),
            )
            .collect();
        symbols.sort_by_key(|(symbol, _)| symbol.address);

        // The code of a module need not be in one piece.
        let mut ranges = Vec::new();
        let mut members: BTreeMap<&str, Vec<Symbol>> = BTreeMap::new();
        for run in symbols.chunk_by(|a, b| a.1 == b.1) {
            let ((first, name), (last, _)) = (&run[0], &run[run.len() - 1]);
            ranges.push((
                first.address..last.address.saturating_add(LAST_SYMBOL_SIZE),
                *name,
            ));
            members
                .entry(name)
                .or_default()
                .extend(run.iter().map(|(symbol, _)| symbol.clone()));
        }
        let modules: BTreeMap<_, _> = members
            .into_iter()
            .map(|(name, symbols)| {
                (
                    name,
                    Arc::new(Module::memory(name, symbols[0].address, symbols)),
                )
            })
            .collect();
        for (range, name) in ranges {
            space.map(
                range,
                Mapping {
                    module: modules[name].clone(),
                    bias: 0,
                },
            );
        }
    }

    fn load(&self, search: &Search) -> Loaded {
        let mut space = Space::default();
        for (range, name) in &self.modules {
            let module = Arc::new(Module::memory(name, range.start, Vec::new()));
            space.map(range.clone(), Mapping { module, bias: 0 });
        }
        let folder = self.find_folder(search);
        let saved = || {
            let beside = folder.iter().map(|folder| folder.join("kallsyms"));
            beside
                .chain(search.cached(&self.build_id, "kallsyms"))
                .find_map(|path| read_text(&path))
        };
        let kallsyms = match &self.kallsyms[..] {
            [] => saved().unwrap_or_default(),
            pieces => pieces
                .iter()
                .map(|piece| String::from_utf8_lossy(piece))
                .collect(),
        };
        self.map_symbols(&kallsyms, &mut space);
        for (range, mapping) in &self.overrides {
            space.map(range.clone(), mapping.clone());
        }
        if let Some(Ok(core)) = folder.map(|folder| Binary::open(folder.join("kcore"))) {
            for segment in &core.segments {
                let file = segment.file.start as usize..segment.file.end as usize;
                space.capture(segment.address, core.bytes.slice(file));
            }
        }
        for (address, bytes) in &self.captured {
            space.capture(*address, bytes.clone());
        }
        for trampoline in self.pokes.iter().filter(|poke| poke.old.is_empty()) {
            space.capture(trampoline.address, trampoline.new.clone());
        }
        let mut by_address: Vec<_> = (0..self.pokes.len()).collect();
        by_address.sort_by_key(|&index| self.pokes[index].address);
        let sizes = self
            .pokes
            .iter()
            .map(|poke| poke.old.len().max(poke.new.len()));
        Loaded {
            space,
            by_address,
            longest_poke: sizes.max().unwrap_or(0) as u64,
        }
    }

    pub(super) fn loaded(&self, search: &Search) -> &Loaded {
        self.loaded.get_or_init(|| self.load(search))
    }

    /// Turns `code`, whenever it was copied, into what it was after the first `applied` pokes.
    pub(super) fn patch(&self, loaded: &Loaded, applied: usize, address: u64, code: &mut [u8]) {
        let range = span(address, code.len());
        let position = |limit| {
            loaded
                .by_address
                .partition_point(|&index| self.pokes[index].address < limit)
        };
        let near = position(address.saturating_sub(loaded.longest_poke))..position(range.end);
        let mut near = loaded.by_address[near].to_vec();
        near.sort_unstable();
        let (past, future) = near.split_at(near.partition_point(|&index| index < applied));
        let undone = future
            .iter()
            .rev()
            .map(|&index| (index, &self.pokes[index].old));
        let done = past.iter().map(|&index| (index, &self.pokes[index].new));
        for (index, bytes) in undone.chain(done) {
            for (at, &byte) in span(self.pokes[index].address, bytes.len()).zip(bytes.iter()) {
                if range.contains(&at) {
                    code[(at - address) as usize] = byte;
                }
            }
        }
    }
}
