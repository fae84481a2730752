// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where the result of a call came from.

use anyhow::{Context, Result};
use hypertrace_trace::{Entry, Last, Snapshot, Thread, Trace};
use serde_json::json;

use super::{begin, function_of, sites, within};
use crate::reading::{Needs, Reading, describe_thread};
use crate::story::{History, Story};
use crate::terminal::escape;

/// How many instructions before the return are looked at.
const RECENT: u64 = 4 << 20;

/// The blocks of `call` and of what it called, but for handlers.
fn blocks_of(history: &History, call: usize) -> Vec<usize> {
    let mut is_own = vec![false; history.calls.len()];
    is_own[call] = true;
    for (index, later) in history.calls.iter().enumerate().skip(call + 1) {
        is_own[index] = later.frame.entry() != Entry::Interrupt
            && later.caller.is_some_and(|caller| is_own[caller]);
    }
    (history.calls[call].blocks_before..history.blocks.len())
        .filter(|&block| is_own[history.blocks[block].call])
        .collect()
}

/// The position in `blocks` and the address of the instruction that made their result.
fn origin(
    trace: &Trace,
    history: &History,
    blocks: &[usize],
    result: Option<i64>,
) -> Option<(usize, u64)> {
    let backwards = blocks.iter().rev().map(|&block| history.blocks[block]);
    let (age, address) = trace.origin_of_result(
        result,
        backwards.map(|it| (it.view, it.run, history.calls[it.call].depth)),
    )?;
    Some((blocks.len() - 1 - age, address))
}

pub fn explain(reading: &Reading, snapshot: &Snapshot, thread: &Thread) -> Result<Story> {
    let (trace, name, result) = (
        &reading.trace,
        function_of(snapshot),
        snapshot.result.unwrap_or(0),
    );
    let (mut selection, mut history) =
        (within(reading, thread, Some(snapshot)), History::default());
    (selection.function, selection.last) = (Some(name.clone()), Some(Last::Instructions(RECENT)));
    reading.walk(
        &selection,
        Needs::BLOCKS_IN_REAL_FRAMES,
        |context, event| {
            history.add(context, event);
            Ok(())
        },
    )?;
    let last = history.blocks.last().map(|block| block.call);
    let root = history
        .chain(last)
        .last()
        .with_context(|| format!("the snapshot has no instruction of {name}"))?;

    let mut story = begin("failed call", thread);
    let error = i32::try_from(-i128::from(result))
        .ok()
        .filter(|error| (1..=133).contains(error));
    let meaning = error.map(|error| std::io::Error::from_raw_os_error(error).to_string());
    let meaning = meaning
        .filter(|_| history.calls[root].frame.function.in_kernel())
        .map(|text| format!(": {text}"));
    let who = describe_thread(thread);
    story.say(format!(
        "{} returned {result}{}, in {who}, in snapshot {}.",
        escape(&name),
        meaning.unwrap_or_default(),
        snapshot.number
    ));
    (
        story.json["function"],
        story.json["result"],
        story.json["snapshot"],
    ) = (json!(name), json!(result), json!(snapshot.number));

    story.json["gap_in_stack"] = history.spans_gap(last).into();
    if history.spans_gap(last) {
        story.say(
            "Beware: the trace of the call has gaps, which may hide where the result came from.",
        );
    }

    let mut blocks = blocks_of(&history, root);
    let mut found = origin(trace, &history, &blocks, Some(result));
    // A wrapper of the C library only passes on what the kernel chose.
    let is_system_call = |call: &usize| {
        history.calls[*call]
            .frame
            .function
            .name()
            .starts_with("__x64_sys_")
    };
    let mut what = "The result".to_owned();
    if let Some(call) = (root + 1..history.calls.len())
        .rfind(is_system_call)
        .filter(|_| result < 0)
    {
        let inside = blocks_of(&history, call);
        if let Some(deeper) = origin(trace, &history, &inside, None) {
            what = format!(
                "Its last system call, {}, failed. That result",
                history.calls[call].frame.function.name()
            );
            (blocks, found) = (inside, Some(deeper));
        }
    }
    let mut sites = sites(reading);
    let Some((position, address)) = found else {
        story.say("The result was not made by any instruction in the trace of the call.");
        let path = history.path(&mut sites, blocks.into_iter(), None);
        story.path("Last lines run, oldest first:", "lines", &path, 50, true);
        return Ok(story);
    };
    let block = history.blocks[blocks[position]];
    let text = trace
        .instruction_at(block.view, address, &block.run)
        .unwrap_or_default();
    let location = trace.locate(block.view, address).to_string();
    story.say(format!(
        "{} comes from: {}, at {}",
        escape(&what),
        escape(&text),
        escape(&location)
    ));
    story.json["instruction"] = json!({"address": format!("{address:#x}"), "text": text, "location": location, "ran": true});
    let stack = history.stack(&mut sites, Some(block.call), Some(address));
    story.stack("Stack there, innermost first:", &stack, 14);
    let path = history.path(
        &mut sites,
        blocks[..=position].iter().copied(),
        Some(address),
    );
    story.path(
        "Lines that led there, oldest first:",
        "lines",
        &path,
        24,
        true,
    );
    // A compiler often loads an error before the test that decides on it.
    let chain = Vec::from_iter(history.chain(Some(block.call)));
    let back = blocks[position..]
        .iter()
        .copied()
        .filter(|&it| chain.contains(&history.blocks[it].call));
    let path = history.path(
        &mut sites,
        back.take(64).collect::<Vec<_>>().into_iter(),
        None,
    );
    story.path(
        "Lines of those calls from there on:",
        "lines_after",
        &path,
        12,
        false,
    );
    Ok(story)
}
