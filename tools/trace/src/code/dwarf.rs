// SPDX-License-Identifier: MIT OR Apache-2.0

//! The DWARF of one file.

use std::borrow::Cow;
use std::sync::{Mutex, MutexGuard, PoisonError};

use addr2line::gimli::{self, EndianSlice, LittleEndian};
use object::{Object, ObjectKind, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget};

use super::bytes::Bytes;

pub(super) type Reader<'d> = EndianSlice<'d, LittleEndian>;
type Sections = gimli::DwarfSections<Bytes>;

/// How far apart the sections of a kernel module are placed.
const SECTION_SPACING: u64 = 1 << 32;

struct Parsed<'d> {
    lines: Mutex<addr2line::Context<Reader<'d>>>,
}

self_cell::self_cell!(
    pub(super) struct Dwarf {
        owner: (Sections, Option<Sections>),
        #[not_covariant]
        dependent: Parsed,
    }
);

/// The address of a section in a file's [`Dwarf`]. In a kernel module they would all be zero.
pub(super) fn section_address(file: &object::File, section: &object::Section) -> u64 {
    match file.kind() {
        ObjectKind::Relocatable if super::elf::is_code(section) => {
            section.index().0 as u64 * SECTION_SPACING
        }
        _ => section.address(),
    }
}

/// Does to a section of a kernel module what a linker would.
fn relocate(file: &object::File, section: &object::Section, bytes: &mut [u8]) {
    for (offset, relocation) in section.relocations() {
        let value = || {
            let (RelocationKind::Absolute, RelocationTarget::Symbol(symbol)) =
                (relocation.kind(), relocation.target())
            else {
                return None;
            };
            let symbol = file.symbol_by_index(symbol).ok()?;
            let base = section_address(file, &file.section_by_index(symbol.section_index()?).ok()?);
            Some(
                base.wrapping_add(symbol.address())
                    .wrapping_add_signed(relocation.addend()),
            )
        };
        let size = usize::from(relocation.size() / 8).min(8);
        let field = bytes
            .get_mut(offset as usize..)
            .and_then(|rest| rest.get_mut(..size));
        if let (Some(field), Some(value)) = (field, value()) {
            field.copy_from_slice(&value.to_le_bytes()[..size]);
        }
    }
}

fn sections(bytes: &Bytes) -> Option<Sections> {
    use gimli::SectionId::*;
    let file = object::File::parse(&**bytes).ok()?;
    let load = |id: gimli::SectionId| {
        // These are large, may have to be inflated, and say nothing about code.
        let is_needless = matches!(
            id,
            DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugTypes
        );
        let Some(section) = file.section_by_name(id.name()).filter(|_| !is_needless) else {
            return Ok(bytes.slice(0..0));
        };
        let mut data = section.uncompressed_data()?;
        if file.kind() == ObjectKind::Relocatable {
            relocate(&file, &section, data.to_mut());
        }
        Ok::<_, object::Error>(match data {
            Cow::Borrowed(data) => bytes.share(data),
            Cow::Owned(data) => Bytes::new(data),
        })
    };
    Sections::load(load).ok()
}

impl Dwarf {
    /// `supplement` is the file that `dwz` has moved shared parts to.
    pub fn load(file: Bytes, supplement: Option<Bytes>) -> Option<Self> {
        let owner = (sections(&file)?, supplement.as_ref().and_then(sections));
        let parsed = Self::try_new(owner, |(own, shared)| {
            let dwarf =
                own.borrow_with_sup(shared.as_ref(), |bytes| Reader::new(bytes, LittleEndian));
            let lines = Mutex::new(addr2line::Context::from_dwarf(dwarf)?);
            Ok::<_, gimli::Error>(Parsed { lines })
        });
        parsed.ok()
    }

    pub fn with_lines<R>(&self, read: impl FnOnce(&addr2line::Context<Reader>) -> R) -> R {
        self.with_dependent(|_, parsed| {
            let lines: MutexGuard<_> = parsed.lines.lock().unwrap_or_else(PoisonError::into_inner);
            read(&lines)
        })
    }
}
