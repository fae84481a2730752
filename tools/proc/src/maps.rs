// SPDX-License-Identifier: MIT OR Apache-2.0

//! The mappings of a process.

use std::ffi::OsStr;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::{descriptors, folder_of};

/// A line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Map {
    pub range: Range<u64>,
    pub offset: u64,
    /// The device and the inode, which is 0 without a file.
    pub identity: (String, u64),
    /// As perf's records have it: a path, `//anon` or a name in brackets.
    pub path: PathBuf,
    pub is_executable: bool,
    pub is_writable: bool,
    pub is_shared: bool,
}

impl Map {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), access, offset) = (field()?.split_once('-')?, field()?, field()?);
        let identity = (field()?.to_owned(), field()?.parse().ok()?);
        let path = match fields.next().unwrap_or_default().trim_ascii_start() {
            b"" => b"//anon",
            // The kernel emulates what is called there.
            b"[vsyscall]" => return None,
            path => path,
        };
        Some(Self {
            range: hex(start)?..hex(end)?,
            offset: hex(offset)?,
            identity,
            path: OsStr::from_bytes(path).into(),
            is_executable: access.contains('x'),
            is_writable: access.contains('w'),
            is_shared: access.contains('s'),
        })
    }

    pub fn has_file(&self) -> bool {
        self.identity.1 != 0
    }

    /// The path that the file has, or had before it was deleted.
    pub fn plain_path(&self) -> &Path {
        let path = self.path.as_os_str().as_bytes();
        OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).as_ref()
    }

    /// Where `file_offset` is in memory, if this maps it.
    pub fn address(&self, file_offset: u64) -> Option<u64> {
        let within = file_offset.checked_sub(self.offset)?;
        let address = self.range.start.checked_add(within)?;
        (address < self.range.end).then_some(address)
    }
}

/// The mappings of a process, in the order of their addresses.
pub fn all_maps(pid: u32) -> Vec<Map> {
    let text = fs::read(folder_of(pid).join("maps")).unwrap_or_default();
    let lines = text.split(|&byte| byte == b'\n');
    lines.filter_map(Map::parse).collect()
}

/// Those that are executable.
pub fn maps(pid: u32) -> Vec<Map> {
    let mut maps = all_maps(pid);
    maps.retain(|map| map.is_executable);
    maps
}

/// A link to the executable of a process, whatever has become of its path.
pub fn program_link(pid: u32) -> PathBuf {
    folder_of(pid).join("exe")
}

/// What a process knows as `/`, which differs in a container.
pub fn root_of(pid: u32) -> PathBuf {
    folder_of(pid).join("root")
}

/// Names for the file at `path` that a process has mapped at `range`, the most reliable first: links
/// that outlast its deletion, its path in the process's container, and its path here.
pub fn mapped_file_names(
    pid: u32,
    range: &Range<u64>,
    path: &Path,
) -> impl Iterator<Item = PathBuf> + use<> {
    let folder = folder_of(pid);
    let wanted = path.as_os_str().as_bytes().to_vec();
    let leads_there = move |link: &PathBuf| {
        fs::read_link(link).is_ok_and(|target| {
            let rest = target.as_os_str().as_bytes().strip_prefix(&*wanted);
            matches!(rest, Some(b"" | b" (deleted)"))
        })
    };
    // Only the first takes CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE.
    let mapped = folder.join(format!("map_files/{:x}-{:x}", range.start, range.end));
    let links = [mapped, folder.join("exe")].into_iter();
    let open = std::iter::once(pid).flat_map(descriptors);
    let relative = path.strip_prefix("/").unwrap_or(path);
    (links.filter(leads_there.clone()))
        .chain([folder.join("root").join(relative), path.to_owned()])
        .chain(open.map(|link| link.path()).filter(leads_there))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_keep_their_spaces_and_their_encoding() {
        let map = Map::parse(b"1000-3000 r-xp 00002000 08:01 77     /a b/\xe9 (deleted)").unwrap();
        assert_eq!(map.plain_path().as_os_str().as_bytes(), b"/a b/\xe9");
        assert_eq!(
            [0x1fff, 0x2001, 0x4000].map(|at| map.address(at)),
            [None, Some(0x1001), None]
        );
        let anonymous = Map::parse(b"1000-3000 rw-p 00000000 00:00 0 ").unwrap();
        assert!(!anonymous.has_file() && anonymous.path == Path::new("//anon"));
        assert!(anonymous.is_writable && !anonymous.is_executable);
    }
}
