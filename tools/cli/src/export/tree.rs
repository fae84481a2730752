// SPDX-License-Identifier: MIT OR Apache-2.0

//! The weight of each call stack, as one tree that all the decoding threads grow.

use std::hash::BuildHasher;
use std::sync::{Mutex, MutexGuard, PoisonError};

use clap::ValueEnum;
use foldhash::HashMap;
use foldhash::fast::FixedState;
use hypertrace_trace::{Context, Event, Fold, State};

use super::absence;
use crate::labels::ByIndex;
use crate::terminal;

const SHARDS: usize = 256;
/// How many nodes each thread remembers.
const SLOTS: usize = 1 << 14;
/// The parent of the outermost nodes.
pub const ROOT: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Weight {
    /// Nanoseconds on the CPU
    Time,
    /// The same, with time descheduled or held as frames of their own
    Wall,
    /// Instructions, which are exact
    Instructions,
}

/// A call stack: a name on top of another stack.
#[derive(Clone, Copy, Default)]
pub struct Node {
    pub parent: u32,
    pub name: u32,
    pub weight: u64,
}

#[derive(Default)]
struct Shard {
    nodes: Vec<Node>,
    by_key: HashMap<(u32, u32), u32>,
}

/// A node's number is its index in its shard, times the number of shards, plus the shard's.
pub struct Tree {
    /// Threads or functions with the same name are one.
    names: Mutex<HashMap<String, u32>>,
    shards: Vec<Mutex<Shard>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a name from being read as part of the format: as two frames, or as ending in a weight.
fn frame(name: &str) -> String {
    let name = terminal::escape(name).replace(';', ":");
    match name.trim().rsplit_once(' ') {
        Some((start, end)) if end.parse::<f64>().is_ok() => format!("{start}_{end}"),
        // These would begin a comment, or vanish.
        _ if name.starts_with('#') || name.trim().is_empty() => format!("[{name}]"),
        _ => name,
    }
}

impl Tree {
    pub fn new() -> Self {
        Self {
            names: Mutex::default(),
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
        }
    }

    fn name(&self, name: &str) -> u32 {
        let (name, mut names) = (frame(name), lock(&self.names));
        let new = names.len() as u32;
        *names.entry(name).or_insert(new)
    }

    fn child(&self, parent: u32, name: u32, hash: usize) -> u32 {
        let Shard { nodes, by_key } = &mut *lock(&self.shards[hash % SHARDS]);
        *by_key.entry((parent, name)).or_insert_with(|| {
            nodes.push(Node {
                parent,
                name,
                weight: 0,
            });
            ((nodes.len() - 1) * SHARDS + hash % SHARDS) as u32
        })
    }

    fn add(&self, node: u32, weight: u64) {
        if weight > 0 {
            let node =
                &mut lock(&self.shards[node as usize % SHARDS]).nodes[node as usize / SHARDS];
            node.weight = node.weight.saturating_add(weight);
        }
    }

    /// The names in order, and the nodes, which now go by their indices and those of their names.
    pub fn finish(self) -> (Vec<String>, Vec<Node>) {
        let mut names = Vec::from_iter(std::mem::take(&mut *lock(&self.names)));
        names.sort_unstable();
        let mut ranks = vec![0; names.len()];
        names
            .iter()
            .zip(0..)
            .for_each(|((_, name), rank)| ranks[*name as usize] = rank);
        let shards = Vec::from_iter(
            self.shards
                .into_iter()
                .map(|shard| std::mem::take(&mut lock(&shard).nodes)),
        );
        let starts = Vec::from_iter(shards.iter().scan(0, |sum, nodes| {
            Some(std::mem::replace(sum, *sum + nodes.len() as u32))
        }));
        let mut all = Vec::with_capacity(shards.iter().map(Vec::len).sum());
        all.extend(shards.into_iter().flatten().map(|node| Node {
            parent: if node.parent == ROOT {
                ROOT
            } else {
                starts[node.parent as usize % SHARDS] + node.parent / SHARDS as u32
            },
            name: ranks[node.name as usize],
            ..node
        }));
        (names.into_iter().map(|(name, _)| name).collect(), all)
    }
}

/// One thread's stack, beneath which is the thread's name. A node is only made once it has weight.
#[derive(Default)]
struct Path {
    /// Each with the weight that has not been passed on yet.
    names: Vec<(u32, u64)>,
    nodes: Vec<u32>,
}

/// Remembers nodes, with the weight that the tree has yet to get.
struct Recent<'a> {
    tree: &'a Tree,
    slots: Vec<(Node, u32)>,
}

impl Recent<'_> {
    #[inline(always)]
    fn child(&mut self, parent: u32, name: u32) -> &mut (Node, u32) {
        let hash =
            FixedState::default().hash_one(u64::from(parent) << 32 | u64::from(name)) as usize;
        let slot = &mut self.slots[hash % SLOTS];
        if (slot.0.parent, slot.0.name) != (parent, name) {
            self.tree.add(slot.1, slot.0.weight);
            *slot = (
                Node {
                    parent,
                    name,
                    weight: 0,
                },
                self.tree.child(parent, name, hash),
            );
        }
        slot
    }

    #[inline]
    fn pop(&mut self, path: &mut Path) {
        if let Some((name, weight @ 1..)) = path.names.pop() {
            while let Some(&(name, _)) = path.names.get(path.nodes.len()) {
                path.nodes.push(
                    self.child(path.nodes.last().copied().unwrap_or(ROOT), name)
                        .1,
                );
            }
            let (node, _) = self.child(
                path.names
                    .len()
                    .checked_sub(1)
                    .map_or(ROOT, |last| path.nodes[last]),
                name,
            );
            node.weight = node.weight.saturating_add(weight);
        }
        path.nodes.truncate(path.names.len());
    }
}

pub struct Grower<'a> {
    recent: Recent<'a>,
    weight: Weight,
    /// Deeper calls count as their callers.
    depth: usize,
    names: ByIndex<u32>,
    paths: ByIndex<Path>,
    pub has_stacks: bool,
}

impl<'a> Grower<'a> {
    pub fn new(tree: &'a Tree, weight: Weight, depth: usize) -> Self {
        let slots = vec![
            (
                Node {
                    name: u32::MAX,
                    ..Node::default()
                },
                0
            );
            SLOTS
        ];
        Self {
            recent: Recent { tree, slots },
            weight,
            depth,
            names: ByIndex::default(),
            paths: ByIndex::default(),
            has_stacks: false,
        }
    }

    pub fn finish(self) {
        self.recent
            .slots
            .iter()
            .for_each(|(node, number)| self.recent.tree.add(*number, node.weight));
    }
}

impl<'t> Fold<'t> for Grower<'_> {
    type Part = ();

    #[inline(always)]
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        let (Some(top), thread, tree) = (context.stack.last(), context.thread, self.recent.tree)
        else {
            return;
        };
        let path = self.paths.get(thread.index(), || {
            self.has_stacks = true;
            let name = tree.name(if thread.name.is_empty() {
                "[unknown]"
            } else {
                &thread.name
            });
            Path {
                names: vec![(name, 0)],
                nodes: Vec::new(),
            }
        });
        let amount = match (*event, self.weight) {
            (Event::Enter(_), _) if context.stack.len() <= self.depth => {
                return path.names.push((
                    *self
                        .names
                        .get(top.function.index(), || tree.name(top.function.name())),
                    0,
                ));
            }
            (Event::Leave { .. }, _) if context.stack.len() <= self.depth => {
                return self.recent.pop(path);
            }
            (Event::Run(run), Weight::Instructions) => run.instructions.into(),
            (Event::Elapsed(ns, State::OnCpu), Weight::Time | Weight::Wall) => ns,
            (Event::Elapsed(ns, state), Weight::Wall) => {
                path.names
                    .push((tree.name(absence(state).unwrap_or_default()), ns));
                return self.recent.pop(path);
            }
            _ => return,
        };
        if let Some((_, weight)) = path.names.last_mut() {
            *weight = weight.saturating_add(amount);
        }
    }

    fn part(&mut self) {}
}

#[cfg(test)]
mod tests {
    use super::frame;

    #[test]
    fn a_name_stays_one_frame() {
        let names = [
            "f<[u8; 4]>",
            "worker 1",
            "# x",
            " ",
            "a\nb 2",
            "operator new",
        ];
        let frames = [
            "f<[u8: 4]>",
            "worker_1",
            "[# x]",
            "[ ]",
            r"a\nb_2",
            "operator new",
        ];
        assert_eq!(names.map(frame), frames);
    }
}
