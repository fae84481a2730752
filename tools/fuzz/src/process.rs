// SPDX-License-Identifier: MIT OR Apache-2.0

//! The target's code, as `/proc` shows it, and the CPUs that its threads may use.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::{Error, Region};

/// The most CPUs that Linux can be built for.
const MAX_CPUS: usize = 8192;
type CpuSet = [u64; MAX_CPUS / 64];

struct Mapping {
    addresses: Range<u64>,
    offset: u64,
    path: PathBuf,
    is_chosen: bool,
}

/// The executable mappings of a process, in order of address.
pub struct Layout {
    pid: u32,
    mappings: Vec<Mapping>,
}

fn parse_executable(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let ((start, end), rights, offset) = (text()?.split_once('-')?, text()?, text()?);
    let path = fields.nth(2).unwrap_or_default().trim_ascii_start();
    // The kernel emulates what is called in the vsyscall page.
    (rights.contains('x') && path != b"[vsyscall]").then_some(Mapping {
        addresses: hex(start)?..hex(end)?,
        offset: hex(offset)?,
        path: undeleted(path),
        is_chosen: false,
    })
}

fn undeleted(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}

impl Mapping {
    fn name(&self) -> &[u8] {
        self.path.file_name().unwrap_or_default().as_bytes()
    }

    /// Whether `wanted` is the file's path, its name, or its name without versions.
    fn answers_to(&self, wanted: &Path) -> bool {
        let rest = self.name().strip_prefix(wanted.as_os_str().as_bytes());
        let is_version = |rest: &[u8]| {
            matches!(rest, [] | [b'.' | b'-', b'0'..=b'9', ..]) || rest.starts_with(b".so")
        };
        !self.name().is_empty()
            && (rest.is_some_and(is_version)
                || self.path == wanted
                || wanted.canonicalize().is_ok_and(|path| path == self.path))
    }
}

/// Joins the closest of the sorted `ranges` until at most `limit`, but at least one, remain.
fn merge(mut ranges: Vec<Range<u64>>, limit: usize) -> Vec<Range<u64>> {
    while ranges.len() > limit
        && let Some(next) = (1..ranges.len()).min_by_key(|&i| ranges[i].start - ranges[i - 1].end)
    {
        ranges[next - 1].end = ranges.remove(next).end;
    }
    ranges
}

impl Layout {
    pub fn read(pid: u32, modules: &[PathBuf]) -> Result<Self, Error> {
        let failed = |cause| Error::Process { pid, cause };
        let maps = fs::read(format!("/proc/{pid}/maps")).map_err(failed)?;
        let lines = maps.split(|&byte| byte == b'\n');
        let mut mappings: Vec<_> = lines.filter_map(parse_executable).collect();
        let mut modules = modules.to_vec();
        if modules.is_empty() {
            let executable = fs::read_link(format!("/proc/{pid}/exe")).map_err(failed)?;
            modules.push(undeleted(executable.as_os_str().as_bytes()));
        }
        for wanted in modules {
            let named = mappings.iter_mut().filter(|m| m.answers_to(&wanted));
            if named.map(|mapping| mapping.is_chosen = true).count() == 0 {
                let names = mappings.iter().map(Mapping::name).filter(|n| !n.is_empty());
                let loaded = names.map(|name| OsStr::from_bytes(name).into()).collect();
                return Err(Error::NoModule { wanted, loaded });
            }
        }
        Ok(Self { pid, mappings })
    }

    /// At most `limit` ranges that cover the chosen modules, and as little else as can be.
    pub fn filter(&self, limit: usize) -> Vec<Range<u64>> {
        let chosen = self.mappings.iter().filter(|m| m.is_chosen && limit > 0);
        merge(chosen.map(|m| m.addresses.clone()).collect(), limit)
    }

    /// Copies the code that `filter` lets through. An empty one lets everything through.
    pub fn regions(&self, filter: &[Range<u64>]) -> Result<Vec<Region>, Error> {
        let pid = self.pid;
        let failed = |cause| Error::Process { pid, cause };
        let memory = File::open(format!("/proc/{pid}/mem")).map_err(failed)?;
        let mut regions = Vec::new();
        for mapping in &self.mappings {
            let Range { start, end } = mapping.addresses;
            if !filter.is_empty() && !filter.iter().any(|range| range.contains(&start)) {
                continue;
            }
            let mut bytes = vec![0; (end - start) as usize];
            let read = memory.read_exact_at(&mut bytes, start);
            if mapping.is_chosen {
                read.map_err(failed)?;
                regions.push(Region::chosen(start, bytes, mapping.name(), mapping.offset));
            } else if read.is_ok() {
                regions.push(Region::other(start, bytes));
            }
        }
        Ok(regions)
    }
}

/// The CPUs that this thread may run on.
pub fn allowed_cpus() -> io::Result<Vec<u32>> {
    let mut set: CpuSet = [0; MAX_CPUS / 64];
    // SAFETY: The kernel writes at most as many bytes as `set` has.
    if unsafe { libc::sched_getaffinity(0, size_of_val(&set), set.as_mut_ptr().cast()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let is_set = |cpu: &u32| set[*cpu as usize / 64] >> (cpu % 64) & 1 != 0;
    Ok((0..MAX_CPUS as u32).filter(is_set).collect())
}

/// Pins a thread, or the calling one if `thread` is 0.
pub fn pin_thread(thread: i32, cpu: u32) -> io::Result<()> {
    let set: CpuSet = std::array::from_fn(|i| u64::from(i == cpu as usize / 64) << (cpu % 64));
    // SAFETY: The kernel reads at most as many bytes as `set` has.
    match unsafe { libc::sched_setaffinity(thread, size_of_val(&set), set.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Pins every thread of a process. Its later threads and children inherit that.
pub fn pin_process(pid: u32, cpu: u32) -> io::Result<()> {
    for entry in fs::read_dir(format!("/proc/{pid}/task"))? {
        let thread = entry?.file_name().to_string_lossy().parse();
        match pin_thread(thread.map_err(io::Error::other)?, cpu) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            result => result?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_ranges_merge_first() {
        let ranges = vec![0..10, 100..110, 120..130, 1000..1010];
        assert_eq!(merge(ranges.clone(), 4), ranges);
        assert_eq!(merge(ranges.clone(), 3), [0..10, 100..130, 1000..1010]);
        assert_eq!(merge(ranges, 2), [0..130, 1000..1010]);
    }

    #[test]
    fn a_module_answers_to_its_names_alone() {
        let line = b"7f00-7f80 r-xp 00003000 fe:01 12    /my libs/libz.so.1.3 (deleted)";
        let mapping = parse_executable(line).unwrap();
        assert_eq!(
            (&mapping.addresses, mapping.offset),
            (&(0x7f00..0x7f80), 0x3000)
        );
        for name in ["libz", "libz.so", "libz.so.1", "/my libs/libz.so.1.3"] {
            assert!(mapping.answers_to(name.as_ref()), "{name}");
        }
        for name in ["", "lib", "libz.s", "libzstd", "/lib/libz.so.1.3"] {
            assert!(!mapping.answers_to(name.as_ref()), "{name}");
        }
        assert!(parse_executable(b"7f00-7f80 rw-p 00000000 00:00 0 ").is_none());
    }
}
