// SPDX-License-Identifier: MIT OR Apache-2.0

//! The table of functions and lines that a Go program keeps for its own use, even when stripped.
//! This is its layout since Go 1.18.

use std::iter;
use std::ops::Range;

use object::{Object, ObjectSection};

use super::bytes::Bytes;
use super::lines::SourceLine;
use super::symbols::{Binding, Symbol};

const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];

/// Words of a function's record.
mod field {
    pub const NAME: usize = 1;
    pub const FILES: usize = 5;
    pub const LINES: usize = 6;
    pub const UNIT: usize = 8;
}

pub(super) struct GoTable {
    count: usize,
    text: u64,
    names: Bytes,
    units: Bytes,
    files: Bytes,
    programs: Bytes,
    /// For each function its offset in the text and that of its record, and then the records.
    functions: Bytes,
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.as_chunks().0.get(index)?))
}

fn text(bytes: &[u8], offset: u32) -> Option<String> {
    let text = std::ffi::CStr::from_bytes_until_nul(bytes.get(offset as usize..)?).ok()?;
    Some(text.to_string_lossy().into())
}

fn varint(bytes: &mut &[u8]) -> Option<u32> {
    let size = bytes.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
    Some(
        bytes
            .split_off(..size)?
            .iter()
            .rfold(0, |value, byte| value << 7 | u32::from(byte & 0x7f)),
    )
}

impl GoTable {
    pub fn find(bytes: &Bytes) -> Option<Self> {
        let file = object::File::parse(&**bytes).ok()?;
        let section = [".gopclntab", ".data.rel.ro.gopclntab"]
            .iter()
            .find_map(|name| file.section_by_name(name))?;
        let table = bytes.share(section.data().ok()?);
        let width = usize::from(*table.get(7)?) / 4;
        // Sizes and offsets fit their low halves.
        let header = |index: usize| Some(word(&table, 2 + index * width)? as usize);
        let part = |index| Some(table.slice(header(index)?..usize::MAX));
        let functions =
            part(7).filter(|_| word(&table, 0).is_some_and(|magic| MAGICS.contains(&magic)))?;
        Some(Self {
            count: header(0)?.min(functions.len() / 8),
            text: match header(2)? {
                0 => file.section_by_name(".text")?.address(),
                start => start as u64,
            },
            names: part(3)?,
            units: part(4)?,
            files: part(5)?,
            programs: part(6)?,
            functions,
        })
    }

    fn function(&self, index: usize) -> Option<(Range<u64>, &[u8])> {
        let address = |index| {
            Some(
                self.text
                    .wrapping_add(word(&self.functions, 2 * index)?.into()),
            )
        };
        let record = self
            .functions
            .get(word(&self.functions, 2 * index + 1)? as usize..)?;
        Some((address(index)?..address(index + 1)?, record))
    }

    fn functions(&self) -> impl Iterator<Item = (Range<u64>, &[u8])> {
        (0..self.count).filter_map(|index| self.function(index))
    }

    pub fn symbols(&self) -> impl Iterator<Item = Symbol> {
        self.functions().filter_map(|(code, record)| {
            let name = text(&self.names, word(record, field::NAME)?)?.into();
            Some(Symbol {
                address: code.start,
                size: code.end.checked_sub(code.start)?,
                name,
                binding: Binding::Global,
            })
        })
    }

    /// The stretches of a function, each with its value in the table at `field`.
    fn values(
        &self,
        start: u64,
        record: &[u8],
        field: usize,
    ) -> impl Iterator<Item = (Range<u64>, u32)> {
        let offset = word(record, field).filter(|&offset| offset != 0);
        let mut program = offset
            .and_then(|offset| self.programs.get(offset as usize..))
            .unwrap_or_default();
        let (mut address, mut value) = (start, u32::MAX);
        iter::from_fn(move || {
            let zigzag = varint(&mut program).filter(|&delta| delta != 0 || address == start)?;
            value = value.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
            let range = address..address.saturating_add(varint(&mut program)?.into());
            address = range.end;
            Some((range, value))
        })
    }

    fn lines_of<'a>(
        &'a self,
        (code, record): (Range<u64>, &'a [u8]),
    ) -> impl Iterator<Item = (Range<u64>, SourceLine)> + 'a {
        let files = Vec::from_iter(self.values(code.start, record, field::FILES));
        self.values(code.start, record, field::LINES)
            .flat_map(move |(range, line)| {
                // A line may have the same number as the one before it, in another file.
                let overlaps = files
                    .iter()
                    .filter(|(part, _)| part.start < range.end && range.start < part.end);
                Vec::from_iter(overlaps.filter_map(|(part, number)| {
                    let index = word(record, field::UNIT)?.checked_add(*number)?;
                    let file = text(&self.files, word(&self.units, index as usize)?)?;
                    Some((
                        range.start.max(part.start)..range.end.min(part.end),
                        SourceLine { file, line },
                    ))
                }))
            })
    }

    pub fn lines(&self) -> impl Iterator<Item = (Range<u64>, SourceLine)> {
        self.functions()
            .flat_map(|function| self.lines_of(function))
    }

    pub fn line(&self, address: u64) -> Option<SourceLine> {
        let entries = &self.functions.as_chunks::<8>().0[..self.count];
        let after = entries.partition_point(|entry| {
            word(entry, 0).map(u64::from) <= address.checked_sub(self.text)
        });
        let mut lines = self.lines_of(self.function(after.checked_sub(1)?)?);
        Some(lines.find(|(range, _)| range.contains(&address))?.1)
    }
}
