// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names for the addresses of a live process.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hypertrace_perfdata::extra::Window;

use super::{
    Binary, Bytes, Code, Identity, Location, Mapping, Module, Search, SourceLine, Sources, View,
};

/// Names the addresses of one address space, given its mappings.
///
/// ```
/// let mut symbolizer = hypertrace_trace::Symbolizer::new();
/// symbolizer.kernel("ffffffff81000000 T start_kernel\n");
/// let location = symbolizer.locate(0xffff_ffff_8100_0010);
/// assert_eq!(location.to_string(), "start_kernel+0x10 ([kernel])");
/// ```
pub struct Symbolizer {
    code: Code,
    sources: Sources,
}

impl Default for Symbolizer {
    fn default() -> Self {
        Self::new()
    }
}

impl Symbolizer {
    /// An empty address space.
    pub fn new() -> Self {
        Self {
            code: Code::new(Search::default()),
            sources: Sources::default(),
        }
    }

    /// Notes that `range` holds the file at `path` from `file_offset` on. The file is opened when
    /// it is first needed.
    pub fn map(&mut self, range: Range<u64>, file_offset: u64, path: impl AsRef<Path>) {
        let path = path.as_ref();
        let known = self
            .code
            .files
            .iter()
            .find(|module| module.path() == path)
            .cloned();
        let module = known.unwrap_or_else(|| self.add_file(path, None));
        let bias = range.start.wrapping_sub(file_offset);
        self.code.spaces[0].map(range, Window::default(), &Mapping { module, bias });
    }

    /// Notes that the ELF file `image`, such as a copy of the vDSO, is at `address`.
    pub fn map_image(&mut self, address: u64, image: Vec<u8>, name: &str) {
        let range = super::span(address, image.len());
        let binary = Binary::parse(Bytes::new(image), name.as_ref(), self.code.search.clone());
        let module = self.add_file(name.as_ref(), binary.ok());
        self.code.spaces[0].map(
            range,
            Window::default(),
            &Mapping {
                module,
                bias: address,
            },
        );
    }

    fn add_file(&mut self, path: &Path, binary: Option<Binary>) -> Arc<Module> {
        let identity = Identity::new(Vec::new(), &self.code.search);
        let module = Arc::new(Module::file(path, identity, binary));
        self.code.files.push(module.clone());
        module
    }

    /// Sets the kernel's symbols, from the text of `/proc/kallsyms`.
    pub fn kernel(&mut self, kallsyms: &str) {
        self.code.kernel = Default::default();
        self.code.kernel.kallsyms = vec![Bytes::new(kallsyms.to_owned())];
    }

    /// The module and function at `address`.
    pub fn locate(&self, address: u64) -> Location<'_> {
        self.code.locate(View::default(), address)
    }

    /// The source line at `address`.
    pub fn source(&mut self, address: u64) -> Option<SourceLine> {
        self.sources
            .line(&self.code.locate(View::default(), address))
    }
}
