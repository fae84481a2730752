// SPDX-License-Identifier: MIT OR Apache-2.0

//! What each call of one function did, on a tree of call stacks that they share.

use foldhash::HashMap;
use hypertrace_trace::{Context, Entry, Event, Function, Snapshot, State, Thread};

use crate::labels::ByIndex;

/// How many calls are kept to compare with, at most. They are spread evenly over all.
const SAMPLES: usize = 256;

/// What a node stands for.
#[derive(Clone, Copy)]
pub enum Part<'t> {
    Function(&'t Function),
    /// The kernel, where it was not traced.
    Kernel,
    OffCpu,
    Held,
    /// Other coroutines ran.
    Suspended,
}

impl Part<'_> {
    pub fn name(&self) -> &str {
        match self {
            Self::Function(function) => function.name(),
            Self::Kernel => "[kernel]",
            Self::OffCpu => "[off the CPU]",
            Self::Held => "[held]",
            Self::Suspended => "[suspended]",
        }
    }

    fn key(&self) -> (usize, u8) {
        match self {
            Self::Function(function) => (function.index(), 0),
            Self::Kernel => (0, 1),
            Self::OffCpu => (0, 2),
            Self::Held => (0, 3),
            Self::Suspended => (0, 4),
        }
    }
}

pub struct Node<'t> {
    /// Always an earlier node.
    pub parent: Option<usize>,
    pub part: Part<'t>,
}

#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub calls: u64,
    pub instructions: u64,
    pub time: u64,
}

#[derive(Clone)]
pub struct Call<'t> {
    pub thread: &'t Thread,
    pub start: u64,
    pub duration: Option<u64>,
    pub gaps: u64,
    /// By node, without what its children did.
    pub figures: HashMap<usize, Figures>,
}

#[derive(Default)]
struct Open<'t> {
    call: Option<Call<'t>>,
    /// The node of each frame.
    nodes: Vec<usize>,
    /// The node that was entered last.
    last: usize,
}

pub struct Calls<'t> {
    pub nodes: Vec<Node<'t>>,
    children: HashMap<(Option<usize>, (usize, u8)), usize>,
    threads: ByIndex<Open<'t>>,
    /// Calls of coroutines that are waiting, by when they were made, each with where and since when.
    suspended: HashMap<u64, (Call<'t>, usize, u64)>,
    /// If there is a snapshot, the call that caused it is wanted, and otherwise the slowest.
    snapshot: Option<&'t Snapshot>,
    is_in_snapshot: bool,
    pub wanted: Option<Call<'t>>,
    pub samples: Vec<Call<'t>>,
    /// How many calls have had a duration, and one in how many is a sample.
    pub count: u64,
    stride: u64,
}

impl<'t> Calls<'t> {
    pub fn new(snapshot: Option<&'t Snapshot>) -> Self {
        Self {
            nodes: Vec::new(),
            children: HashMap::default(),
            threads: ByIndex::default(),
            suspended: HashMap::default(),
            snapshot,
            is_in_snapshot: false,
            wanted: None,
            samples: Vec::new(),
            count: 0,
            stride: 1,
        }
    }

    /// A recursive call goes back to the node that its function has on the stack.
    fn child(&mut self, parent: Option<usize>, part: Part<'t>) -> usize {
        *self
            .children
            .entry((parent, part.key()))
            .or_insert_with(|| {
                let mut ancestors = std::iter::successors(parent, |&node| self.nodes[node].parent);
                let is_real = matches!(part, Part::Function(function) if !function.is_inlined());
                ancestors
                    .find(|&node| is_real && self.nodes[node].part.key() == part.key())
                    .unwrap_or_else(|| {
                        self.nodes.push(Node { parent, part });
                        self.nodes.len() - 1
                    })
            })
    }

    fn end(&mut self, call: Call<'t>) {
        let is_wanted = match self.snapshot {
            Some(snapshot) => self.is_in_snapshot && call.thread.tid == snapshot.tid,
            None => call.duration > self.wanted.as_ref().and_then(|it| it.duration),
        };
        if is_wanted {
            self.wanted = Some(call.clone());
        }
        if call.duration.is_some() && call.gaps == 0 {
            self.samples
                .extend(self.count.is_multiple_of(self.stride).then_some(call));
            self.count += 1;
        }
        if self.samples.len() == SAMPLES {
            self.samples = std::mem::take(&mut self.samples)
                .into_iter()
                .step_by(2)
                .collect();
            self.stride *= 2;
        }
    }

    pub fn add(&mut self, context: &Context<'_, 't>, event: &Event) {
        if let Event::Snapshot(snapshot) = event {
            self.is_in_snapshot = self.snapshot.is_some_and(|it| it.number == snapshot.number);
        }
        let (Some(top), now, index) = (
            context.stack.last(),
            context.time.unwrap_or(0),
            context.thread.index(),
        ) else {
            return;
        };
        let mut open = std::mem::take(self.threads.get(index, Open::default));
        let here = open.nodes.last().copied();
        let call = open.call.get_or_insert_with(|| {
            match top
                .called()
                .and_then(|called| self.suspended.remove(&called))
            {
                Some((mut call, node, since)) if matches!(event, Event::Enter(Entry::Ongoing)) => {
                    call.figures
                        .entry(self.child(Some(node), Part::Suspended))
                        .or_default()
                        .time += now.saturating_sub(since);
                    Call {
                        thread: context.thread,
                        ..call
                    }
                }
                _ => Call {
                    thread: context.thread,
                    start: now,
                    duration: None,
                    gaps: 0,
                    figures: HashMap::default(),
                },
            }
        });
        match (*event, here) {
            (Event::Enter(entry), _) => {
                open.last = self.child(here, Part::Function(top.function));
                open.nodes.push(open.last);
                call.figures.entry(open.last).or_default().calls +=
                    u64::from(entry != Entry::Ongoing);
            }
            (Event::Run(run), Some(node)) => {
                call.figures.entry(node).or_default().instructions += u64::from(run.instructions)
            }
            (Event::Elapsed(ns, state), Some(node)) => {
                let node = match state {
                    State::OnCpu if context.in_untraced_kernel && !top.function.in_kernel() => {
                        self.child(here, Part::Kernel)
                    }
                    State::OnCpu => node,
                    State::Descheduled => self.child(here, Part::OffCpu),
                    State::Held => self.child(here, Part::Held),
                };
                call.figures.entry(node).or_default().time += ns;
            }
            (Event::Gap(_), _) => call.gaps += 1,
            (Event::Leave { duration }, _) => {
                open.nodes.pop();
                if let Some(call) = open.call.take_if(|_| open.nodes.is_empty()) {
                    match top
                        .called()
                        .filter(|_| duration.is_none() && call.gaps == 0)
                    {
                        Some(called) => _ = self.suspended.insert(called, (call, open.last, now)),
                        None => self.end(Call { duration, ..call }),
                    }
                }
            }
            _ => {}
        }
        *self.threads.get(index, Open::default) = open;
    }

    /// The figures of `call` for each node, with the time and the instructions of its descendants.
    pub fn totals(&self, call: &Call) -> Vec<Figures> {
        let mut totals = Vec::from_iter(
            (0..self.nodes.len()).map(|node| call.figures.get(&node).copied().unwrap_or_default()),
        );
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if let Some(parent) = node.parent {
                totals[parent].time += totals[index].time;
                totals[parent].instructions += totals[index].instructions;
            }
        }
        totals
    }
}
