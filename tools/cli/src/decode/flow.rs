// SPDX-License-Identifier: MIT OR Apache-2.0

//! Lists instructions and calls. The text for each is made once and reused.

use std::io::Write;

use anyhow::Result;
use foldhash::HashMap;
use hypertrace_trace::{Context, Entry, Event, Function, Run, Sources, State};

use super::listing::Listing;
use crate::terminal::{self, escape};

/// Deeper calls show their depth as a number.
const MAX_INDENT: usize = 48;
/// How many blocks' text is kept.
const CACHED_BLOCKS: usize = 50_000;

/// For each instruction, the text before and after the time and thread.
fn describe(context: &Context, run: &Run, sources: &mut Sources) -> Vec<(String, String)> {
    let line = |(address, instruction): (u64, String)| {
        let location = context.locate(address);
        let source = sources
            .line(&location)
            .map(|line| line.to_string())
            .unwrap_or_default();
        let text = format!(
            "  {:<36}  {instruction:<36}  {source}",
            location.to_string()
        );
        (
            format!("{address:<16x}"),
            escape(text.trim_end()).into_owned(),
        )
    };
    context.disassemble(run).into_iter().map(line).collect()
}

pub fn list_instructions(listing: &mut Listing) -> Result<()> {
    let mut sources = Sources::default();
    let mut blocks = HashMap::default();
    listing.reading.walk(true, |context, event| match event {
        Event::Run(run) => {
            if blocks.len() == CACHED_BLOCKS {
                blocks.clear();
            }
            let block = blocks.entry((context.view, run.address, run.size));
            for (address, text) in block.or_insert_with(|| describe(context, run, &mut sources)) {
                listing.put(address.as_bytes());
                listing.stamp(context.time, context.thread.tid);
                listing.put(text.as_bytes());
                listing.end_line()?;
            }
            Ok(())
        }
        Event::Enter(_) | Event::Leave { .. } | Event::Elapsed(_, State::OnCpu) => Ok(()),
        _ => listing.remark(context, event),
    })
}

/// `name (module)` for each function, by its index.
#[derive(Default)]
struct Labels(Vec<Box<str>>);

impl Labels {
    #[inline]
    fn get(&mut self, function: &Function) -> &str {
        if self.0.len() <= function.index() {
            self.0.resize(function.index() + 1, Box::default());
        }
        let label = &mut self.0[function.index()];
        if label.is_empty() {
            *label = escape(&format!(
                "{} ({})",
                function.name(),
                function.module().name()
            ))
            .into();
        }
        label
    }
}

pub fn list_calls(listing: &mut Listing, returns: bool) -> Result<()> {
    let mut labels = Labels::default();
    let mut begin = |listing: &mut Listing, context: &Context, prefix: &str| {
        let depth = context.stack.len();
        listing.stamp(context.time, context.thread.tid);
        listing.put(&[b' '; 2 * MAX_INDENT][..2 * depth.min(MAX_INDENT)]);
        if depth > MAX_INDENT {
            write!(listing, "[{depth}] ")?;
        }
        listing.put(prefix.as_bytes());
        listing.put(labels.get(context.stack[depth - 1].function).as_bytes());
        std::io::Result::Ok(())
    };
    listing.reading.walk(false, |context, event| match *event {
        Event::Enter(entry) => {
            begin(listing, context, "")?;
            match entry {
                Entry::TailCall => listing.put(b" [tail call]"),
                Entry::Interrupt => listing.put(b" [interrupt]"),
                Entry::Ongoing => listing.put(b" [ongoing]"),
                _ => {}
            }
            listing.end_line()
        }
        Event::Leave { duration } if returns => {
            begin(listing, context, "<- ")?;
            if let Some(duration) = duration {
                write!(listing, " {}", terminal::duration(duration))?;
            }
            listing.end_line()
        }
        Event::Leave { .. } | Event::Run(_) | Event::Elapsed(_, State::OnCpu) => Ok(()),
        _ => listing.remark(context, event),
    })
}
