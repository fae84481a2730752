// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where a recording goes, without harm to what is there until the recording is under way.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Seek};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::system::proc;

/// A trace gives away what the target did, and where the kernel is.
const PRIVATE: u32 = 0o600;

pub fn is_standard_output(path: &Path) -> bool {
    path == Path::new("-")
}

/// Whether `path` is a pipe that process `pid` reads.
pub fn is_read_by(path: &Path, pid: u32) -> bool {
    let path = if is_standard_output(path) {
        "/proc/self/fd/1".as_ref()
    } else {
        path
    };
    fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo() && proc::reads(pid, &file))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// A new file that has no name, and so vanishes however the recorder ends, until it is committed.
pub struct Destination {
    pub path: PathBuf,
    unnamed: Option<File>,
}

impl Destination {
    /// `-` is standard output. Pipes and devices are written to as they are.
    pub fn create(path: &Path) -> Result<(Self, File)> {
        let mut destination = Self {
            path: path.to_owned(),
            unnamed: None,
        };
        if is_standard_output(path) {
            ensure!(
                !io::stdout().is_terminal(),
                "standard output is a terminal, which is no place for a trace"
            );
            return Ok((
                destination,
                io::stdout().as_fd().try_clone_to_owned()?.into(),
            ));
        }
        let context = || format!("cannot write {}", path.display());
        if path.exists() && !path.is_file() {
            return Ok((
                destination,
                File::options()
                    .write(true)
                    .open(path)
                    .with_context(context)?,
            ));
        }
        let folder = Path::new(".").join(path.with_file_name(""));
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = rustix::fs::open(&folder, flags, Mode::from_raw_mode(PRIVATE)).map(File::from);
        let file = file.or_else(|_| tempfile::tempfile_in(&folder));
        // The error of `tempfile` has the draft's name in it.
        let file = file
            .map_err(|error| io::Error::from(error.kind()))
            .with_context(context)?;
        destination.unnamed = Some(file.try_clone()?);
        Ok((destination, file))
    }

    /// Gives `file`, which `create` made, its name. A file that had that becomes `NAME.old`.
    pub fn commit(&mut self, file: &mut File) -> Result<()> {
        if let Some(unnamed) = self.unnamed.take() {
            let named = self.name(unnamed);
            *file = named.with_context(|| format!("cannot replace {}", self.path.display()))?;
            let invoker = |name| std::env::var(name).ok()?.parse().ok();
            let _ = fchown(file, invoker("SUDO_UID"), invoker("SUDO_GID"));
        }
        Ok(())
    }

    fn name(&self, mut unnamed: File) -> io::Result<File> {
        match fs::symlink_metadata(&self.path) {
            Ok(old) if old.len() > 0 => fs::rename(&self.path, with_suffix(&self.path, ".old"))?,
            Ok(_) => fs::remove_file(&self.path)?,
            Err(_) => {}
        }
        let link = format!("/proc/self/fd/{}", unnamed.as_raw_fd());
        if rustix::fs::linkat(CWD, link, CWD, &self.path, AtFlags::SYMLINK_FOLLOW).is_ok() {
            return Ok(unnamed);
        }
        // The file system has no O_TMPFILE.
        let mut named = File::options()
            .write(true)
            .create_new(true)
            .mode(PRIVATE)
            .open(&self.path)?;
        unnamed.rewind()?;
        io::copy(&mut unnamed, &mut named)?;
        Ok(named)
    }
}
