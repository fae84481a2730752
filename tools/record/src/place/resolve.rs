// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns names into the addresses that they have in a live process, or in the kernel.

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hypertrace_trace::{Binary, means_file};

use super::syntax::{Name, Part};
use crate::system::elf;
use crate::system::kallsyms::Kallsyms;
use crate::system::proc::{self, Map};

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

/// A file that a process has mapped.
struct Object {
    maps: Vec<Map>,
}

impl Object {
    fn path(&self) -> &Path {
        &self.maps[0].path
    }

    fn is_loader(&self) -> bool {
        means_file("ld", self.path())
            && self
                .path()
                .as_os_str()
                .as_bytes()
                .windows(3)
                .any(|part| part == b".so")
    }

    fn addresses(&self, file: &Range<u64>) -> Option<Range<u64>> {
        self.maps.iter().find_map(|map| {
            let start = map.address(file.start)?;
            Some(
                start
                    ..start
                        .saturating_add(file.end - file.start)
                        .min(map.range.end),
            )
        })
    }
}

/// The files of a process at one moment: the program, then the libraries as they were loaded.
pub struct Layout {
    pid: u32,
    objects: Vec<Object>,
}

impl Layout {
    pub fn read(pid: u32) -> Self {
        let maps: Vec<_> = proc::maps(pid)
            .into_iter()
            .filter(Map::has_file)
            .rev()
            .collect();
        let objects = maps.chunk_by(|a, b| a.identity == b.identity);
        let mut objects: Vec<_> = objects.map(|maps| Object { maps: maps.into() }).collect();
        let program = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        objects.sort_by_key(|object| (object.path() != program, object.is_loader()));
        Self { pid, objects }
    }

    /// Whether the loader has yet to map the program's libraries.
    pub fn is_loading(&self) -> bool {
        self.objects.len() == 2 && self.objects[1].is_loader()
    }

    pub fn is_in_program(&self, address: u64) -> bool {
        let maps = self
            .objects
            .first()
            .map_or(&[][..], |program| &program.maps);
        maps.iter().any(|map| map.range.contains(&address))
    }

    fn names(&self, object: &Object) -> [std::path::PathBuf; 3] {
        proc::mapped_file_names(self.pid, &object.maps[0].range, object.path())
    }

    fn export(&self, object: &Object, name: &str) -> Option<u64> {
        let file = self
            .names(object)
            .iter()
            .find_map(|name| proc::open_regular(name))?;
        let offset = elf::exported(&file, name)?;
        Some(object.addresses(&(offset..offset))?.start)
    }

    /// The function that the loader calls, for debuggers, when the libraries change.
    pub fn loader_hook(&self) -> Option<u64> {
        self.export(
            self.objects.iter().find(|object| object.is_loader())?,
            "_dl_debug_state",
        )
    }

    /// The C library's `_exit`, the last moment at which the memory can be read.
    pub fn exit_hook(&self) -> Option<u64> {
        let is_libc = |object: &&Object| {
            ["libc", "ld-musl-x86_64"]
                .iter()
                .any(|name| means_file(name, object.path()))
        };
        let alone = self.objects.first().filter(|_| self.objects.len() == 1);
        self.export(self.objects.iter().find(is_libc).or(alone)?, "_exit")
    }
}

/// Remembers the files that it has read.
#[derive(Default)]
pub struct Resolver {
    binaries: HashMap<(String, u64), Option<Binary>>,
}

/// Files kept open, so that a long build does not collect every program that it runs.
const MOST_BINARIES: usize = 512;

impl Resolver {
    fn binary(&mut self, layout: &Layout, object: &Object) -> Option<&Binary> {
        if self.binaries.len() > MOST_BINARIES {
            self.binaries.clear();
        }
        let open = || {
            layout
                .names(object)
                .iter()
                .rev()
                .filter(|name| is_same_file(name, object))
                .find_map(|name| Binary::open(name).ok())
        };
        self.binaries
            .entry(object.maps[0].identity.clone())
            .or_insert_with(open)
            .as_ref()
    }

    /// The code that `name` stands for in a process. A function wins over a module of its name.
    pub fn in_process(&mut self, name: &Name, layout: &Layout) -> Vec<Range<u64>> {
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
                .binary(layout, object)
                .map(|binary| binary.find(&name.name));
            let parts = functions
                .into_iter()
                .flatten()
                .filter_map(|function| part_of(function, name.part));
            let found: Vec<_> = parts.filter_map(|part| object.addresses(&part)).collect();
            if !found.is_empty() {
                return found;
            }
        }
        let module = layout
            .objects
            .iter()
            .find(|object| name.module.is_none() && means_file(&name.name, object.path()));
        module
            .and_then(|object| self.in_module(layout, object, name.part))
            .unwrap_or_default()
    }

    fn in_module(
        &mut self,
        layout: &Layout,
        object: &Object,
        part: Part,
    ) -> Option<Vec<Range<u64>>> {
        let file = match part {
            Part::Whole => return Some(object.maps.iter().map(|map| map.range.clone()).collect()),
            Part::Between(first, last) => {
                let start = self.binary(layout, object)?.file_offset(first)?;
                start..start.saturating_add(last - first).saturating_add(1)
            }
            // The function that begins there, as far as the unwind tables know it.
            Part::At(offset) => {
                let binary = self.binary(layout, object)?;
                let start = binary.file_offset(offset)?;
                binary
                    .find(&format!("sub_{offset:x}"))
                    .into_iter()
                    .next()
                    .unwrap_or(start..start + 1)
            }
        };
        Some(vec![object.addresses(&file)?])
    }
}

/// Whether `name` leads to the mapped file. Its plain path is best, as debug files lie beside it.
fn is_same_file(name: &Path, object: &Object) -> bool {
    use std::os::unix::fs::MetadataExt;
    name.starts_with("/proc")
        || name
            .metadata()
            .is_ok_and(|data| data.ino() == object.maps[0].identity.1)
}

/// The code that `name` stands for in the kernel.
pub fn in_kernel(name: &Name, symbols: &Kallsyms) -> Vec<Range<u64>> {
    let module_name = |text: &str| {
        text.trim_matches(['[', ']'])
            .trim_end_matches(".ko")
            .replace('-', "_")
    };
    let within = name.module.as_deref().map(module_name);
    let functions = symbols.functions(&name.name).filter(|(_, module)| {
        within
            .as_deref()
            .is_none_or(|within| within == *module || within == "kernel")
    });
    let mut found: Vec<_> = functions
        .filter_map(|(code, _)| part_of(code, name.part))
        .collect();
    if found.is_empty() && within.is_none() {
        found.extend(
            symbols
                .module(&module_name(&name.name))
                .and_then(|code| part_of(code, name.part)),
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
        assert_eq!(resolve("getppid")[0].start, address);
        assert_eq!(resolve("getppid@libc+2")[0].start, address + 2);
        assert!(resolve("libc").iter().any(|code| code.contains(&address)));
        assert_eq!(resolve("getppid@libm"), []);
        assert_eq!(layout.exit_hook(), Some(libc::_exit as *const () as u64));
        assert!(layout.loader_hook().is_some() && !layout.is_loading());
    }
}
