// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns records into changes to the threads and their code, and applies those.

use std::ops::Range;

use hypertrace_perfdata::extra::{self, Extra, GapCause, Window};
use hypertrace_perfdata::read::{Origin, Record};

use super::history::{History, Ids};
use super::tasks::Untraced;
use super::{Missed, Signal, Switch};
use crate::Cause;
use crate::code::{Binding, Bytes, Captured, Content, KernelChange, Poke, Symbol, is_kernel, span};

/// The id that stands for the kernel, or for no task in particular.
pub(super) const NO_TASK: u32 = u32::MAX;

/// Something that must be applied in the order of time. There may be millions of switches, so it is
/// kept small.
pub(super) enum Change<'a> {
    Switch { ids: Ids, cpu: u32, out: bool },
    Hold { ids: Ids, end: u64 },
    Gap { ids: Ids, end: u64, cause: Cause },
    Sampled(Ids),
    Coroutine { ids: Ids, id: u64, is_left: bool },
    Rare(Box<Rare<'a>>),
}

pub(super) enum Rare<'a> {
    /// With its CPU.
    Record(Option<u32>, Record<'a>),
    Kernel(Window, KernelChange),
    Version {
        pid: u32,
        range: Range<u64>,
        since: Window,
        content: Content,
    },
    /// A copy of the memory of a process, of which it is not known since when it holds.
    Copy(u32, Captured),
    Signal(Ids, Signal),
}

fn rare(time: u64, change: Rare) -> Option<(u64, Change)> {
    Some((time, Change::Rare(Box::new(change))))
}

fn in_kernel<'a>(since: Window, change: KernelChange) -> Option<(u64, Change<'a>)> {
    rare(since.latest, Rare::Kernel(since, change))
}

impl History {
    /// Takes in what needs no order, and gives the rest back with its time. Code is shared with `file`.
    pub fn read<'a>(
        &mut self,
        file: &Bytes,
        origin: Origin,
        record: Record<'a>,
    ) -> Option<(u64, Change<'a>)> {
        let (time, cpu) = (origin.time, origin.cpu.unwrap_or(u32::MAX));
        let switch = |pid, tid, out| {
            Some((
                time,
                Change::Switch {
                    ids: Ids { pid, tid },
                    cpu,
                    out,
                },
            ))
        };
        match record {
            Record::Cpu(identity) => self.trace.cpu = super::Cpu::from_perf(identity),
            Record::BuildId { path, id } => {
                _ = self.modules.build_ids.insert(path.into(), id.into())
            }
            Record::Release(release) => self.modules.note_release(release),
            Record::KernelSymbol {
                address,
                size,
                name,
            } => {
                let (size, name) = (size.into(), String::from_utf8_lossy(name).into());
                let symbol = Symbol {
                    address,
                    size,
                    name,
                    binding: Binding::Global,
                };
                self.modules.last_generated = Some((address, time));
                return in_kernel(Window::at(time), KernelChange::Generated(symbol));
            }
            Record::KernelSymbolGone { address, size } => {
                return in_kernel(
                    Window::at(time),
                    KernelChange::Gone(span(address, size as usize)),
                );
            }
            Record::TextPoke { address, old, new } => {
                let poke = Poke {
                    address,
                    old: file.share(old),
                    new: file.share(new),
                };
                return in_kernel(Window::at(time), KernelChange::Poke(poke));
            }
            Record::Switch { out } => return switch(origin.pid?, origin.tid?, out),
            Record::TraceStart { pid, tid } => return switch(pid, tid, false),
            Record::Mapping(_)
            | Record::Name { .. }
            | Record::Fork { .. }
            | Record::Exit { .. } => {
                return rare(time, Rare::Record(origin.cpu, record));
            }
            Record::Other { kind, body, .. } => {
                return self.read_extra(file, Extra::parse(kind, body)?);
            }
            _ => {}
        }
        None
    }

    fn read_extra<'a>(&mut self, file: &Bytes, extra: Extra) -> Option<(u64, Change<'a>)> {
        let (kernel, modules) = (&mut self.trace.code.kernel, &mut self.modules);
        let copy = |address, bytes| Captured {
            address,
            bytes: file.share(bytes),
        };
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        match extra {
            Extra::Gap {
                cause,
                pid,
                tid,
                start,
                end,
                ..
            } => {
                let cause = match cause {
                    GapCause::OtherCpu => Cause::UntracedCpu,
                    GapCause::Unfollowed => Cause::Unfollowed,
                    _ => Cause::TraceError,
                };
                return Some((
                    start,
                    Change::Gap {
                        ids: Ids { pid, tid },
                        end,
                        cause,
                    },
                ));
            }
            Extra::Hold {
                pid,
                tid,
                start,
                end,
            } => {
                return Some((
                    start,
                    Change::Hold {
                        ids: Ids { pid, tid },
                        end,
                    },
                ));
            }
            Extra::Code {
                address,
                time,
                bytes,
                ..
            } if is_kernel(address) => {
                let copy = copy(address, bytes);
                if modules.last_generated == Some((address, time)) {
                    let change = KernelChange::Content(copy.range(), Content::Copied(copy));
                    return in_kernel(Window::at(time), change);
                }
                kernel.originals.push(copy);
            }
            Extra::Code {
                pid,
                address,
                time,
                bytes,
            } => {
                modules.add_untimed_copy(pid, address, bytes);
                return rare(time, Rare::Copy(pid, copy(address, bytes)));
            }
            Extra::Version {
                pid,
                address,
                since,
                content,
            } => {
                let (size, content) = match content {
                    extra::Content::Bytes(bytes) => {
                        (bytes.len() as u64, Content::Copied(copy(address, bytes)))
                    }
                    extra::Content::Freed(size) => (size, Content::Freed),
                    extra::Content::Original(size) => (size, Content::Original),
                    extra::Content::Unknown(size) => (size, Content::Unknown),
                    _ => return None,
                };
                let range = span(address, size as usize);
                return match is_kernel(address) {
                    true => in_kernel(since, KernelChange::Content(range, content)),
                    false => rare(
                        since.latest,
                        Rare::Version {
                            pid,
                            range,
                            since,
                            content,
                        },
                    ),
                };
            }
            Extra::Symbols { pid: NO_TASK, text } => kernel.kallsyms.push(file.share(text)),
            Extra::NewSymbols {
                pid: NO_TASK,
                since,
                text,
            } => {
                return in_kernel(since, KernelChange::Symbols(file.share(text)));
            }
            Extra::Symbols { pid, text } => modules.add_jit_map(pid, 0, file.share(text)),
            Extra::NewSymbols { pid, since, text } => {
                modules.add_jit_map(pid, since.earliest, file.share(text))
            }
            Extra::FileId {
                pid: NO_TASK,
                address,
                time,
                id,
            } => {
                kernel.module_ids.insert((time, address), id.into());
            }
            Extra::FileId {
                pid,
                address,
                time,
                id,
            } => {
                modules.file_ids.insert((pid, address, time), id.into());
            }
            Extra::StampedTurns => self.trace.tasks.has_stamped_turns = true,
            Extra::Switcher(name) => self.trace.code.switchers.push(text(name)),
            Extra::Coroutine {
                pid,
                tid,
                time,
                id,
                is_left,
            } => {
                return Some((
                    time,
                    Change::Coroutine {
                        ids: Ids { pid, tid },
                        id,
                        is_left,
                    },
                ));
            }
            Extra::Signal {
                pid,
                tid,
                time,
                number,
                code,
                ip,
                address,
                is_fatal,
            } => {
                let ip = Some(ip).filter(|&ip| ip != 0 || code > 0);
                let signal = Signal {
                    thread: 0,
                    time,
                    number,
                    code,
                    ip,
                    address,
                    is_fatal,
                };
                return rare(time, Rare::Signal(Ids { pid, tid }, signal));
            }
            Extra::Vdso(image) => modules.add_vdso(file.share(image)),
            Extra::Warning(warning) => self.trace.warnings.push(text(warning)),
            Extra::Missed { count, place } => {
                let place = text(place);
                let warning = format!("the trigger at {place} missed {count} of its hits");
                self.trace.warnings.push(warning);
                self.trace.missed.push(Missed { place, count });
            }
            _ => {}
        }
        None
    }

    pub fn apply(&mut self, time: u64, change: Change) {
        match change {
            Change::Switch {
                ids,
                cpu,
                out: true,
            } => self.switch_out(ids, cpu, time),
            Change::Switch {
                ids,
                cpu,
                out: false,
            } => self.switch_in(ids, cpu, time),
            Change::Hold { ids, end } => self.hold(ids, time..end),
            Change::Gap { ids, end, cause } => {
                let thread = if ids.tid == NO_TASK {
                    0
                } else {
                    self.thread(ids, 0)
                };
                let gap = Untraced {
                    thread,
                    time: time..end,
                    cause: Some(cause),
                    snapshot: None,
                };
                self.trace.tasks.untraced.push(gap);
            }
            Change::Sampled(ids) => _ = self.thread(ids, 0),
            Change::Coroutine { ids, id, is_left } => {
                let thread = self.thread(ids, 0);
                let switches = &mut self.trace.tasks.threads[thread as usize].switches;
                // A switch that names both has two notes, in either order.
                let half = switches.pop_if(|last| {
                    !self.trace.code.switchers.is_empty()
                        && last.from.is_none() == is_left
                        && last.to.is_some() == is_left
                });
                let mut switch = half.unwrap_or(Switch {
                    time,
                    ..Switch::default()
                });
                *if is_left {
                    &mut switch.from
                } else {
                    &mut switch.to
                } = Some(id);
                switches.push(switch);
            }
            Change::Rare(change) => match *change {
                Rare::Signal(ids, signal) => {
                    let thread = self.thread(ids, 0) as usize;
                    self.trace.signals.push(Signal { thread, ..signal });
                }
                Rare::Record(cpu, record) => self.apply_record(time, cpu, record),
                Rare::Kernel(since, change) => self.trace.code.kernel.change(since, change),
                Rare::Version {
                    pid,
                    range,
                    since,
                    content,
                } => self.change_code(pid, range, since, &content),
                Rare::Copy(pid, copy) => self.add_copy(pid, time, copy),
            },
        }
    }

    fn apply_record(&mut self, time: u64, cpu: Option<u32>, record: Record) {
        match (cpu, record) {
            (_, Record::Mapping(record)) => match record.pid {
                None => self.modules.map_kernel(&mut self.trace.code, &record),
                // The vsyscall page is emulated, so nothing runs there.
                Some(_) if is_kernel(record.start) => {}
                Some(pid) => {
                    let mapping = self
                        .modules
                        .map_user(&mut self.trace.code, pid, time, &record);
                    self.map(
                        pid,
                        time,
                        span(record.start, record.size as usize),
                        &mapping,
                    );
                }
            },
            (
                _,
                Record::Name {
                    pid,
                    tid,
                    name,
                    exec,
                },
            ) => {
                self.name(Ids { pid, tid }, name);
                if exec {
                    self.exec(Ids { pid, tid }, time);
                }
            }
            (
                _,
                Record::Fork {
                    pid,
                    tid,
                    parent_pid,
                    parent_tid,
                },
            ) => self.fork(
                Ids { pid, tid },
                Ids {
                    pid: parent_pid,
                    tid: parent_tid,
                },
                time,
            ),
            (Some(cpu), Record::Exit { pid, tid }) => self.exit(Ids { pid, tid }, cpu, time),
            _ => {}
        }
    }
}
