// SPDX-License-Identifier: MIT OR Apache-2.0

//! Programs the session with what has been found.

use std::ops::Range;

use anyhow::{Result, anyhow};
use hypertrace_device::{Action, AddressRange, On, RangeKind, Register, Trigger};

use super::armed::Role;
use super::ranges::{merged, too_many_ranges, widened};
use super::resolve::Target;
use super::syntax::Meaning;
use super::{Placer, Process, Purpose};

/// Where Go keeps the present goroutine.
const R14: Register = Register(14);

impl Placer<'_> {
    /// The functions of every wish, the most important first.
    fn targets(&self) -> impl Iterator<Item = (usize, &Target)> {
        let wishes = self.wishes.iter().enumerate();
        let fixed =
            wishes.flat_map(|(index, wish)| wish.fixed.iter().map(move |code| (index, code)));
        let in_processes = self.processes.iter().flat_map(|process| &process.code);
        fixed.chain(in_processes.map(|(index, code)| (*index, code)))
    }

    /// The likeliest cause of a shortage: a name that means several functions.
    fn ambiguity(&self) -> Option<String> {
        Some(
            self.wishes
                .iter()
                .find(|wish| wish.matches.len() > 1)?
                .describe(),
        )
    }

    pub(super) fn apply(&mut self) -> Result<()> {
        self.apply_ranges()?;
        let wanted = self.triggers();
        for (role, error) in self.armed.set(self.session, &wanted)? {
            match role {
                Role::Wish(index) => self.shortage(
                    anyhow!(error)
                        .context(self.ambiguity().unwrap_or(self.wishes[index].describe())),
                )?,
                Role::Code => self.watches_code = false,
                Role::KernelCode => self.kernel_hooks.clear(),
                Role::Fault => self.setting.notes_signals = false,
                Role::Goroutine => self.note_once(format!(
                    "goroutines cannot be told apart, so calls that wait will have no duration: {error}"
                )),
                Role::Exec | Role::Loader if self.has_names() => self.note_once(format!(
                    "libraries that are loaded later may be missed: {error}"
                )),
                _ => {}
            }
        }
        Ok(())
    }

    fn triggers(&self) -> Vec<(Role, Trigger)> {
        let own = |on| {
            let mut trigger = Trigger::new(on, Action::Nothing);
            trigger.hold = self.holds;
            trigger
        };
        let mut wanted = Vec::from_iter(self.watches_code.then(|| (Role::Code, own(On::Code))));
        if self.has_names() || self.has_go || self.awaits_program {
            wanted.push((Role::Exec, own(On::Exec)));
        }
        if self.setting.notes_signals {
            wanted.push((Role::Fault, Trigger::new(On::Fault, Action::Nothing)));
        }
        let signals =
            self.wishes
                .iter()
                .enumerate()
                .filter_map(|(index, wish)| match wish.place.meaning {
                    Meaning::Signal(signal) => Some((index, On::Signal(signal))),
                    Meaning::FatalSignal => Some((index, On::FatalSignal)),
                    _ => None,
                });
        let entries = self.targets().map(|(index, target)| match target.entry() {
            address if address >> 63 == 0 => (index, On::UserAddress(address)),
            address => (index, On::KernelAddress(address)),
        });
        for (index, on) in signals.chain(entries) {
            if let Purpose::Trigger(mut trigger) = self.wishes[index].purpose {
                trigger.on = on;
                let is_there = |process: &&Process| {
                    process
                        .code
                        .iter()
                        .any(|(_, it)| On::UserAddress(it.entry()) == on)
                };
                if trigger.results.is_some() || !trigger.slower_than.is_zero() {
                    trigger.switch = self
                        .processes
                        .iter()
                        .find(is_there)
                        .and_then(|it| it.goroutine_hook);
                    trigger.register = trigger.switch.map(|_| R14);
                }
                wanted.push((Role::Wish(index), trigger));
            }
        }
        let hooks = |role, hook: fn(&Process) -> Option<u64>| {
            self.processes
                .iter()
                .filter_map(hook)
                .map(move |address| (role, own(On::UserAddress(address))))
        };
        wanted.extend(hooks(Role::Loader, |process| process.loader_hook));
        let goroutines = hooks(Role::Goroutine, |process| process.goroutine_hook);
        wanted.extend(goroutines.filter(|_| self.setting.notes_goroutines).map(
            |(role, mut trigger)| {
                (trigger.hold, trigger.register) = (false, Some(R14));
                (role, trigger)
            },
        ));
        wanted.extend(hooks(Role::Exit, |process| process.exit_hook));
        let kernel = self.kernel_hooks.iter();
        wanted.extend(kernel.map(|&address| (Role::KernelCode, own(On::KernelAddress(address)))));
        // Forked processes have the same addresses.
        let mut distinct = Vec::new();
        for trigger in wanted {
            if !distinct.contains(&trigger) {
                distinct.push(trigger);
            }
        }
        distinct
    }

    fn apply_ranges(&mut self) -> Result<()> {
        let Some((mut config, most)) = self.setting.pt.clone() else {
            return Ok(());
        };
        let to_ranges = |(index, target): (usize, &Target)| match self.wishes[index].purpose {
            Purpose::Range(kind) => {
                // A stop is for getting there at all, which is by the entry.
                let parts = if kind == RangeKind::Stop {
                    &target.parts[..1]
                } else {
                    &target.parts
                };
                let range = |code: &Range<u64>| AddressRange {
                    first: code.start,
                    last: code.end - 1,
                    kind,
                };
                parts.iter().map(range).collect()
            }
            Purpose::Trigger(_) => Vec::new(),
        };
        let functions = Vec::from_iter(
            self.targets()
                .map(to_ranges)
                .filter(|parts| !parts.is_empty()),
        );
        let filters = self
            .wishes
            .iter()
            .any(|wish| matches!(wish.purpose, Purpose::Range(RangeKind::Filter)));
        let mut ranges = merged(functions.iter().flatten().copied(), filters);
        let needed = merged(functions.iter().map(|parts| parts[0]), filters).len();
        if ranges.len() > most as usize && needed <= most as usize {
            ranges = widened(ranges, most as usize);
            self.note_once(format!(
                "with their cold parts, the functions need more than the processor's {most} address \
                 ranges, so the code between some parts is traced too"
            ));
        }
        if ranges.len() > most as usize {
            let error = too_many_ranges(needed, most);
            self.shortage(match self.ambiguity() {
                Some(text) => error.context(text),
                None => error,
            })?;
            ranges.truncate(most as usize);
        }
        if ranges != config.ranges {
            config.ranges = ranges;
            self.session.pt_filter_keeping(&config)?;
            self.setting.pt = Some((config, most));
        }
        Ok(())
    }
}
