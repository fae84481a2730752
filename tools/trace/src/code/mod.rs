// SPDX-License-Identifier: MIT OR Apache-2.0

//! The traced code: what is at an address, and what it is called.

mod binary;
mod bytes;
mod dwarf;
mod elf;
mod file_names;
mod go;
mod jit;
mod kernel;
mod kernel_file;
mod lines;
mod module;
mod names;
mod plt;
mod process;
mod scopes;
mod search;
mod space;
mod symbolizer;
mod symbols;
mod timeline;
mod view;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

pub use binary::{Binary, Found};
pub(crate) use bytes::Bytes;
pub use file_names::means_file;
pub(crate) use jit::name_generated;
pub(crate) use kernel::{KERNEL, Kernel, KernelChange, Poke, is_kernel};
pub use lines::{Inlined, SourceLine, Sources};
pub use module::{Function, Module};
pub(crate) use module::{Identity, Role, VDSO};
pub use names::{means_function, nearest_names};
pub(crate) use plt::{DISPATCH_SIZE, is_dispatch, is_return_gadget};
pub use process::functions_in_process;
pub(crate) use scopes::Nesting;
pub use search::Search;
pub(crate) use space::{Captured, Content, Lack, Mapping, Space, span};
pub use symbolizer::Symbolizer;
pub(crate) use symbols::{Binding, Symbol};
pub(crate) use timeline::Span;
use view::Moments;
pub use view::View;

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
    /// What the user has supplied, which takes precedence in all spaces.
    pub overrides: Space,
    moments: Moments,
    pub kernel: Kernel,
    pub search: Arc<Search>,
    /// Every module that has a file.
    pub files: Vec<Arc<Module>>,
    /// For unmapped addresses, in user space and in the kernel.
    unknown: [Arc<Module>; 2],
    /// The names of functions that the recorder was told switch between coroutines.
    pub switchers: Vec<String>,
    functions: boxcar::Vec<Function>,
    scopes: scopes::Scopes,
    /// Call targets outside known functions, by their module's rest function and their offset.
    discovered: Mutex<HashMap<(u32, u64), u32>>,
}

impl Code {
    pub fn new(search: Search) -> Self {
        Self {
            spaces: vec![Space::default()],
            overrides: Space::default(),
            moments: Moments::default(),
            kernel: Kernel::default(),
            search: Arc::new(search),
            files: Vec::new(),
            unknown: ["[unknown]", KERNEL]
                .map(|name| Arc::new(Module::memory(name, 0, Vec::new()))),
            switchers: Vec::new(),
            functions: boxcar::Vec::new(),
            scopes: Default::default(),
            discovered: Mutex::default(),
        }
    }

    /// The space that has the code of `index`, and the time of the fork if that is an ancestor's.
    fn owner(&self, index: u32) -> (u32, Option<u64>) {
        match self.spaces[index as usize].parent {
            Some((parent, time)) => (parent, Some(time)),
            None => (index, None),
        }
    }

    /// Whether a space ever has code at `address`.
    pub fn is_mapped(&self, space: u32, address: u64) -> bool {
        self.spaces[self.owner(space).0 as usize].is_mapped(address)
    }

    /// The view of `space` during `span`, and how far the span can move before that changes.
    pub fn view(&self, space: u32, span: Span) -> (View, u64) {
        let (owner, forked) = self.owner(space);
        let cuts = &self.spaces[owner as usize].cuts;
        let (user, user_room) = match forked {
            Some(time) => (cuts.round(Span::at(time)).0, u64::MAX),
            None => cuts.round(span),
        };
        let (kernel, kernel_room) = self.kernel.cuts.round(span);
        let view = View {
            user: self.moments.number(owner, user),
            kernel: self.moments.number(0, kernel),
        };
        (view, user_room.min(kernel_room))
    }

    fn space(&self, view: View, address: u64) -> (&Space, Span) {
        let (space, span) = self.moments.get(view.at(address));
        match is_kernel(address) {
            _ if self.overrides.is_mapped(address) => (&self.overrides, Span::default()),
            true => (&self.kernel.loaded(&self.search).space, span),
            false => (&self.spaces[space as usize], span),
        }
    }

    fn code(&self, view: View, address: u64) -> Result<&[u8], Lack> {
        let ((space, span), moment) = (self.space(view, address), self.moments.get(view.kernel));
        // A `vmlinux` names the kernel's code well, but lacks all that was patched since the boot.
        let live = is_kernel(address).then(|| {
            self.kernel
                .loaded(&self.search)
                .space
                .code(address, moment.1)
        });
        match live {
            None | Some(Err(Lack::Missing)) => space.code(address, span),
            Some(code) => code,
        }
    }

    /// Fills as much of `buffer` as there is code for. Returns that size, and why it is no more.
    fn fill(&self, view: View, address: u64, buffer: &mut [u8]) -> (usize, Lack) {
        let (mut filled, mut lack) = (0, Lack::Missing);
        while let Some(at) = address
            .checked_add(filled as u64)
            .filter(|_| filled < buffer.len())
        {
            match self.code(view, at) {
                Ok(code) => {
                    let size = code.len().min(buffer.len() - filled);
                    buffer[filled..][..size].copy_from_slice(&code[..size]);
                    filled += size;
                }
                Err(reason) => {
                    lack = reason;
                    break;
                }
            }
        }
        if is_kernel(address) && self.kernel.has_pokes() {
            let (loaded, span) = (
                self.kernel.loaded(&self.search),
                self.moments.get(view.kernel).1,
            );
            let certain = loaded.patch(span, address, &mut buffer[..filled]);
            if certain < filled {
                return (certain, Lack::Uncertain);
            }
        }
        (filled, lack)
    }

    /// Fills as much of `buffer` as there is code for, and returns that part.
    pub fn read<'b>(&self, view: View, address: u64, buffer: &'b mut [u8]) -> &'b [u8] {
        let (size, _) = self.fill(view, address, buffer);
        &buffer[..size]
    }

    /// Why there is no whole instruction at `address`.
    pub fn lack(&self, view: View, address: u64) -> Lack {
        self.fill(view, address, &mut [0; 16]).1
    }

    /// The start of each stretch of user code that `view` has had.
    pub fn starts(&self, view: View) -> impl Iterator<Item = u64> {
        let space = &self.spaces[self.moments.get(view.user).0 as usize];
        let all = [space, &self.overrides]
            .into_iter()
            .flat_map(|it| it.mappings(0..u64::MAX));
        all.map(|(range, versions)| {
            // The first page may begin with the end of another segment.
            let segments = versions
                .last()
                .and_then(|it| Some((it.value.bias, &it.value.module.binary()?.segments)));
            let mut code = segments.into_iter().flat_map(|(bias, all)| {
                all.iter()
                    .filter(|it| it.executable)
                    .map(move |it| bias.wrapping_add(it.file.start))
            });
            code.find(|start| range.contains(start))
                .unwrap_or(range.start)
        })
    }

    /// Whether a program in `space` would begin at `address`.
    pub fn is_entry_point(&self, space: u32, address: u64) -> bool {
        let (module, linked, _) = self.resolve(self.view(space, Span::default()).0, address);
        module.binary().is_some_and(|binary| binary.entry == linked)
    }

    /// The functions that decoding has met so far.
    pub fn functions(&self) -> impl Iterator<Item = &Function> {
        self.functions.iter().map(|(_, function)| function)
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

    /// The module at `address`, the address as its symbols have it, and where the mapping ends.
    fn resolve(&self, view: View, address: u64) -> (&Arc<Module>, u64, u64) {
        let (space, span) = self.space(view, address);
        let (Ok(mapping), end) = space.mapping(address, span) else {
            return (
                &self.unknown[usize::from(is_kernel(address))],
                address,
                u64::MAX,
            );
        };
        let offset = address.wrapping_sub(mapping.bias);
        let linked = mapping
            .module
            .binary()
            .map_or(offset, |binary| binary.address(offset));
        (&mapping.module, linked, end)
    }

    pub fn place(&self, view: View, address: u64) -> Place {
        let (module, linked, mapped) = self.resolve(view, address);
        let (entry, end) = module
            .table()
            .map_or((None, u64::MAX), |table| table.find(linked));
        let function = match entry {
            Some(entry) => entry.function.get_or_init(|| {
                let offset = entry.range.start.wrapping_sub(module.base());
                let start = address.wrapping_sub(linked).wrapping_add(entry.range.start);
                let is_called = |name: &String| entry.names.iter().any(|it| names::means(name, it));
                let role = match plt::is_retpoline(self.read(view, start, &mut [0; 48])) {
                    true => Role::Stub,
                    false if self.switchers.iter().any(is_called) => Role::Swap,
                    false => Role::Plain,
                };
                self.add_function(role, module, address, offset, &entry.names)
            }),
            None => module
                .rest
                .get_or_init(|| self.add_function(Role::Rest, module, address, 0, &[])),
        };
        Place {
            function: *function,
            is_entry: entry.is_some_and(|entry| entry.range.start == linked),
            reach: (end - linked).min(mapped - address).max(1),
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
