// SPDX-License-Identifier: MIT OR Apache-2.0

//! The programs and libraries of a process.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{Map, mapped_file_names, maps, program};

/// A file that a process has mapped.
pub struct Object {
    pid: u32,
    /// The executable mappings, of which there is at least one.
    pub maps: Vec<Map>,
}

impl Object {
    pub fn path(&self) -> &Path {
        self.maps[0].plain_path()
    }

    pub fn is_loader(&self) -> bool {
        let name = self.path().file_name().unwrap_or_default().as_bytes();
        matches!(name, [b'l', b'd', b'-' | b'.', ..]) && name.windows(3).any(|part| part == b".so")
    }

    /// A name that opens the file. Its plain path is best, as debug files lie beside it.
    pub fn file(&self) -> Option<PathBuf> {
        let map = &self.maps[0];
        let is_same = |data: std::fs::Metadata| data.ino() == map.identity.1;
        match map.path.metadata().is_ok_and(is_same) {
            true => Some(map.path.clone()),
            false => mapped_file_names(self.pid, &map.range, &map.path).find(|it| it.is_file()),
        }
    }

    /// Where a part of the file is in memory.
    pub fn addresses(&self, file: &Range<u64>) -> Option<Range<u64>> {
        self.maps.iter().find_map(|map| {
            let start = map.address(file.start)?;
            let end = start.saturating_add(file.end - file.start);
            Some(start..end.min(map.range.end))
        })
    }
}

/// The files of a process at one moment.
pub struct Layout {
    pub pid: u32,
    /// The program, then the libraries as they were loaded, then the loader.
    pub objects: Vec<Object>,
}

impl Layout {
    pub fn read(pid: u32) -> Self {
        let maps = Vec::from_iter(maps(pid).into_iter().filter(Map::has_file).rev());
        let object = |maps: &[Map]| Object {
            pid,
            maps: maps.into(),
        };
        let mut objects =
            Vec::from_iter(maps.chunk_by(|a, b| a.identity == b.identity).map(object));
        let program = program(pid).unwrap_or_default();
        objects.sort_by_key(|object| (object.maps[0].path != program, object.is_loader()));
        Self { pid, objects }
    }

    /// Whether the loader has yet to map the program's libraries.
    pub fn is_loading(&self) -> bool {
        self.objects.len() == 2 && self.objects[1].is_loader()
    }

    pub fn is_in_program(&self, address: u64) -> bool {
        let mut maps = self
            .objects
            .iter()
            .take(1)
            .flat_map(|program| &program.maps);
        maps.any(|map| map.range.contains(&address))
    }
}
