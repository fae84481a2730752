// SPDX-License-Identifier: MIT OR Apache-2.0

//! An ELF file.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use object::{Architecture, BinaryFormat, Object, ObjectSegment};

use super::bytes::Bytes;
use super::dwarf::Dwarf;
use super::go::GoTable;
use super::search::Search;
use super::symbols::Table;
use super::{elf, names, plt};

const PAGE_MASK: u64 = 0xfff;

/// A loadable part of the file.
pub(crate) struct Segment {
    pub address: u64,
    pub file: Range<u64>,
    pub executable: bool,
}

/// A function that answers to a name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found {
    /// Its name, with the parameters if the symbol has them.
    pub signature: String,
    /// Its code, as offsets in the file. The first part begins with the entry; the others are those
    /// that the compiler moved away as unlikely.
    pub parts: Vec<Range<u64>>,
}

/// An x86 executable or shared library.
///
/// Ranges are offsets in the file, which a mapping turns into addresses whatever ASLR does. A
/// *module offset*, as listings show it, counts from the address at which the file is loaded.
pub struct Binary {
    pub(crate) bytes: Bytes,
    /// Where the program found the file.
    home: PathBuf,
    /// Where we found it.
    pub(super) found: Option<PathBuf>,
    search: Arc<Search>,
    build_id: Vec<u8>,
    has_dwarf: bool,
    pub(crate) segments: Vec<Segment>,
    /// The link-time address of the first page.
    pub(crate) base: u64,
    /// The link-time address at which it starts.
    pub(super) entry: u64,
    debug: OnceLock<Option<(PathBuf, Bytes)>>,
    dwarf: OnceLock<Option<Dwarf>>,
    table: OnceLock<Table>,
    go: OnceLock<Option<GoTable>>,
}

impl Binary {
    /// Opens the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::open_as(path.as_ref(), path.as_ref(), Arc::default())
    }

    /// Reads `file`, which a program knows as `home`. Its debug files are looked for by `search`.
    pub fn read(file: &File, home: &Path, search: Search) -> io::Result<Self> {
        Self::parse(Bytes::map_file(file)?, home, Arc::new(search))
    }

    pub(crate) fn open_as(found: &Path, home: &Path, search: Arc<Search>) -> io::Result<Self> {
        Ok(Self {
            found: Some(found.into()),
            ..Self::parse(Bytes::map(found)?, home, search)?
        })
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
            entry: file.entry(),
            dwarf: OnceLock::new(),
            search,
            debug: OnceLock::new(),
            table: OnceLock::new(),
            go: OnceLock::new(),
            bytes,
        })
    }

    /// The GNU build id, or nothing.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Where it is on this machine, unless it is a copy in a recording.
    pub fn found_at(&self) -> Option<&Path> {
        self.found.as_deref()
    }

    /// The link-time address of module offset zero.
    pub fn base(&self) -> u64 {
        self.base
    }

    /// The link-time address of the first page of code.
    pub fn code_base(&self) -> u64 {
        let code = self.segments.iter().find(|segment| segment.executable);
        code.map_or(self.base, |segment| segment.address & !PAGE_MASK)
    }

    /// A hash of the whole file, which identifies one that has no build id.
    pub fn digest(&self) -> [u8; 16] {
        xxhash_rust::xxh3::xxh3_128(&self.bytes).to_be_bytes()
    }

    /// The executable parts of the file.
    pub fn code(&self) -> Vec<Range<u64>> {
        let executable = self.segments.iter().filter(|segment| segment.executable);
        executable.map(|segment| segment.file.clone()).collect()
    }

    /// The code of the [`functions`](Self::functions) called `name`.
    pub fn find(&self, name: &str) -> Vec<Range<u64>> {
        self.functions(name)
            .into_iter()
            .flat_map(|found| found.parts)
            .collect()
    }

    /// The functions called `name`, which may be mangled, demangled, lack its namespaces, have C++
    /// parameters, or be the `sub_OFFSET` of stripped code. Separate debug files count.
    pub fn functions(&self, name: &str) -> Vec<Found> {
        let offset = name
            .strip_prefix("sub_")
            .and_then(|hex| u64::from_str_radix(hex, 16).ok());
        let (table, mut found) = (self.table(), Vec::new());
        for (index, entry) in table.entries().iter().enumerate() {
            let named = entry.names.iter().find(|symbol| names::means(name, symbol));
            if named.is_none() && offset != Some(entry.range.start.wrapping_sub(self.base)) {
                continue;
            }
            let in_file = |range: &Range<u64>| {
                let (start, limit) = self.in_file(range.start)?;
                Some(start..start.saturating_add(range.end - range.start).min(limit))
            };
            let parts = Vec::from_iter(table.parts(index).filter_map(in_file));
            let signature = named.map_or(name.to_owned(), |symbol| names::signature(symbol));
            found.extend((!parts.is_empty()).then_some(Found { signature, parts }));
        }
        found
    }

    /// The names of all the functions, demangled.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let symbols = self.table().entries().iter().flat_map(|entry| &entry.names);
        symbols.map(|symbol| names::demangle(symbol))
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

    /// The separate debug file, and the one that it shares with others, as far as they are found.
    pub fn debug_paths(&self) -> [Option<(PathBuf, Vec<u8>)>; 2] {
        let own = self
            .debug_file()
            .map(|(path, _)| (path.clone(), self.build_id.clone()));
        [own, self.supplement().map(|(path, id, _)| (path, id))]
    }

    /// The file that holds the line tables, and its path.
    fn dwarf_file(&self) -> (&Path, &Bytes) {
        match self.debug_file() {
            Some((path, bytes)) if !self.has_dwarf => (path, bytes),
            _ => (&self.home, &self.bytes),
        }
    }

    /// The file of `.gnu_debugaltlink`, with its path and build id.
    fn supplement(&self) -> Option<(PathBuf, Vec<u8>, Bytes)> {
        let (home, bytes) = self.dwarf_file();
        let (link, id) = object::File::parse(&**bytes)
            .ok()?
            .gnu_debugaltlink()
            .ok()??;
        let places = self
            .search
            .supplements(home, id, OsStr::from_bytes(link).as_ref());
        places.into_iter().find_map(|path| {
            let bytes = Bytes::map(&path).ok()?;
            let fits = object::File::parse(&*bytes).ok()?.build_id() == Ok(Some(id));
            fits.then(|| (path, id.to_vec(), bytes))
        })
    }

    pub(super) fn dwarf(&self) -> Option<&Dwarf> {
        let load = || {
            Dwarf::load(
                self.dwarf_file().1.clone(),
                self.supplement().map(|found| found.2),
            )
        };
        let has_any = self.has_dwarf || self.debug_file().is_some();
        self.dwarf.get_or_init(|| has_any.then(load)?).as_ref()
    }

    pub(super) fn go(&self) -> Option<&GoTable> {
        self.go.get_or_init(|| GoTable::find(&self.bytes)).as_ref()
    }

    /// In a Go program, the file offset of the jump by which a thread takes up the goroutine in R14.
    pub fn goroutine_switch(&self) -> Option<u64> {
        const JUMP_TO_RBX: &[u8] = b"\xff\xe3";
        let gogo = self
            .go()?
            .symbols()
            .find(|symbol| &*symbol.name == "gogo")?;
        let (start, _) = self.in_file(gogo.address)?;
        let code = self
            .bytes
            .slice(start as usize..start.saturating_add(gogo.size) as usize);
        Some(start + memchr::memmem::rfind(&code, JUMP_TO_RBX)? as u64)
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
            symbols.extend(elf::mini_debug_symbols(&file).unwrap_or_default());
            symbols.extend(self.go().into_iter().flat_map(GoTable::symbols));
            symbols.extend(plt::entries(&file, &symbols));
            symbols.extend(elf::unwind_ranges(&file).unwrap_or_default());
            Table::new(symbols)
        })
    }
}
