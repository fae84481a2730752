// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps filters and triggers on the code that they name, wherever and whenever it is loaded.
//!
//! A trigger holds each process after an exec, and another in the loader whenever its libraries
//! change. The names are then looked up afresh, before any of the new code can run.

mod apply;
mod armed;
mod ranges;
mod resolve;
mod syntax;

use std::collections::HashSet;
use std::ops::Range;
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail, ensure};
use hypertrace_device::{Action, Event, PtConfig, RangeKind, Session, Trigger};
use hypertrace_perfdata::read::Record;

use crate::system::kallsyms::{KERNEL, Kallsyms};
use crate::system::launch::Child;
use crate::system::{elf, proc};
use crate::target::Subject;
use armed::{Armed, Role};
pub use ranges::too_many_ranges;
use resolve::{Layout, Resolver};
pub use syntax::Place;
use syntax::{Meaning, Name};

/// A program that calls these may generate code, and be gone before that is noticed.
const MAPPING_CALLS: [&str; 3] = ["mmap", "mprotect", "pkey_mprotect"];
const LAUNCHING_CALLS: [&str; 4] = ["exec", "posix_spawn", "system", "popen"];
/// So among a command's first programs, those are stopped at their exit in any case. A few are
/// looked at, because of wrappers like `sh` and `env`.
const WATCHED_PROGRAMS: u32 = 4;

#[derive(Clone, Copy)]
pub enum Purpose {
    Range(RangeKind),
    /// The trigger's `on` is replaced.
    Trigger(Trigger),
}

/// A filter or a trigger that the user asked for.
struct Wish {
    place: Place,
    purpose: Purpose,
    /// Its code, if that is the same for all processes.
    fixed: Vec<Range<u64>>,
    found: bool,
}

impl Wish {
    /// The name to look for in each process.
    fn name(&self) -> Option<&Name> {
        match &self.place.meaning {
            Meaning::Name(name) if self.fixed.is_empty() => Some(name),
            _ => None,
        }
    }
}

#[derive(Clone, Default)]
struct Process {
    pid: u32,
    /// The code of wishes, by their indices.
    code: Vec<(usize, Range<u64>)>,
    watch_exit: bool,
    loader_hook: Option<u64>,
    exit_hook: Option<u64>,
}

/// What the recorder has to do about an event.
pub enum Hit<'p> {
    Nothing,
    /// The user's trigger at this place fired.
    Trigger(&'p Place, Action),
    /// A process waits at its exit.
    Exiting,
}

/// What is traced, and with what means.
pub struct Setting {
    pub traces_kernel: bool,
    /// For PT: the configuration in force, and how many ranges every CPU has.
    pub pt: Option<(PtConfig, u32)>,
}

pub struct Placer<'s> {
    session: &'s Session,
    setting: Setting,
    wishes: Vec<Wish>,
    /// The newest first, since those matter most when there is not room for all.
    processes: Vec<Process>,
    resolver: Resolver,
    kallsyms: Option<Kallsyms>,
    armed: Armed,
    holds: bool,
    programs_to_watch: u32,
    /// Whether the first program has yet to get its libraries.
    is_first: bool,
    /// Whether nothing but its loader has run, so that a shortage can still be an error.
    pub is_starting: bool,
    noted: HashSet<String>,
    note: &'s dyn Fn(String),
}

impl<'s> Placer<'s> {
    /// Arms all that can be armed by now. PT or LBR is enabled, and the command has not started.
    pub fn new(
        session: &'s Session,
        subject: &Subject,
        setting: Setting,
        wishes: Vec<(Place, Purpose)>,
        kallsyms: Option<Kallsyms>,
        note: &'s dyn Fn(String),
    ) -> Result<Self> {
        let wish = |(place, purpose)| Wish {
            place,
            purpose,
            fixed: Vec::new(),
            found: false,
        };
        let program = subject.child.as_ref().and_then(Child::program);
        let watches = subject.tasks.launched
            && subject.holds
            && setting.pt.is_some()
            && program.is_none_or(|path| {
                elf::may_call(&path, &[&MAPPING_CALLS[..], &LAUNCHING_CALLS].concat())
            });
        let mut placer = Self {
            session,
            setting,
            wishes: wishes.into_iter().map(wish).collect(),
            processes: Vec::new(),
            resolver: Resolver::default(),
            kallsyms,
            armed: Armed::default(),
            holds: subject.holds,
            programs_to_watch: if watches { WATCHED_PROGRAMS } else { 0 },
            is_first: true,
            is_starting: true,
            noted: HashSet::new(),
            note,
        };
        let pid = subject.tasks.pid();
        for index in 0..placer.wishes.len() {
            let place = placer.wishes[index].place.clone();
            placer
                .fix(index, pid.is_some())
                .with_context(|| place.to_string())?;
        }
        match pid {
            Some(pid) if !subject.tasks.launched => placer.look_at(pid)?,
            _ => placer.apply()?,
        }
        Ok(placer)
    }

    /// Settles a wish that does not depend on the process.
    fn fix(&mut self, index: usize, has_process: bool) -> Result<()> {
        let wish = &mut self.wishes[index];
        let is_range = matches!(wish.purpose, Purpose::Range(_));
        match wish.place.meaning.clone() {
            Meaning::Address(address) => wish.fixed.push(address..address.saturating_add(1)),
            Meaning::Addresses(first, last) => {
                ensure!(is_range, "a trigger takes one address");
                wish.fixed.push(first..last.saturating_add(1));
            }
            Meaning::Signal(_) | Meaning::FatalSignal => {
                ensure!(!is_range, "a signal is for triggers")
            }
            Meaning::Name(name)
                if has_process && name.module.as_deref().unwrap_or(&name.name) != KERNEL =>
            {
                return Ok(());
            }
            Meaning::Name(_) => {
                let hint = if has_process {
                    ""
                } else {
                    "; a name in user code needs a command or a process as the target"
                };
                ensure!(
                    self.find_in_kernel(index)?,
                    "the kernel has no such function or module{hint}"
                );
            }
        }
        let wish = &mut self.wishes[index];
        let is_kernel = wish.fixed.iter().any(|code| code.start >> 63 != 0);
        ensure!(
            !is_range || !is_kernel || self.setting.traces_kernel,
            "that is in the kernel, which is only traced with --kernel"
        );
        wish.found = true;
        Ok(())
    }

    fn find_in_kernel(&mut self, index: usize) -> Result<bool> {
        let symbols = match &mut self.kallsyms {
            Some(symbols) => symbols,
            none => none.insert(Kallsyms::read()?),
        };
        let wish = &mut self.wishes[index];
        wish.fixed = wish
            .name()
            .map(|name| resolve::in_kernel(name, symbols))
            .unwrap_or_default();
        wish.found |= !wish.fixed.is_empty();
        Ok(wish.found)
    }

    /// Lets the command run, if there is one.
    pub fn launch(&mut self, subject: &mut Subject) -> Result<()> {
        let waits = subject.tasks.launched && self.has_names();
        match &mut subject.child {
            // Without a hold, ptrace can at least cover the program itself.
            Some(child) if waits && !self.holds => {
                let pid = child.pid;
                child.start_after(|| self.look_at(pid))?;
            }
            Some(child) => child.start(subject.tasks.launched.then(|| self.session.as_fd()))?,
            None => {}
        }
        self.is_starting &= waits && self.holds;
        Ok(())
    }

    /// After a failure, ends a command of which only the loader has run. Tells whether it did.
    pub fn abandon(&self, subject: &Subject) -> bool {
        let child = subject.child.as_ref().filter(|_| self.is_starting);
        child.inspect(|child| child.signal(libc::SIGKILL)).is_some()
    }

    /// Whether some names have to be looked for in processes.
    fn has_names(&self) -> bool {
        self.wishes.iter().any(|wish| wish.name().is_some())
    }

    fn note_once(&mut self, text: String) {
        if self.noted.insert(text.clone()) {
            (self.note)(text);
        }
    }

    fn shortage(&mut self, error: anyhow::Error) -> Result<()> {
        if self.is_starting {
            return Err(error);
        }
        self.note_once(format!("{error:#}; the newest processes come first"));
        Ok(())
    }

    /// Looks the names up in a process as it is now.
    fn look_at(&mut self, pid: u32) -> Result<()> {
        let layout = Layout::read(pid);
        let mut process = self.take_process(pid);
        process.code.clear();
        let mut needs_libraries = false;
        for index in 0..self.wishes.len() {
            let wish = &mut self.wishes[index];
            let Some(name) = wish.name() else { continue };
            let code = self.resolver.in_process(name, &layout);
            wish.found |= !code.is_empty();
            // A user-only trace may still be triggered from the kernel, but libraries come first.
            let is_trigger = matches!(wish.purpose, Purpose::Trigger(_));
            let may_be_kernel = self.setting.traces_kernel || is_trigger && !layout.is_loading();
            if !wish.found
                && self.is_first
                && may_be_kernel
                && self.find_in_kernel(index).unwrap_or(false)
            {
                continue;
            }
            if !self.wishes[index].found && self.is_first && !layout.is_loading() {
                let place = &self.wishes[index].place;
                self.note_once(format!("{place} is not in the program or its libraries; waiting for code that is loaded later"));
            }
            needs_libraries |= !code
                .first()
                .is_some_and(|code| layout.is_in_program(code.start));
            process
                .code
                .extend(code.into_iter().map(|code| (index, code)));
        }
        if needs_libraries && !self.holds {
            self.note_once("the target cannot be held, so new code may run for a moment before its filters and triggers are in place".into());
        }
        process.exit_hook = process.watch_exit.then(|| layout.exit_hook()).flatten();
        needs_libraries |= process.watch_exit && layout.is_loading();
        process.loader_hook = needs_libraries.then(|| layout.loader_hook()).flatten();
        let keeps_starting = needs_libraries && layout.is_loading();
        if needs_libraries || !process.code.is_empty() || process.watch_exit {
            self.processes.insert(0, process);
        }
        self.apply()?;
        self.is_first &= keeps_starting;
        self.is_starting &= keeps_starting;
        Ok(())
    }

    fn take_process(&mut self, pid: u32) -> Process {
        let known = self.processes.iter().position(|process| process.pid == pid);
        known.map_or(
            Process {
                pid,
                ..Process::default()
            },
            |index| self.processes.remove(index),
        )
    }

    /// Has a process wait at its exit, so that the code which it has generated can be copied.
    pub fn watch_exit(&mut self, pid: u32) -> Result<()> {
        if !self.holds
            || self
                .processes
                .iter()
                .any(|process| process.pid == pid && process.watch_exit)
        {
            return Ok(());
        }
        let process = Process {
            watch_exit: true,
            ..self.take_process(pid)
        };
        self.processes.insert(0, process);
        self.look_at(pid)
    }

    /// Follows the births and deaths of processes. A child has its parent's layout.
    pub fn observe(&mut self, record: &Record) {
        match *record {
            Record::Fork {
                pid, parent_pid, ..
            } if pid != parent_pid => {
                let parent = self
                    .processes
                    .iter()
                    .find(|process| process.pid == parent_pid)
                    .cloned();
                self.processes
                    .extend(parent.map(|parent| Process { pid, ..parent }));
            }
            Record::Exit { pid, tid } if pid == tid && proc::threads(pid).len() < 2 => {
                self.processes.retain(|process| process.pid != pid)
            }
            _ => {}
        }
    }

    /// Acts on a trigger's event. The caller then releases the task.
    pub fn handle(&mut self, event: &Event) -> Result<Hit<'_>> {
        let pid = event.origin.pid;
        match self.armed.role(event.trigger) {
            Some(Role::Exec) => {
                self.take_process(pid);
                let watch_exit = self.programs_to_watch > 0
                    && elf::may_call(format!("/proc/{pid}/exe").as_ref(), &MAPPING_CALLS);
                self.programs_to_watch = self.programs_to_watch.saturating_sub(1);
                self.processes.insert(
                    0,
                    Process {
                        pid,
                        watch_exit,
                        ..Process::default()
                    },
                );
                self.look_at(pid)?;
            }
            Some(Role::Loader) => self.look_at(pid)?,
            Some(Role::Exit) => return Ok(Hit::Exiting),
            Some(Role::Wish(index)) => {
                if let Wish {
                    place,
                    purpose: Purpose::Trigger(trigger),
                    ..
                } = &self.wishes[index]
                {
                    return Ok(Hit::Trigger(place, trigger.action));
                }
            }
            None => {}
        }
        Ok(Hit::Nothing)
    }

    /// Disarms everything, and fails if a name was never found.
    pub fn finish(&mut self) -> Result<()> {
        self.armed.set(self.session, &[])?;
        if let Some(wish) = self.wishes.iter().find(|wish| !wish.found) {
            let hint = if self.setting.traces_kernel {
                ""
            } else {
                " (for the kernel's, use --kernel)"
            };
            bail!(
                "{} was never found: no program or library of the target has such a function or name{hint}",
                wish.place
            );
        }
        Ok(())
    }
}
