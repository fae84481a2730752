// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a command uses, by polling `/proc` every 2 ms.

use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// CPU seconds.
    pub total: f64,
    pub busiest_thread: f64,
    /// The most memory, in MiB, that is not a mapped file.
    pub memory: f64,
}

fn children_seconds() -> f64 {
    // SAFETY: The structure is plain data, which the call fills.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6)
        .sum()
}

pub fn of(command: &mut Command) -> Usage {
    let before = children_seconds();
    let mut child = command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut usage, mut threads) = (Usage::default(), HashMap::new());
    let first_number = |text: &str| text.split_whitespace().next()?.parse::<f64>().ok();
    loop {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let kibibytes = status
            .lines()
            .find_map(|line| first_number(line.strip_prefix("RssAnon:")?));
        usage.memory = usage.memory.max(kibibytes.unwrap_or(0.0) / 1024.0);
        for task in fs::read_dir(format!("/proc/{}/task", child.id()))
            .unwrap()
            .flatten()
        {
            let times = fs::read_to_string(task.path().join("schedstat")).unwrap_or_default();
            threads.extend(first_number(&times).map(|ns| (task.file_name(), ns / 1e9)));
        }
        // The main thread's last figure is read from the zombie.
        if status.contains("State:\tZ") {
            break;
        }
        thread::sleep(Duration::from_millis(2));
    }
    assert!(child.wait().unwrap().success(), "{command:?}");
    Usage {
        total: children_seconds() - before,
        busiest_thread: threads.into_values().fold(0.0, f64::max),
        ..usage
    }
}
