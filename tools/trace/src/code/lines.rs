// SPDX-License-Identifier: MIT OR Apache-2.0

//! Source lines, from DWARF.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use addr2line::Loader;
use foldhash::HashMap;

use super::{Location, Module};

/// A line of a source file. Shown as `FILE:LINE`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceLine {
    /// The path, as the compiler recorded it.
    pub file: String,
    /// The line, counted from 1.
    pub line: u32,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

fn source_line(location: addr2line::Location) -> Option<SourceLine> {
    Some(SourceLine {
        file: location.file?.to_owned(),
        line: location.line.filter(|&line| line != 0)?,
    })
}

/// Looks up source lines, and keeps the debug information that it has read.
#[derive(Default)]
pub struct Sources {
    loaders: HashMap<PathBuf, Option<Loader>>,
}

impl Sources {
    fn loader(&mut self, module: &Module) -> Option<&Loader> {
        let loader = self
            .loaders
            .entry(module.binary()?.dwarf_file()?.to_owned());
        loader
            .or_insert_with_key(|file| Loader::new(file).ok())
            .as_ref()
    }

    /// The line that an instruction came from. For inlined code, that is the innermost.
    pub fn line(&mut self, location: &Location) -> Option<SourceLine> {
        let address = location.offset.wrapping_add(location.module.base());
        source_line(
            self.loader(location.module)?
                .find_location(address)
                .ok()??,
        )
    }

    /// Every stretch of a module's code that has a line, as module offsets.
    pub fn lines(&mut self, module: &Module) -> Vec<(Range<u64>, SourceLine)> {
        let Some(loader) = self.loader(module) else {
            return Vec::new();
        };
        // Code that the linker dropped keeps its lines, at address zero.
        let rows = loader.find_location_range(module.base().max(1), u64::MAX);
        rows.into_iter()
            .flatten()
            .filter_map(|(address, size, location)| {
                let start = address.checked_sub(module.base())?;
                Some((start..start.saturating_add(size), source_line(location)?))
            })
            .collect()
    }
}
