// SPDX-License-Identifier: MIT OR Apache-2.0

//! Modules and their functions.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use super::binary::Binary;
use super::dwarf::Dwarf;
use super::kernel_file::KernelFile;
use super::names;
use super::search::Search;
use super::symbols::{Symbol, Table};

pub(crate) const VDSO: &str = "[vdso]";

/// What a recording knows about a file.
pub(crate) struct Identity {
    pub build_id: Vec<u8>,
    /// Whether `build_id` is in truth the [`Binary::digest`] of a file that has none.
    pub is_digest: bool,
    /// When the recording was written, for files that have neither.
    pub recorded: Option<SystemTime>,
    pub search: Arc<Search>,
}

impl Identity {
    pub fn new(build_id: Vec<u8>, search: &Arc<Search>) -> Self {
        Self {
            build_id,
            is_digest: false,
            recorded: None,
            search: search.clone(),
        }
    }

    fn fits(&self, binary: &Binary) -> bool {
        match self.is_digest {
            true => self.build_id == binary.digest(),
            false => same_build(&self.build_id, binary.build_id()),
        }
    }
}

/// Addresses as the symbols have them, and what to add to get those of the debug information.
type Part = (Range<u64>, u64);

enum Source {
    /// An ELF file, opened when it is first needed.
    File(Identity, Box<OnceLock<Result<Binary, String>>>),
    /// Code without a file. Its symbols have run-time addresses.
    Memory {
        base: u64,
        table: Table,
        /// For the kernel and its modules, the file that they were loaded from.
        built_as: Option<(Identity, Box<OnceLock<Option<KernelFile>>>)>,
    },
}

/// An executable, a library, the kernel, a kernel module or a process's generated code.
pub struct Module {
    path: PathBuf,
    name: String,
    source: Source,
    /// Why the file that is in use may be the wrong one.
    doubt: OnceLock<String>,
    /// Whether a visitor has seen its code. The decoding threads may have looked further ahead.
    shown: AtomicBool,
    /// The function that stands for all the code outside known functions.
    pub(super) rest: OnceLock<u32>,
}

/// Compares build ids, of which old recordings keep 20 bytes, padded with zeros.
pub(super) fn same_build(recorded: &[u8], actual: &[u8]) -> bool {
    let byte = |id: &[u8], index| id.get(index).copied().unwrap_or(0);
    (0..20).all(|index| byte(recorded, index) == byte(actual, index))
}

impl Module {
    fn new(path: &Path, source: Source) -> Self {
        let name = path.file_name().unwrap_or(path.as_os_str());
        Self {
            name: name.to_string_lossy().into_owned(),
            path: path.to_owned(),
            source,
            doubt: OnceLock::new(),
            shown: AtomicBool::new(false),
            rest: OnceLock::new(),
        }
    }

    /// `binary` is the file, if it is at hand already.
    pub(crate) fn file(path: &Path, identity: Identity, binary: Option<Binary>) -> Self {
        let binary = binary.map_or_else(OnceLock::new, |binary| Ok(binary).into());
        Self::new(path, Source::File(identity, Box::new(binary)))
    }

    pub(crate) fn memory(name: &str, base: u64, symbols: Vec<Symbol>) -> Self {
        let table = Table::new(symbols);
        Self::new(
            Path::new(name),
            Source::Memory {
                base,
                table,
                built_as: None,
            },
        )
    }

    /// Says which `vmlinux` or `.ko` file has the debug information.
    pub(super) fn built_as(mut self, identity: Option<Identity>) -> Self {
        if let Source::Memory { built_as, .. } = &mut self.source {
            *built_as = identity.map(|identity| (identity, Box::default()));
        }
        self
    }

    pub(crate) fn is_file(&self) -> bool {
        matches!(self.source, Source::File(..))
    }

    pub(super) fn dwarf(&self) -> Option<(&Dwarf, &[Part])> {
        const EVERYWHERE: &[Part] = &[(0..u64::MAX, 0)];
        let Source::Memory {
            table, built_as, ..
        } = &self.source
        else {
            return Some((self.binary()?.dwarf()?, EVERYWHERE));
        };
        let (identity, file) = built_as.as_ref()?;
        let file = file.get_or_init(|| KernelFile::find(&self.name, identity, table));
        file.as_ref().map(|file| (&file.dwarf, &*file.sections))
    }

    /// The debug information, and the address that it has for a module offset.
    pub(super) fn dwarf_at(&self, offset: u64) -> Option<(&Dwarf, u64)> {
        let ((dwarf, parts), address) = (self.dwarf()?, offset.wrapping_add(self.base()));
        let (_, slide) = parts.iter().find(|(range, _)| range.contains(&address))?;
        Some((dwarf, address.wrapping_add(*slide)))
    }

    /// The file's name, or one in brackets such as `[vdso]` or `[kernel]`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path on the recording machine.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The size of the loaded file, from its first page to the end of its contents.
    pub fn size(&self) -> Option<u64> {
        let binary = self.binary()?;
        let last = binary.segments.last()?;
        let end = last.address.wrapping_add(last.file.end - last.file.start);
        Some(end.wrapping_sub(binary.base))
    }

    fn open(&self, identity: &Identity) -> Result<Binary, String> {
        let (path, wanted) = (self.path.display(), &identity.build_id);
        let mut problem = None;
        for place in identity.search.binaries(&self.path, wanted) {
            match Binary::open_as(&place, &self.path, identity.search.clone()) {
                Ok(binary) if wanted.is_empty() => {
                    let changed = fs::metadata(&place).and_then(|file| file.modified()).ok();
                    if identity
                        .recorded
                        .is_some_and(|recorded| changed > Some(recorded))
                    {
                        self.doubt.get_or_init(|| {
                            format!("{path} is newer than the recording, which has no build id for it: if it has changed, its part of the output is wrong")
                        });
                    }
                    return Ok(binary);
                }
                Ok(binary) if identity.fits(&binary) => return Ok(binary),
                Ok(_) if identity.is_digest => {
                    problem = Some(format!("{path} has changed since it was recorded"))
                }
                Ok(_) => {
                    problem = Some(format!(
                        "{path} has changed since it was recorded with build id {}",
                        hex::encode(wanted)
                    ));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => _ = problem.get_or_insert(format!("{}: {error}", place.display())),
            }
        }
        if self.name == VDSO {
            return Err(
                "the recording has no copy of the vDSO, and comes from another kernel".into(),
            );
        }
        Err(problem.unwrap_or_else(|| format!("{path} was not found")))
    }

    /// Whether it is an executable, and no library.
    pub fn is_program(&self) -> bool {
        !self.name.contains(".so")
            && self.name != VDSO
            && self.binary().is_some_and(|it| it.entry != 0)
    }

    /// Its file, if it has one that can be found.
    pub fn binary(&self) -> Option<&Binary> {
        match &self.source {
            Source::File(identity, binary) => {
                binary.get_or_init(|| self.open(identity)).as_ref().ok()
            }
            Source::Memory { .. } => None,
        }
    }

    #[inline]
    pub(crate) fn note_shown(&self) {
        if !self.shown.load(Relaxed) {
            self.shown.store(true, Relaxed);
        }
    }

    /// What is wrong with the file, if that has mattered.
    pub(crate) fn problem(&self) -> Option<&str> {
        if !self.shown.load(Relaxed) {
            return None;
        }
        match &self.source {
            Source::File(_, binary) => binary
                .get()?
                .as_ref()
                .err()
                .or(self.doubt.get())
                .map(|text| &**text),
            Source::Memory { .. } => None,
        }
    }

    pub(super) fn table(&self) -> Option<&Table> {
        match &self.source {
            Source::File(..) => Some(self.binary()?.table()),
            Source::Memory { table, .. } => Some(table),
        }
    }

    /// The address that the symbols use for the first byte of the module.
    pub(super) fn base(&self) -> u64 {
        match self.source {
            Source::File(..) => self.binary().map_or(0, |binary| binary.base),
            Source::Memory { base, .. } => base,
        }
    }
}

/// How a function takes part in the call tree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    /// Passes control on: what it jumps to takes its place.
    Stub,
    /// A `ret` instruction in another place, which belongs to whoever jumps to it.
    ReturnThunk,
    /// The kernel's `__switch_to`, from where the next task runs.
    TaskSwitch,
    /// The kernel's trampoline to which a probed function returns, in place of its caller.
    ReturnHook,
    /// Puts the stack aside and takes up another, like `swapcontext`.
    Swap,
    /// Gives the stack up for another, like `setcontext`.
    Restore,
    /// Leaves a goroutine for Go's scheduler.
    Yield,
    /// Leaves Go's scheduler for a goroutine.
    Resume,
    /// All the inlined copies of a function.
    Inlined,
    /// A call target in code without symbols. Its end is unknown.
    Unbounded,
    /// Not a function, but the code of a module that is in no known function.
    Rest,
}

impl Role {
    #[inline]
    pub fn is_switch(self) -> bool {
        matches!(
            self,
            Self::TaskSwitch | Self::Swap | Self::Restore | Self::Yield | Self::Resume
        )
    }

    /// The role that a function has by its name.
    fn of(symbol: &str, module: &Module, in_kernel: bool) -> Option<Self> {
        let is_go = || module.binary().is_some_and(|binary| binary.go().is_some());
        Some(match symbol.trim_end_matches(".abi0") {
            "__switch_to" => Self::TaskSwitch,
            "arch_rethook_trampoline" if in_kernel => Self::ReturnHook,
            "swapcontext" | "jump_fcontext" => Self::Swap,
            "setcontext" => Self::Restore,
            "runtime.mcall" | "runtime.morestack" if is_go() => Self::Yield,
            "gogo" if is_go() => Self::Resume,
            _ if names::is_stub(symbol) => Self::Stub,
            _ => return None,
        })
    }
}

/// A function, the same in every process that maps its module.
pub struct Function {
    pub(crate) index: u32,
    pub(crate) role: Role,
    pub(crate) in_kernel: bool,
    /// Whether a visitor has seen it.
    shown: AtomicBool,
    module: Arc<Module>,
    offset: u64,
    symbols: Vec<Box<str>>,
    name: OnceLock<String>,
}

impl Function {
    pub(super) fn new(
        index: usize,
        role: Role,
        module: &Arc<Module>,
        in_kernel: bool,
        offset: u64,
        symbols: &[Box<str>],
    ) -> Self {
        let named = symbols
            .first()
            .and_then(|symbol| Role::of(symbol, module, in_kernel));
        let role = match named {
            _ if matches!(role, Role::Inlined | Role::Swap) => role,
            _ if symbols.iter().any(|symbol| names::is_return_thunk(symbol)) => Role::ReturnThunk,
            named => named.unwrap_or(role),
        };
        Self {
            index: index as u32,
            role,
            in_kernel,
            shown: AtomicBool::new(false),
            module: module.clone(),
            offset,
            symbols: symbols.to_vec(),
            name: OnceLock::new(),
        }
    }

    /// A small number for use as an index. It may differ from run to run: never sort by it.
    #[inline]
    pub fn index(&self) -> usize {
        self.index as usize
    }

    #[inline(always)]
    pub(crate) fn note_shown(&self) {
        if !self.shown.load(Relaxed) {
            self.shown.store(true, Relaxed);
        }
    }

    /// Whether a walk has shown it. The decoding threads may have met others further ahead.
    pub fn was_shown(&self) -> bool {
        self.shown.load(Relaxed)
    }

    /// Whether it stands for the inlined copies of a function. It then has no offset.
    #[inline]
    pub fn is_inlined(&self) -> bool {
        self.role == Role::Inlined
    }

    /// Whether it is in the kernel or a kernel module.
    pub fn in_kernel(&self) -> bool {
        self.in_kernel
    }

    /// Whether it is hypertrace_rs's own, or part of the kernel's way into a probe.
    pub fn is_tracer(&self) -> bool {
        self.in_kernel && (self.module.name == "[hypertrace_rs]" || names::is_probe(self.name()))
    }

    /// The demangled name. Without a symbol it is `sub_OFFSET`, and for code that is in no known
    /// function, the module's name in brackets.
    pub fn name(&self) -> &str {
        self.name.get_or_init(|| match self.symbols.first() {
            Some(symbol) => names::demangle(symbol),
            None if self.role == Role::Rest => {
                format!("[{}]", self.module.name.trim_matches(['[', ']']))
            }
            None => format!("sub_{:x}", self.offset),
        })
    }

    /// The name as the symbol table has it.
    pub fn symbol(&self) -> Option<&str> {
        self.symbols.first().map(|symbol| &**symbol)
    }

    /// Whether `name` is one of the function's names, in the sense of [`Binary::find`].
    pub fn is_called(&self, name: &str) -> bool {
        let is_name = |name: &str| {
            let offset = name
                .strip_prefix("sub_")
                .and_then(|hex| u64::from_str_radix(hex, 16).ok());
            self.name() == name
                || offset == Some(self.offset) && !matches!(self.role, Role::Rest | Role::Inlined)
                || self.is_inlined() && names::means_demangled(name, self.name())
                || self.symbols.iter().any(|symbol| names::means(name, symbol))
        };
        let is_in_module = |(name, module): (_, &str)| {
            let is_kernel =
                module == "kernel" || module == self.module.name.trim_matches(['[', ']']);
            (super::means_file(module, &self.module.path) || self.in_kernel && is_kernel)
                && is_name(name)
        };
        is_name(name) || name.split_once('@').is_some_and(is_in_module)
    }

    /// The name with the parameters, if the symbol has them, as in C++.
    pub fn signature(&self) -> String {
        self.symbol()
            .map_or_else(|| self.name().to_owned(), names::signature)
    }

    /// The module that holds the function.
    #[inline]
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The module offset of the first instruction.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}
