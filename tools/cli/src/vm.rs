// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace vm`: runs a command on the modelled processor.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use hypertrace_vm::{Machine, Outcome, Profile};

use crate::{parse, terminal};

// As timeout(1) has them, so that they stand apart from the command's own statuses.
const TIMED_OUT: u8 = 124;
const MACHINE_FAILED: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "\
The command runs as root, with the host's files visible. What it writes is kept only in the \
current folder, in those given to --share, and in ~/.debug, where recorders save binaries.

The exit status is the command's; 124 after --timeout; 125 if the guest failed or its kernel \
warned or crashed. On a terminal, Ctrl-] ends the guest.")]
pub struct Args {
    /// The processor: nehalem, haswell, broadwell, skylake, goldmont, icelake, alderlake,
    /// sapphirerapids, arrowlake, zen4 or none
    #[arg(
        long,
        value_name = "PROFILE",
        env = "HYPERTRACE_VM_CPU",
        default_value_t
    )]
    cpu: Profile,
    /// The number of CPUs, up to 255
    #[arg(long, value_name = "N", default_value_t = Machine::default().cpus)]
    cpus: u32,
    /// The guest's memory [default: 1G, and 16M for each CPU beyond two]
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    memory: Option<u64>,
    /// Let the guest write to this folder too
    #[arg(long, value_name = "FOLDER")]
    share: Vec<PathBuf>,
    /// End the guest after this long, such as 90s
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// Debian's kernel, the one with sanitizers, or a series, which is fetched or built once
    #[arg(long, default_value = "stock", value_parser = ["stock", "debug", "6.18", "7.0", "7.1", "7.2", "7.3"], ignore_case = true)]
    kernel: String,
    /// Add to the kernel's command line
    #[arg(long, value_name = "WORDS")]
    append: Vec<String>,
    /// Put the kernel at a random address (boots more slowly)
    #[arg(long)]
    kaslr: bool,
    /// Let the guest suspend to RAM (boots more slowly)
    #[arg(long)]
    suspend: bool,
    /// Wake a suspended guest this often, so that it needs no alarm
    #[arg(long, value_name = "TIME", value_parser = parse::duration, requires = "suspend")]
    wake_every: Option<Duration>,
    /// Build the kernel modules of this folder for the guest, and then run the command, if any
    #[arg(long, value_name = "FOLDER")]
    build_module: Option<PathBuf>,
    /// Write the kernel's serial console to this file
    #[arg(long, value_name = "FILE")]
    console: Option<PathBuf>,
    /// Succeed if the kernel warns, oopses or panics, and fail if it does not
    #[arg(long)]
    expect_crash: bool,
    /// Do not load hypertrace_rs.ko
    #[arg(long)]
    no_module: bool,
    /// Run plain QEMU, whose processor traces nothing
    #[arg(long)]
    no_model: bool,
    /// Pass an option to the CPU model
    #[arg(long, value_name = "NAME=VALUE", conflicts_with = "no_model")]
    model_option: Vec<String>,
    #[arg(long, hide = true)]
    guest_init: bool,
    /// The command and its arguments [default: a shell]
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn build_and_run(
    machine: &Machine,
    folder: Option<PathBuf>,
    mut command: Vec<OsString>,
) -> anyhow::Result<Outcome> {
    if let Some(folder) = folder {
        machine.build_module(&folder)?;
        if command.is_empty() {
            return Ok(Outcome::Exited(0));
        }
    }
    if command.is_empty() {
        command.push(std::env::var_os("SHELL").unwrap_or_else(|| "sh".into()));
    }
    machine.run(&command)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.guest_init {
        match hypertrace_vm::guest_init()? {}
    }
    let mut machine = Machine::default();
    machine.profile = args.cpu;
    machine.cpus = args.cpus;
    machine.memory = args.memory;
    machine.kernel = args.kernel.to_lowercase();
    machine.append = args.append;
    machine.module = !args.no_module;
    machine.model = !args.no_model;
    machine.model_options = args.model_option;
    machine.kaslr = args.kaslr;
    machine.suspend = args.suspend;
    machine.wake_every = args.wake_every;
    machine.shares = args.share;
    machine.build_id_cache = hypertrace_trace::Search::default()
        .cache
        .filter(|_| machine.model);
    machine.console = args.console;
    machine.expect_crash = args.expect_crash;
    machine.timeout = args.timeout;
    let outcome = build_and_run(&machine, args.build_module, args.command);
    Ok(ExitCode::from(match outcome {
        Ok(Outcome::Exited(status)) => status,
        Ok(Outcome::Crashed) => 0,
        Ok(Outcome::TimedOut) => {
            terminal::message("error", "the guest ran out of time");
            TIMED_OUT
        }
        Err(error) => {
            let text = format!("{error:#}");
            let mut lines = text.lines();
            terminal::message("error", lines.next().unwrap_or_default());
            lines.for_each(|line| eprintln!("{}", terminal::escape(line)));
            MACHINE_FAILED
        }
    }))
}
