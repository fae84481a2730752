// SPDX-License-Identifier: MIT OR Apache-2.0

//! The symbols that a JIT compiler writes to `/tmp/perf-PID.map`.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::PathBuf;

use hypertrace_perfdata::extra::{Extra, Window};
use hypertrace_perfdata::write::Records;

use crate::system::proc;

#[derive(Default)]
pub struct PerfMap {
    /// Stays open, so that it can be read after the process or its container has gone.
    file: Option<File>,
    last_read: u64,
}

fn open(pid: u32) -> Option<File> {
    let inside = proc::root_of(pid).join(format!("tmp/perf-{}.map", proc::own_pid(pid)));
    // The target chooses what is there, and must not get a link followed with our rights.
    let is_plain = |name: &PathBuf| fs::symlink_metadata(name).is_ok_and(|data| data.is_file());
    let mut names = [inside, format!("/tmp/perf-{pid}.map").into()]
        .into_iter()
        .filter(is_plain);
    names.find_map(|name| proc::open_regular(&name))
}

impl PerfMap {
    /// Copies the whole lines that the file has gained.
    pub fn copy(&mut self, pid: u32, time: u64, records: &mut Records) {
        let since = Window {
            earliest: std::mem::replace(&mut self.last_read, time),
            latest: time,
        };
        self.file = self.file.take().or_else(|| open(pid));
        let (Some(file), mut text) = (&mut self.file, Vec::new()) else {
            return;
        };
        let _ = file.read_to_end(&mut text);
        let whole = text
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |newline| newline + 1);
        let _ = file.seek_relative(whole as i64 - text.len() as i64);
        records.extra(Extra::NewSymbols {
            pid,
            since,
            text: &text[..whole],
        });
    }
}
