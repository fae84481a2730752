// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `hypertrace` command.
//!
//! Each subcommand is a module with a clap `Args` and a
//! `fn run(args: Args) -> anyhow::Result<ExitCode>`. The exit status is 0 on success, 1 on an
//! error and 2 on wrong usage; subcommands that run a program pass on that program's status.

mod decode;
mod export;
mod manuals;
#[allow(dead_code)]
mod parse;
mod reading;
mod report;
#[allow(dead_code)]
mod terminal;
mod vm;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Record and decode processor branch traces (Intel PT, LBR)
#[derive(Parser)]
#[command(name = "hypertrace", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show calls, instructions and time for each function in a trace
    Report(report::Args),
    /// List the calls, instructions, packets or sampled branches of a trace
    Decode(decode::Args),
    /// Convert a trace to a timeline, a flame graph or coverage
    Export(export::Args),
    /// Run a command in a virtual machine whose processor has PT and LBR
    Vm(vm::Args),
    /// Print a script that completes these commands in a shell
    Completions(manuals::CompletionsArgs),
    /// Write the man pages to a folder
    #[command(hide = true)]
    ManPages(manuals::ManPagesArgs),
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    match cli.command {
        Command::Report(args) => report::run(args),
        Command::Decode(args) => decode::run(args),
        Command::Export(args) => export::run(args),
        Command::Vm(args) => vm::run(args),
        Command::Completions(args) => manuals::completions(args),
        Command::ManPages(args) => manuals::man_pages(args),
    }
}

/// Whether the reader of our output went away, as `head` does once it has seen enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    match Cli::try_parse().map_or_else(|usage| usage.exit(), run) {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::message("error", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
