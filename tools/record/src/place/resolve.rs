// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns names into the addresses that they have in a live process, or in the kernel.

use std::collections::HashMap;
use std::ops::Range;

use hypertrace_trace::{Binary, means_file};

use super::syntax::{Name, Part};
use crate::system::elf;
use crate::system::kallsyms::Kallsyms;
use crate::system::proc::{self, Layout, Object};

/// A function, or other code that a place stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// What tells it from others of its name.
    pub label: String,
    /// The first begins with its entry, and the others are its cold parts.
    pub parts: Vec<Range<u64>>,
}

impl Target {
    pub fn plain(code: Range<u64>) -> Self {
        Self {
            label: String::new(),
            parts: vec![code],
        }
    }

    pub fn entry(&self) -> u64 {
        self.parts[0].start
    }

    fn part(mut self, part: Part) -> Option<Self> {
        if part != Part::Whole {
            self.parts = vec![part_of(self.parts.first()?.clone(), part)?];
        }
        (!self.parts.is_empty()).then_some(self)
    }
}

/// The part of a function. An offset beyond its end suggests that a module is meant.
fn part_of(function: Range<u64>, part: Part) -> Option<Range<u64>> {
    let (first, last) = match part {
        Part::Whole => return Some(function),
        Part::At(offset) => (offset, u64::MAX),
        Part::Between(first, last) => (first, last),
    };
    let end = function
        .start
        .saturating_add(last)
        .saturating_add(1)
        .min(function.end);
    Some(function.start.checked_add(first)?..end).filter(|range| !range.is_empty())
}

fn export(object: &Object, name: &str) -> Option<u64> {
    let offset = elf::exported(&proc::open_regular(&object.file()?)?, name)?;
    Some(object.addresses(&(offset..offset))?.start)
}

/// The function that the loader calls, for debuggers, when the libraries change.
pub fn loader_hook(layout: &Layout) -> Option<u64> {
    export(
        layout.objects.iter().find(|object| object.is_loader())?,
        "_dl_debug_state",
    )
}

/// The C library's `_exit`, the last moment at which the memory can be read.
pub fn exit_hook(layout: &Layout) -> Option<u64> {
    let is_libc = |object: &&Object| {
        ["libc", "ld-musl-x86_64"]
            .iter()
            .any(|name| means_file(name, object.path()))
    };
    let alone = layout.objects.first().filter(|_| layout.objects.len() == 1);
    export(layout.objects.iter().find(is_libc).or(alone)?, "_exit")
}

pub fn runs_go(pid: u32) -> bool {
    Binary::open(proc::program_link(pid)).is_ok_and(|binary| binary.goroutine_switch().is_some())
}

/// Where the threads of a Go program take up goroutines.
pub fn goroutine_hook(layout: &Layout) -> Option<u64> {
    let program = layout.objects.first()?;
    let offset = Binary::open(program.file()?).ok()?.goroutine_switch()?;
    Some(program.addresses(&(offset..offset))?.start)
}

/// Remembers the files that it has read.
#[derive(Default)]
pub struct Resolver {
    binaries: HashMap<(String, u64), Option<Binary>>,
}

/// Files kept open, so that a long build does not collect every program that it runs.
const MOST_BINARIES: usize = 512;

impl Resolver {
    fn binary(&mut self, object: &Object) -> Option<&Binary> {
        if self.binaries.len() > MOST_BINARIES {
            self.binaries.clear();
        }
        let open = || Binary::open(object.file()?).ok();
        self.binaries
            .entry(object.maps[0].identity.clone())
            .or_insert_with(open)
            .as_ref()
    }

    /// The names of the functions and files of a process.
    pub fn names(&mut self, layout: &Layout) -> Vec<String> {
        let mut names = Vec::new();
        for object in &layout.objects {
            let file = object
                .path()
                .file_name()
                .unwrap_or_default()
                .to_string_lossy();
            names.extend(file.split('.').next().map(String::from));
            names.extend(self.binary(object).into_iter().flat_map(Binary::names));
        }
        names
    }

    /// The code that `name` stands for in a process. A function wins over a module of its name.
    pub fn in_process(&mut self, name: &Name, layout: &Layout) -> Vec<Target> {
        let is_file_name = name.name.contains('/') || name.name.contains(".so");
        let searched = |object: &&Object| match &name.module {
            Some(module) => means_file(module, object.path()),
            // The loader's private copies of malloc and the like would hide those yet to be loaded.
            None => {
                !is_file_name
                    && (!object.is_loader() || name.name.starts_with("_dl") || !layout.is_loading())
            }
        };
        for object in layout.objects.iter().filter(searched) {
            let functions = self
                .binary(object)
                .map(|binary| binary.functions(&name.name));
            let found = Vec::from_iter(functions.into_iter().flatten().filter_map(|function| {
                let parts = function
                    .parts
                    .iter()
                    .filter_map(|part| object.addresses(part))
                    .collect();
                Target {
                    label: function.signature,
                    parts,
                }
                .part(name.part)
            }));
            if !found.is_empty() {
                return found;
            }
        }
        let module = layout
            .objects
            .iter()
            .find(|object| name.module.is_none() && means_file(&name.name, object.path()));
        module
            .and_then(|object| self.in_module(object, name.part))
            .unwrap_or_default()
    }

    fn in_module(&mut self, object: &Object, part: Part) -> Option<Vec<Target>> {
        let parts = match part {
            Part::Whole => {
                return Some(
                    object
                        .maps
                        .iter()
                        .map(|map| Target::plain(map.range.clone()))
                        .collect(),
                );
            }
            Part::Between(first, last) => {
                let start = self.binary(object)?.file_offset(first)?;
                vec![Range {
                    start,
                    end: start.saturating_add(last - first).saturating_add(1),
                }]
            }
            // The function that begins there, as far as the unwind tables know it.
            Part::At(offset) => {
                let binary = self.binary(object)?;
                let start = binary.file_offset(offset)?;
                let function = binary.functions(&format!("sub_{offset:x}")).pop();
                function.map_or(
                    vec![Range {
                        start,
                        end: start + 1,
                    }],
                    |function| function.parts,
                )
            }
        };
        let parts = parts
            .iter()
            .map(|part| object.addresses(part))
            .collect::<Option<_>>()?;
        Some(vec![Target {
            label: String::new(),
            parts,
        }])
    }
}

/// The code that `name` stands for in the kernel.
pub fn in_kernel(name: &Name, symbols: &Kallsyms) -> Vec<Target> {
    let module_name = |text: &str| {
        text.trim_matches(['[', ']'])
            .trim_end_matches(".ko")
            .replace('-', "_")
    };
    let within = name.module.as_deref().map(module_name);
    let functions = symbols.functions(&name.name).filter(|(.., module)| {
        within
            .as_deref()
            .is_none_or(|within| within == *module || within == "kernel")
    });
    let (cold, hot): (Vec<_>, Vec<_>) =
        functions.partition(|(_, symbol, _)| symbol.contains(".cold") && *symbol != name.name);
    let mut found = Vec::from_iter(hot.into_iter().filter_map(|(code, symbol, module)| {
        let own = cold
            .iter()
            .filter(|part| part.2 == module && part.1.starts_with(symbol));
        let parts = [code]
            .into_iter()
            .chain(own.map(|part| part.0.clone()))
            .collect();
        Target {
            label: format!("{symbol}@{module}"),
            parts,
        }
        .part(name.part)
    }));
    if found.is_empty() && within.is_none() {
        found.extend(
            symbols
                .module(&module_name(&name.name))
                .and_then(|code| Target::plain(code).part(name.part)),
        );
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_resolve_in_this_process() {
        let layout = Layout::read(std::process::id());
        let resolve = |text: &str| match text.parse::<crate::Place>().unwrap().meaning {
            super::super::syntax::Meaning::Name(name) => {
                Resolver::default().in_process(&name, &layout)
            }
            other => panic!("{other:?}"),
        };
        let address = libc::getppid as *const () as u64;
        assert_eq!(resolve("getppid")[0].entry(), address);
        assert_eq!(resolve("getppid@libc+2")[0].entry(), address + 2);
        assert!(
            resolve("libc")
                .iter()
                .any(|code| code.parts[0].contains(&address))
        );
        assert_eq!(resolve("getppid@libm"), []);
        assert_eq!(exit_hook(&layout), Some(libc::_exit as *const () as u64));
        assert!(loader_hook(&layout).is_some() && !layout.is_loading());
    }
}
