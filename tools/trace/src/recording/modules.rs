// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the names in mapping records into modules.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;
use hypertrace_perfdata::read;

use crate::code::{Binary, Bytes, Code, Identity, KERNEL, Mapping, Module, VDSO, parse_jit_map};

const KERNEL_MAPPING: &[u8] = b"[kernel.kallsyms]";

fn is_anonymous(path: &[u8]) -> bool {
    let prefixes: [&[u8]; 6] = [
        b"//anon",
        b"[",
        b"/dev/zero",
        b"/anon_hugepage",
        b"/SYSV",
        b"/memfd:",
    ];
    path != VDSO.as_bytes()
        && (path.is_empty() || prefixes.iter().any(|prefix| path.starts_with(prefix)))
}

/// The running kernel's vDSO.
fn own_vdso() -> Option<Bytes> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.ends_with(VDSO))?;
    let mut bounds = line
        .split(['-', ' '])
        .map(|word| u64::from_str_radix(word, 16).ok());
    let (start, end) = (bounds.next()??, bounds.next()??);
    let mut image = vec![0; (end - start) as usize];
    File::open("/proc/self/mem")
        .ok()?
        .read_exact_at(&mut image, start)
        .ok()?;
    Some(Bytes::new(image))
}

#[derive(Default)]
pub(super) struct Modules<'a> {
    pub build_ids: HashMap<&'a [u8], &'a [u8]>,
    /// The symbols of generated code, by process.
    pub jit_maps: HashMap<u32, Vec<u8>>,
    /// Copies of the vDSO, by process and address.
    pub images: HashMap<(u32, u64), Bytes>,
    /// The vDSO of 64-bit processes.
    pub vdso: Option<Bytes>,
    pub recorded: Option<SystemTime>,
    files: HashMap<(&'a [u8], Vec<u8>), Arc<Module>>,
    generated: HashMap<u32, Arc<Module>>,
}

impl<'a> Modules<'a> {
    /// perf keeps no copy of the vDSO, but the kernel that it ran on may be the one we run on.
    pub fn note_release(&mut self, release: &[u8]) {
        let own = fs::read("/proc/sys/kernel/osrelease").unwrap_or_default();
        if self.vdso.is_none()
            && own.trim_ascii() == release
            && !self.build_ids.contains_key(VDSO.as_bytes())
        {
            self.vdso = own_vdso();
        }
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

    fn build_id<'r>(&self, path: &[u8], record: &read::Mapping<'r>) -> &'r [u8]
    where
        'a: 'r,
    {
        match record.build_id {
            [] => self.build_ids.get(path).copied().unwrap_or_default(),
            id => id,
        }
    }

    pub fn map_user(&mut self, code: &mut Code, pid: u32, record: &read::Mapping<'a>) -> Mapping {
        if is_anonymous(record.path) {
            return Mapping {
                module: self.generated(code, pid),
                bias: 0,
            };
        }
        let path = Path::new(OsStr::from_bytes(record.path));
        let usual = self.vdso.as_ref().filter(|_| record.start >> 32 != 0);
        let image = self
            .images
            .get(&(pid, record.start))
            .or(usual)
            .filter(|_| path == VDSO);
        let binary =
            image.and_then(|image| Binary::parse(image.clone(), path, code.search.clone()).ok());
        let build_id = match &binary {
            Some(binary) => binary.build_id(),
            None if path == VDSO && record.start >> 32 == 0 => self.build_id(b"[vdso32]", record),
            None => self.build_id(record.path, record),
        };
        let module = self
            .files
            .entry((record.path, build_id.to_vec()))
            .or_insert_with_key(|(_, build_id)| {
                let identity = Identity {
                    build_id: build_id.clone(),
                    recorded: self.recorded,
                    search: code.search.clone(),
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

    /// The module for all the anonymous code of a process.
    fn generated(&mut self, code: &Code, pid: u32) -> Arc<Module> {
        let module = self.generated.entry(pid).or_insert_with(|| {
            let text = self.jit_maps.remove(&pid).map(Bytes::new).or_else(|| {
                let path = code
                    .search
                    .rooted(&PathBuf::from(format!("/tmp/perf-{pid}.map")));
                Bytes::map(&path).ok()
            });
            let text = String::from_utf8_lossy(text.as_deref().unwrap_or_default());
            Arc::new(Module::memory("[anon]", 0, parse_jit_map(&text).collect()))
        });
        module.clone()
    }
}
