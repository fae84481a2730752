// SPDX-License-Identifier: MIT OR Apache-2.0

//! A run as the branches of each thread, in terms that do not depend on addresses or interrupts.

use std::io;

use anyhow::{Result, bail};
use foldhash::HashMap;
use hypertrace_trace::{Context, Entry, Event, Exit, Location, Module, Run, View};

use crate::labels::{ByIndex, means_module};
use crate::reading::{Needs, Reading};

/// A module, by its number in [`Names`], and an offset in it.
pub type Place = (u32, u64);

/// The outcome of a branch. The source is `None` if it is not compared.
pub type Edge = (Option<Place>, Place);

/// Numbers the modules of both runs alike.
pub struct Names<'a> {
    wanted: &'a [String],
    /// Each with its build id and whether it is compared.
    pub modules: Vec<(String, Vec<u8>, bool)>,
    /// A module that is compared, and of which the runs have different builds.
    clash: Option<String>,
}

impl<'a> Names<'a> {
    pub fn new(wanted: &'a [String]) -> Self {
        Self {
            wanted,
            modules: Vec::new(),
            clash: None,
        }
    }

    fn place(&mut self, Location { module, offset, .. }: Location) -> (Place, bool) {
        let id = module.binary().map_or(&[][..], |binary| binary.build_id());
        let known = self.modules.iter().position(|(name, known, _)| {
            if id.is_empty() {
                name == module.name()
            } else {
                known == id
            }
        });
        let number = known.unwrap_or_else(|| {
            let is_compared = self.is_compared(module);
            if is_compared && self.modules.iter().any(|(name, ..)| name == module.name()) {
                self.clash = Some(module.name().into());
            }
            self.modules
                .push((module.name().into(), id.into(), is_compared));
            self.modules.len() - 1
        });
        ((number as u32, offset), self.modules[number].2)
    }

    fn is_compared(&self, module: &Module) -> bool {
        match self.wanted {
            [] => module.is_program(),
            names => names
                .iter()
                .any(|name| name == "all" || means_module(name, module)),
        }
    }

    pub fn check(&self) -> Result<()> {
        if let Some(name) = &self.clash {
            bail!("the runs are of different builds of {name}, whose branches cannot be matched");
        }
        Ok(())
    }
}

#[derive(Default)]
struct Flow {
    /// The last block: whether it ends in a branch, and where if that is compared.
    last: Option<(Exit, Option<Place>)>,
    /// The depth of the outermost handler on the stack.
    handler: Option<usize>,
}

/// What a walk shows: an event outside handlers, and the edge that led to it.
pub type Visitor<'a, 't> =
    dyn FnMut(&Context<'_, 't>, &Event<'t>, Option<Edge>) -> io::Result<()> + 'a;

pub fn walk<'t>(
    reading: &'t Reading,
    names: &mut Names,
    visit: &mut Visitor<'_, 't>,
) -> Result<()> {
    let mut blocks = HashMap::<(View, u64, u8), (Place, bool, Exit, Place)>::default();
    let mut threads = ByIndex::<Flow>::default();
    let mut describe = |context: &Context, run: &Run| {
        *blocks
            .entry((context.view, run.address, run.size))
            .or_insert_with(|| {
                let (start, is_compared) = names.place(context.locate(run.address));
                let (last, exit) = reading
                    .trace
                    .exit(context.view, run)
                    .unwrap_or((run.address, Exit::Straight));
                (
                    start,
                    is_compared,
                    exit,
                    (start.0, start.1.wrapping_add(last - run.address)),
                )
            })
    };
    reading.walk(
        &reading.selection,
        Needs {
            stacks: true,
            ..Needs::BLOCKS_IN_REAL_FRAMES
        },
        |context, event| {
            let (flow, depth) = (
                threads.get(context.thread.index(), Flow::default),
                context.stack.len(),
            );
            let is_system_call = matches!(flow.last, Some((Exit::Far, _)))
                && context
                    .stack
                    .last()
                    .is_some_and(|top| top.function.in_kernel());
            if matches!(event, Event::Enter(Entry::Interrupt)) && !is_system_call {
                flow.handler.get_or_insert(depth);
            }
            if flow.handler.is_some() {
                flow.handler
                    .take_if(|handler| *handler == depth && matches!(event, Event::Leave { .. }));
                return Ok(());
            }
            let mut edge = None;
            match event {
                Event::Run(run) => {
                    let (start, is_compared, exit, end) = describe(context, run);
                    edge = match flow.last.replace((exit, is_compared.then_some(end))) {
                        // An interrupt may have cut a block in two, and a system call may be restarted.
                        Some((Exit::Straight | Exit::Far, Some(_))) => None,
                        // Where a return leaves the compared code for, its caller has decided.
                        Some((Exit::Return, Some(_))) if !is_compared => None,
                        Some((_, from @ Some(_))) => Some((from, start)),
                        _ => is_compared.then_some((None, start)),
                    };
                }
                Event::Leave { .. } if depth == 1 && reading.selection.function.is_some() => {
                    flow.last = None
                }
                _ => {}
            }
            visit(context, event, edge)
        },
    )
}
