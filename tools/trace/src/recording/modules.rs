// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the names in mapping records into modules.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;
use hypertrace_perfdata::read;

use crate::code::{Binary, Bytes, Code, Identity, KERNEL, Mapping, Module, VDSO};

const KERNEL_MAPPING: &[u8] = b"[kernel.kallsyms]";

/// Whether a mapping of `path` is plain memory. A memfd may hold a whole program, and then has an id.
fn is_anonymous(path: &[u8], has_id: bool) -> bool {
    let prefixes: [&[u8]; 5] = [b"//anon", b"[", b"/dev/zero", b"/anon_hugepage", b"/SYSV"];
    path != VDSO.as_bytes()
        && (path.is_empty()
            || prefixes.iter().any(|prefix| path.starts_with(prefix))
            || path.starts_with(b"/memfd:") && !has_id)
}

#[derive(Default)]
pub(super) struct Modules {
    pub build_ids: HashMap<Vec<u8>, Vec<u8>>,
    /// See `Extra::FileId`. By process, address and time.
    pub file_ids: HashMap<(u32, u64, u64), Vec<u8>>,
    /// The symbols of generated code by process, each with a time at which it was not there yet.
    pub jit_maps: HashMap<u32, Vec<(u64, Bytes)>>,
    /// The address and the time of the kernel's last generated function.
    pub last_generated: Option<(u64, u64)>,
    pub has_untimed_copies: bool,
    pub recorded: Option<SystemTime>,
    /// The vDSOs of 32-bit and of 64-bit processes.
    vdsos: [Option<Bytes>; 2],
    /// Copied pages that begin with an ELF header, by process and by where they end so far.
    images: HashMap<(u32, u64), Vec<u8>>,
    files: HashMap<(Vec<u8>, Vec<u8>), Arc<Module>>,
    generated: HashMap<u32, Arc<Module>>,
}

impl Modules {
    /// perf keeps no copy of the vDSO, but the kernel that it ran on may be the one we run on.
    pub fn note_release(&mut self, release: &[u8]) {
        let is_own = hypertrace_proc::sysctl("kernel/osrelease")
            .is_some_and(|own| own.as_bytes() == release);
        if is_own && self.vdsos[1].is_none() && !self.build_ids.contains_key(VDSO.as_bytes()) {
            self.vdsos[1] = hypertrace_proc::vdso().map(Bytes::new);
        }
    }

    pub fn add_vdso(&mut self, image: Bytes) {
        const CLASS: usize = 4;
        let is_64_bit = image.get(CLASS) != Some(&1);
        self.vdsos[usize::from(is_64_bit)] = Some(image);
    }

    /// Files of version 1 have the vDSO of a 32-bit process only as its pages.
    pub fn add_untimed_copy(&mut self, pid: u32, address: u64, bytes: &[u8]) {
        self.has_untimed_copies = true;
        let begun = bytes.starts_with(&object::elf::ELFMAG).then(Vec::new);
        if let Some(mut image) = begun.or_else(|| self.images.remove(&(pid, address))) {
            image.extend(bytes);
            self.images
                .insert((pid, address.wrapping_add(bytes.len() as u64)), image);
        }
    }

    pub fn add_jit_map(&mut self, pid: u32, unseen: u64, text: Bytes) {
        self.jit_maps.entry(pid).or_default().push((unseen, text));
    }

    pub fn map_kernel(&self, code: &mut Code, record: &read::Mapping) {
        let range = record.start..record.start.saturating_add(record.size);
        let name = if let Some(symbol) = record.path.strip_prefix(KERNEL_MAPPING) {
            code.kernel.anchor =
                Some((String::from_utf8_lossy(symbol).into_owned(), record.offset))
                    .filter(|_| record.offset != 0);
            code.kernel.build_id = self.build_id(KERNEL_MAPPING, record).to_vec();
            KERNEL.to_owned()
        } else {
            // `/lib/modules/.../kvm-intel.ko.xz` is `[kvm_intel]` in the symbol table.
            let path = String::from_utf8_lossy(record.path);
            let file = path
                .rsplit('/')
                .next()
                .and_then(|file| file.split(".ko").next());
            format!(
                "[{}]",
                file.unwrap_or_default()
                    .trim_matches(['[', ']'])
                    .replace('-', "_")
            )
        };
        code.kernel.modules.push((range, name));
    }

    fn build_id<'r>(&'r self, path: &[u8], record: &read::Mapping<'r>) -> &'r [u8] {
        match record.build_id {
            [] => self.build_ids.get(path).map_or(&[], |id| id),
            id => id,
        }
    }

    fn vdso(&mut self, code: &Code, pid: u32, record: &read::Mapping) -> Option<Binary> {
        if let Some(image) = self
            .images
            .remove(&(pid, record.start.wrapping_add(record.size)))
        {
            self.add_vdso(Bytes::new(image));
        }
        let image = self.vdsos[usize::from(record.start >> 32 != 0)].clone()?;
        Binary::parse(image, VDSO.as_ref(), code.search.clone()).ok()
    }

    pub fn map_user(
        &mut self,
        code: &mut Code,
        pid: u32,
        time: u64,
        record: &read::Mapping,
    ) -> Mapping {
        let path = Path::new(OsStr::from_bytes(record.path));
        let digest = self.file_ids.get(&(pid, record.start, time)).cloned();
        let binary = (path == VDSO)
            .then(|| self.vdso(code, pid, record))
            .flatten();
        let build_id = match (&binary, &digest) {
            (Some(binary), _) => binary.build_id(),
            (_, Some(digest)) => digest,
            _ if path == VDSO && record.start >> 32 == 0 => self.build_id(b"[vdso32]", record),
            _ => self.build_id(record.path, record),
        };
        if digest.as_ref().is_some_and(Vec::is_empty)
            || is_anonymous(record.path, !build_id.is_empty())
        {
            let new = || Arc::new(Module::memory("[anon]", 0, Vec::new()));
            let module = self.generated.entry(pid).or_insert_with(new).clone();
            return Mapping { module, bias: 0 };
        }
        let key = (record.path.to_vec(), build_id.to_vec());
        let module = self.files.entry(key).or_insert_with_key(|(_, build_id)| {
            let identity = Identity {
                is_digest: digest.is_some(),
                recorded: self.recorded,
                ..Identity::new(build_id.clone(), &code.search)
            };
            let module = Arc::new(Module::file(path, identity, binary));
            code.files.push(module.clone());
            module
        });
        let offset = if path == VDSO { 0 } else { record.offset };
        Mapping {
            module: module.clone(),
            bias: record.start.wrapping_sub(offset),
        }
    }
}
