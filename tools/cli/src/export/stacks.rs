// SPDX-License-Identifier: MIT OR Apache-2.0

//! The weight of each call stack, as folded text or as a flame graph.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use foldhash::HashMap;
use hypertrace_trace::{Context, Event, State};
use inferno::flamegraph;

use super::{absence, walk_noting_gaps};
use crate::reading::Reading;
use crate::terminal;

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
struct Node<'t> {
    parent: Option<usize>,
    name: &'t str,
    weight: u64,
}

#[derive(Default)]
struct Tree<'t> {
    nodes: Vec<Node<'t>>,
    /// Nodes by their parent and the address of their name, which is quicker to compare.
    children: HashMap<(Option<usize>, *const str), usize>,
    /// The present node of each thread.
    positions: Vec<Option<usize>>,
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

impl<'t> Tree<'t> {
    fn child(&mut self, parent: Option<usize>, name: &'t str) -> usize {
        *self.children.entry((parent, name)).or_insert_with(|| {
            self.nodes.push(Node {
                parent,
                name,
                weight: 0,
            });
            self.nodes.len() - 1
        })
    }

    fn add(&mut self, context: &Context<'_, 't>, event: &Event, weight: Weight) {
        let thread = context.thread;
        let Some(frame) = context.stack.last() else {
            return;
        };
        let name = if thread.name.is_empty() {
            "[unknown]"
        } else {
            &thread.name
        };
        let mut here = self.positions[thread.index()].unwrap_or_else(|| self.child(None, name));
        let (node, amount) = match (*event, weight) {
            (Event::Enter(_), _) => {
                here = self.child(Some(here), frame.function.name());
                (here, 0)
            }
            (Event::Leave { .. }, _) => {
                here = self.nodes[here].parent.unwrap_or(here);
                (here, 0)
            }
            (Event::Run(run), Weight::Instructions) => (here, run.instructions.into()),
            (Event::Elapsed(ns, State::OnCpu), Weight::Time) => (here, ns),
            (Event::Elapsed(ns, state), Weight::Wall) => (
                absence(state).map_or(here, |name| self.child(Some(here), name)),
                ns,
            ),
            _ => return,
        };
        self.nodes[node].weight = self.nodes[node].weight.saturating_add(amount);
        self.positions[thread.index()] = Some(here);
    }

    /// The weights by stack. Threads or functions with the same name are one.
    fn fold(&self) -> BTreeMap<String, u64> {
        let frames: Vec<_> = self.nodes.iter().map(|node| frame(node.name)).collect();
        let mut folded = BTreeMap::<_, u64>::new();
        for (index, node) in self
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| node.weight > 0)
        {
            let path = std::iter::successors(Some(index), |&index| self.nodes[index].parent);
            let mut names: Vec<_> = path.map(|index| frames[index].as_str()).collect();
            names.reverse();
            let total = folded.entry(names.join(";")).or_default();
            *total = total.saturating_add(node.weight);
        }
        folded
    }
}

/// The folded lines, and what they count.
fn lines(reading: &Reading, weight: Option<Weight>) -> Result<(Vec<String>, Weight)> {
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
    let mut tree = Tree {
        positions: vec![None; reading.trace.threads().len()],
        ..Tree::default()
    };
    walk_noting_gaps(reading, false, |context, event| {
        tree.add(context, event, weight)
    })?;
    let lines: Vec<_> = tree
        .fold()
        .into_iter()
        .map(|(stack, weight)| format!("{stack} {weight}"))
        .collect();
    ensure!(!tree.nodes.is_empty(), "there is no call stack to export");
    ensure!(
        !lines.is_empty(),
        "the selection is too short for its clock to tick: use --weight instructions"
    );
    Ok((lines, weight))
}

pub fn write_folded(reading: &Reading, weight: Option<Weight>, out: &mut impl Write) -> Result<()> {
    Ok(lines(reading, weight)?
        .0
        .iter()
        .try_for_each(|line| writeln!(out, "{line}"))?)
}

pub fn write_flamegraph(
    reading: &Reading,
    weight: Option<Weight>,
    out: &mut impl Write,
) -> Result<()> {
    let (lines, weight) = lines(reading, weight)?;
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
        lines.iter().map(String::as_str),
        out,
    )?)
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
