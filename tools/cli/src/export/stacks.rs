// SPDX-License-Identifier: MIT OR Apache-2.0

//! Call stacks with their weights, as folded text or as a flame graph.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, ensure};
use inferno::flamegraph;

use super::tree::{Grower, Node, ROOT, Tree, Weight};
use crate::reading::{Inline, Needs, Reading};
use crate::terminal;

/// Folded text beyond these sizes gets a warning, and is refused unless a depth was chosen.
const LARGE: u64 = 256 << 20;
const ABSURD: u64 = 16 << 30;
/// How much text a thread formats at a time.
const CHUNK: u64 = 1 << 20;
/// The most frames of a stack in a picture, unless another depth was chosen.
const PICTURE_DEPTH: usize = 1000;
/// The most folded text that a picture is drawn from.
const PICTURE_TEXT: u64 = 96 << 20;
/// Frames narrower than this fraction of a picture are not drawn.
const NARROWEST: u64 = 10_000;

/// The nodes of a tree, each followed by its descendants.
struct Stacks {
    names: Vec<String>,
    nodes: Vec<Node>,
    /// The size of each node's stack as text, with a byte after each name.
    sizes: Vec<u64>,
}

impl Stacks {
    fn new((names, unordered): (Vec<String>, Vec<Node>)) -> Self {
        // Each node's children, by a counting sort. Those of the root come first.
        let bucket = |node: u32| node.wrapping_add(1) as usize;
        let mut starts = vec![0u32; unordered.len() + 2];
        unordered
            .iter()
            .for_each(|node| starts[bucket(node.parent)] += 1);
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut children = vec![0u32; unordered.len()];
        for (node, index) in unordered.iter().zip(0..) {
            starts[bucket(node.parent)] -= 1;
            children[starts[bucket(node.parent)] as usize] = index;
        }
        let mut stacks = Self {
            names,
            nodes: Vec::with_capacity(unordered.len()),
            sizes: Vec::with_capacity(unordered.len()),
        };
        let mut waiting = vec![(ROOT, ROOT)];
        while let Some((old, parent)) = waiting.pop() {
            let mut new = ROOT;
            if let Some(&node) = unordered.get(old as usize) {
                new = stacks.nodes.len() as u32;
                stacks
                    .sizes
                    .push(stacks.size(parent) + stacks.names[node.name as usize].len() as u64 + 1);
                stacks.nodes.push(Node { parent, ..node });
            }
            let own = &mut children[starts[bucket(old)] as usize..starts[bucket(old) + 1] as usize];
            own.sort_unstable_by_key(|&child| unordered[child as usize].name);
            waiting.extend(own.iter().rev().map(|&child| (child, new)));
        }
        stacks
    }

    fn size(&self, node: u32) -> u64 {
        self.sizes.get(node as usize).copied().unwrap_or(0)
    }

    /// About how much text the line of a node takes.
    fn line_size(&self, index: usize) -> u64 {
        self.nodes[index]
            .weight
            .checked_ilog10()
            .map_or(0, |digits| self.sizes[index] + u64::from(digits) + 2)
    }

    fn text_size(&self) -> u64 {
        (0..self.nodes.len())
            .map(|index| self.line_size(index))
            .sum()
    }

    fn format(&self, range: Range<usize>, text: &mut Vec<u8>) -> io::Result<()> {
        let outermost = self
            .nodes
            .get(range.start)
            .and_then(|first| self.nodes.get(first.parent as usize));
        let callers = Vec::from_iter(std::iter::successors(outermost, |node| {
            self.nodes.get(node.parent as usize)
        }));
        let mut stack = Vec::from_iter(
            callers
                .iter()
                .rev()
                .flat_map(|node| self.names[node.name as usize].bytes().chain(*b";")),
        );
        for node in &self.nodes[range] {
            stack.truncate(self.size(node.parent) as usize);
            stack.extend_from_slice(self.names[node.name as usize].as_bytes());
            if node.weight > 0 {
                text.extend_from_slice(&stack);
                writeln!(text, " {}", node.weight)?;
            }
            stack.push(b';');
        }
        Ok(())
    }

    /// Has `jobs` threads take turns at formatting.
    fn write(&self, jobs: usize, out: &mut impl Write) -> io::Result<()> {
        let (mut chunks, mut start, mut size) = (Vec::new(), 0, 0);
        for index in 0..self.nodes.len() {
            size += self.line_size(index);
            if size >= CHUNK || index + 1 == self.nodes.len() {
                chunks.push(start..index + 1);
                (start, size) = (index + 1, 0);
            }
        }
        let (chunks, jobs) = (&chunks, jobs.min(chunks.len()));
        thread::scope(|scope| {
            let start = |first| {
                let ((send_text, texts), (send_spare, spares)) =
                    (mpsc::sync_channel(1), mpsc::channel());
                thread::Builder::new().spawn_scoped(scope, move || {
                    chunks
                        .iter()
                        .skip(first)
                        .step_by(jobs)
                        .try_for_each(|chunk| {
                            let mut text = spares.try_recv().unwrap_or_default();
                            send_text
                                .send(self.format(chunk.clone(), &mut text).map(|()| text))
                                .ok()
                        })
                })?;
                Ok((texts, send_spare))
            };
            let workers = (0..jobs).map(start).collect::<io::Result<Vec<_>>>()?;
            for (texts, spares) in workers.iter().cycle().take(chunks.len()) {
                let mut text: Vec<u8> = texts.recv().map_err(io::Error::other)??;
                out.write_all(&text)?;
                text.clear();
                let _ = spares.send(text);
            }
            Ok(())
        })
    }

    /// Counts each stack that weighs less than `least`, with its descendants, as its caller.
    fn prune(&mut self, least: u64) {
        let mut totals = Vec::from_iter(self.nodes.iter().map(|node| node.weight));
        for index in (0..self.nodes.len()).rev() {
            let parent = self.nodes[index].parent as usize;
            if parent < self.nodes.len() {
                totals[parent] = totals[parent].saturating_add(totals[index]);
                let moved = if totals[index] < least {
                    std::mem::take(&mut self.nodes[index].weight)
                } else {
                    0
                };
                self.nodes[parent].weight = self.nodes[parent].weight.saturating_add(moved);
            }
        }
    }
}

/// The stacks of the selection, and what their weights count.
fn gather(
    reading: &Reading,
    weight: Option<Weight>,
    depth: usize,
    inline: Inline,
) -> Result<(Stacks, Weight)> {
    let timed = reading.start.is_some();
    let weight = weight.unwrap_or(if timed {
        Weight::Time
    } else {
        Weight::Instructions
    });
    ensure!(
        timed || weight == Weight::Instructions,
        "the trace has no time: use --weight instructions"
    );
    let (tree, needs) = (
        Tree::new(),
        Needs {
            inline,
            warning_of_gaps: true,
            ..Needs::CALLS
        },
    );
    let growers = reading.fold(needs, || Grower::new(&tree, weight, depth), Ok)?;
    ensure!(
        growers.iter().any(|grower| grower.has_stacks),
        "there is no call stack to export"
    );
    growers.into_iter().for_each(Grower::finish);
    let stacks = Stacks::new(tree.finish());
    ensure!(
        !stacks.nodes.is_empty(),
        "the selection is too short for its clock to tick: use --weight instructions"
    );
    Ok((stacks, weight))
}

pub fn write_folded(
    reading: &Reading,
    weight: Option<Weight>,
    depth: Option<usize>,
    out: &mut impl Write,
) -> Result<()> {
    let (stacks, _) = gather(
        reading,
        weight,
        depth.unwrap_or(usize::MAX),
        Inline::OnRequest,
    )?;
    let size = stacks.text_size();
    let remark = format!(
        "the folded text takes {}, since each line has a whole stack; --depth N limits those",
        terminal::size(size)
    );
    ensure!(size < ABSURD || depth.is_some(), remark);
    if size >= LARGE {
        terminal::warn(remark);
    }
    Ok(stacks.write(reading.jobs(), out)?)
}

pub fn write_flamegraph(
    reading: &Reading,
    weight: Option<Weight>,
    depth: Option<usize>,
    out: &mut impl Write,
) -> Result<()> {
    let (mut stacks, weight) = gather(
        reading,
        weight,
        depth.unwrap_or(PICTURE_DEPTH),
        Inline::UnlessRefused,
    )?;
    let mut depths = Vec::with_capacity(stacks.nodes.len());
    stacks.nodes.iter().for_each(|node| {
        depths.push(
            depths
                .get(node.parent as usize)
                .map_or(0, |depth| depth + 1),
        )
    });
    if depth.is_none()
        && depths
            .iter()
            .any(|&depth: &u32| depth as usize >= PICTURE_DEPTH)
    {
        terminal::warn(format_args!(
            "calls deeper than {PICTURE_DEPTH} are drawn as their callers; --depth N sets another limit"
        ));
    }
    let total = stacks
        .nodes
        .iter()
        .fold(0, |sum: u64, node| sum.saturating_add(node.weight));
    let mut least = total / NARROWEST;
    stacks.prune(least);
    while stacks.text_size() > PICTURE_TEXT {
        ensure!(
            least < total,
            "the stacks are too deep for a picture; use a smaller --depth"
        );
        least = least.saturating_mul(2).max(2);
        stacks.prune(least);
    }
    let mut text = Vec::with_capacity(stacks.text_size() as usize);
    stacks.format(0..stacks.nodes.len(), &mut text)?;
    drop(stacks);
    let (title, unit) = match weight {
        Weight::Time => ("Time on the CPU", "ns"),
        Weight::Wall => ("Elapsed time", "ns"),
        Weight::Instructions => ("Instructions", "instructions"),
    };
    let mut options = flamegraph::Options::default();
    (options.title, options.count_name) = (title.into(), unit.into());
    options.deterministic = true;
    Ok(flamegraph::from_lines(
        &mut options,
        str::from_utf8(&text)?.lines(),
        out,
    )?)
}
