// SPDX-License-Identifier: MIT OR Apache-2.0

//! Quick questions to ELF files, for which no table of functions is needed.

use std::fs::File;

use memmap2::Mmap;
use object::{Object, ObjectSegment, ObjectSymbol};

fn map(file: &File) -> Option<Mmap> {
    // SAFETY: The bytes are only parsed, with every bound checked, and only for a moment.
    unsafe { Mmap::map(file) }.ok()
}

pub fn build_id_of(image: &[u8]) -> Option<Vec<u8>> {
    Some(object::File::parse(image).ok()?.build_id().ok()??.to_vec())
}

pub fn build_id(file: &File) -> Option<Vec<u8>> {
    build_id_of(&map(file)?)
}

/// The file offset of a function that a library exports or a static program contains.
pub fn exported(file: &File, name: &str) -> Option<u64> {
    let image = map(file)?;
    let elf = object::File::parse(&*image).ok()?;
    let mut symbols = elf.dynamic_symbols().chain(elf.symbols());
    let symbol = symbols.find(|symbol| symbol.is_definition() && symbol.name() == Ok(name))?;
    elf.segments().find_map(|segment| {
        let (offset, size) = segment.file_range();
        let within = symbol.address().checked_sub(segment.address())?;
        offset.checked_add(within).filter(|_| within < size)
    })
}

/// The GNU build id among the ELF notes of a file such as `/sys/kernel/notes`.
pub fn build_id_in_notes(mut notes: &[u8]) -> Option<Vec<u8>> {
    const BUILD_ID: usize = 3;
    loop {
        let (head, _) = notes.split_off(..12)?.as_chunks();
        let [name_size, size, kind] = std::array::from_fn(|i| u32::from_le_bytes(head[i]) as usize);
        let name = notes.split_off(..name_size.next_multiple_of(4))?;
        let content = notes.split_off(..size.next_multiple_of(4))?;
        if kind == BUILD_ID && name == b"GNU\0" {
            return Some(content[..size].to_vec());
        }
    }
}

/// The headers of a core file that goes on with these pieces of code, given by address and size.
pub fn core_headers(pieces: &[(u64, u64)]) -> Vec<u8> {
    const HEADER: u64 = 64;
    const SEGMENT: u64 = 56;
    let count = pieces.len() as u64;
    let (core_of_x86_64, loadable_code) = (4 | 62 << 16 | 1 << 32, 1 | 5 << 32);
    let identity = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    let mut words = vec![
        identity,
        0,
        core_of_x86_64,
        0,
        HEADER,
        0,
        HEADER << 32 | SEGMENT << 48,
        count,
    ];
    let mut offset = HEADER + SEGMENT * count;
    for &(address, size) in pieces {
        words.extend([loadable_code, offset, address, 0, size, size, 1]);
        offset += size;
    }
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::proc;

    #[test]
    fn an_export_is_where_the_loader_put_it() {
        let address = libc::_exit as *const () as u64;
        let maps = proc::maps(std::process::id());
        let libc = maps
            .iter()
            .find(|map| map.range.contains(&address))
            .unwrap();
        let offset = exported(&File::open(&libc.path).unwrap(), "_exit").unwrap();
        assert_eq!(libc.address(offset), Some(address));
    }

    #[test]
    fn a_core_file_reads_back() {
        let core = [&core_headers(&[(0x1000, 2), (0x9000, 3)])[..], b"abcde"].concat();
        let core = object::File::parse(&*core).unwrap();
        let segments: Vec<_> = core
            .segments()
            .map(|one| (one.address(), one.data().unwrap()))
            .collect();
        assert_eq!(segments, [(0x1000, &b"ab"[..]), (0x9000, b"cde")]);
    }
}
