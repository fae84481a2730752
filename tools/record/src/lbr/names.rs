// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the addresses of snapshots, given the side band that came before them.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use hypertrace_perfdata::read::Record;
use hypertrace_trace::Symbolizer;

use super::snapshot::{Raw, Site, Snapshot};
use crate::output::cache::Cache;
use crate::system::{elf, proc};

#[derive(Clone)]
struct Code {
    range: Range<u64>,
    offset: u64,
    path: PathBuf,
    build_id: Vec<u8>,
}

impl Code {
    /// The file as it was recorded, or else a name that says that it has changed and opens nothing.
    fn file(&self) -> PathBuf {
        let is_same = |path: &PathBuf| {
            let id = proc::open_regular(path).and_then(|file| elf::build_id(&file));
            // perf cuts long ids to 20 bytes, and used to pad short ones.
            id.is_some_and(|id| id.starts_with(&self.build_id) || self.build_id.starts_with(&id))
        };
        let cached = Cache::new().map(|cache| cache.link(&self.build_id).join("elf"));
        match [self.path.clone()].into_iter().chain(cached).find(is_same) {
            Some(file) => file,
            None if self.build_id.is_empty() || !self.path.exists() => self.path.clone(),
            None => format!("{}, since changed", self.path.display()).into(),
        }
    }
}

#[derive(Default)]
struct Space {
    code: Vec<Code>,
    /// Knows the first so many of `code`.
    symbolizer: Option<(Symbolizer, usize)>,
}

#[derive(Default)]
pub struct Names {
    spaces: HashMap<u32, Space>,
    pub kernel: Symbolizer,
    pub vdso: Option<Vec<u8>>,
    /// For files whose mappings lack them.
    build_ids: HashMap<Vec<u8>, Vec<u8>>,
}

impl Names {
    pub fn observe(&mut self, record: &Record) {
        match *record {
            Record::Mapping(ref mapping) => {
                let listed = self
                    .build_ids
                    .get(mapping.path)
                    .filter(|_| mapping.build_id.is_empty());
                let code = Code {
                    range: mapping.start..mapping.start.saturating_add(mapping.size),
                    offset: mapping.offset,
                    path: OsStr::from_bytes(mapping.path).into(),
                    build_id: listed.map_or(mapping.build_id, Vec::as_slice).into(),
                };
                if let Some(pid) = mapping.pid.filter(|_| !code.range.is_empty()) {
                    self.spaces.entry(pid).or_default().code.push(code);
                }
            }
            Record::Fork {
                pid, parent_pid, ..
            } if pid != parent_pid => {
                let code = self
                    .spaces
                    .get(&parent_pid)
                    .map(|parent| parent.code.clone())
                    .unwrap_or_default();
                self.spaces.insert(
                    pid,
                    Space {
                        code,
                        symbolizer: None,
                    },
                );
            }
            Record::Name {
                pid, exec: true, ..
            } => self.forget(pid),
            Record::BuildId { path, id } => _ = self.build_ids.insert(path.into(), id.into()),
            _ => {}
        }
    }

    pub fn forget(&mut self, pid: u32) {
        self.spaces.remove(&pid);
    }

    pub fn name(&mut self, raw: Raw) -> Snapshot {
        let space = self.spaces.entry(raw.occasion.stamp.pid).or_default();
        let (user, known) = space.symbolizer.get_or_insert_default();
        for code in &space.code[*known..] {
            match &self.vdso {
                Some(image) if code.path.as_os_str() == "[vdso]" && code.range.start >> 32 != 0 => {
                    user.map_image(code.range.start, image.clone(), "[vdso]");
                }
                _ => user.map(code.range.clone(), code.offset, code.file()),
            }
        }
        *known = space.code.len();
        raw.named(|address| {
            let symbolizer = if address >> 63 == 0 {
                &mut *user
            } else {
                &mut self.kernel
            };
            let location = symbolizer.locate(address);
            let function = location
                .function
                .filter(|function| function.symbol().is_some());
            Site {
                address,
                function: function.map(|function| function.name().to_owned()),
                location: (location.module.name() != "[unknown]").then(|| location.to_string()),
                source: symbolizer.source(address),
            }
        })
    }
}
