// SPDX-License-Identifier: MIT OR Apache-2.0

//! Code that only passes control on: PLT entries and retpolines.

use foldhash::HashMap;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::symbols::{Binding, Symbol};

/// The size of what [`is_dispatch`] looks for in 64-bit code.
pub(crate) const DISPATCH_SIZE: usize = 5;

/// Whether `code` begins with `mov [rsp], REGISTER; ret`, by which a retpoline jumps to a register.
pub(crate) fn is_dispatch(code: &[u8]) -> bool {
    let code = code
        .strip_prefix(b"\x48")
        .or(code.strip_prefix(b"\x4c"))
        .unwrap_or(code);
    matches!(code, [0x89, operands, 0x24, 0xc3, ..] if operands & 0xc7 == 4)
}

/// Whether `code` begins with `lea rsp, [rsp+8]; ret`, by which a return thunk undoes its own call.
pub(crate) fn is_return_gadget(code: &[u8]) -> bool {
    code.starts_with(b"\x48\x8d\x64\x24\x08\xc3") || code.starts_with(b"\x8d\x64\x24\x04\xc3")
}

/// Whether the function at the start of `code` is a retpoline, whatever it is called.
pub(super) fn is_retpoline(code: &[u8]) -> bool {
    match code {
        [0xe8, distance, 0, 0, 0, rest @ ..] => {
            rest.get(usize::from(*distance)..).is_some_and(is_dispatch)
        }
        _ => false,
    }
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

/// Whether a linker puts this before the part of an entry that reads its slot.
fn is_preamble(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Endbr64 | Mnemonic::Endbr32 => true,
        // mold passes the entry's number.
        Mnemonic::Mov => instruction.op1_kind() == OpKind::Immediate32,
        _ => false,
    }
}

/// Names each PLT entry `target@plt`, after the slot that it jumps through or loads.
pub(super) fn entries(file: &object::File, known: &[Symbol]) -> Vec<Symbol> {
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
        let (start, code) = (section.address(), section.data().unwrap_or_default());
        let mut add = |address: u64, target: &str| {
            entries.pop_if(|last| last.address == address);
            entries.push(Symbol {
                address,
                size: start.saturating_add(section.size()).saturating_sub(address),
                name: format!("{target}@plt").into(),
                binding: Binding::Local(0),
            });
        };
        add(
            start,
            if is_retpoline(code) {
                "retpoline"
            } else {
                "lazy_binding"
            },
        );
        let (mut preamble, mut is_header) = (None, true);
        for instruction in Decoder::with_ip(bits, code, start, DecoderOptions::NONE) {
            let address = preamble.take().unwrap_or(instruction.ip());
            let slot = match instruction.memory_base() {
                Register::EBX => {
                    table.wrapping_add(instruction.memory_displacement64()) & 0xffff_ffff
                }
                _ => instruction.memory_displacement64(),
            };
            let jumps = instruction.is_jmp_near_indirect();
            let loads =
                instruction.mnemonic() == Mnemonic::Mov && instruction.op1_kind() == OpKind::Memory;
            match names.get(&slot).filter(|_| jumps || loads) {
                Some(target) => add(address, target),
                None if jumps && !is_header => add(address, &format!("slot_{slot:x}")),
                None if is_preamble(&instruction) => preamble = Some(address),
                None if is_dispatch(&code[instruction.ip().wrapping_sub(start) as usize..]) => {
                    add(address, "retpoline")
                }
                None => {}
            }
            is_header &= !jumps;
        }
    }
    entries
}
