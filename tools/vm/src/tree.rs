// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a source tree. The build script uses this too.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Folders that building the module, the model and the kselftests does without.
const LEFT_OUT: &[&str] = &["Documentation", "build", "corpus", "target"];

/// The files under `top`, as sorted paths relative to it.
pub fn files(top: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut files, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(top.join(&folder))? {
            let name = entry?.file_name();
            if name.as_encoded_bytes().starts_with(b".") || LEFT_OUT.iter().any(|&n| name == n) {
                continue;
            }
            let path = folder.join(name);
            match top.join(&path).is_dir() {
                true => folders.push(path),
                false => files.push(path),
            }
        }
    }
    files.sort();
    Ok(files)
}
