// SPDX-License-Identifier: MIT OR Apache-2.0

//! The commands that use the module.

pub mod crash;
mod diagnosis;
pub mod info;
pub mod lbr;
mod lbr_filter;
mod options;
mod perf_line;
pub mod pt;
pub mod record;
pub mod selftest;
pub mod session;

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Result, anyhow};
use hypertrace_record::LaunchError;

use crate::terminal::{self, count};

const DEFAULT_OUTPUT: &str = "hypertrace.data";

fn note(text: String) {
    terminal::warn(text);
}

/// A command's status as a shell reports it.
fn exit_code(status: Option<ExitStatus>) -> u8 {
    status.map_or(0, |status| {
        status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8
    })
}

/// CPU numbers in ascending order, as `0-3,8`.
fn cpu_list(cpus: &[u32]) -> String {
    let run = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|a, b| a + 1 == *b)
        .map(run)
        .collect::<Vec<_>>()
        .join(",")
}

/// Adds the cause and the way out to the errors of a machine that cannot trace.
pub fn explained(result: Result<ExitCode>) -> Result<ExitCode> {
    let Err(error) = result else { return result };
    if let Some(launch) = error.downcast_ref::<LaunchError>() {
        terminal::message("error", launch);
        return Ok(launch.status().into());
    }
    match error.downcast_ref::<hypertrace_device::Error>() {
        Some(refusal) if refusal.is_absent() => Err(anyhow!(diagnosis::cannot_trace(
            refusal,
            error.downcast_ref()
        ))),
        _ => Err(error),
    }
}
