// SPDX-License-Identifier: MIT OR Apache-2.0

//! Programs the session with what has been found.

use std::ops::Range;

use anyhow::{Result, anyhow};
use hypertrace_device::{Action, AddressRange, On, RangeKind, Trigger};

use super::armed::Role;
use super::ranges::{merged, too_many_ranges};
use super::syntax::Meaning;
use super::{Placer, Process, Purpose};

impl Placer<'_> {
    /// The code of every wish, the most important first.
    fn code(&self) -> impl Iterator<Item = (usize, &Range<u64>)> {
        let fixed = self
            .wishes
            .iter()
            .enumerate()
            .flat_map(|(index, wish)| wish.fixed.iter().map(move |code| (index, code)));
        fixed.chain(
            self.processes
                .iter()
                .flat_map(|process| &process.code)
                .map(|(index, code)| (*index, code)),
        )
    }

    pub(super) fn apply(&mut self) -> Result<()> {
        self.apply_ranges()?;
        let wanted = self.triggers();
        for (role, error) in self.armed.set(self.session, &wanted)? {
            match role {
                Role::Wish(index) => {
                    self.shortage(anyhow!(error).context(self.wishes[index].place.to_string()))?
                }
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
        let mut wanted = Vec::new();
        if self.has_names() || self.programs_to_watch > 0 {
            wanted.push((Role::Exec, own(On::Exec)));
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
        let entries = self.code().map(|(index, code)| match code.start >> 63 {
            0 => (index, On::UserAddress(code.start)),
            _ => (index, On::KernelAddress(code.start)),
        });
        for (index, on) in signals.chain(entries) {
            if let Purpose::Trigger(mut trigger) = self.wishes[index].purpose {
                trigger.on = on;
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
        wanted.extend(hooks(Role::Exit, |process| process.exit_hook));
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
        let ranges = self
            .code()
            .filter_map(|(index, code)| match self.wishes[index].purpose {
                Purpose::Range(kind) => Some(AddressRange {
                    first: code.start,
                    last: code.end - 1,
                    kind,
                }),
                Purpose::Trigger(_) => None,
            });
        let filters = self
            .wishes
            .iter()
            .any(|wish| matches!(wish.purpose, Purpose::Range(RangeKind::Filter)));
        let mut ranges = merged(ranges, filters);
        if ranges.len() > most as usize {
            self.shortage(too_many_ranges(ranges.len(), most))?;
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
