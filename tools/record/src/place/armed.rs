// SPDX-License-Identifier: MIT OR Apache-2.0

//! The triggers that are armed in a session, and what each is for.

use std::collections::HashMap;

use hypertrace_device::{Result, Session, Trigger};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// One that the user asked for, by its index.
    Wish(usize),
    /// A process has a new program.
    Exec,
    /// A process's libraries are changing.
    Loader,
    /// A process is about to exit.
    Exit,
    /// A process has new code, which is to be saved.
    Code,
    /// The kernel has new code, or is about to free some.
    KernelCode,
    /// A thread has a fault.
    Fault,
    /// A thread takes up a goroutine.
    Goroutine,
}

#[derive(Default)]
pub struct Armed {
    now: Vec<(Role, Trigger, u32)>,
    /// Also of those removed, whose events may still be waiting.
    roles: HashMap<u32, Role>,
    /// How many hits those that were removed had missed.
    pub missed: HashMap<Role, u64>,
}

impl Armed {
    pub fn role(&self, id: u32) -> Option<Role> {
        self.roles.get(&id).copied()
    }

    /// Arms `wanted`, in order, and nothing else. Gives those for which there was no room.
    pub fn set(
        &mut self,
        session: &Session,
        wanted: &[(Role, Trigger)],
    ) -> Result<Vec<(Role, hypertrace_device::Error)>> {
        self.remove(session, |armed| !wanted.contains(armed))?;
        let mut crowded_out = Vec::new();
        for (rank, &(role, trigger)) in wanted.iter().enumerate() {
            while !self
                .now
                .iter()
                .any(|armed| (armed.0, armed.1) == (role, trigger))
            {
                match session.add_trigger(&trigger) {
                    Ok(id) => {
                        self.now.push((role, trigger, id));
                        self.roles.insert(id, role);
                    }
                    Err(error) if error.errno() == libc::ENOSPC => {
                        let is_armed = |lesser: &&(Role, Trigger)| {
                            self.now.iter().any(|armed| (armed.0, armed.1) == **lesser)
                        };
                        let Some(least) = wanted[rank + 1..].iter().rfind(is_armed) else {
                            crowded_out.push((role, error));
                            break;
                        };
                        self.remove(session, |armed| armed == least)?;
                    }
                    // A recording is of use without these.
                    Err(error) if matches!(role, Role::Code | Role::KernelCode | Role::Fault) => {
                        crowded_out.push((role, error));
                        break;
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(crowded_out)
    }

    fn remove(
        &mut self,
        session: &Session,
        unwanted: impl Fn(&(Role, Trigger)) -> bool,
    ) -> Result<()> {
        for (role, _, id) in self
            .now
            .extract_if(.., |armed| unwanted(&(armed.0, armed.1)))
        {
            *self.missed.entry(role).or_default() += session.remove_trigger(id)?.missed;
        }
        Ok(())
    }
}
