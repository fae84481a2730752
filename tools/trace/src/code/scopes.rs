// SPDX-License-Identifier: MIT OR Apache-2.0

//! The copies of inlined functions that an address is in.

use std::sync::{Arc, Mutex, PoisonError};

use addr2line::gimli::{self, AttributeValue, UnitOffset};
use foldhash::HashMap;

use super::dwarf::Reader;
use super::lines::{SourceLine, frames_at, function_name, source_line};
use super::{Code, Module, Role, View};

/// Functions that are inlined more deeply count as the one around them.
const MOST_LEVELS: usize = u8::MAX as usize;

/// Where a block stands among inlined functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Nesting {
    /// The innermost [`Scope`], counted from 1, or zero.
    pub scope: u32,
    /// A bit for each level whose first instruction this is.
    beginnings: u32,
}

impl Nesting {
    #[inline(always)]
    pub fn begins(self, level: usize) -> bool {
        self.beginnings >> level.min(31) & 1 != 0
    }

    /// The outermost level whose first instruction this is.
    #[inline(always)]
    pub fn first_level_begun(self) -> Option<usize> {
        (self.beginnings != 0).then_some(self.beginnings.trailing_zeros() as usize)
    }

    /// The same scope, at none of its first instructions.
    #[inline(always)]
    pub fn ongoing(scope: u32) -> Self {
        Self {
            scope,
            beginnings: 0,
        }
    }

    pub fn to_bits(self) -> u64 {
        u64::from(self.beginnings) << 32 | u64::from(self.scope)
    }

    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self {
            scope: bits as u32,
            beginnings: (bits >> 32) as u32,
        }
    }
}

/// One copy of an inlined function.
pub(crate) struct Scope {
    /// The scopes around it and itself, the outermost first, each with its function.
    pub chain: Box<[(u32, u32)]>,
    /// Each function of the chain once, with the innermost last.
    pub functions: Box<[u32]>,
    /// Its first instruction, as the debug information has it.
    entry: u64,
    pub call: Option<SourceLine>,
    pub first: Option<SourceLine>,
}

#[derive(Default)]
struct Known {
    /// By the real function, which tells the compilation unit, and the entry in that.
    scopes: HashMap<(u32, UnitOffset), u32>,
    /// By module and name.
    functions: HashMap<(usize, String), u32>,
}

#[derive(Default)]
pub(super) struct Scopes {
    all: boxcar::Vec<Scope>,
    known: Mutex<Known>,
}

fn entry_of(unit: gimli::UnitRef<Reader>, offset: UnitOffset) -> Option<u64> {
    let die = unit.entry(offset).ok()?;
    let mut ranges = unit.die_ranges(&die).ok()?;
    let ranges = std::iter::from_fn(|| ranges.next().ok()?).filter(|range| range.begin < range.end);
    let stated = match die.attr_value(gimli::DW_AT_entry_pc) {
        Some(value @ (AttributeValue::Addr(_) | AttributeValue::DebugAddrIndex(_))) => {
            unit.attr_address(value).ok()?
        }
        _ => None,
    };
    // GCC may name an instruction that has ended up as the caller's.
    let stated = stated.unwrap_or(0);
    let starts = ranges.map(|range| match range.end <= stated {
        true => (true, range.begin),
        false => (false, range.begin.max(stated)),
    });
    Some(starts.min()?.1)
}

impl Code {
    #[inline]
    pub fn scope(&self, scope: u32) -> Option<&Scope> {
        self.scopes.all.get((scope as usize).checked_sub(1)?)
    }

    /// `function` is the one that holds `address`.
    pub fn nesting(&self, view: View, address: u64, function: u32) -> Nesting {
        let (module, linked, _) = self.resolve(view, address);
        let Some((dwarf, probe)) = module.dwarf_at(linked.wrapping_sub(module.base())) else {
            return Nesting::default();
        };
        let scope = dwarf.with_lines(|lines| {
            let innermost = frames_at(lines, probe).next()?.dw_die_offset?;
            let mut known = self
                .scopes
                .known
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            if !known.scopes.contains_key(&(function, innermost)) {
                self.add_scopes(&mut known, lines, module, [address, probe], function);
            }
            known.scopes.get(&(function, innermost)).copied()
        });
        let scope = scope.unwrap_or(0);
        let levels = self
            .scope(scope)
            .into_iter()
            .flat_map(|it| &it.chain)
            .take(32)
            .enumerate();
        let begun =
            levels.filter(|(_, (scope, _))| self.scope(*scope).is_some_and(|it| it.entry == probe));
        Nesting {
            scope,
            beginnings: begun.map(|(level, _)| 1 << level).sum(),
        }
    }

    fn add_scopes(
        &self,
        known: &mut Known,
        lines: &addr2line::Context<Reader>,
        module: &Arc<Module>,
        [address, probe]: [u64; 2],
        real: u32,
    ) -> Option<()> {
        let frames = Vec::from_iter(frames_at(lines, probe));
        let unit = lines.find_dwarf_and_unit(probe).skip_all_loads()?;
        known
            .scopes
            .insert((real, frames.last()?.dw_die_offset?), 0);
        let mut outer = 0;
        for (level, pair) in frames.windows(2).rev().enumerate() {
            let (frame, caller, die) = (&pair[0], &pair[1], pair[0].dw_die_offset?);
            outer = *known.scopes.entry((real, die)).or_insert_with(|| {
                if level >= MOST_LEVELS {
                    return outer;
                }
                let name = function_name(frame);
                let add = |(_, name): &(usize, String)| {
                    self.add_function(Role::Inlined, module, address, 0, &[name.as_str().into()])
                };
                let function = *known
                    .functions
                    .entry((Arc::as_ptr(module) as usize, name))
                    .or_insert_with_key(add);
                let entry = entry_of(unit, die).unwrap_or(probe);
                let at_entry = frames_at(lines, entry).find(|it| it.dw_die_offset == Some(die));
                let around = self.scope(outer).map_or(&[][..], |outer| &outer.chain);
                let others = self.scope(outer).into_iter().flat_map(|it| &it.functions);
                let others = others.copied().filter(|&other| other != function);
                let scope = |index| Scope {
                    chain: [around, &[(index as u32 + 1, function)]].concat().into(),
                    functions: others.chain([function]).collect(),
                    entry,
                    call: caller.location.as_ref().and_then(source_line),
                    first: at_entry.and_then(|frame| source_line(&frame.location?)),
                };
                self.scopes.all.push_with(scope) as u32 + 1
            });
        }
        Some(())
    }
}
