// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace crash`: the kernel crash recorder.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use hypertrace_device::Session;
use hypertrace_record::crash;

use super::session::report;
use super::{DEFAULT_OUTPUT, count, note};
use crate::parse::{self, CpuList};
use crate::terminal;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Trace the kernel from now on, and write the end of the trace to its log at a crash
    Arm {
        /// How much of each CPU's trace to log, up to 1M
        #[arg(long, value_name = "SIZE", default_value = "16K", value_parser = tail)]
        tail: u32,
        /// Only these CPUs, such as 0-3,8
        #[arg(short = 'C', long, alias = "cpus", value_name = "LIST")]
        cpu: Option<CpuList>,
        #[command(flatten)]
        folder: FolderArg,
    },
    /// Save the kernel's code again, after a module has been loaded
    Refresh(FolderArg),
    /// End the crash recorder
    Disarm,
    /// Turn the log of a crash into a trace file
    Convert {
        /// The output of a serial console, of dmesg or of journalctl -k, or the files of pstore
        #[arg(value_name = "LOG", required = true)]
        logs: Vec<PathBuf>,
        /// The trace file. One that exists is renamed to FILE.old
        #[arg(short, long, value_name = "FILE", default_value = DEFAULT_OUTPUT)]
        output: PathBuf,
        /// Keep the end of each trace, in which the kernel handles the crash
        #[arg(long)]
        whole: bool,
        #[command(flatten)]
        folder: FolderArg,
    },
}

#[derive(clap::Args)]
pub struct FolderArg {
    /// Where the kernel's code is kept for after the reboot
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/hypertrace")]
    state: PathBuf,
}

fn tail(text: &str) -> Result<u32, String> {
    let size = u32::try_from(parse::size(text)?).ok();
    size.filter(|size| (1..=Session::MAX_CRASH_BYTES).contains(size))
        .ok_or("the size must be from 1 to 1M".into())
}

fn armed() -> Result<Vec<Session>> {
    let ids = crash::recorders()?;
    ensure!(!ids.is_empty(), "the crash recorder is not armed");
    Ok(ids
        .into_iter()
        .map(Session::attach)
        .collect::<Result<_, _>>()?)
}

pub fn run(command: Command) -> Result<ExitCode> {
    let answer = match command {
        Command::Arm { tail, cpu, folder } => {
            ensure!(
                crash::recorders()?.is_empty(),
                "the crash recorder is armed already; use `crash refresh` or `crash disarm`"
            );
            let session = crash::arm(
                cpu.as_ref().map(|list| &list.0[..]),
                tail,
                &folder.state,
                &note,
            )?;
            report(
                &session,
                format!(
                    "the crash recorder is armed, and the kernel's code is in {}",
                    folder.state.display()
                ),
            )?
        }
        Command::Refresh(folder) => format!(
            "the kernel's code is in {}",
            crash::save_kernel(&armed()?[0], &folder.state, &note)?.display()
        ),
        Command::Disarm => {
            armed()?.iter().try_for_each(Session::destroy)?;
            "the crash recorder is disarmed".into()
        }
        Command::Convert {
            logs,
            output,
            whole,
            folder,
        } => {
            let found = crash::convert(&logs, &folder.state, &output, whole, &note)?;
            let cpu = found
                .cpu
                .map(|cpu| format!(" on CPU {cpu}"))
                .unwrap_or_default();
            let (trace, lbr) = (
                terminal::size(found.trace_bytes),
                count(found.lbr_snapshots as u64, "LBR snapshot"),
            );
            terminal::message(
                "converted",
                format!(
                    "{}{cpu}: {trace} of trace and {lbr} in {}",
                    found.cause,
                    output.display()
                ),
            );
            return Ok(ExitCode::SUCCESS);
        }
    };
    writeln!(io::stdout(), "{answer}")?;
    Ok(ExitCode::SUCCESS)
}
