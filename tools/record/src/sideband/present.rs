// SPDX-License-Identifier: MIT OR Apache-2.0

//! The side band for the tasks and the code that are there before a recording begins.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;

use hypertrace_device::Follow;
use hypertrace_perfdata::read::Access;
use hypertrace_perfdata::write::{Records, Stamp};
use hypertrace_trace::{Binary, Search};

use crate::system::proc::Map;
use crate::system::{elf, proc};
use crate::target::Tasks;

fn open(pid: u32, map: &Map) -> Option<File> {
    let mut names = proc::mapped_file_names(pid, &map.range, &map.path);
    map.has_file()
        .then(|| names.find_map(|name| proc::open_regular(&name)))?
}

/// The mapping that anonymous code has replaced, if it lies where a program's text would. The reader
/// believes that only of the pages that are the same.
fn replaced_text(pid: u32, anonymous: &Map, before: &[Map]) -> Option<(Map, File)> {
    let first = before
        .iter()
        .rfind(|map| map.has_file() && map.offset == 0)?;
    let file = open(pid, first)?;
    let binary = Binary::read(&file, &first.path, Search::default()).ok()?;
    let start = anonymous.range.start - first.range.start;
    // The text need not begin with its page.
    let offset = binary.code().into_iter().find_map(|text| {
        let into = [0, text.start % proc::PAGE_SIZE].into_iter();
        into.filter_map(|into| binary.file_offset(start + into)?.checked_sub(into))
            .find(|offset| (text.start & !(proc::PAGE_SIZE - 1)..text.end).contains(offset))
    })?;
    let map = Map {
        range: anonymous.range.clone(),
        offset,
        is_writable: false,
        ..first.clone()
    };
    Some((map, file))
}

fn describe_code(pid: u32, build_ids: &mut HashMap<(String, u64), Vec<u8>>, records: &mut Records) {
    let maps = proc::all_maps(pid);
    let mut describe = |map: &Map, open: &mut dyn FnMut() -> Option<File>, time| {
        let read = || {
            open()
                .and_then(|file| elf::build_id(&file))
                .unwrap_or_default()
        };
        let id = build_ids.entry(map.identity.clone()).or_insert_with(read);
        let stamp = Stamp {
            pid,
            tid: pid,
            cpu: 0,
            time,
        };
        let access = Access {
            is_writable: map.is_writable,
            is_shared: map.is_shared,
        };
        let path = map.path.as_os_str().as_bytes();
        records.mapping_with(stamp, map.range.clone(), map.offset, path, id, access);
    };
    for (index, map) in maps.iter().enumerate().filter(|(_, map)| map.is_executable) {
        let is_anonymous = !map.has_file() || map.path.starts_with("/anon_hugepage (deleted)");
        let replaced = (is_anonymous && map.path != *"[vdso]")
            .then(|| replaced_text(pid, map, &maps[..index]));
        let mut time = 0;
        if let Some((text, file)) = replaced.flatten() {
            describe(&text, &mut || file.try_clone().ok(), 0);
            time = 1;
        }
        describe(map, &mut || open(pid, map), time);
    }
}

/// The records that the kernel would have made for what exists already. Call this once the side
/// band is open, and before tracing starts on `traced`.
pub fn present_state(tasks: Tasks, traced: &[u32]) -> Records {
    let mut records = Records::default();
    if tasks.launched {
        return records;
    }
    let mut build_ids = HashMap::new();
    let mut runnable: BTreeMap<u32, Vec<Stamp>> = BTreeMap::new();
    for pid in tasks.pid().map_or_else(proc::processes, |pid| vec![pid]) {
        for tid in proc::threads(pid) {
            let Some(thread) = proc::Thread::read(pid, tid) else {
                continue;
            };
            let stamp = Stamp {
                pid,
                tid,
                cpu: thread.cpu,
                time: 0,
            };
            records.thread(stamp, &thread.name);
            let is_followed = !matches!(tasks.follow, Follow::Thread(only) if only != tid);
            if thread.state == 'R' && is_followed {
                runnable.entry(thread.cpu).or_default().push(stamp);
            }
        }
        describe_code(pid, &mut build_ids, &mut records);
    }

    let mut contended = Vec::new();
    for &cpu in traced {
        let idle = [Stamp {
            cpu,
            ..Stamp::default()
        }];
        let idle = &idle[..usize::from(tasks.pid().is_none())];
        match runnable.get(&cpu).map_or(idle, Vec::as_slice) {
            [] => {}
            [only] => records.running(*only),
            // /proc does not tell which of them has the CPU, but the next switch does.
            _ => contended.push(cpu),
        }
    }
    let _ = proc::cpus::visit(&contended);
    records
}
