// SPDX-License-Identifier: MIT OR Apache-2.0

//! One process at the end of a selection: its files, and the last blocks of each thread.

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;
use hypertrace_trace::{Binary, Event, Exit, Last, Module, Run, Selection, Thread, Trace, View};
use object::{Object, ObjectSection, ObjectSegment};

use super::core_file::Core;
use crate::labels::ByIndex;
use crate::reading::{Needs, Reading, describe_thread};

/// How many instructions of the main thread are served by default, and at most. gdb takes about
/// 60 bytes for each. The other threads share a quarter as many.
const WINDOW: u64 = 1_000_000;
const LARGEST_WINDOW: u64 = 50_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    /// From the first instruction to the last.
    Ran(u64, u64),
    Gap,
}

pub struct Task<'t> {
    pub thread: &'t Thread,
    pub blocks: Vec<Block>,
    /// The instruction at which it stands.
    pub next: u64,
    /// From a core file.
    pub registers: Option<String>,
}

impl Task<'_> {
    pub fn id(&self) -> u32 {
        self.thread.tid.filter(|&tid| tid != 0).unwrap_or(1)
    }
}

pub struct Image<'t> {
    module: &'t Module,
    pub binary: &'t Binary,
    /// What to add to its link-time addresses.
    pub bias: u64,
}

impl Image<'_> {
    pub fn dynamic(&self) -> Option<u64> {
        let file = object::File::parse(self.binary.bytes()).ok()?;
        Some(
            file.section_by_name(".dynamic")?
                .address()
                .wrapping_add(self.bias),
        )
    }

    /// The memory from `address` on, if the program cannot have changed it.
    fn constant(&self, address: u64) -> Option<&[u8]> {
        let (file, address) = (
            object::File::parse(self.binary.bytes()).ok()?,
            address.wrapping_sub(self.bias),
        );
        let mut constant = file
            .segments()
            .filter(|segment| !segment.permissions().writable());
        constant.find_map(|segment| {
            segment
                .data()
                .ok()?
                .get(address.checked_sub(segment.address())? as usize..)
                .filter(|it| !it.is_empty())
        })
    }
}

pub struct Process<'t> {
    trace: &'t Trace,
    view: View,
    pub is_64_bit: bool,
    /// The first is the one that matters.
    pub tasks: Vec<Task<'t>>,
    pub images: Vec<Image<'t>>,
    pub signal: i32,
    pub core: Option<Core>,
    pub notes: Vec<String>,
}

/// A thread's blocks, with `None` for a gap.
type Runs<'t> = (&'t Thread, Vec<Option<(View, Run)>>);

/// What the selected threads ran. A thread's time in the kernel is left out, unless it has nothing else.
fn runs<'t>(
    reading: &'t Reading,
    selection: &Selection,
    has_kernel: bool,
) -> Result<Vec<Runs<'t>>> {
    let mut threads = ByIndex::<Runs>::default();
    reading.walk(selection, Needs::BLOCKS_IN_REAL_FRAMES, |context, event| {
        let (_, runs) = threads.get(context.thread.index(), || (context.thread, Vec::new()));
        match *event {
            Event::Run(run) => runs.push(Some((context.view, run))),
            Event::Gap(_) | Event::Snapshot(_) if runs.last().is_some_and(Option::is_some) => {
                runs.push(None)
            }
            _ => {}
        }
        Ok(())
    })?;
    let is_user = |run: &Option<(View, Run)>| run.is_some_and(|(_, run)| run.address >> 63 == 0);
    let mut threads = Vec::from_iter(
        threads
            .into_values()
            .filter(|(_, runs)| runs.iter().any(Option::is_some)),
    );
    for (_, runs) in threads
        .iter_mut()
        .filter(|(_, runs)| !has_kernel && runs.iter().any(is_user))
    {
        runs.retain(|run| run.is_none() || is_user(run));
    }
    Ok(threads)
}

impl<'t> Process<'t> {
    pub fn read(reading: &'t Reading, core: Option<Core>) -> Result<Self> {
        let (trace, mut selection) = (&reading.trace, reading.selection.clone());
        let window = if let Some(Last::Instructions(count)) = selection.last {
            count
        } else {
            WINDOW
        };
        ensure!(
            (1..=LARGEST_WINDOW).contains(&window),
            "gdb can be given from 1 to {LARGEST_WINDOW} instructions"
        );
        let is_whole =
            selection.function.is_none() && !selection.slowest && selection.snapshot.is_none();
        let crash = reading.signals().find(|signal| signal.is_fatal && is_whole);
        let mut triggered = trace
            .snapshots()
            .iter()
            .filter(|it| selection.snapshot.is_none_or(|wanted| wanted == it.number));
        let snapshot = triggered.find(|it| {
            crash.is_none()
                && reading
                    .thread_of(it)
                    .is_some_and(|it| selection.has_thread(it))
        });
        selection.snapshot = snapshot.map(|it| it.number).or(selection.snapshot);
        let has_kernel = snapshot.is_some_and(crate::reading::is_kernel_crash);
        let thread = match crash
            .map(|it| &trace.threads()[it.thread])
            .or(snapshot.and_then(|it| reading.thread_of(it)))
        {
            Some(thread) if selection.function.is_none() => thread,
            _ => {
                selection.last = Some(Last::Instructions(1));
                runs(reading, &selection, has_kernel)?
                    .first()
                    .context("the selection has no instruction")?
                    .0
            }
        };
        let is_sibling = |it: &&Thread| {
            it.pid == thread.pid && it.index() != thread.index() && selection.has_thread(it)
        };
        let siblings = Vec::from_iter(trace.threads().iter().filter(is_sibling).map(Thread::index));
        (selection.threads, selection.last) =
            (vec![thread.index()], Some(Last::Instructions(window)));
        let mut all = runs(reading, &selection, has_kernel)?;
        let last = all
            .first()
            .and_then(|(_, runs)| runs.iter().rev().find_map(|run| *run));
        let (view, last) = last.with_context(|| {
            format!(
                "the selection has no instruction of {}",
                describe_thread(thread)
            )
        })?;
        let served: u64 = all[0]
            .1
            .iter()
            .flatten()
            .map(|(_, run)| u64::from(run.instructions))
            .sum();
        if !siblings.is_empty() && selection.function.is_none() && !selection.slowest {
            (selection.threads, selection.last) =
                (siblings, Some(Last::Instructions(window.div_ceil(4))));
            all.extend(runs(reading, &selection, has_kernel)?);
        }

        let image = |(base, module): (u64, &'t Module)| {
            Some(Image {
                module,
                binary: module.binary()?,
                bias: base.wrapping_sub(module.binary()?.base()),
            })
        };
        let mut process = Self {
            trace,
            view,
            is_64_bit: last.bits() == 64,
            tasks: Vec::new(),
            images: trace.modules(view).into_iter().filter_map(image).collect(),
            signal: crash.map_or(0, |signal| signal.number),
            core,
            notes: Vec::new(),
        };
        if served >= window {
            let who = describe_thread(thread);
            process.notes.push(format!("gdb gets the last {window} instructions of {who}; --last, --time and --function choose others"));
        }
        let ips =
            std::iter::once(crash.and_then(|signal| signal.ip)).chain(std::iter::repeat(None));
        process.tasks = all
            .into_iter()
            .zip(ips)
            .filter_map(|(runs, ip)| process.task(runs, ip))
            .collect();
        ensure!(
            !process.tasks.is_empty(),
            "the selection has no instruction that gdb could show"
        );
        process.add_core(crash.is_some())?;
        Ok(process)
    }

    fn task(&self, (thread, runs): Runs<'t>, next: Option<u64>) -> Option<Task<'t>> {
        // gdb has one memory for all times, so code that has since been replaced is a gap.
        let is_current = |view, run: &Run| {
            let [mut then, mut now] = [[0; 256]; 2];
            let size = run.size.into();
            self.trace.read_code(view, run.address, &mut then[..size])
                == self
                    .trace
                    .read_code(self.view, run.address, &mut now[..size])
        };
        let (mut exits, mut blocks, mut end) = (HashMap::default(), Vec::new(), None);
        for run in runs {
            let known = run.and_then(|(view, run)| {
                let exit = || {
                    self.trace
                        .exit(view, &run)
                        .filter(|_| is_current(view, &run))
                };
                Some((
                    run,
                    (*exits
                        .entry((view, run.address, run.size))
                        .or_insert_with(exit))?,
                ))
            });
            match (known, blocks.last_mut()) {
                (Some((run, (last, _))), Some(Block::Ran(_, before)))
                    if end.is_some_and(|(end, _): (Run, _)| end.end() == run.address) =>
                {
                    *before = last
                }
                (Some((run, (last, _))), _) => blocks.push(Block::Ran(run.address, last)),
                (None, Some(Block::Ran(..))) => blocks.push(Block::Gap),
                (None, _) => {}
            }
            end = known.or(end);
        }
        let (run, (last, exit)) = end?;
        let next = next.or(match exit {
            Exit::Straight | Exit::Far => Some(run.end()),
            Exit::Jump(target) | Exit::Call(target) => target,
            _ => None,
        });
        if next.is_none() {
            // Where its last branch went is unknown, so it stands before that.
            blocks.pop_if(|block| *block == Block::Gap);
            let Block::Ran(start, _) = blocks.pop()? else {
                return None;
            };
            let before = self
                .trace
                .disassemble(self.view, &run)
                .iter()
                .rev()
                .nth(1)
                .map(|(address, _)| *address);
            blocks.extend(
                before
                    .map(|before| Block::Ran(start, before))
                    .or((start < last).then_some(Block::Gap)),
            );
        }
        Some(Task {
            thread,
            blocks,
            next: next.unwrap_or(last),
            registers: None,
        })
    }

    /// Makes sure that the core file is of this very run, and takes the registers from it.
    fn add_core(&mut self, ends_in_crash: bool) -> Result<()> {
        const HEADER: usize = 1024;
        let Some(core) = &self.core else {
            return Ok(());
        };
        let (path, main) = (core.path.display(), &self.tasks[0]);
        if let Some(program) = self.program() {
            let (header, name) = (
                core.memory(program.bias.wrapping_add(program.binary.base())),
                program.module.name(),
            );
            let is_same = header.is_some_and(|it| {
                it.iter()
                    .take(HEADER)
                    .eq(program.binary.bytes().iter().take(HEADER))
            });
            ensure!(
                is_same,
                "{path} is not of this run of {name}: it has another program, or has it at another address; use the core that the recorded run left"
            );
        }
        let Some(own) = core.threads.iter().find(|it| it.tid == main.id()) else {
            bail!(
                "{path} is of another run: it lacks {}; use the core that the recorded run left",
                describe_thread(main.thread)
            );
        };
        ensure!(
            !ends_in_crash || own.next() == main.next,
            "{path} is of another run: it has the thread elsewhere"
        );
        ensure!(
            ends_in_crash || own.next() == main.next,
            "{path} is of a later moment than the end of the selection; leave out --core or the selection"
        );
        for task in &mut self.tasks {
            if let Some(own) = core.threads.iter().find(|it| it.tid == task.id()) {
                (task.next, task.registers) = (own.next(), Some(own.registers()));
            }
        }
        Ok(())
    }

    pub fn program(&self) -> Option<&Image<'t>> {
        self.images.iter().find(|image| image.module.is_program())
    }

    /// gdb takes a stack from the trace only while it replays, and cannot replay the last instruction.
    /// So that comes twice, and the caller has gdb step back once. Tells whether it does.
    pub fn repeat_last_instruction(&mut self) -> bool {
        let has_code = !self.memory(self.tasks[0].next, 1).is_empty();
        let task = &mut self.tasks[0];
        task.blocks
            .extend(has_code.then_some(Block::Ran(task.next, task.next)));
        !task.blocks.is_empty()
    }

    /// As much of the memory at `address` as is known.
    pub fn memory(&self, address: u64, length: usize) -> Vec<u8> {
        let mut buffer = vec![0; length];
        let code = Some(self.trace.read_code(self.view, address, &mut buffer))
            .filter(|code| !code.is_empty());
        let known = code
            .or_else(|| self.core.as_ref()?.memory(address))
            .or_else(|| self.images.iter().find_map(|it| it.constant(address)));
        known.map_or(Vec::new(), |known| known[..known.len().min(length)].into())
    }

    /// What gdb needs of it to find where the program was loaded.
    pub fn auxiliary_vector(&self) -> Option<Vec<u8>> {
        let (program, width) = (self.program()?, if self.is_64_bit { 8 } else { 4 });
        let entry = object::File::parse(program.binary.bytes())
            .ok()?
            .entry()
            .wrapping_add(program.bias);
        // Without the loader's address, gdb takes the program for it and steps over everything.
        let loader = self
            .images
            .iter()
            .find(|it| it.module.name().starts_with("ld-"))
            .map_or(0, |it| it.bias);
        Some(
            [
                libc::AT_ENTRY,
                entry,
                libc::AT_BASE,
                loader,
                libc::AT_NULL,
                0,
            ]
            .iter()
            .flat_map(|word| word.to_le_bytes().into_iter().take(width))
            .collect(),
        )
    }
}
