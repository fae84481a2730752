// SPDX-License-Identifier: MIT OR Apache-2.0

//! The traced code: what is at an address, and what it is called.

mod binary;
mod bytes;
mod elf;
mod file_names;
mod kernel;
mod lines;
mod module;
mod names;
mod search;
mod space;
mod symbolizer;
mod symbols;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

pub use binary::Binary;
pub(crate) use bytes::Bytes;
pub use file_names::means_file;
pub(crate) use kernel::{KERNEL, Kernel, Poke, is_kernel};
pub use lines::{SourceLine, Sources};
pub use module::{Function, Module};
pub(crate) use module::{Identity, Role, VDSO};
pub use search::Search;
pub(crate) use space::{Mapping, Space, span};
pub use symbolizer::Symbolizer;
pub(crate) use symbols::{Binding, Symbol, parse_jit_map};

/// One state of all the code that a thread can reach. Equal views show equal code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct View {
    /// An index of [`Code::spaces`].
    pub(crate) space: u32,
    /// How many of the kernel's pokes have happened.
    pub(crate) pokes: u32,
}

impl View {
    /// The part of the view that matters at `address`.
    #[inline]
    pub(crate) fn at(self, address: u64) -> u32 {
        if is_kernel(address) {
            self.pokes
        } else {
            self.space
        }
    }
}

/// An address, by name. Shown as `function+0x1c (module)`, or as `module+0x11c` without a symbol.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Location<'t> {
    /// The run-time address.
    pub address: u64,
    /// The module, which is `[unknown]` if nothing is known to be mapped here.
    pub module: &'t Module,
    /// The distance from the address at which the module was loaded.
    pub offset: u64,
    /// The function, if the address is in a known one.
    pub function: Option<&'t Function>,
}

impl fmt::Display for Location<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let module = self.module.name();
        let Some(function) = self.function.filter(|function| function.symbol().is_some()) else {
            return write!(f, "{module}+{:#x}", self.offset);
        };
        // The cold part of a function may come before its entry.
        let sign = if self.offset < function.offset() {
            '-'
        } else {
            '+'
        };
        let distance = self.offset.abs_diff(function.offset());
        write!(f, "{}{sign}{distance:#x} ({module})", function.name())
    }
}

/// The function at an address, for the flow decoders.
pub(crate) struct Place {
    pub function: u32,
    pub is_entry: bool,
    /// How many bytes on the function or the mapping changes.
    pub reach: u64,
}

pub(crate) struct Code {
    /// The first is empty, and serves for unknown processes.
    pub spaces: Vec<Space>,
    pub kernel: Kernel,
    pub search: Arc<Search>,
    /// Every module that has a file.
    pub files: Vec<Arc<Module>>,
    /// For unmapped addresses, in user space and in the kernel.
    unknown: [Arc<Module>; 2],
    functions: boxcar::Vec<Function>,
    /// Call targets outside known functions, by their module's rest function and their offset.
    discovered: Mutex<HashMap<(u32, u64), u32>>,
}

impl Code {
    pub fn new(search: Search) -> Self {
        Self {
            spaces: vec![Space::default()],
            kernel: Kernel::default(),
            search: Arc::new(search),
            files: Vec::new(),
            unknown: ["[unknown]", KERNEL]
                .map(|name| Arc::new(Module::memory(name, 0, Vec::new()))),
            functions: boxcar::Vec::new(),
            discovered: Mutex::default(),
        }
    }

    fn space(&self, view: View, address: u64) -> &Space {
        match is_kernel(address) {
            true => &self.kernel.loaded(&self.search).space,
            false => &self.spaces[view.space as usize],
        }
    }

    /// How many pokes have happened by `time`, and when the next does.
    pub fn pokes_at(&self, time: u64) -> (u32, u64) {
        let pokes = &self.kernel.pokes;
        let past = pokes.partition_point(|poke| poke.time <= time);
        (
            past as u32,
            pokes.get(past).map_or(u64::MAX, |poke| poke.time),
        )
    }

    /// Fills as much of `buffer` as there is code for, and returns that part.
    pub fn read<'b>(&self, view: View, address: u64, buffer: &'b mut [u8]) -> &'b [u8] {
        let size = self.space(view, address).read(address, buffer);
        let code = &mut buffer[..size];
        if is_kernel(address) && !self.kernel.pokes.is_empty() {
            let loaded = self.kernel.loaded(&self.search);
            self.kernel
                .patch(loaded, view.pokes as usize, address, code);
        }
        code
    }

    #[inline]
    pub fn function(&self, index: u32) -> &Function {
        &self.functions[index as usize]
    }

    fn add_function(
        &self,
        role: Role,
        module: &Arc<Module>,
        address: u64,
        offset: u64,
        symbols: &[Box<str>],
    ) -> u32 {
        self.functions.push_with(|index| {
            Function::new(index, role, module, is_kernel(address), offset, symbols)
        }) as u32
    }

    /// The module at `address`, the address as its symbols have it, and the mapping's extent.
    fn resolve(&self, view: View, address: u64) -> (&Arc<Module>, u64, Range<u64>) {
        let Some((range, mapping)) = self.space(view, address).mapping(address) else {
            return (
                &self.unknown[usize::from(is_kernel(address))],
                address,
                0..u64::MAX,
            );
        };
        let offset = address.wrapping_sub(mapping.bias);
        let linked = mapping
            .module
            .binary()
            .map_or(offset, |binary| binary.address(offset));
        (&mapping.module, linked, range.clone())
    }

    pub fn place(&self, view: View, address: u64) -> Place {
        let (module, linked, range) = self.resolve(view, address);
        let (entry, end) = module
            .table()
            .map_or((None, u64::MAX), |table| table.find(linked));
        let function = match entry {
            Some(entry) => entry.function.get_or_init(|| {
                let offset = entry.range.start.wrapping_sub(module.base());
                self.add_function(Role::Plain, module, address, offset, &entry.names)
            }),
            None => module
                .rest
                .get_or_init(|| self.add_function(Role::Rest, module, address, 0, &[])),
        };
        Place {
            function: *function,
            is_entry: entry.is_some_and(|entry| entry.range.start == linked),
            reach: (end - linked).min(range.end - address).max(1),
        }
    }

    /// The function that begins at `address`, a call target in the rest function `rest`.
    pub fn discover(&self, view: View, address: u64, rest: u32) -> u32 {
        let (module, linked, _) = self.resolve(view, address);
        let offset = linked.wrapping_sub(module.base());
        let mut discovered = self
            .discovered
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        *discovered
            .entry((rest, offset))
            .or_insert_with(|| self.add_function(Role::Unbounded, module, address, offset, &[]))
    }

    pub fn locate(&self, view: View, address: u64) -> Location<'_> {
        let (module, linked, _) = self.resolve(view, address);
        let function = self.function(self.place(view, address).function);
        Location {
            address,
            module,
            offset: linked.wrapping_sub(module.base()),
            function: Some(function).filter(|function| function.role != Role::Rest),
        }
    }
}
