// SPDX-License-Identifier: MIT OR Apache-2.0

//! Stacks that are put aside and taken up again.
//!
//! A recorder may have noted which coroutine each switch leads to. Otherwise a stack can only be
//! recognised by where it expects to go on, and what its candidates disagree on is unknown.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::Visit;
use super::event::{Entry, Event, Frame};
use super::stack::{Stack, Target};
use super::thread::Out;
use crate::code::{Function, Role, is_kernel};

/// How many frames of stacks without an identity are remembered.
const MAX_NAMELESS: usize = 1 << 14;
/// How deep in a suspended stack its resumption may show.
const SEARCH: usize = 4;

/// Who can resume a stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    Space(u32),
    /// The kernel's stacks stay with their threads.
    Thread(usize),
}

#[derive(Clone)]
struct Sleeper<'t> {
    owner: Owner,
    /// Each with its time on the CPU so far as its clock.
    frames: Arc<[Frame<'t>]>,
    /// How often trace had been lost by then.
    losses: u32,
}

impl Sleeper<'_> {
    fn expects(&self, owner: Owner, address: u64) -> bool {
        let real = self.frames.iter().rev().filter(|frame| frame.scope == 0);
        self.owner == owner
            && real
                .take(SEARCH)
                .any(|frame| frame.return_address == address)
    }

    /// The innermost frames that all have, as far as they are certain.
    fn common_part<'a>(mut all: impl Iterator<Item = &'a Self>) -> Option<Self>
    where
        Self: 'a,
    {
        let first = all.next()?;
        let place = |frame: &Frame| (frame.index, frame.return_address);
        let shared = all.map(|other| {
            let pairs = first.frames.iter().rev().zip(other.frames.iter().rev());
            pairs.take_while(|(a, b)| place(a) == place(b)).count()
        });
        let Some(count) = shared.min() else {
            return Some(first.clone());
        };
        let frames = first.frames[first.frames.len() - count..]
            .iter()
            .skip_while(|frame| frame.scope != 0);
        Some(Self {
            frames: frames.map(|&frame| Frame { called: 0, ..frame }).collect(),
            ..*first
        })
    }
}

#[derive(Clone, Default)]
pub(super) struct Suspended<'t> {
    named: HashMap<(Owner, u64), Sleeper<'t>>,
    /// The oldest first.
    nameless: VecDeque<Sleeper<'t>>,
    /// At least as many as they have.
    nameless_frames: usize,
}

impl<'t> Suspended<'t> {
    fn add_nameless(&mut self, sleeper: Sleeper<'t>) {
        self.nameless_frames += sleeper.frames.len();
        self.nameless.push_back(sleeper);
        if self.nameless_frames > 2 * MAX_NAMELESS {
            self.nameless_frames = self.nameless.iter().map(|it| it.frames.len()).sum();
            while self.nameless_frames > MAX_NAMELESS
                && let Some(oldest) = self.nameless.pop_front()
            {
                self.nameless_frames -= oldest.frames.len();
            }
        }
    }

    fn take_nameless(&mut self, owner: Owner, address: u64) -> Option<Sleeper<'t>> {
        let expects = |sleeper: &Sleeper| sleeper.expects(owner, address);
        let common = Sleeper::common_part(self.nameless.iter().filter(|it| expects(it)))?;
        self.nameless
            .remove(self.nameless.iter().position(expects)?);
        // Any of the others may have been the one.
        for other in self.nameless.iter_mut().filter(|it| expects(it)) {
            *other = common.clone();
        }
        Some(common)
    }
}

fn owner<V>(out: &Out<V>, address: u64) -> Owner {
    match is_kernel(address) {
        true => Owner::Thread(out.thread.index()),
        false => Owner::Space(out.status.space),
    }
}

impl<'t> Stack<'t> {
    /// Puts the stack aside, in code like that at `address`.
    pub fn suspend(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        name: Option<u64>,
        address: u64,
    ) -> io::Result<()> {
        let freeze = |frame: &Frame<'t>| Frame {
            called: if frame.losses == self.losses {
                frame.called
            } else {
                0
            },
            clock: out.status.clock.wrapping_sub(frame.clock),
            ..*frame
        };
        let sleeper = Sleeper {
            owner: owner(out, address),
            frames: self.frames.iter().map(freeze).collect(),
            losses: out.common.losses,
        };
        let suspended = Arc::make_mut(&mut out.common.suspended);
        match name {
            Some(name) => _ = suspended.named.insert((sleeper.owner, name), sleeper),
            None => suspended.add_nameless(sleeper),
        }
        self.unwind(out, 0, false)
    }

    /// Goes on at `to`, on `sleeper` or else on a stack that is unknown. The present one is empty.
    fn resume(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        sleeper: Option<Sleeper<'t>>,
        to: Target<'t>,
    ) -> io::Result<()> {
        let Some(sleeper) = sleeper else {
            return self.push(
                out,
                to.function,
                if to.is_entry {
                    Entry::Call
                } else {
                    Entry::Ongoing
                },
                0,
            );
        };
        for frame in &*sleeper.frames {
            self.frames.push(Frame {
                called: if sleeper.losses == out.common.losses {
                    frame.called
                } else {
                    0
                },
                clock: out.status.clock.wrapping_sub(frame.clock),
                losses: self.losses,
                ..*frame
            });
            out.event(&self.frames, Event::Enter(Entry::Ongoing))?;
        }
        if !self.return_to(out, to, true)? {
            self.land(out, to.function, true)?;
        }
        Ok(())
    }

    /// Whether some stack expects to go on at `to`, and then what is certain of it.
    fn recognise(
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        to: Target<'t>,
    ) -> Option<Option<Sleeper<'t>>> {
        let (owner, common) = (owner(out, to.address), &mut *out.common);
        common
            .suspended
            .nameless
            .iter()
            .find(|it| it.expects(owner, to.address))?;
        let found = Arc::make_mut(&mut common.suspended).take_nameless(owner, to.address);
        // Otherwise one that the trace has not shown may have been waiting there too.
        let has_seen_all =
            common.losses == 0 && !common.has_wrapped && !out.trace.tasks.was_running(out.thread);
        Some(found.filter(|_| has_seen_all || is_kernel(to.address)))
    }

    /// Switches to the suspended stack that expects a return to `to`, if there is one.
    pub fn resume_expecting(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        to: Target<'t>,
    ) -> io::Result<bool> {
        let Some(sleeper) = Self::recognise(out, to) else {
            return Ok(false);
        };
        self.suspend(out, None, to.address)?;
        self.resume(out, sleeper, to).map(|()| true)
    }

    /// Leaves a goroutine for the scheduler's stack. From here on another thread may resume it.
    pub fn yield_goroutine(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        function: &'t Function,
    ) -> io::Result<()> {
        match self.coroutine.take() {
            Some(name) => self.suspend(out, Some(name), 0)?,
            None => self.unwind(out, 0, false)?,
        }
        self.push(out, function, Entry::Ongoing, 0)
    }

    /// Follows the branch by which `switcher`, the last frame, leaves for another stack.
    pub fn switch(
        &mut self,
        out: &mut Out<'_, '_, 't, impl Visit<'t>>,
        switcher: Frame<'t>,
        to: Target<'t>,
    ) -> io::Result<()> {
        let owner = owner(out, to.address);
        let note = if switcher.role == Role::Restore {
            Default::default()
        } else {
            out.switch(switcher.called)
        };
        let fits = |sleeper: &Sleeper| {
            !to.is_entry
                && sleeper
                    .frames
                    .iter()
                    .any(|frame| Self::is_in(frame, to.function))
        };
        let named = note.to.and_then(|name| {
            Arc::make_mut(&mut out.common.suspended)
                .named
                .remove(&(owner, name))
        });
        let mut sleeper = named.filter(fits);
        if switcher.role == Role::Resume {
            self.coroutine = note.to;
        } else if note.to.is_none() && !to.is_entry {
            let waiting = out
                .common
                .suspended
                .named
                .iter()
                .filter(|(_, it)| it.expects(owner, to.address));
            let mut waiting = Vec::from_iter(waiting.map(|((_, name), it)| (*name, it.clone())));
            waiting.sort_by_key(|(name, _)| *name);
            sleeper = Self::recognise(out, to)
                .unwrap_or_else(|| Sleeper::common_part(waiting.iter().map(|(_, it)| it)));
        }
        match switcher.role {
            Role::Swap => self.suspend(out, note.from, to.address)?,
            // `setcontext` may serve as a `longjmp`.
            Role::Restore
                if sleeper.is_none()
                    && !to.is_entry
                    && self.find(|frame| Self::is_in(frame, to.function)).is_some() =>
            {
                return self.land(out, to.function, true);
            }
            _ => self.unwind(out, 0, false)?,
        }
        self.resume(out, sleeper, to)
    }
}
