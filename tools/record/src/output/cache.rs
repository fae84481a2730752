// SPDX-License-Identifier: MIT OR Apache-2.0

//! perf's build-id cache, which keeps binaries for after they have been rebuilt or removed.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

/// Creates the file in one step, so that nobody meets half of it, and for its owner's eyes only.
pub fn replace_file(path: &Path, mut content: impl Read) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    io::copy(&mut content, draft.as_file_mut())?;
    Ok(draft.persist(path).map(drop)?)
}

#[derive(Clone)]
pub struct Cache(pub PathBuf);

impl Cache {
    /// `$PERF_BUILDID_DIR` or `~/.debug`.
    pub fn new() -> Option<Self> {
        hypertrace_trace::Search::default().cache.map(Self)
    }

    /// The link that leads to the folder of a build id.
    fn link(&self, build_id: &[u8]) -> PathBuf {
        let (first, rest) = build_id.split_at(build_id.len().min(1));
        self.0
            .join(".build-id")
            .join(hex::encode(first))
            .join(hex::encode(rest))
    }

    pub fn has(&self, build_id: &[u8], name: &str) -> bool {
        self.link(build_id).join(name).exists()
    }

    pub fn complaint(&self, error: &io::Error) -> String {
        format!("cannot keep the binaries in {}: {error}", self.0.display())
    }

    /// Creates a folder of the cache.
    pub fn folder(&self, relative: &Path) -> io::Result<PathBuf> {
        let folder = self.0.join(relative);
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(&folder)?;
        Ok(folder)
    }

    /// Unless the cache has the file `name` of this build id, has `create` make it.
    pub fn add(
        &self,
        path: &Path,
        build_id: &[u8],
        name: &str,
        create: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let link = self.link(build_id);
        if self.has(build_id, name) {
            return Ok(());
        }
        if link.is_dir() {
            return create(&link.join(name));
        }
        let plain = path
            .components()
            .filter(|part| matches!(part, std::path::Component::Normal(_)));
        let relative = plain.collect::<PathBuf>().join(hex::encode(build_id));
        create(&self.folder(&relative)?.join(name))?;
        fs::create_dir_all(link.parent().unwrap_or(&self.0))?;
        let _ = fs::remove_file(&link);
        symlink(Path::new("../..").join(relative), link)
    }

    pub fn add_copy(
        &self,
        path: &Path,
        build_id: &[u8],
        name: &str,
        mut file: &File,
    ) -> io::Result<()> {
        file.rewind()?;
        self.add(path, build_id, name, |copy| replace_file(copy, file))
    }

    pub fn add_binary(&self, path: &Path, build_id: &[u8], file: &File) -> io::Result<()> {
        // A link costs no space, but shares the fate of a file that is overwritten in place.
        // Package managers never do that.
        let is_installed = path.starts_with("/usr") && super::binaries::is_at(file, path);
        if is_installed
            && self
                .add(path, build_id, "elf", |link| fs::hard_link(path, link))
                .is_ok()
        {
            return Ok(());
        }
        self.add_copy(path, build_id, "elf", file)
    }
}
