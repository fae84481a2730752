// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where the time of one call went, and what it did that a typical call does not.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use hypertrace_trace::Snapshot;
use serde_json::{Value, json};

use super::begin;
use super::calls::{Call, Calls, Figures, Part};
use crate::reading::{Needs, Reading, describe_thread};
use crate::story::Story;
use crate::terminal::{count, duration, escape, shorten};

const TREE_LINES: usize = 32;
const DIFFERENCES: usize = 5;
/// Parts of less than this fraction of the call are summed, and of its excess are not told.
const SMALL: u64 = 50;

struct Tree<'a, 't> {
    calls: &'a Calls<'t>,
    totals: Vec<Figures>,
    /// Those that took time, the longest first.
    children: Vec<Vec<usize>>,
}

/// One line of a tree.
struct Row {
    depth: usize,
    time: u64,
    /// Nodes of which each has nearly all the time of the one before. None for a sum of small parts.
    nodes: Vec<usize>,
    others: usize,
}

impl<'a, 't> Tree<'a, 't> {
    fn new(calls: &'a Calls<'t>, call: &Call) -> Self {
        let (totals, mut children) = (calls.totals(call), vec![Vec::new(); calls.nodes.len()]);
        let mut nodes = Vec::from_iter((0..totals.len()).filter(|&node| totals[node].time > 0));
        nodes.sort_by_key(|&node| Reverse(totals[node].time));
        for node in nodes {
            calls.nodes[node]
                .parent
                .into_iter()
                .for_each(|parent| children[parent].push(node));
        }
        Self {
            calls,
            totals,
            children,
        }
    }

    fn part(&self, node: usize) -> Part<'t> {
        self.calls.nodes[node].part
    }

    fn is_in_kernel(&self, node: usize) -> bool {
        matches!(self.part(node), Part::Function(function) if function.in_kernel())
    }

    fn add_rows(&self, node: usize, depth: usize, least: u64, rows: &mut Vec<Row>) {
        let (Figures { time, calls, .. }, mut nodes, mut last) =
            (self.totals[node], vec![node], node);
        while let Some(&next) = self.children[last].first().filter(|_| depth > 0)
            && self.totals[next].time >= time - time / 20
            && self.totals[next].calls == calls
            && matches!(self.part(next), Part::Function(_))
            && self.is_in_kernel(next) == self.is_in_kernel(last)
        {
            nodes.push(next);
            last = next;
        }
        rows.push(Row {
            depth,
            time,
            nodes,
            others: 0,
        });
        let (large, small): (Vec<_>, Vec<_>) = self.children[last]
            .iter()
            .partition(|&&child| self.totals[child].time >= least);
        large
            .iter()
            .for_each(|&child| self.add_rows(child, depth + 1, least, rows));
        let time = small.iter().map(|&child| self.totals[child].time).sum();
        if !small.is_empty() && (!large.is_empty() || time >= least) {
            rows.push(Row {
                depth: depth + 1,
                time,
                nodes: Vec::new(),
                others: small.len(),
            });
        }
    }

    fn rows(&self, root: usize) -> Vec<Row> {
        let mut least = (self.totals[root].time / SMALL).max(1);
        loop {
            let mut rows = Vec::new();
            self.add_rows(root, 0, least, &mut rows);
            if rows.len() <= TREE_LINES || least > self.totals[root].time / 2 {
                rows.truncate(TREE_LINES);
                return rows;
            }
            least += least.div_ceil(4);
        }
    }

    /// `a > b > c`, of which the middle gives way.
    fn names(&self, nodes: &[usize]) -> String {
        let mut names = Vec::from_iter(
            nodes
                .iter()
                .map(|&node| shorten(self.part(node).name(), 44)),
        );
        while names.len() > 3 && names.iter().map(|name| name.len() + 3).sum::<usize>() > 80 {
            names.remove(1);
            names[1] = "…".into();
        }
        names.join(" > ")
    }

    fn path(&self, node: usize) -> Vec<usize> {
        let mut path = Vec::from_iter(std::iter::successors(Some(node), |&node| {
            self.calls.nodes[node].parent
        }));
        path.reverse();
        path
    }

    fn names_json(&self, nodes: &[usize]) -> Value {
        Value::from_iter(nodes.iter().map(|&node| self.part(node).name().to_owned()))
    }

    fn tell(&self, story: &mut Story, root: usize) {
        story.heading("      time  share    calls  where it went");
        let (whole, mut list) = (self.totals[root].time.max(1), Vec::new());
        for Row {
            depth,
            time,
            nodes,
            others,
        } in self.rows(root)
        {
            let calls = nodes
                .first()
                .map(|&node| self.totals[node].calls)
                .filter(|&calls| calls > 0);
            let enters_kernel = |&node: &usize| {
                self.is_in_kernel(node)
                    && self.calls.nodes[node]
                        .parent
                        .is_some_and(|it| !self.is_in_kernel(it))
            };
            let text = match nodes.first() {
                None => format!("({})", count(others as u64, "smaller part")),
                Some(first) if enters_kernel(first) => format!("[kernel] {}", self.names(&nodes)),
                Some(_) => self.names(&nodes),
            };
            let (share, number) = (
                100.0 * time as f64 / whole as f64,
                calls.map(|it| it.to_string()).unwrap_or_default(),
            );
            story.say(format!(
                "{:>10} {share:>5.0}% {number:>8}  {}{text}",
                duration(time),
                "  ".repeat(depth.min(16))
            ));
            list.push(json!({"depth": depth, "time_ns": time, "calls": calls, "functions": self.names_json(&nodes), "others": others}));
        }
        story.json["tree"] = list.into();
    }

    fn tell_states(&self, story: &mut Story, call: &Call) {
        let mut sums = [
            ("in user code", "user_ns"),
            ("in the kernel", "kernel_ns"),
            ("off the CPU", "descheduled_ns"),
            ("held by the recorder", "held_ns"),
            ("suspended", "suspended_ns"),
        ]
        .map(|it| (it, 0));
        for (&node, figures) in &call.figures {
            sums[match self.part(node) {
                Part::Function(function) => function.in_kernel().into(),
                Part::Kernel => 1,
                Part::OffCpu => 2,
                Part::Held => 3,
                Part::Suspended => 4,
            }]
            .1 += figures.time;
        }
        sums.iter()
            .for_each(|&((_, key), time)| story.json[key] = time.into());
        let parts = sums
            .iter()
            .filter(|(_, time)| *time > 0)
            .map(|((words, _), time)| format!("{} {words}", duration(*time)));
        story.say(format!("Of that, {}.", Vec::from_iter(parts).join(", ")));
    }

    /// The outermost nodes whose calls differ from the `typical`, or else the innermost that took longer.
    fn differences(
        &self,
        root: usize,
        typical: impl Fn(usize) -> Figures,
    ) -> Vec<(u64, usize, Figures)> {
        let excess = |node: usize| self.totals[node].time.saturating_sub(typical(node).time);
        let (least, mut waiting, mut found) =
            ((excess(root) / SMALL).max(1), vec![root], Vec::new());
        while let Some(node) = waiting.pop() {
            let (own, usual) = (self.totals[node], typical(node));
            let larger = Vec::from_iter(
                self.children[node]
                    .iter()
                    .copied()
                    .filter(|&child| excess(child) >= least),
            );
            let is_new = node != root
                && (own.calls > 2 * usual.calls || usual.instructions == 0 && own.instructions > 0);
            let explained = if is_new {
                0
            } else {
                larger.iter().map(|&child| excess(child)).sum()
            };
            let rest = excess(node).saturating_sub(explained);
            found
                .extend((rest >= least && 2 * rest >= excess(node)).then_some((rest, node, usual)));
            waiting.extend(larger.into_iter().filter(|_| !is_new));
        }
        found.sort_by_key(|&(excess, node, _)| (Reverse(excess), node));
        found.truncate(DIFFERENCES);
        found
    }

    fn compare(&self, story: &mut Story, root: usize, others: &[&Call]) {
        let median = |mut values: Vec<u64>| {
            let middle = (values.len() - 1) / 2;
            *values.select_nth_unstable(middle).1
        };
        // Only the nodes of this call matter, and there may be far more in all.
        let own = Vec::from_iter(
            (0..self.totals.len()).filter(|&node| self.totals[node].time > 0 || node == root),
        );
        let all = Vec::from_iter(
            others
                .iter()
                .map(|call| self.calls.totals(call))
                .map(|all| Vec::from_iter(own.iter().map(|&node| all[node]))),
        );
        let column = |node: usize| {
            all.iter().map({
                let position = own.partition_point(|&it| it < node);
                move |totals| totals[position]
            })
        };
        let of = |node, field: fn(Figures) -> u64| median(column(node).map(field).collect());
        let typical = |node| Figures {
            calls: of(node, |it| it.calls),
            instructions: of(node, |it| it.instructions),
            time: of(node, |it| it.time),
        };
        let usual = median(others.iter().filter_map(|call| call.duration).collect());
        story.json["typical"] = json!({"duration_ns": usual, "instructions": typical(root).instructions, "calls": others.len()});
        story.heading(format!(
            "A typical call, the median of {}, takes {} and {} instructions. Unlike that, this one:",
            count(others.len() as u64, "other"), duration(usual), typical(root).instructions
        ));
        let mut list = Vec::new();
        for (excess, node, usual) in self.differences(root, typical) {
            let (own, path) = (self.totals[node], self.path(node));
            let sharers = column(node)
                .filter(|it| it.calls > 0 || it.instructions > 0 || it.time > 0)
                .count();
            let how = match self.part(node) {
                Part::Function(_) if usual.calls == 0 && usual.instructions == 0 => {
                    format!("ran this, which {sharers} of the others did")
                }
                Part::Function(_) if own.calls > 2 * usual.calls => {
                    format!(
                        "called this {}, not {}",
                        count(own.calls, "time"),
                        usual.calls
                    )
                }
                Part::Function(_) if own.instructions > usual.instructions => format!(
                    "ran {} instructions here, not {}",
                    own.instructions, usual.instructions
                ),
                _ => format!(
                    "spent {} here, not {}",
                    duration(own.time),
                    duration(usual.time)
                ),
            };
            story.say(format!(
                "{:>10}  {}",
                format!("+{}", duration(excess)),
                self.names(&path)
            ));
            story.say(format!("{:>10}  {how}", ""));
            list.push(json!({
                "path": self.names_json(&path), "excess_ns": excess, "calls": own.calls, "typical_calls": usual.calls,
                "instructions": own.instructions, "typical_instructions": usual.instructions, "others_with_it": sharers,
            }));
        }
        if list.is_empty() {
            story.say("  did nothing that took longer.");
        }
        story.json["differences"] = list.into();
    }
}

pub fn explain<'t>(
    reading: &'t Reading,
    name: &str,
    snapshot: Option<&'t Snapshot>,
) -> Result<Story> {
    anyhow::ensure!(
        reading.start.is_some(),
        "the trace has no time, so no call is slower than another"
    );
    let (mut selection, mut calls) = (reading.selection.clone(), Calls::new(snapshot));
    (selection.function, selection.slowest) = (Some(name.into()), false);
    // The other snapshots have calls to compare with.
    selection.snapshot.take_if(|_| snapshot.is_some());
    reading.walk(&selection, Needs::INLINED_CALLS, |context, event| {
        calls.add(context, event);
        Ok(())
    })?;
    let call = calls.wanted.as_ref().with_context(|| {
        format!(
            "the selection has no complete call of {name}; {}",
            reading.advice_on(name)
        )
    })?;
    let (tree, root) = (
        Tree::new(&calls, call),
        call.figures.keys().copied().min().unwrap_or(0),
    );
    let whole = call
        .duration
        .or(snapshot.and_then(|it| it.duration))
        .unwrap_or(0);

    let mut story = begin("slow call", call.thread);
    let which = snapshot.map_or(
        format!("the slowest of {}", count(calls.count.max(1), "call")),
        |it| format!("snapshot {}", it.number),
    );
    let (function, start) = (
        tree.part(root),
        reading.since_start(Some(call.start)).unwrap_or(0),
    );
    story.say(format!(
        "{} took {} and {} instructions, in {}, at {}: {which}.",
        escape(&shorten(function.name(), 60)),
        duration(whole),
        tree.totals[root].instructions,
        describe_thread(call.thread),
        duration(start)
    ));
    for (key, value) in [
        ("duration_ns", whole),
        ("start_ns", start),
        ("instructions", tree.totals[root].instructions),
        ("gaps", call.gaps),
    ] {
        story.json[key] = value.into();
    }
    (story.json["function"], story.json["snapshot"]) =
        (function.name().into(), json!(snapshot.map(|it| it.number)));
    if call.duration.is_none() || call.gaps > 0 {
        let covered = duration(tree.totals[root].time);
        story.say(format!("Beware: the trace has only part of it ({covered}, {}). A larger --buffer may hold it all.", count(call.gaps, "gap")));
    }
    tree.tell_states(&mut story, call);
    tree.tell(&mut story, root);
    let is_other = |it: &&Call| {
        it.figures.contains_key(&root)
            && (it.start, it.duration, it.thread.index())
                != (call.start, call.duration, call.thread.index())
    };
    match &Vec::from_iter(calls.samples.iter().filter(is_other))[..] {
        [] => story.heading("The trace has no other complete call to compare with."),
        others => tree.compare(&mut story, root, others),
    }
    Ok(story)
}
