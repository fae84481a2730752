// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps filters and triggers on the code that they name, wherever and whenever it is loaded.
//!
//! A trigger holds each process after an exec, and another in the loader whenever its libraries
//! change. The names are then looked up afresh, before any of the new code can run. Further
//! triggers let the recorder save code while it exists.

mod apply;
mod armed;
mod ranges;
mod resolve;
mod syntax;
mod wish;

use std::collections::HashSet;
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail, ensure};
use hypertrace_device::{
    Action, AddressRange, Event, PtConfig, RangeKind, Register, Session, Trigger,
};
use hypertrace_perfdata::read::Record;
use hypertrace_trace::nearest_names;

use crate::system::kallsyms::{KERNEL, Kallsyms};
use crate::system::proc::{self, Layout};
use crate::target::Subject;
use armed::{Armed, Role};
pub use ranges::too_many_ranges;
use resolve::{Resolver, Target};
use syntax::Meaning;
pub use syntax::Place;
use wish::Wish;

/// Kernel functions that a task calls once it has loaded a BPF program, a seccomp filter or a module,
/// and as it unloads a module.
const KERNEL_HOOKS: [&str; 4] = [
    "bpf_prog_new_fd",
    "bpf_prog_jit_attempt_done",
    "module_enable_rodata_ro_after_init",
    "module_arch_cleanup",
];

#[derive(Clone, Copy)]
pub enum Purpose {
    Range(RangeKind),
    /// The trigger's `on` is replaced.
    Trigger(Trigger),
}

#[derive(Clone, Default)]
struct Process {
    pid: u32,
    /// The code of wishes, by their indices.
    code: Vec<(usize, Target)>,
    watch_exit: bool,
    loader_hook: Option<u64>,
    exit_hook: Option<u64>,
    goroutine_hook: Option<u64>,
}

/// What the recorder has to do about an event.
pub enum Hit<'p> {
    Nothing,
    /// The user's trigger at this place fired.
    Trigger(&'p Place, Action),
    /// A process waits at its exit.
    Exiting,
    /// The kernel has code that may not last.
    KernelCode,
}

/// An event that only has to be written down.
pub enum Note {
    /// A thread has a fault.
    Fault,

    /// A thread takes up the coroutine in the event, or leaves it.
    Coroutine { is_left: bool },
}

/// The registers of a call's first two arguments: for a switch, the coroutine left and the one taken up.
pub const SWITCH_ARGUMENTS: [Register; 2] = [Register(7), Register(6)];

/// What is traced, and with what means.
#[derive(Default)]
pub struct Setting {
    pub traces_kernel: bool,
    /// Whether faults, and the switches of Go programs, make events.
    pub notes_signals: bool,
    pub notes_goroutines: bool,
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
    /// Whether the module tells of new code.
    watches_code: bool,
    kernel_hooks: Vec<u64>,
    /// Whether a Go program has run, so that each exec is worth a look.
    has_go: bool,
    /// Whether the command has yet to be looked at. It is mapped before its code is watched.
    awaits_program: bool,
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
        let hooked = kallsyms.as_ref().filter(|_| subject.holds);
        let kernel_hooks = hooked
            .iter()
            .flat_map(|symbols| KERNEL_HOOKS.map(|name| symbols.address(name)));
        let kernel_hooks = kernel_hooks.flatten().collect();
        let awaits_program = subject.tasks.launched && setting.notes_goroutines;
        let mut placer = Self {
            session,
            setting,
            wishes: wishes.into_iter().map(Wish::new).collect(),
            processes: Vec::new(),
            resolver: Resolver::default(),
            kallsyms,
            armed: Armed::default(),
            holds: subject.holds,
            watches_code: true,
            kernel_hooks,
            has_go: false,
            awaits_program,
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
            Meaning::Address(address) => wish
                .fixed
                .push(Target::plain(address..address.saturating_add(1))),
            Meaning::Addresses(first, last) => {
                ensure!(is_range, "a trigger takes one address");
                wish.fixed
                    .push(Target::plain(first..last.saturating_add(1)));
            }
            Meaning::Signal(_) | Meaning::FatalSignal => {
                ensure!(!is_range, "a signal is for triggers")
            }
            Meaning::Name(name)
                if has_process && name.module.as_deref().unwrap_or(&name.name) != KERNEL =>
            {
                return Ok(());
            }
            Meaning::Name(name) => {
                let hint = if has_process {
                    ""
                } else {
                    "; a name in user code needs a command or a process as the target"
                };
                if !self.find_in_kernel(index)? {
                    let names = self.kallsyms.iter().flat_map(Kallsyms::names);
                    self.wishes[index].similar = nearest_names(&name.name, names);
                    bail!(
                        "the kernel has no such function or module{hint}{}",
                        self.wishes[index].suggestion()
                    );
                }
            }
        }
        let wish = &mut self.wishes[index];
        let is_kernel = wish.fixed.iter().any(|code| code.entry() >> 63 != 0);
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
        wish.note_found(&wish.fixed.clone());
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
            wish.note_found(&code);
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
                let wish = &mut self.wishes[index];
                let names = self.resolver.names(&layout).into_iter();
                let names = names.chain(self.kallsyms.iter().flat_map(Kallsyms::names));
                wish.similar = nearest_names(
                    &wish.name().map(|it| it.name.clone()).unwrap_or_default(),
                    names,
                );
                let (place, suggestion) = (&wish.place, wish.suggestion());
                let text = format!(
                    "{place} is not in the program or its libraries, so it must be loaded later{suggestion}"
                );
                self.note_once(text);
            }
            needs_libraries |= !code
                .first()
                .is_some_and(|code| layout.is_in_program(code.entry()));
            process
                .code
                .extend(code.into_iter().map(|code| (index, code)));
        }
        if needs_libraries && !self.holds {
            self.note_once("the target cannot be held, so new code may run for a moment before its filters and triggers are in place".into());
        }
        process.exit_hook = process
            .watch_exit
            .then(|| resolve::exit_hook(&layout))
            .flatten();
        needs_libraries |= process.watch_exit && layout.is_loading();
        process.loader_hook = needs_libraries
            .then(|| resolve::loader_hook(&layout))
            .flatten();
        let keeps_starting = needs_libraries && layout.is_loading();
        process.goroutine_hook = resolve::goroutine_hook(&layout);
        self.has_go |= process.goroutine_hook.is_some();
        if needs_libraries
            || !process.code.is_empty()
            || process.watch_exit
            || process.goroutine_hook.is_some()
        {
            self.processes.insert(0, process);
        }
        self.apply()?;
        let ambiguous = self.wishes.iter().filter(|wish| wish.matches.len() > 1);
        for text in Vec::from_iter(ambiguous.map(Wish::describe)) {
            self.note_once(text);
        }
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
            Record::Exit { pid, tid } => self
                .processes
                .retain(|process| process.pid != pid || !proc::ends_with(pid, tid)),
            Record::Name {
                pid, exec: true, ..
            } if !(self.has_names() || self.has_go) => _ = self.take_process(pid),
            _ => {}
        }
    }

    /// What a trigger's event means, if it holds nobody and needs no action.
    pub fn note(&self, event: &Event) -> Option<Note> {
        match self.armed.role(event.trigger)? {
            Role::Fault => Some(Note::Fault),

            Role::Goroutine => Some(Note::Coroutine { is_left: false }),
            Role::Wish(index) => match self.wishes[index].purpose {
                Purpose::Trigger(trigger) => Some(Note::Coroutine {
                    is_left: trigger.register? == SWITCH_ARGUMENTS[0],
                }),
                Purpose::Range(_) => None,
            },
            _ => None,
        }
    }

    /// Acts on a trigger's event. The caller then releases the task.
    pub fn handle(&mut self, event: &Event) -> Result<Hit<'_>> {
        let pid = event.origin.pid;
        match self.armed.role(event.trigger) {
            Some(Role::Exec) => {
                self.awaits_program = false;
                self.take_process(pid);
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
            Some(Role::KernelCode) => return Ok(Hit::KernelCode),
            Some(Role::Code)
                if self.setting.notes_goroutines && !self.has_go && resolve::runs_go(pid) =>
            {
                self.look_at(pid)?
            }
            _ => {}
        }
        Ok(Hit::Nothing)
    }

    /// Whether the target waits until its new code has been saved.
    pub fn holds_at_code(&self) -> bool {
        self.holds && self.watches_code
    }

    /// The address ranges in force.
    pub fn ranges(&self) -> &[AddressRange] {
        self.setting
            .pt
            .as_ref()
            .map_or(&[], |(config, _)| &config.ranges)
    }

    /// The places whose triggers do `action` and have missed hits, once they are disarmed.
    pub fn missed(&self, action: Action) -> impl Iterator<Item = (&Place, u64)> {
        self.wishes
            .iter()
            .enumerate()
            .filter_map(move |(index, wish)| match wish.purpose {
                Purpose::Trigger(trigger) if trigger.action == action => {
                    let missed = self
                        .armed
                        .missed
                        .get(&Role::Wish(index))
                        .filter(|&&missed| missed > 0);
                    Some((&wish.place, *missed?))
                }
                _ => None,
            })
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
                "{} was never found: no program or library of the target has such a function or name{hint}{}",
                wish.place,
                wish.suggestion()
            );
        }
        Ok(())
    }
}
