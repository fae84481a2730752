// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the functions of an ELF file: symbols, PLT entries and unwind information.

use addr2line::gimli::{self, UnwindSection};
use foldhash::HashMap;
use iced_x86::{Decoder, DecoderOptions, Register};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable};
use object::{RelocationTarget, SectionFlags, SymbolKind};

use super::symbols::{Binding, Symbol};

/// Goes by the flags, since the sections of a debug file are empty.
fn is_code(section: &object::Section) -> bool {
    matches!(section.flags(), SectionFlags::Elf { sh_flags, .. } if sh_flags.contains(object::elf::SHF_EXECINSTR))
}

/// The named functions, and the labels of assembly code that lie outside them.
pub(super) fn symbols(file: &object::File) -> Vec<Symbol> {
    let mut functions = Vec::new();
    let mut labels = Vec::new();
    for symbol in file.symbols().chain(file.dynamic_symbols()) {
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
        if name.is_empty() || !(is_label || symbol.kind() == SymbolKind::Text) {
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
                Binding::Local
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

/// What each slot of the global offset table will point to.
fn slot_names(file: &object::File, known: &[Symbol]) -> HashMap<u64, String> {
    let table = file.dynamic_symbol_table();
    let name = |relocation: object::Relocation| match relocation.target() {
        RelocationTarget::Symbol(index) => table.as_ref()?.symbol_by_index(index).ok()?.name().ok(),

        _ => None,
    };
    // For an indirect function the addend is the resolver, which bears the name.
    let resolvers: HashMap<u64, &str> = known.iter().rev().map(|s| (s.address, &*s.name)).collect();
    let relocations = file.dynamic_relocations().into_iter().flatten();
    relocations
        .filter_map(|(slot, relocation)| {
            let resolver = resolvers.get(&(relocation.addend() as u64)).copied();
            Some((slot, name(relocation).or(resolver)?.to_owned()))
        })
        .collect()
}

/// Names each PLT entry `target@plt`, after the slot through which it jumps.
pub(super) fn plt_entries(file: &object::File, known: &[Symbol]) -> Vec<Symbol> {
    let names = slot_names(file, known);
    let table = [".got.plt", ".got"]
        .iter()
        .find_map(|name| file.section_by_name(name));
    let table = table.map_or(0, |section| section.address());
    let bits = if file.is_64() { 64 } else { 32 };
    let mut entries: Vec<Symbol> = Vec::new();
    for name in [".plt", ".plt.sec", ".plt.got", ".iplt"] {
        let Some(section) = file.section_by_name(name) else {
            continue;
        };
        let end = section.address().saturating_add(section.size());
        let mut add = |address: u64, target: &str| {
            entries.pop_if(|last| last.address == address);
            entries.push(Symbol {
                address,
                size: end.saturating_sub(address),
                name: format!("{target}@plt").into(),
                binding: Binding::Local,
            });
        };
        add(section.address(), "lazy_binding");
        let code = section.data().unwrap_or_default();
        for instruction in Decoder::with_ip(bits, code, section.address(), DecoderOptions::NONE) {
            let slot = match instruction.memory_base() {
                Register::EBX => {
                    table.wrapping_add(instruction.memory_displacement64()) & 0xffff_ffff
                }
                _ => instruction.memory_displacement64(),
            };
            if instruction.is_jmp_near_indirect() {
                // An `endbr64` may come first.
                let address = instruction.ip() & !7;
                match names.get(&slot) {
                    Some(target) => add(address, target),
                    None if address != section.address() => add(address, &format!("slot_{slot:x}")),
                    None => {}
                }
            }
        }
    }
    entries
}
