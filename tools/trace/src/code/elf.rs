// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the functions of an ELF file: symbols and unwind information.

use std::io;

use addr2line::gimli::{self, UnwindSection};
use object::{Object, ObjectSection, ObjectSymbol, SectionFlags, SymbolKind};

use super::symbols::{Binding, Symbol};

/// Goes by the flags, since the sections of a debug file are empty.
pub(super) fn is_code(section: &object::Section) -> bool {
    matches!(section.flags(), SectionFlags::Elf { sh_flags, .. } if sh_flags.contains(object::elf::SHF_EXECINSTR))
}

/// The named functions, and the labels of assembly code that lie outside them.
pub(super) fn symbols(file: &object::File) -> Vec<Symbol> {
    let mut functions = Vec::new();
    let mut labels = Vec::new();
    let mut source_file = 0;
    for symbol in file.symbols().chain(file.dynamic_symbols()) {
        source_file += u32::from(symbol.kind() == SymbolKind::File);
        let section = symbol
            .section_index()
            .and_then(|index| file.section_by_index(index).ok());
        let (Some(section), Ok(name)) = (section, symbol.name_bytes()) else {
            continue;
        };
        let name = String::from_utf8_lossy(name);
        // Symbol tables spell out versions: `memcpy@@GLIBC_2.14`.
        let name = name.split('@').next().unwrap_or_default();
        let is_label = symbol.kind() == SymbolKind::Unknown && is_code(&section);
        // mold's names for PLT entries, which get the usual ones later.
        let is_plt = name.ends_with("$plt") || name.ends_with("$pltgot");
        if name.is_empty() || is_plt || !(is_label || symbol.kind() == SymbolKind::Text) {
            continue;
        }
        if is_label {
            &mut labels
        } else {
            &mut functions
        }
        .push(Symbol {
            address: symbol.address(),
            size: symbol.size(),
            name: name.into(),
            binding: if symbol.is_global() {
                Binding::Global
            } else {
                Binding::Local(source_file)
            },
        });
    }
    functions.sort_by_key(|symbol| (symbol.address, symbol.size));
    labels.retain(|label| {
        let before = &functions[..functions.partition_point(|f| f.address <= label.address)];
        before
            .last()
            .is_none_or(|f| label.address - f.address >= f.size.max(1))
    });
    functions.append(&mut labels);
    functions
}

/// The bounds of every function that can be unwound, which stripping does not remove.
pub(super) fn unwind_ranges(file: &object::File) -> Option<Vec<Symbol>> {
    let section = file.section_by_name(".eh_frame")?;
    let mut frames = gimli::EhFrame::new(section.data().ok()?, gimli::LittleEndian);
    frames.set_address_size(if file.is_64() { 8 } else { 4 });
    let bases = gimli::BaseAddresses::default().set_eh_frame(section.address());
    let mut entries = frames.entries(&bases);
    let mut ranges = Vec::new();
    while let Ok(Some(entry)) = entries.next() {
        if let gimli::CieOrFde::Fde(partial) = entry
            && let Ok(function) = partial.parse(gimli::EhFrame::cie_from_offset)
            && function.len() > 0
        {
            // That of a signal trampoline begins one byte early, for the unwinder's sake.
            let early = u64::from(function.is_signal_trampoline());
            ranges.push(Symbol {
                address: function.initial_address().wrapping_add(early),
                size: function.len() - early,
                name: "".into(),
                binding: Binding::Unnamed,
            });
        }
    }
    Some(ranges)
}

/// The symbols of MiniDebugInfo, which Fedora and its relatives leave in stripped files.
pub(super) fn mini_debug_symbols(file: &object::File) -> Option<Vec<Symbol>> {
    const MOST_BYTES: usize = 256 << 20;
    let mut packed = file.section_by_name(".gnu_debugdata")?.data().ok()?;
    // The pages that stay unused cost nothing.
    let mut image = io::Cursor::new(vec![0; MOST_BYTES].into_boxed_slice());
    lzma_rs::xz_decompress(&mut packed, &mut image).ok()?;
    Some(symbols(
        &object::File::parse(&image.get_ref()[..image.position() as usize]).ok()?,
    ))
}
