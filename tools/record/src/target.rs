// SPDX-License-Identifier: MIT OR Apache-2.0

//! What is recorded, and for how long.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hypertrace_device::{Features, Follow, FollowFlags, Session};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::ending::{Ending, GRACE, TICK};
use crate::output::file::{is_read_by, is_standard_output};
use crate::system::launch::Child;
use crate::system::signals::Signals;
use crate::system::{self, proc};

/// How long a recorder sleeps at most, when there has been no news for long.
const LONGEST_TICK: Duration = Duration::from_secs(2);

/// Whose branches are recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// The command that is launched.
    Command,
    /// A running process, given by the id of any of its threads.
    Process(u32),
    /// A running thread.
    Thread(u32),
    /// The one running process of this name.
    Named(String),
    /// Whatever runs under this page table.
    Cr3(u64),
    /// Whatever the CPUs run.
    Everything,
}

impl Target {
    /// A target that exists already, in the module's terms.
    pub fn follow(&self) -> Result<Follow> {
        let process_of =
            |tid| proc::process_of(tid).with_context(|| format!("there is no task {tid}"));
        Ok(match *self {
            Self::Command => bail!("no command was given"),
            Self::Process(pid) => Follow::Process(process_of(pid)?),
            Self::Thread(tid) => process_of(tid).map(|_| Follow::Thread(tid))?,
            Self::Named(ref name) => match proc::processes_called(name)[..] {
                [] => bail!("no process is called {name}"),
                [pid] => Follow::Process(pid),
                ref pids => {
                    bail!("several processes are called {name}; choose one of {pids:?} by its id")
                }
            },
            Self::Cr3(cr3) => Follow::Cr3(cr3),
            Self::Everything => Follow::Everything,
        })
    }
}

/// What to record, where, and until when.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scope {
    /// Whose branches.
    pub target: Target,
    /// A command to launch, whose end ends the recording. It need not be the target.
    pub command: Vec<OsString>,
    /// Only these CPUs, to which a launched target is pinned.
    pub cpus: Option<Vec<u32>>,
    /// Whether the processes that a target process creates are recorded too.
    pub children: bool,
    /// Whether the target may be kept waiting, so that nothing is lost or missed.
    pub hold: bool,
    /// End the recording after this long.
    pub duration: Option<Duration>,
}

impl Scope {
    /// The target with its children, on every CPU, until it ends or a signal arrives.
    pub fn new(target: Target, command: Vec<OsString>) -> Self {
        Self {
            target,
            command,
            cpus: None,
            children: true,
            hold: true,
            duration: None,
        }
    }
}

/// The tasks that a session follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tasks {
    pub follow: Follow,
    pub children: bool,
    /// Whether following begins at an exec that is yet to come.
    pub launched: bool,
}

impl Tasks {
    pub fn running(follow: Follow, children: bool) -> Self {
        Self {
            follow,
            children,
            launched: false,
        }
    }

    /// The process, unless they are any or all.
    pub fn pid(&self) -> Option<u32> {
        match self.follow {
            Follow::Process(pid) => Some(pid),
            Follow::Thread(tid) => proc::process_of(tid),
            _ => None,
        }
    }
}

/// What a recorder has to do after it has slept.
#[derive(PartialEq, Eq)]
pub(crate) enum Step {
    Collect,
    /// SIGUSR2 asks for a snapshot.
    Snapshot,
    Finish,
}

/// A scope while it is recorded.
pub(crate) struct Subject {
    pub tasks: Tasks,
    /// Whether the module holds the tasks.
    pub holds: bool,
    pub child: Option<Child>,
    pub ending: Ending,
    /// Readable once the command, or else the target, has ended.
    end: Option<OwnedFd>,
    signals: Signals,
    duration: Option<Duration>,
    deadline: Option<Instant>,
    tick: Duration,
    /// A signal that was meant for the recorder alone.
    dismissed_by: Option<i32>,
}

fn end_of(id: u32, flags: PidfdFlags) -> Result<OwnedFd> {
    let pid = Pid::from_raw(id as i32).context("no such task")?;
    pidfd_open(pid, flags).with_context(|| format!("cannot watch task {id}"))
}

impl Subject {
    /// Forks the command, and points the idle `session` at the scope. `output` is where the
    /// recorder will write.
    pub fn new(
        scope: &Scope,
        session: &Session,
        output: Option<&Path>,
        note: &dyn Fn(String),
    ) -> Result<Self> {
        if let Some(cpus) = &scope.cpus {
            session.set_cpus(cpus)?;
        }
        let output_to_stderr = output.is_some_and(is_standard_output);
        let launch =
            || Child::new(&scope.command, output_to_stderr).context("cannot start the command");
        let child = (!scope.command.is_empty()).then(launch).transpose()?;
        let mut tasks = Tasks {
            follow: Follow::Everything,
            children: scope.children,
            launched: false,
        };
        match (&scope.target, &child) {
            (Target::Command, Some(child)) => {
                (tasks.follow, tasks.launched) = (Follow::Process(child.pid), true);
                if let Some(cpus) = &scope.cpus {
                    proc::cpus::pin(child.pid, cpus)
                        .context("cannot pin the command to those CPUs")?;
                }
            }
            (target, _) => tasks.follow = target.follow()?,
        }
        let end = match (&child, tasks.follow) {
            (Some(child), _) => Some(end_of(child.pid, PidfdFlags::empty())?),
            (_, Follow::Process(pid)) => Some(end_of(pid, PidfdFlags::empty())?),
            (_, Follow::Thread(tid)) => Some(end_of(
                tid,
                PidfdFlags::from_bits_retain(libc::PIDFD_THREAD),
            )?),
            _ => None,
        };
        let running = tasks.pid().filter(|_| scope.hold && !tasks.launched);
        let is_circular = output
            .zip(running)
            .is_some_and(|(path, pid)| is_read_by(path, pid));
        if is_circular {
            note(
                "the target reads the recorder's output, so it cannot be held and data may be lost"
                    .into(),
            );
        }
        let holds = follow(session, tasks, scope.hold && !is_circular, note)?;
        let signals = Signals::new()?;
        Ok(Self {
            tasks,
            holds,
            child,
            ending: Ending::default(),
            end,
            signals,
            duration: scope.duration,
            deadline: None,
            tick: TICK,
            dismissed_by: None,
        })
    }

    /// Sleeps until one of `files` is readable, something happens to the subject, or a tick passes.
    pub fn wait<'f>(&mut self, files: impl IntoIterator<Item = BorrowedFd<'f>>) -> Result<Step> {
        if let Some(duration) = self.duration.take() {
            self.deadline = Instant::now().checked_add(duration);
            if let Some(time) = self.deadline {
                self.ending.set_time(time);
            }
        }
        let left = self.deadline.map_or(self.tick, |end| {
            end.saturating_duration_since(Instant::now())
        });
        let mut watched = vec![self.signals.as_fd()];
        watched.extend(self.end.as_ref().map(AsFd::as_fd));
        for file in files {
            watched.push(file);
        }
        let ready = system::wait(watched, left.min(self.tick))?;
        self.tick = LONGEST_TICK.min(self.tick * 2);
        if left.is_zero() || self.end.is_some() && ready[1] {
            return Ok(Step::Finish);
        }
        Ok(if ready[0] {
            self.take_signal()
        } else {
            Step::Collect
        })
    }

    /// Keeps the next sleep short, since code is coming and going.
    pub fn stay_alert(&mut self) {
        self.tick = TICK;
    }

    fn take_signal(&mut self) -> Step {
        let Some(received) = self.signals.take() else {
            return Step::Collect;
        };
        if received.signal == libc::SIGUSR2 {
            return Step::Snapshot;
        }
        self.ending.note_signal();
        let Some(child) = &self.child else {
            return Step::Finish;
        };
        if !received.from_terminal {
            child.signal(received.signal);
            self.dismissed_by = Some(received.signal);
        }
        let grace = Instant::now() + GRACE;
        self.deadline = Some(self.deadline.map_or(grace, |deadline| deadline.min(grace)));
        Step::Collect
    }

    /// Waits for the command, if there is one, unless a signal tells the recorder itself to go.
    pub fn finish(mut self, note: &dyn Fn(String)) -> Result<Option<ExitStatus>> {
        let (Some(pid), Some(end)) = (self.child.as_ref().map(|child| child.pid), self.end.take())
        else {
            return Ok(None);
        };
        while !system::wait([end.as_fd(), self.signals.as_fd()], TICK)?[0] {
            self.take_signal();
            if let Some(signal) = self
                .dismissed_by
                .filter(|_| self.deadline.is_some_and(|end| end < Instant::now()))
            {
                note(format!("the command is still running, as process {pid}"));
                return Ok(Some(ExitStatus::from_raw(signal)));
            }
        }
        Ok(self.child.as_mut().map(Child::wait).transpose()?)
    }
}

/// Follows `tasks`, and tells whether they can be held.
fn follow(session: &Session, tasks: Tasks, hold: bool, note: &dyn Fn(String)) -> Result<bool> {
    let mut flags = FollowFlags::empty();
    flags.set(FollowFlags::FROM_EXEC, tasks.launched);
    flags.set(
        FollowFlags::CHILDREN,
        tasks.children && matches!(tasks.follow, Follow::Process(_)),
    );
    if hold && tasks.pid().is_some() {
        if !session.info()?.features.contains(Features::HOLD) {
            note("this kernel cannot hold a task, so a slow recorder may lose data".into());
        } else {
            match session.follow(tasks.follow, flags | FollowFlags::HOLD) {
                Err(error) if error.errno() == libc::EPERM => {
                    note("without the right to signal the target it cannot be held, so a slow recorder may lose data".into());
                }
                result => return Ok(result.map(|()| true)?),
            }
        }
    }
    session.follow(tasks.follow, flags)?;
    Ok(false)
}
