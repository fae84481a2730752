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

/// `folder/.build-id/ab/cdef`, followed by `suffix`.
fn by_build_id(folder: &Path, build_id: &[u8], suffix: &str) -> Option<PathBuf> {
    let (first, rest) = build_id.split_at_checked(1)?;
    Some(folder.join(format!(
        ".build-id/{}/{}{suffix}",
        hex::encode(first),
        hex::encode(rest)
    )))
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

    fn debug_folders(&self) -> Vec<PathBuf> {
        let both = |folder: &PathBuf| [self.rooted(folder), folder.clone()];
        self.debug.iter().flat_map(both).collect()
    }

    /// Where the file of a `.gnu_debugaltlink` may be, which the file at `path` has as `link`.
    pub(super) fn supplements(&self, path: &Path, build_id: &[u8], link: &Path) -> Vec<PathBuf> {
        let mut places = self.debug_files(path, build_id, None);
        places.extend([self.rooted(link), path.with_file_name("").join(link)]);
        // A package that was unpacked elsewhere.
        let relative = link.strip_prefix("/usr/lib/debug").unwrap_or(link);
        places.extend(self.debug.iter().map(|folder| beneath(folder, relative)));
        places
    }

    /// Where the `vmlinux` of `[kernel]`, or the `.ko` file of a `[module]`, may be.
    pub fn kernel_files(&self, module: &str, build_id: &[u8]) -> Vec<PathBuf> {
        let names = match module.trim_matches(['[', ']']) {
            "kernel" => vec!["vmlinux".to_owned()],
            name => vec![
                format!("{name}.ko"),
                format!("{}.ko", name.replace('_', "-")),
            ],
        };
        let mut places = self.debug_files("/".as_ref(), build_id, None);
        for folder in self.debug_folders().into_iter().chain([PathBuf::new()]) {
            places.extend(names.iter().map(|name| folder.join(name)));
        }
        places
    }

    /// Where the debug file of the binary at `path` may be. `link` is its `.gnu_debuglink`.
    pub(super) fn debug_files(
        &self,
        path: &Path,
        build_id: &[u8],
        link: Option<&Path>,
    ) -> Vec<PathBuf> {
        let folders = self.debug_folders();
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
