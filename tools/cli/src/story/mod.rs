// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tells how a thread came to a moment: by its stack, and by the source lines that it ran.

mod history;
mod repeats;
mod site;

pub use history::History;
use repeats::Group;
use serde_json::{Value, json};
pub use site::{Site, Sites};

/// Text for one screen, and the same as JSON.
pub struct Story {
    pub lines: Vec<String>,
    pub json: Value,
}

fn group_lines(group: &Group<Site>, show: fn(&Site) -> String) -> Vec<String> {
    let mut lines = Vec::from_iter(group.items.iter().map(|site| format!("  {}", show(site))));
    match (group.count, &mut lines[..]) {
        (1, _) => {}
        (count, [only]) => *only += &format!("  ({count} times)"),
        (count, all) => {
            let remark = format!("    (these {}, {count} times)", all.len());
            lines.push(remark)
        }
    }
    lines
}

fn groups_json(groups: &[Group<Site>]) -> Value {
    let sites = groups
        .iter()
        .flat_map(|group| group.items.iter().map(|site| (site, group.count)));
    Value::from_iter(sites.map(|(site, count)| {
        let mut object = site.to_json();
        object["repeats"] = count.into();
        object
    }))
}

impl Story {
    pub fn new(kind: &str) -> Self {
        Self {
            lines: Vec::new(),
            json: json!({ "kind": kind }),
        }
    }

    pub fn say(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }

    pub fn heading(&mut self, title: impl Into<String>) {
        self.lines.extend([String::new(), title.into()]);
    }

    /// Adds a stack in at most `room` lines. Its middle gives way.
    pub fn stack(&mut self, title: &str, stack: &[Site], room: usize) {
        const OUTERMOST: usize = 4;
        let groups = repeats::fold(stack);
        let mut lines = Vec::from_iter(
            groups
                .iter()
                .flat_map(|group| group_lines(group, Site::as_frame)),
        );
        if lines.len() > room {
            let left_out = room - OUTERMOST - 1..lines.len() - OUTERMOST;
            lines.splice(
                left_out.clone(),
                [format!(
                    "  ... {} more lines, of {} frames in all",
                    left_out.len(),
                    stack.len()
                )],
            );
        }
        self.heading(title);
        self.lines.extend(lines);
        self.json["stack"] = groups_json(&groups);
    }

    /// Adds the end of a path in at most `room` lines, or else its start.
    pub fn path(&mut self, title: &str, key: &str, path: &[Site], room: usize, keeps_end: bool) {
        let (mut groups, mut used) = (repeats::fold(path), 0);
        let fits = |group: &&Group<Site>| {
            used += group_lines(group, Site::as_step).len();
            used <= room
        };
        match keeps_end {
            true => {
                drop(groups.drain(..groups.len() - groups.iter().rev().take_while(fits).count()))
            }
            false => groups.truncate(groups.iter().take_while(fits).count()),
        }
        if !groups.is_empty() {
            self.heading(title);
        }
        self.lines.extend(
            groups
                .iter()
                .flat_map(|group| group_lines(group, Site::as_step)),
        );
        self.json[key] = groups_json(&groups);
    }
}
