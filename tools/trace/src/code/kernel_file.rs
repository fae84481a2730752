// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `vmlinux` or `.ko` file that has the debug information of running kernel code.

use std::ops::Range;

use foldhash::HashMap;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::bytes::Bytes;
use super::dwarf::{Dwarf, section_address};
use super::module::{Identity, same_build};
use super::symbols::Table;

pub(super) struct KernelFile {
    pub dwarf: Dwarf,
    /// The run-time addresses of each section of code, and what to add to get those of `dwarf`.
    pub sections: Vec<(Range<u64>, u64)>,
}

impl KernelFile {
    /// The file of the module `name`, whose run-time symbols are `table`.
    pub fn find(name: &str, identity: &Identity, table: &Table) -> Option<Self> {
        let places = identity.search.kernel_files(name, &identity.build_id);
        places.into_iter().find_map(|path| {
            let bytes = Bytes::map(&path).ok()?;
            let file = object::File::parse(&*bytes).ok()?;
            if !file.has_debug_symbols() || !same_build(&identity.build_id, file.build_id().ok()??)
            {
                return None;
            }
            let sections = place_sections(&file, table);
            Some(Self {
                dwarf: Dwarf::load(bytes, None)?,
                sections,
            })
        })
    }
}

/// Finds each section by a function in it whose name no other has.
fn place_sections(file: &object::File, table: &Table) -> Vec<(Range<u64>, u64)> {
    let mut running: HashMap<&str, Option<u64>> = HashMap::default();
    for entry in table.entries() {
        for name in &entry.names {
            let unique = running.entry(name).and_modify(|address| *address = None);
            unique.or_insert(Some(entry.range.start));
        }
    }
    let mut sections = HashMap::default();
    for symbol in file
        .symbols()
        .filter(|symbol| symbol.kind() == SymbolKind::Text)
    {
        let place = || {
            let section = file.section_by_index(symbol.section_index()?).ok()?;
            let within = symbol.address().checked_sub(section.address())?;
            let start = (*running.get(symbol.name().ok()?)?)?.checked_sub(within)?;
            let range = start..start.checked_add(section.size())?;
            Some((range, section_address(file, &section).wrapping_sub(start)))
        };
        if !sections.contains_key(&symbol.section_index()) {
            sections.extend(place().map(|place| (symbol.section_index(), place)));
        }
    }
    let mut sections = Vec::from_iter(sections.into_values());
    sections.sort_by_key(|(range, _)| range.start);
    sections
}
