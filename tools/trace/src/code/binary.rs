// SPDX-License-Identifier: MIT OR Apache-2.0

//! An ELF file.

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use object::{Architecture, BinaryFormat, Object, ObjectSegment};

use super::bytes::Bytes;
use super::search::Search;
use super::symbols::Table;
use super::{elf, names};

const PAGE_MASK: u64 = 0xfff;

/// A loadable part of the file.
pub(crate) struct Segment {
    pub address: u64,
    pub file: Range<u64>,
    pub executable: bool,
}

/// An x86 executable or shared library.
///
/// Ranges are offsets in the file, which a mapping turns into addresses whatever ASLR does. A
/// *module offset*, as listings show it, counts from the address at which the file is loaded.
pub struct Binary {
    pub(crate) bytes: Bytes,
    /// Where the program found the file.
    home: PathBuf,
    /// Where we found it, unless it came from memory.
    found: Option<PathBuf>,
    search: Arc<Search>,
    build_id: Vec<u8>,
    has_dwarf: bool,
    pub(crate) segments: Vec<Segment>,
    /// The link-time address of the first page.
    pub(crate) base: u64,
    debug: OnceLock<Option<(PathBuf, Bytes)>>,
    table: OnceLock<Table>,
}

impl Binary {
    /// Opens the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::open_as(path.as_ref(), path.as_ref(), Arc::default())
    }

    pub(crate) fn open_as(found: &Path, home: &Path, search: Arc<Search>) -> io::Result<Self> {
        let mut binary = Self::parse(Bytes::map(found)?, home, search)?;
        binary.found = Some(found.to_owned());
        Ok(binary)
    }

    pub(crate) fn parse(bytes: Bytes, home: &Path, search: Arc<Search>) -> io::Result<Self> {
        use Architecture::{I386, X86_64, X86_64_X32};
        let invalid = |text: String| io::Error::new(io::ErrorKind::InvalidData, text);
        let file = object::File::parse(&*bytes)
            .map_err(|error| invalid(format!("not a valid ELF file ({error})")))?;
        if file.format() != BinaryFormat::Elf
            || !matches!(file.architecture(), I386 | X86_64 | X86_64_X32)
        {
            return Err(invalid("not an x86 ELF file".into()));
        }
        let segments: Vec<_> = file
            .segments()
            .map(|segment| {
                let (offset, size) = segment.file_range();
                Segment {
                    address: segment.address(),
                    file: offset..offset.saturating_add(size),
                    executable: segment.permissions().executable(),
                }
            })
            .collect();
        Ok(Self {
            build_id: file.build_id().ok().flatten().unwrap_or_default().to_vec(),
            base: segments
                .first()
                .map_or(0, |first| first.address & !PAGE_MASK),
            has_dwarf: file.has_debug_symbols(),
            segments,
            home: home.to_owned(),
            found: None,
            search,
            debug: OnceLock::new(),
            table: OnceLock::new(),
            bytes,
        })
    }

    /// The GNU build id, or nothing.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// The executable parts of the file.
    pub fn code(&self) -> Vec<Range<u64>> {
        let executable = self.segments.iter().filter(|segment| segment.executable);
        executable.map(|segment| segment.file.clone()).collect()
    }

    /// The functions called `name`, which may be mangled, demangled, lack its namespaces, or be
    /// the `sub_OFFSET` of stripped code. Separate debug files count.
    pub fn find(&self, name: &str) -> Vec<Range<u64>> {
        let offset = name
            .strip_prefix("sub_")
            .and_then(|hex| u64::from_str_radix(hex, 16).ok());
        let entries = self.table().entries().iter().filter(|entry| {
            offset == Some(entry.range.start.wrapping_sub(self.base))
                || entry.names.iter().any(|symbol| names::means(name, symbol))
        });
        entries
            .filter_map(|entry| {
                let (start, limit) = self.in_file(entry.range.start)?;
                Some(
                    start
                        ..start
                            .saturating_add(entry.range.end - entry.range.start)
                            .min(limit),
                )
            })
            .collect()
    }

    /// Turns a module offset into an offset in the file.
    pub fn file_offset(&self, module_offset: u64) -> Option<u64> {
        Some(self.in_file(self.base.checked_add(module_offset)?)?.0)
    }

    /// The file offsets of a link-time address and of the end of its segment.
    fn in_file(&self, address: u64) -> Option<(u64, u64)> {
        self.segments.iter().find_map(|segment| {
            let offset = segment
                .file
                .start
                .checked_add(address.checked_sub(segment.address)?)?;
            (offset < segment.file.end).then_some((offset, segment.file.end))
        })
    }

    /// The link-time address of a file offset.
    pub(super) fn address(&self, offset: u64) -> u64 {
        let segment = self
            .segments
            .iter()
            .find(|segment| segment.file.contains(&offset));
        segment.map_or(offset.wrapping_add(self.base), |segment| {
            segment.address.wrapping_add(offset - segment.file.start)
        })
    }

    fn debug_file(&self) -> Option<&(PathBuf, Bytes)> {
        let find = || {
            let file = object::File::parse(&*self.bytes).ok()?;
            let link = file.gnu_debuglink().ok().flatten();
            let name = link.map(|(name, _)| Path::new(OsStr::from_bytes(name)));
            let belongs = |bytes: &Bytes| match self.build_id() {
                [] => link.is_some_and(|(_, checksum)| crc32fast::hash(bytes) == checksum),
                id => object::File::parse(&**bytes).is_ok_and(|debug| {
                    debug.build_id() == Ok(Some(id)) && debug.symbol_table().is_some()
                }),
            };
            let places = self.search.debug_files(&self.home, &self.build_id, name);
            places.into_iter().find_map(|path| {
                let bytes = Bytes::map(&path).ok().filter(belongs)?;
                Some((path, bytes))
            })
        };
        self.debug.get_or_init(find).as_ref()
    }

    /// The file that holds the line tables.
    pub(super) fn dwarf_file(&self) -> Option<&Path> {
        match self.debug_file() {
            Some((path, _)) if !self.has_dwarf => Some(path),
            _ => self.found.as_deref(),
        }
    }

    pub(super) fn table(&self) -> &Table {
        self.table.get_or_init(|| {
            let Ok(file) = object::File::parse(&*self.bytes) else {
                return Table::default();
            };
            let mut symbols = elf::symbols(&file);
            if let Some(Ok(debug)) = self
                .debug_file()
                .map(|(_, bytes)| object::File::parse(&**bytes))
            {
                symbols.extend(elf::symbols(&debug));
            }
            symbols.extend(elf::plt_entries(&file, &symbols));
            symbols.extend(elf::unwind_ranges(&file).unwrap_or_default());
            Table::new(symbols)
        })
    }
}
