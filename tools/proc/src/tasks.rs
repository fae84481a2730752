// SPDX-License-Identifier: MIT OR Apache-2.0

//! Processes and their threads.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn processes() -> Vec<u32> {
    numbered_entries("/proc")
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// Whether a process has `file` open for reading.
pub fn reads(pid: u32, file: &fs::Metadata) -> bool {
    // The mode of the link is that in which the file was opened.
    let is_read = |link: &fs::DirEntry| link.metadata().is_ok_and(|link| link.mode() & 0o400 != 0);
    let mut opened = descriptors(pid)
        .filter(is_read)
        .filter_map(|link| fs::metadata(link.path()).ok());
    opened.any(|open| (open.dev(), open.ino()) == (file.dev(), file.ino()))
}

/// A thread of the process that has not exited. A leader that has shows no memory and no files.
pub fn living_thread(pid: u32) -> Option<u32> {
    let is_alive = |&tid: &u32| Thread::read(pid, tid).is_some_and(|thread| thread.is_alive());
    Some(pid)
        .filter(is_alive)
        .or_else(|| threads(pid).into_iter().find(is_alive))
}

/// Whether the exit of thread `tid` leaves nothing of its process.
pub fn ends_with(pid: u32, tid: u32) -> bool {
    let lives = |other| Thread::read(pid, other).is_some_and(|thread| thread.is_alive());
    // Listing the threads at each exit would take quadratic time.
    (tid == pid || !lives(pid)) && !threads(pid).into_iter().any(|it| it != tid && lives(it))
}

/// The folder in which to find the memory and the files of a process.
pub fn folder_of(pid: u32) -> PathBuf {
    format!("/proc/{}", living_thread(pid).unwrap_or(pid)).into()
}

/// The path of a process's program.
pub fn program(pid: u32) -> Option<PathBuf> {
    fs::read_link(folder_of(pid).join("exe")).ok()
}

/// The links to the files that a process has open.
pub fn descriptors(pid: u32) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder_of(pid).join("fd"))
        .into_iter()
        .flatten()
        .flatten()
}

pub fn exists(pid: u32) -> bool {
    Path::new(&format!("/proc/{pid}")).exists()
}

/// Whether a process has a virtual CPU of KVM's open.
pub fn has_vcpu(pid: u32) -> bool {
    let mut names = descriptors(pid).flat_map(|file| fs::read_link(file.path()));
    names.any(|name| {
        name.as_os_str()
            .as_bytes()
            .starts_with(b"anon_inode:kvm-vcpu:")
    })
}

/// The last number of a line of `/proc/TID/status`.
fn status(tid: u32, key: &str) -> Option<u32> {
    let text = fs::read(format!("/proc/{tid}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    value.split_whitespace().last()?.parse().ok()
}

/// The process that a thread belongs to.
pub fn process_of(tid: u32) -> Option<u32> {
    status(tid, "Tgid:")
}

/// The id by which a process knows itself, which differs in a container.
pub fn own_pid(pid: u32) -> u32 {
    status(pid, "NSpid:").unwrap_or(pid)
}

/// A thread, from its `stat` file.
#[derive(Debug, PartialEq, Eq)]
pub struct Thread {
    pub name: Vec<u8>,
    pub state: char,
    /// The CPU that it last ran on.
    pub cpu: u32,
}

impl Thread {
    pub fn read(pid: u32, tid: u32) -> Option<Self> {
        Self::parse(&fs::read(format!("/proc/{pid}/task/{tid}/stat")).ok()?)
    }

    fn parse(stat: &[u8]) -> Option<Self> {
        let open = stat.iter().position(|&byte| byte == b'(')?;
        let close = stat.iter().rposition(|&byte| byte == b')')?;
        let mut fields = str::from_utf8(&stat[close + 1..]).ok()?.split_whitespace();
        Some(Self {
            name: stat.get(open + 1..close)?.to_vec(),
            state: fields.next()?.chars().next()?,
            cpu: fields.nth(35)?.parse().ok()?,
        })
    }

    pub fn is_alive(&self) -> bool {
        !matches!(self.state, 'Z' | 'X')
    }
}

/// The other processes whose name or program is `name`, in either case.
pub fn processes_called(name: &str) -> Vec<u32> {
    let is_name = |text: &[u8]| text.eq_ignore_ascii_case(name.as_bytes());
    let matches = |&pid: &u32| {
        let Some(thread) = living_thread(pid).and_then(|_| Thread::read(pid, pid)) else {
            return false;
        };
        let program = program(pid).unwrap_or_default();
        let file_name = program.file_name().unwrap_or_default();
        pid != std::process::id() && (is_name(&thread.name) || is_name(file_name.as_bytes()))
    };
    processes().into_iter().filter(matches).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_fake_the_fields_after_it() {
        let numbers: Vec<_> = (4..=52).map(|field| field.to_string()).collect();
        let thread = Thread::parse(format!("7 (a) Z (b) R {}", numbers.join(" ")).as_bytes());
        assert_eq!(
            thread,
            Some(Thread {
                name: b"a) Z (b".into(),
                state: 'R',
                cpu: 39
            })
        );
    }
}
