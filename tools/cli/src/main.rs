// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `hypertrace` command.
//!
//! Each subcommand is a module with a clap `Args` and a
//! `fn run(args: Args) -> anyhow::Result<ExitCode>`. The exit status is 0 on success, 1 on an
//! error and 2 on wrong usage; subcommands that run a program pass on that program's status.

mod afl;
mod branches;
mod debug;
mod decode;
mod diff;
mod explain;
mod export;
mod labels;
mod live;
mod manuals;
mod parse;
mod reading;
#[cfg(test)]
mod released;
mod report;
mod story;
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
    /// Show what this machine can trace, and if nothing, why and what to do
    Info(live::info::Args),
    /// Trace a command, a running process or the whole system with Intel PT
    Record(live::record::Args),
    /// Show the cause of a crash, a slow call or a failed call, on one screen
    Explain(explain::Args),
    /// Show where two runs part
    Diff(diff::Args),
    /// Show calls, instructions and time for each function in a trace
    Report(report::Args),
    /// List the calls, instructions, packets or sampled branches of a trace
    Decode(decode::Args),
    /// Convert a trace to a timeline, a flame graph or coverage
    Export(export::Args),
    /// Open a recording in gdb, to step and continue backwards
    Debug(debug::Args),
    /// Join gdb to `debug`
    #[command(hide = true)]
    Relay(debug::RelayArgs),
    /// Give AFL++ the coverage of a program that has no instrumentation
    Afl(afl::Args),
    /// Show the last branches before a crash, and control LBR step by step
    #[command(subcommand)]
    Lbr(live::lbr::Command),
    /// Control Intel PT step by step, in a session that lasts between commands
    #[command(subcommand)]
    Pt(live::pt::Command),
    /// Record what the kernel did before an oops or a panic
    #[command(subcommand)]
    Crash(live::crash::Command),
    /// Test the module on this machine, and print a report for a bug tracker
    Selftest(live::selftest::Args),
    /// Keep the mappings and context switches of a session
    #[command(hide = true)]
    Keep(live::session::KeepArgs),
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
        Command::Info(args) => live::info::run(args),
        Command::Record(args) => live::explained(live::record::run(args)),
        Command::Lbr(command) => live::explained(live::lbr::run(command)),
        Command::Pt(command) => live::explained(live::pt::run(command)),
        Command::Crash(command) => live::explained(live::crash::run(command)),
        Command::Selftest(args) => live::explained(live::selftest::run(args)),
        Command::Keep(args) => live::session::keep(args),
        Command::Explain(args) => explain::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Debug(args) => debug::run(args),
        Command::Relay(args) => debug::relay(args),
        Command::Afl(args) => afl::run(args),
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
