// SPDX-License-Identifier: MIT OR Apache-2.0

//! The persistent sessions in which separate `pt` and `lbr` commands meet.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Result, bail, ensure};
use hypertrace_device::{Follow, FollowFlags, Session, SessionInfo, SessionState};
use hypertrace_record::{Keeper, online_cpus};

use super::options::TargetArgs;
use crate::terminal;

const BUSY: SessionState = SessionState::PT.union(SessionState::LBR);

#[derive(clap::Args)]
pub struct SessionArg {
    /// The session, if there are several; `hypertrace info` lists them
    #[arg(short, long, value_name = "ID")]
    session: Option<u32>,
}

impl SessionArg {
    /// The session that was named, or the one that runs `facility`, or the newest idle one.
    fn choose(&self, facility: SessionState) -> Result<Option<u32>> {
        if self.session.is_some() {
            return Ok(self.session);
        }
        let asker = Session::open()?;
        let uid = asker.describe()?.uid;
        let is_ours = |session: &SessionInfo| {
            session.state & (SessionState::PERSISTENT | SessionState::CRASH_RECORDER)
                == SessionState::PERSISTENT
                && session.uid == uid
        };
        let ours: Vec<_> = asker.sessions()?.into_iter().filter(is_ours).collect();
        let active: Vec<_> = ours
            .iter()
            .filter(|session| session.state.intersects(facility))
            .map(|session| session.id)
            .collect();
        ensure!(
            active.len() < 2,
            "sessions {active:?} are all in use; choose one with --session"
        );
        let idle = ours.iter().rfind(|session| !session.state.intersects(BUSY));
        Ok(active.first().copied().or(idle.map(|session| session.id)))
    }

    /// The chosen session, or a new one, which lasts only if it is made to persist.
    pub fn open(&self, facility: SessionState) -> Result<Session> {
        Ok(self
            .choose(facility)?
            .map_or_else(Session::open, Session::attach)?)
    }

    pub fn destroy(&self, facility: SessionState) -> Result<String> {
        let Some(id) = self.choose(facility)? else {
            bail!("there is no session to destroy; `hypertrace info` lists them");
        };
        let session = Session::attach(id)?;
        Keeper::dismiss(&session);
        session.destroy()?;
        Ok(format!("session {id}: destroyed"))
    }
}

#[derive(clap::Args)]
pub struct EnableArgs {
    #[command(flatten)]
    session: SessionArg,
    /// Make another session, for CPUs that no other uses
    #[arg(long, conflicts_with = "session")]
    new: bool,
    #[command(flatten)]
    pub target: TargetArgs,
}

impl EnableArgs {
    /// The session, pointed at the target and the CPUs.
    pub fn open(&self, facility: SessionState) -> Result<Session> {
        let session = if self.new {
            Session::open()?
        } else {
            self.session.open(facility)?
        };
        let follow = self
            .target
            .target()
            .map(|target| target.follow())
            .transpose()?;
        let state = session.describe()?.state;
        if state.intersects(BUSY) && (follow.is_some() || self.target.cpu.is_some()) {
            bail!(
                "session {} is in use; disable it first, or use --new for other CPUs",
                session.describe()?.id
            );
        }
        if !state.intersects(BUSY) {
            session.set_cpus(
                &self
                    .target
                    .cpu
                    .clone()
                    .map_or_else(online_cpus, |list| Ok(list.0))?,
            )?;
            let mut flags = FollowFlags::empty();
            flags.set(
                FollowFlags::CHILDREN,
                matches!(follow, Some(Follow::Process(_))) && !self.target.no_children,
            );
            session.follow(follow.unwrap_or(Follow::Everything), flags)?;
        }
        Ok(session)
    }

    /// Starts the process that keeps the side band of a persistent session.
    pub fn start_keeper(&self, id: u32) {
        let start = || -> Result<()> {
            let mut command = Command::new(env::current_exe()?);
            command
                .args(["keep", &id.to_string()])
                .args(self.target.no_children.then_some("--no-children"));
            command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::null());
            let mut keeper = command.current_dir("/").process_group(0).spawn()?;
            let answer = keeper
                .stdout
                .take()
                .and_then(|pipe| BufReader::new(pipe).lines().next());
            match answer.transpose()?.as_deref() {
                Some("") => Ok(()),
                complaint => bail!("{}", complaint.unwrap_or("the keeper ended")),
            }
        };
        if let Err(error) = start() {
            terminal::warn(format!(
                "processes that exit before the data is saved will have no symbols: {error:#}"
            ));
        }
    }
}

#[derive(clap::Args)]
pub struct KeepArgs {
    session: u32,
    #[arg(long)]
    no_children: bool,
}

/// Prints an empty line once it is ready, or else the error.
pub fn keep(args: KeepArgs) -> Result<ExitCode> {
    let keeper = Keeper::new(args.session, !args.no_children);
    writeln!(
        io::stdout(),
        "{}",
        keeper
            .as_ref()
            .err()
            .map(|error| format!("{error:#}"))
            .unwrap_or_default()
    )?;
    keeper?.serve()?;
    Ok(ExitCode::SUCCESS)
}

/// What a session traces, in words.
pub fn target(follow: Follow) -> String {
    match follow {
        Follow::Everything => "all tasks".into(),
        Follow::Thread(tid) => format!("thread {tid}"),
        Follow::Process(pid) => format!("process {pid}"),
        Follow::Cr3(_) => "one page table".into(),
        _ => "some tasks".into(),
    }
}

/// Such as `session 3: PT is paused`.
pub fn report(session: &Session, text: impl std::fmt::Display) -> Result<String> {
    Ok(format!("session {}: {text}", session.describe()?.id))
}

/// Such as `session 3: PT is enabled for all tasks on CPUs 0-3`.
pub fn report_enabled(session: &Session, facility: &str) -> Result<String> {
    let described = session.describe()?;
    let (target, cpus) = (target(described.follow), super::cpu_list(&described.cpus));
    report(
        session,
        format!("{facility} is enabled for {target} on CPUs {cpus}"),
    )
}
