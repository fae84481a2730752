// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace lbr`: the last branches before a crash, and each LBR operation on its own.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use hypertrace_device::{Cpu, Follow, LbrCause, LbrSnapshot, Session, SessionState};
use hypertrace_record::{Keeper, Place, lbr};
use hypertrace_trace::Trace;

use super::lbr_filter::{FilterArgs, describe, refuse_words};
use super::options::ScopeArgs;
use super::perf_line::{PerfLine, offering};
use super::session::{EnableArgs, SessionArg, report, report_enabled};
use super::{exit_code, note};
use crate::branches;
use crate::reading::SearchArgs;

const LBR: SessionState = SessionState::LBR;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the last branches before a command crashes or exits, or at a place
    #[command(after_help = super::record::PLACES)]
    Run(RunArgs),
    /// Claim LBR, clear the records and start. With a task, the kernel is hidden by default
    Enable {
        #[command(flatten)]
        session: EnableArgs,
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// Stop and give up LBR. The snapshots and the filter stay
    Disable(SessionArg),
    /// Disable, clear the records and forget the snapshots
    Flush(SessionArg),
    /// Replace the filter, and clear the records. Without options, record every branch
    Filter {
        #[arg(hide = true)]
        words: Vec<String>,
        #[command(flatten)]
        session: SessionArg,
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// Tell whether LBR is recording; the exit status is 1 if it is not
    Check(CpuArgs),
    /// Take a snapshot for `dump`, and go on recording
    Save {
        /// Also write it to this perf.data file
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        cpu: CpuArgs,
    },
    /// Take a snapshot, show it, and write it to the kernel log
    Print(ShowArgs),
    /// Show the latest branches of the followed task, or the saved snapshots, or those of a file
    Dump {
        /// A perf.data file, ours or that of `perf record -b`
        #[arg(conflicts_with_all = ["session", "cpu", "output", "saved"])]
        file: Option<PathBuf>,
        /// Take no new snapshot of a followed task
        #[arg(long)]
        saved: bool,
        #[command(flatten)]
        search: SearchArgs,
        #[command(flatten)]
        show: ShowArgs,
    },
    /// Clear the records and restart, with the stored filter or for now with another
    Restore {
        #[command(flatten)]
        cpu: CpuArgs,
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// End the session, and forget its filter and snapshots
    Destroy(SessionArg),
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// Show the branches each time execution gets here
    #[arg(long, value_name = "PLACE")]
    at: Vec<Place>,
    /// Show only the first N hits
    #[arg(short = 'n', long, value_name = "N", requires = "at", value_parser = clap::value_parser!(u32).range(1..))]
    hits: Option<u32>,
    /// Include the kernel's branches
    #[arg(short, long)]
    kernel: bool,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
pub struct FormatArgs {
    /// Print one JSON object for each snapshot
    #[arg(long)]
    json: bool,
    /// List the branches of hypertrace_rs and its probes too
    #[arg(long)]
    own_frames: bool,
    /// Also write the snapshots to this perf.data file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct CpuArgs {
    /// One CPU [default: all of the session's]
    #[arg(short = 'C', long, alias = "core", value_name = "N")]
    cpu: Option<u32>,
    #[command(flatten)]
    session: SessionArg,
}

impl CpuArgs {
    fn open(&self) -> Result<(Session, Cpu)> {
        Ok((
            self.session.open(LBR)?,
            self.cpu.map_or(Cpu::All, Cpu::Number),
        ))
    }
}

#[derive(clap::Args)]
pub struct ShowArgs {
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    cpu: CpuArgs,
}

fn watch(args: RunArgs) -> Result<ExitCode> {
    let mut options = lbr::Options::new(args.scope.scope()?);
    ensure!(
        !args.at.is_empty()
            || !matches!(
                options.scope.target,
                hypertrace_record::Target::Everything | hypertrace_record::Target::Cr3(_)
            ),
        "without a command or a task there is no end to wait for; give --at"
    );
    options.filter = args.filter.filter(!args.kernel)?;
    options.at = args.at;
    options.hits = args.hits.unwrap_or(0);
    options.output = args.format.output;
    let status = lbr::run(&options, &note, &mut |snapshot| {
        branches::print(snapshot, args.format.json, args.format.own_frames)
    });
    let line = || PerfLine::for_lbr(&options.scope, args.kernel, options.output.as_deref());
    Ok(exit_code(offering(line, status)?).into())
}

fn enable(args: &EnableArgs, filter: &FilterArgs) -> Result<String> {
    let session = args.open(LBR)?;
    let before = session.describe()?;
    let is_task = args.target.target().is_some();
    if *filter != FilterArgs::default() || is_task && before.lbr_filter.is_empty() {
        session.lbr_filter(filter.filter(is_task)?)?;
    }
    session.lbr_enable()?;
    let id = session.persist()?;
    if is_task {
        args.start_keeper(id);
    }
    Ok(format!(
        "{}, {}",
        report_enabled(&session, "LBR")?,
        describe(session.describe()?.lbr_filter)
    ))
}

/// The newest snapshot of a followed task and that of its fatal signal, or else each CPU's.
fn saved(session: &Session, cpu: Cpu) -> Result<Vec<LbrSnapshot>> {
    let described = session.describe()?;
    let mut snapshots = Vec::new();
    if cpu != Cpu::All {
        snapshots.extend(session.lbr_dump(cpu)?);
    } else if described.follow == Follow::Everything {
        for cpu in described.cpus {
            snapshots.extend(session.lbr_dump(Cpu::Number(cpu))?);
        }
    } else {
        snapshots.extend(session.lbr_dump_fatal()?);
        // The exit that follows a fatal signal tells nothing new.
        let is_repeat = |newest: &LbrSnapshot| {
            snapshots.first().is_some_and(|fatal| {
                fatal.origin.pid == newest.origin.pid && newest.cause != LbrCause::Request
            })
        };
        let newest = session
            .lbr_dump(Cpu::All)?
            .filter(|newest| !is_repeat(newest));
        snapshots.extend(newest);
    }
    Ok(snapshots)
}

fn show(session: &Session, cpu: Cpu, format: &FormatArgs) -> Result<ExitCode> {
    let snapshots = saved(session, cpu)?;
    if snapshots.is_empty() {
        let described = session.describe()?;
        bail!(match described.follow {
            _ if !described.state.contains(LBR) =>
                "there is no snapshot; run `hypertrace lbr enable` first",
            Follow::Everything => "there is no snapshot; take one with `hypertrace lbr save`",
            _ => "there is no snapshot, as the task has not run there since LBR was enabled",
        });
    }
    for snapshot in lbr::name(session, &snapshots, format.output.as_deref(), &note)? {
        branches::print(&snapshot, format.json, format.own_frames)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn show_file(file: &std::path::Path, search: &SearchArgs, format: &FormatArgs) -> Result<ExitCode> {
    let trace = Trace::open_with(file, &search.input()?)?;
    lbr::in_order_of_time(&trace)
        .try_for_each(|snapshot| branches::print(&snapshot, format.json, format.own_frames))?;
    trace.warnings().into_iter().for_each(note);
    ensure!(
        trace.has_samples(),
        "{} holds no branch records",
        file.display()
    );
    Ok(ExitCode::SUCCESS)
}

pub fn run(command: Command) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    let answer = match command {
        Command::Run(args) => return watch(args),
        Command::Enable { session, filter } => enable(&session, &filter),
        Command::Disable(chosen) => {
            let session = chosen.open(LBR)?;
            session.lbr_disable()?;
            report(&session, "LBR is disabled")
        }
        Command::Flush(chosen) => {
            let session = chosen.open(LBR)?;
            session.lbr_flush()?;
            if !session.describe()?.state.contains(SessionState::PT) {
                Keeper::dismiss(&session);
            }
            report(
                &session,
                "LBR is disabled, and its records and snapshots are gone",
            )
        }
        Command::Filter {
            words,
            session,
            filter,
        } => {
            if let Err(advice) = refuse_words(&words) {
                crate::terminal::message("error", advice);
                return Ok(2.into());
            }
            let session = session.open(LBR)?;
            let stored = session.lbr_filter(filter.filter(false)?)?;
            session.persist()?;
            report(&session, describe(stored))
        }
        Command::Check(args) => {
            let (session, cpu) = args.open()?;
            let is_recording = session.describe()?.state.contains(LBR) && session.lbr_check(cpu)?;
            status = u8::from(!is_recording).into();
            Ok(format!(
                "LBR is {}recording",
                if is_recording { "" } else { "not " }
            ))
        }
        Command::Save { output, cpu } => {
            let (session, cpu) = cpu.open()?;
            session.lbr_save(cpu)?;
            let snapshots = saved(&session, cpu)?;
            if output.is_some() {
                lbr::name(&session, &snapshots, output.as_deref(), &note)?;
            }
            report(
                &session,
                format!("saved {}", super::count(snapshots.len() as u64, "snapshot")),
            )
        }
        Command::Print(args) => {
            let (session, cpu) = args.cpu.open()?;
            session.lbr_print(cpu)?;
            return show(&session, cpu, &args.format);
        }
        Command::Dump {
            file: Some(file),
            show,
            search,
            ..
        } => return show_file(&file, &search, &show.format),
        Command::Dump {
            file: None,
            saved,
            show: args,
            search,
        } => {
            ensure!(
                search == SearchArgs::default(),
                "--symfs and --debug-dir go with a file"
            );
            let (session, cpu) = args.cpu.open()?;
            let described = session.describe()?;
            if !saved && described.state.contains(LBR) && described.follow != Follow::Everything {
                session.lbr_save(cpu)?;
            }
            return show(&session, cpu, &args.format);
        }
        Command::Restore { cpu, filter } => {
            let (session, cpu) = cpu.open()?;
            if filter == FilterArgs::default() {
                session.lbr_restore(cpu)?;
            } else {
                session.lbr_restore_by_filter(cpu, filter.filter(false)?)?;
            }
            report(&session, "LBR is restarted")
        }
        Command::Destroy(session) => session.destroy(LBR),
    };
    writeln!(io::stdout(), "{}", answer?)?;
    Ok(status)
}
