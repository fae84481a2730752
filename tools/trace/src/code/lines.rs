// SPDX-License-Identifier: MIT OR Apache-2.0

//! Source lines, from DWARF or from Go's own tables.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::dwarf::Reader;
use super::{Function, Location, Module, names};

/// A line of a source file. Shown as `FILE:LINE`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

/// A function that the compiler has inlined.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inlined {
    /// Its name, demangled.
    pub function: String,
    /// The line that calls it.
    pub call: Option<SourceLine>,
}

/// The functions at `address`, the innermost first.
pub(super) fn frames_at<'c, 'd>(
    lines: &'c addr2line::Context<Reader<'d>>,
    address: u64,
) -> impl Iterator<Item = addr2line::Frame<'c, Reader<'d>>> {
    let mut frames = lines.find_frames(address).skip_all_loads().ok();
    std::iter::from_fn(move || frames.as_mut()?.next().ok()?)
}

pub(super) fn function_name(frame: &addr2line::Frame<Reader>) -> String {
    let symbol = frame.function.as_ref().and_then(|it| it.raw_name().ok());
    symbol.map_or("[inlined]".into(), |symbol| names::demangle(&symbol))
}

pub(super) fn source_line(location: &addr2line::Location) -> Option<SourceLine> {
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
        let Some((dwarf, address)) = location.module.dwarf_at(location.offset) else {
            let binary = location.module.binary()?;
            return binary.go()?.line(location.offset.wrapping_add(binary.base));
        };
        dwarf.with_lines(|lines| source_line(&lines.find_location(address).ok()??))
    }

    /// The line of a function's first instruction.
    pub fn first_line(&mut self, function: &Function) -> Option<SourceLine> {
        let (module, offset) = (function.module(), function.offset());
        let location = Location {
            address: 0,
            module,
            offset,
            function: None,
        };
        let call = self
            .inlined(&location)
            .into_iter()
            .next()
            .and_then(|outermost| outermost.call);
        call.or_else(|| self.line(&location))
            .filter(|_| !function.is_inlined())
    }

    /// The inlined functions that an instruction came from, the outermost first.
    pub fn inlined(&mut self, location: &Location) -> Vec<Inlined> {
        let Some((dwarf, address)) = location.module.dwarf_at(location.offset) else {
            return Vec::new();
        };
        dwarf.with_lines(|lines| {
            let frames = Vec::from_iter(frames_at(lines, address));
            let inlined = |pair: &[addr2line::Frame<_>]| Inlined {
                function: function_name(&pair[0]),
                call: pair[1].location.as_ref().and_then(source_line),
            };
            frames.windows(2).rev().map(inlined).collect()
        })
    }

    /// Every stretch of a module's code that has a line, as module offsets.
    pub fn lines(&mut self, module: &Module) -> Vec<(Range<u64>, SourceLine)> {
        let (mut found, Some((dwarf, parts))) = (Vec::new(), module.dwarf()) else {
            let rows = module
                .binary()
                .and_then(|it| it.go())
                .into_iter()
                .flat_map(|go| go.lines());
            let offset = |address: u64| address.wrapping_sub(module.base());
            return rows
                .map(|(range, line)| (offset(range.start)..offset(range.end), line))
                .collect();
        };
        for (addresses, slide) in parts {
            // Code that the linker dropped keeps its lines, at address zero.
            let [first, end] =
                [addresses.start.max(1), addresses.end].map(|at| at.wrapping_add(*slide));
            dwarf.with_lines(|lines| {
                let rows = lines.find_location_range(first, end).into_iter().flatten();
                found.extend(rows.filter_map(|(address, size, location)| {
                    let start = address.wrapping_sub(*slide).checked_sub(module.base())?;
                    Some((start..start.saturating_add(size), source_line(&location)?))
                }))
            });
        }
        found
    }
}
