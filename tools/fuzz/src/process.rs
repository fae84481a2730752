// SPDX-License-Identifier: MIT OR Apache-2.0

//! The target's code, and which of it is chosen.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hypertrace_proc::{self as proc, Map};
use hypertrace_trace::{functions_in_process, means_file};

use crate::{Error, Region};

/// The executable mappings of a process, in order of address.
pub struct Layout {
    pid: u32,
    maps: Vec<Map>,
    /// In order, and apart.
    chosen: Vec<Range<u64>>,
}

fn name(map: &Map) -> &Path {
    map.plain_path().file_name().unwrap_or_default().as_ref()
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
    /// Chooses the files or functions that `wanted` names, or else the executable.
    pub fn read(pid: u32, wanted: &[PathBuf]) -> Result<Self, Error> {
        let maps = proc::maps(pid);
        let program = proc::program(pid).filter(|_| !maps.is_empty());
        let cause = || {
            proc::Memory::open(pid)
                .err()
                .unwrap_or(std::io::ErrorKind::NotFound.into())
        };
        let program = program.ok_or_else(|| Error::Process {
            pid,
            cause: cause(),
        })?;
        let code_of = |is_it: &dyn Fn(&Map) -> bool| {
            Vec::from_iter(
                maps.iter()
                    .filter(|map| is_it(map))
                    .map(|map| map.range.clone()),
            )
        };
        let mut chosen = code_of(&|map| wanted.is_empty() && map.path == program);
        for wanted in wanted {
            let text = wanted.to_string_lossy();
            let is_named = |map: &Map| {
                *wanted == map.plain_path()
                    || wanted == name(map)
                    || !text.is_empty() && means_file(&text, map.plain_path())
            };
            let found = Some(code_of(&is_named)).filter(|code| !code.is_empty());
            let found = found.unwrap_or_else(|| functions_in_process(pid, &text).concat());
            if found.is_empty() {
                let loaded = maps
                    .iter()
                    .filter(|map| map.path != *"//anon")
                    .map(|map| name(map).into())
                    .collect();
                return Err(Error::NoModule {
                    wanted: wanted.clone(),
                    loaded,
                });
            }
            chosen.extend(found);
        }
        chosen.sort_by_key(|range| range.start);
        chosen.dedup_by(|next, last| {
            let overlaps = next.start < last.end;
            last.end = if overlaps {
                last.end.max(next.end)
            } else {
                last.end
            };
            overlaps
        });
        Ok(Self { pid, maps, chosen })
    }

    /// At most `limit` ranges that cover the chosen code, and as little else as can be.
    pub fn filter(&self, limit: usize) -> Vec<Range<u64>> {
        merge(
            self.chosen.iter().filter(|_| limit > 0).cloned().collect(),
            limit,
        )
    }

    /// Copies the code that `filter` lets through. An empty one lets everything through.
    pub fn regions(&self, filter: &[Range<u64>]) -> Result<Vec<Region>, Error> {
        let failed = |cause| Error::Process {
            pid: self.pid,
            cause,
        };
        let memory = proc::Memory::open(self.pid).map_err(failed)?;
        let mut regions = Vec::new();
        for map in &self.maps {
            let Range { start, end } = map.range;
            let inside = |ranges: &[Range<u64>]| {
                let parts = ranges
                    .iter()
                    .map(|range| range.start.max(start)..range.end.min(end));
                Vec::from_iter(parts.filter(|part| !part.is_empty()))
            };
            let chosen = inside(&self.chosen);
            for part in &chosen {
                let (bytes, offset) = (
                    memory.read(part).map_err(failed)?,
                    map.offset + (part.start - start),
                );
                regions.push(Region::chosen(
                    part.start,
                    bytes,
                    name(map).as_os_str().as_bytes(),
                    offset,
                ));
            }
            for traced in if filter.is_empty() {
                vec![map.range.clone()]
            } else {
                inside(filter)
            } {
                let mut from = traced.start;
                let within = chosen
                    .iter()
                    .filter(|part| traced.contains(&part.start))
                    .cloned();
                for next in within.chain(std::iter::once(traced.end..traced.end)) {
                    let other = Some(from..next.start).filter(|other| !other.is_empty());
                    let bytes = other.and_then(|other| memory.read(&other).ok());
                    regions.extend(bytes.map(|bytes| Region::other(from, bytes)));
                    from = next.end;
                }
            }
        }
        Ok(regions)
    }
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
    fn names_mean_what_they_do_to_the_command() {
        let chosen =
            |name: &str| Layout::read(std::process::id(), &[name.into()]).map(|it| it.chosen);
        let getppid = libc::getppid as *const () as u64;
        assert!(chosen("libc").unwrap()[0].contains(&getppid) && chosen("ld").is_ok());
        assert_eq!(chosen("getppid").unwrap()[0].start, getppid);
        assert_eq!(chosen("getppid@libc").unwrap()[0].start, getppid);
        for name in ["", "lib", "/nowhere/libc.so.6", "getppid@ld"] {
            assert!(
                matches!(chosen(name), Err(Error::NoModule { .. })),
                "{name}"
            );
        }
    }
}
