// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where binaries and their debug files are looked for.

use std::env;
use std::path::{Path, PathBuf};

/// Places to look for the files that a recording names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Search {
    /// A folder that stands for the recording machine's `/`.
    pub root: Option<PathBuf>,
    /// perf's build-id cache: `$PERF_BUILDID_DIR` or `~/.debug` by default.
    pub cache: Option<PathBuf>,
    /// Folders of separate debug files: `/usr/lib/debug` by default.
    pub debug: Vec<PathBuf>,
}

impl Default for Search {
    fn default() -> Self {
        let cache = env::var_os("PERF_BUILDID_DIR").map(PathBuf::from);
        Self {
            root: None,
            cache: cache.or_else(|| Some(env::home_dir()?.join(".debug"))),
            debug: vec!["/usr/lib/debug".into()],
        }
    }
}

pub(crate) fn hex(build_id: &[u8]) -> String {
    build_id.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `folder/.build-id/ab/cdef`, followed by `suffix`.
fn by_build_id(folder: &Path, build_id: &[u8], suffix: &str) -> Option<PathBuf> {
    let (first, rest) = build_id.split_at_checked(1)?;
    Some(folder.join(format!(".build-id/{}/{}{suffix}", hex(first), hex(rest))))
}

fn beneath(folder: &Path, path: &Path) -> PathBuf {
    folder.join(path.strip_prefix("/").unwrap_or(path))
}

impl Search {
    /// A file of the build-id cache: `elf`, `debug`, `vdso` or `kallsyms`.
    pub(crate) fn cached(&self, build_id: &[u8], name: &str) -> Option<PathBuf> {
        Some(by_build_id(self.cache.as_ref()?, build_id, "")?.join(name))
    }

    /// Where the recording machine's `path` is.
    pub(crate) fn rooted(&self, path: &Path) -> PathBuf {
        self.root
            .as_ref()
            .map_or(path.to_owned(), |root| beneath(root, path))
    }

    pub(super) fn binaries(&self, path: &Path, build_id: &[u8]) -> Vec<PathBuf> {
        let mut places = if path.starts_with(super::VDSO) {
            Vec::new()
        } else {
            vec![self.rooted(path)]
        };
        places.extend(
            ["elf", "vdso"]
                .iter()
                .filter_map(|name| self.cached(build_id, name)),
        );
        places
    }

    /// Where the debug file of the binary at `path` may be. `link` is its `.gnu_debuglink`.
    pub(super) fn debug_files(
        &self,
        path: &Path,
        build_id: &[u8],
        link: Option<&Path>,
    ) -> Vec<PathBuf> {
        let folders: Vec<_> = self
            .debug
            .iter()
            .flat_map(|folder| [self.rooted(folder), folder.clone()])
            .collect();
        let mut places: Vec<_> = folders
            .iter()
            .filter_map(|folder| by_build_id(folder, build_id, ".debug"))
            .chain(self.cached(build_id, "debug"))
            .collect();
        if let (Some(link), Some(parent)) = (link, path.parent()) {
            let home = self.rooted(parent);
            places.extend([home.join(link), home.join(".debug").join(link)]);
            for folder in folders {
                places.extend([beneath(&folder, parent).join(link), folder.join(link)]);
            }
        }
        places
    }
}
