// SPDX-License-Identifier: MIT OR Apache-2.0

//! Lists instructions. The text for each is made once and reused.

use foldhash::HashMap;
use hypertrace_trace::{Context, Event, Fold, Run, Sources, State, View};
use serde_json::json;

use super::json;
use super::listing::{Listing, put};
use super::sieve::Sieve;
use crate::terminal::escape;

/// How many blocks' text is kept.
const CACHED_BLOCKS: usize = 10_000;

pub struct Instructions<'r> {
    listing: Listing<'r>,
    sieve: Sieve<'r>,
    /// For each instruction, the text before and after the time and thread.
    blocks: HashMap<(View, u64, u8), Vec<(String, String)>>,
}

fn describe(listing: &Listing, context: &Context, run: &Run) -> Vec<(String, String)> {
    let line = |(address, instruction): (u64, String)| {
        let (location, mut sources) = (context.locate(address), Sources::default());
        let source = sources.line(&location);
        let inlined = (listing.reading.inline == Some(true))
            .then(|| Vec::from_iter(sources.inlined(&location).into_iter().map(|it| it.function)));
        if listing.is_json {
            let fields = json::instruction(&location, &instruction, source, inlined).to_string();
            return (String::new(), fields[1..].into());
        }
        let source = source.map(|line| line.to_string()).unwrap_or_default();
        let inlined = inlined
            .filter(|names| !names.is_empty())
            .map(|names| format!("  [inlined {}]", names.join(" > ")));
        let text = format!(
            "  {:<36}  {instruction:<36}  {source}{}",
            location.to_string(),
            inlined.unwrap_or_default()
        );
        (
            format!("{address:<16x}"),
            escape(text.trim_end()).into_owned(),
        )
    };
    context.disassemble(run).into_iter().map(line).collect()
}

impl<'r> Instructions<'r> {
    pub fn new(listing: Listing<'r>, sieve: Sieve<'r>) -> Self {
        Self {
            listing,
            sieve,
            blocks: HashMap::default(),
        }
    }

    fn list(&mut self, context: &Context, run: &Run) {
        if self.blocks.len() == CACHED_BLOCKS {
            self.blocks.clear();
        }
        let listing = &mut self.listing;
        let lines = self
            .blocks
            .entry((context.view, run.address, run.size))
            .or_insert_with(|| describe(listing, context, run));
        let start = listing
            .is_json
            .then(|| json::line(listing.reading, context, "instruction", json!({})).to_string());
        for (before, after) in lines {
            listing.put(before.as_bytes());
            match &start {
                // The two objects become one.
                Some(start) => put!(listing, "{},", &start[..start.len() - 1]),
                None => listing.stamp(context.time, context.thread.tid),
            }
            listing.put(after.as_bytes());
            listing.end_line();
        }
    }
}

impl<'t> Fold<'t> for Instructions<'_> {
    type Part = Vec<u8>;
    const SLICE: usize = 4 << 10;

    #[inline]
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        match event {
            Event::Run(run) if self.sieve.lets_through(context) => self.list(context, run),
            Event::Run(_)
            | Event::Enter(_)
            | Event::Leave { .. }
            | Event::Elapsed(_, State::OnCpu) => {}
            _ => self.listing.remark(context, event),
        }
    }

    fn resume(&mut self, _: &Context) {}

    fn suspend(&mut self, _: &Context) {}

    fn part(&mut self) -> Vec<u8> {
        self.listing.take()
    }

    fn counts(&mut self, context: &Context) -> bool {
        self.sieve.lets_through(context)
    }
}
