// SPDX-License-Identifier: MIT OR Apache-2.0

//! The blocks that one thread ran, each with its stack.

use hypertrace_trace::{Context, Entry, Event, Exit, Frame, Run, Trace, View};

use super::site::{Detail, Site, Sites};

/// How many blocks a path is made from.
const PATH_BLOCKS: usize = 4000;

pub struct Call<'t> {
    pub caller: Option<usize>,
    pub frame: Frame<'t>,
    pub depth: usize,
    /// How many blocks had run before it began.
    pub blocks_before: usize,
    /// Whether it is a handler, or is called by one.
    pub is_in_handler: bool,
}

#[derive(Clone, Copy)]
pub struct Block {
    pub view: View,
    pub run: Run,
    pub call: usize,
    /// Whether trace is missing before it.
    follows_gap: bool,
}

#[derive(Default)]
pub struct History<'t> {
    pub calls: Vec<Call<'t>>,
    pub blocks: Vec<Block>,
    present: Option<usize>,
    /// The last call that began or ran. The end of a walk leaves all the frames.
    pub last: Option<usize>,
    pub has_gap_at_end: bool,
    /// How many calls had begun before the last gap.
    calls_before_gap: usize,
}

impl<'t> History<'t> {
    pub fn add(&mut self, context: &Context<'_, 't>, event: &Event) {
        match (*event, context.stack.last(), self.present) {
            (Event::Enter(_), Some(&frame), caller) => {
                let is_in_handler = frame.entry() == Entry::Interrupt
                    || caller.is_some_and(|it| self.calls[it].is_in_handler);
                self.calls.push(Call {
                    caller,
                    frame,
                    depth: context.stack.len(),
                    blocks_before: self.blocks.len(),
                    is_in_handler,
                });
                self.present = Some(self.calls.len() - 1);
                self.last = self.present;
            }
            (Event::Leave { .. }, _, Some(call)) => self.present = self.calls[call].caller,
            (Event::Run(run), _, Some(call)) => {
                self.blocks.push(Block {
                    view: context.view,
                    run,
                    call,
                    follows_gap: std::mem::take(&mut self.has_gap_at_end),
                });
                self.last = self.present;
            }
            (Event::Gap(_), ..) => {
                (self.has_gap_at_end, self.calls_before_gap) = (true, self.calls.len())
            }
            _ => {}
        }
    }

    /// `call` and its callers.
    pub fn chain(&self, call: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(call, |&call| self.calls[call].caller)
    }

    /// Whether a gap came while a frame of `call`'s stack was open, be it before the history.
    pub fn spans_gap(&self, call: Option<usize>) -> bool {
        let losses = self.calls.last().map(|call| call.frame.losses());
        self.chain(call).last().is_some_and(|outermost| {
            outermost < self.calls_before_gap
                || Some(self.calls[outermost].frame.losses()) != losses
        })
    }

    /// The address of the last instruction of a block, and what that does.
    pub fn exit(&self, trace: &Trace, block: usize) -> Option<(u64, Exit)> {
        trace.exit(self.blocks[block].view, &self.blocks[block].run)
    }

    /// The stack of `call`, which is at `address` if that is known, the innermost first.
    pub fn stack(
        &self,
        sites: &mut Sites<'t>,
        call: Option<usize>,
        mut address: Option<u64>,
    ) -> Vec<Site> {
        let (mut stack, view) = (
            Vec::new(),
            self.blocks
                .last()
                .map(|block| block.view)
                .unwrap_or_default(),
        );
        for Call {
            frame,
            caller,
            blocks_before,
            ..
        } in self.chain(call).map(|call| &self.calls[call])
        {
            match address {
                Some(address) => stack.extend(sites.frames(view, address).iter().cloned()),
                None => stack.push(Site::of(frame.function)),
            }
            let before = blocks_before
                .checked_sub(1)
                .filter(|&block| Some(self.blocks[block].call) == *caller);
            let seen = before
                .and_then(|block| self.exit(sites.trace, block))
                .map(|(address, _)| address);
            address = match (frame.entry(), frame.return_address()) {
                (Entry::Interrupt, next @ Some(_)) => next,
                // A return address may be on the next line.
                (_, next) => seen.or(next.map(|next| next - 1)),
            };
        }
        stack
    }

    /// The lines or functions that `blocks` went through, leaving out what is after `last` in the last.
    ///
    /// Code with less detail than the best, such as a library's among a program's, is one entry for each stay.
    pub fn path(
        &self,
        sites: &mut Sites<'t>,
        blocks: impl DoubleEndedIterator<Item = usize>,
        last: Option<u64>,
    ) -> Vec<Site> {
        let mut path = Vec::new();
        for (age, block) in blocks
            .rev()
            .take(PATH_BLOCKS)
            .map(|block| self.blocks[block])
            .enumerate()
        {
            let addresses = sites
                .trace
                .disassemble(block.view, &block.run)
                .into_iter()
                .map(|(address, _)| address);
            for address in addresses
                .rev()
                .filter(|&address| age > 0 || last.is_none_or(|last| address <= last))
            {
                path.push(sites.step(block.view, address, block.run.address));
            }
            path.extend(block.follows_gap.then(Site::gap));
        }
        path.reverse();
        let rank = |site: &Site| (site.detail == Detail::Text, site.is_in_program, site.detail);
        let best = path
            .iter()
            .filter(|site| site.detail != Detail::Gap)
            .map(rank)
            .max();
        let is_minor = |site: &Site| site.detail != Detail::Gap && Some(rank(site)) < best;
        path.dedup_by(|next, before| next == before || is_minor(next) && is_minor(before));
        path
    }
}
