// SPDX-License-Identifier: MIT OR Apache-2.0

//! Source lines, from DWARF.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::{Location, Module};

/// A line of a source file. Shown as `FILE:LINE`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceLine {
    /// The path, as the compiler recorded it.
    pub file: String,
    /// The line, counted from 1.
    pub line: u32,
}

impl SourceLine {
    /// The file on this machine. Where `file` has lost bytes that are not UTF-8, the folders tell them.
    pub fn path(&self) -> PathBuf {
        let mut path = PathBuf::new();
        for part in Path::new(&self.file) {
            let is_lossy = part.to_string_lossy().contains(char::REPLACEMENT_CHARACTER);
            let entries = is_lossy.then(|| Path::new(".").join(&path).read_dir());
            let mut names = entries
                .into_iter()
                .flatten()
                .flatten()
                .flatten()
                .map(|it| it.file_name());
            let real = names.find(|name| *part == *name.to_string_lossy());
            path.push(real.as_deref().unwrap_or(part));
        }
        path
    }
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

/// Looks up source lines. Each module keeps the debug information that has been read.
#[derive(Default)]
pub struct Sources {
    _private: (),
}

impl Sources {
    /// The line that an instruction came from. For inlined code, that is the innermost.
    pub fn line(&mut self, location: &Location) -> Option<SourceLine> {
        let (dwarf, address) = location.module.dwarf_at(location.offset)?;
        dwarf.with_lines(|lines| source_line(lines.find_location(address).ok()??))
    }

    /// Every stretch of a module's code that has a line, as module offsets.
    pub fn lines(&mut self, module: &Module) -> Vec<(Range<u64>, SourceLine)> {
        let (mut found, Some((dwarf, parts))) = (Vec::new(), module.dwarf()) else {
            return Vec::new();
        };
        for (addresses, slide) in parts {
            // Code that the linker dropped keeps its lines, at address zero.
            let [first, end] =
                [addresses.start.max(1), addresses.end].map(|at| at.wrapping_add(*slide));
            dwarf.with_lines(|lines| {
                let rows = lines.find_location_range(first, end).into_iter().flatten();
                found.extend(rows.filter_map(|(address, size, location)| {
                    let start = address.wrapping_sub(*slide).checked_sub(module.base())?;
                    Some((start..start.saturating_add(size), source_line(location)?))
                }))
            });
        }
        found
    }
}
