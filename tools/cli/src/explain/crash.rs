// SPDX-License-Identifier: MIT OR Apache-2.0

//! How a thread came to a fault, an oops or a trigger.

use anyhow::{Result, ensure};
use hypertrace_record::signal_name;
use hypertrace_trace::{Entry, Exit, Last, Selection, Signal, Snapshot, Thread};
use serde_json::json;

use super::{begin, sites, within};
use crate::reading::{Needs, Reading, describe_thread, is_kernel_crash};
use crate::story::{History, Story};
use crate::terminal::{duration, escape};

/// How many instructions before the moment are looked at, unless `--last` says otherwise.
const RECENT: u64 = 1 << 20;
/// How far a trace's time may be from that of a signal, in nanoseconds.
const SLACK: u64 = 100_000;

/// The signal that matters most, and the faults that its thread had handled before, the latest first.
pub fn signals(reading: &Reading) -> Option<(&Signal, Vec<&Signal>)> {
    let is_fault = |signal: &&Signal| signal.code > 0;
    let crash = reading.signals().find(|it| it.is_fatal && it.ip.is_some());
    let main = crash
        .or(reading.signals().find(|it| it.is_fatal))
        .or(reading.signals().rfind(is_fault))?;
    let earlier = reading
        .signals()
        .rev()
        .filter(|it| it.thread == main.thread && it.time < main.time);
    Some((main, earlier.filter(is_fault).take(16).collect()))
}

fn history<'t>(reading: &'t Reading, mut selection: Selection) -> Result<History<'t>> {
    selection.last = selection.last.or(Some(Last::Instructions(RECENT)));
    let mut history = History::default();
    reading.walk(
        &selection,
        Needs {
            stacks: true,
            ..Needs::BLOCKS_IN_REAL_FRAMES
        },
        |context, event| {
            history.add(context, event);
            Ok(())
        },
    )?;
    Ok(history)
}

/// Where in a history the thread was about to run the instruction at `ip`.
struct Moment {
    ip: Option<u64>,
    call: Option<usize>,
    blocks: usize,
}

impl Moment {
    fn find(reading: &Reading, history: &History, ip: Option<u64>) -> Self {
        // The kernel's handler of the fault, or else the program's.
        let is_handler = |call: &usize| {
            let frame = &history.calls[*call].frame;
            frame.entry() == Entry::Interrupt && ip.is_some() && frame.return_address() == ip
        };
        let view = history
            .blocks
            .last()
            .map(|block| block.view)
            .unwrap_or_default();
        let function = ip.and_then(|ip| reading.trace.locate(view, ip).function);
        let has_ip = |call: &usize| {
            function.is_some_and(|it| it.index() == history.calls[*call].frame.function.index())
        };
        let goes_on = |&handler: &usize| {
            history.blocks[history.calls[handler].blocks_before..]
                .iter()
                .any(|it| Some(it.call) == history.calls[handler].caller)
        };
        let handlers = (0..history.calls.len())
            .rev()
            .filter(is_handler)
            .take_while(|it| !goes_on(it));
        match handlers.last().map(|handler| &history.calls[handler]) {
            Some(handler) => Self {
                ip,
                call: handler.caller,
                blocks: handler.blocks_before,
            },
            None => Self {
                ip,
                call: history.chain(history.last).find(has_ip).or(history.last),
                blocks: history.blocks.len(),
            },
        }
    }

    fn tell<'t>(
        &self,
        story: &mut Story,
        reading: &'t Reading,
        history: &History<'t>,
        title: &str,
    ) {
        let Some(last) = self.blocks.checked_sub(1) else {
            story.say("The trace has nothing of that thread before then.");
            return;
        };
        let (trace, block, mut sites) = (&reading.trace, history.blocks[last], sites(reading));
        let ran = history.exit(trace, last).map(|(address, _)| address);
        let next = self
            .ip
            .and_then(|ip| Some((title, ip, trace.instruction_at(block.view, ip, &block.run)?)));
        let before = || {
            Some((
                "Last instruction",
                ran?,
                trace.instruction_at(block.view, ran?, &block.run)?,
            ))
        };
        if let Some(ip) = self.ip.filter(|_| next.is_none()) {
            story.say(format!("There is no known code at {ip:#x}."));
        }
        let is_at_ip = next.is_some();
        if let Some((title, address, text)) = next.or_else(before) {
            let location = trace.locate(block.view, address).to_string();
            story.say(format!(
                "{title}: {}, at {address:#x} {}",
                escape(&text),
                escape(&location)
            ));
            story.json["instruction"] = json!({"address": format!("{address:#x}"), "text": text, "location": location, "ran": !is_at_ip});
        }
        let (call, address) = if is_at_ip {
            (self.call, self.ip)
        } else {
            (Some(block.call), ran)
        };
        let stack = history.stack(&mut sites, call, address);
        story.stack("Stack, innermost first:", &stack, 24);
        let outermost = history
            .chain(call)
            .last()
            .map(|call| history.calls[call].frame);
        let is_first = |name| matches!(name, "_start" | "clone" | "clone3" | "__clone");
        if outermost.is_some_and(|frame| {
            frame.entry() == Entry::Ongoing && !is_first(frame.function.name())
        }) {
            story.say("  (any older frames began before the trace)");
        }
        story.json["gap_in_stack"] = history.spans_gap(call).into();
        if history.spans_gap(call) {
            story.say(
                "  (there are gaps since the oldest began, so frames may be missing or stale)",
            );
        }
        let handler_of = |call: usize| {
            history
                .chain(Some(call))
                .find(|&it| history.calls[it].frame.entry() == Entry::Interrupt)
        };
        let own = Vec::from_iter(history.chain(call));
        let is_own = |&block: &usize| {
            let call = history.blocks[block].call;
            !history.calls[call].is_in_handler
                || handler_of(call).is_some_and(|handler| own.contains(&handler))
        };
        let mut path = history.path(&mut sites, (0..self.blocks).filter(is_own), None);
        let at_ip = self
            .ip
            .filter(|_| is_at_ip)
            .map(|ip| sites.step(block.view, ip, ip));
        path.extend(at_ip.filter(|site| {
            path.last()
                .is_none_or(|last| last != site && (last.detail <= site.detail))
        }));
        story.path("Last lines run, oldest first:", "lines", &path, 20, true);
        let has_gap = history.has_gap_at_end && self.blocks == history.blocks.len() && is_at_ip;
        if has_gap {
            story.say("Beware: trace is missing between these and that moment.");
        }
        story.json["gap_at_end"] = has_gap.into();
    }
}

fn describe(signal: &Signal) -> String {
    let (name, address) = (signal_name(signal.number), signal.address);
    match (signal.number, signal.code) {
        (libc::SIGSEGV, 1) => format!("{name} for address {address:#x}, which is not mapped"),
        (libc::SIGSEGV, 2) => {
            format!("{name} for address {address:#x}, which does not allow that access")
        }
        (libc::SIGSEGV, libc::SI_KERNEL) => format!("{name} by a general protection fault"),
        (libc::SIGBUS, 1..libc::SI_KERNEL) => format!("{name} for address {address:#x}"),
        _ => name,
    }
}

pub fn explain_signals(
    reading: &Reading,
    (main, earlier): (&Signal, Vec<&Signal>),
) -> Result<Story> {
    let (trace, thread) = (&reading.trace, &reading.trace.threads()[main.thread]);
    let snapshot = trace
        .snapshots()
        .iter()
        .find(|it| it.time.is_none_or(|time| time + SLACK >= main.time));
    let until = |signal: &Signal| {
        let mut selection = within(reading, thread, snapshot.or(trace.snapshots().last()));
        if reading.start.is_some() {
            selection.time =
                Some(selection.time.as_ref().map_or(0, |time| time.start)..signal.time + SLACK);
        }
        history(reading, selection)
    };
    let mut history = until(main)?;
    // The first fault is the oldest whose handler has not got the thread going again.
    let handlers = history
        .chain(history.last)
        .map(|call| &history.calls[call].frame)
        .filter(|it| it.entry() == Entry::Interrupt);
    let interrupted = Vec::from_iter(
        handlers
            .filter_map(|frame| frame.return_address())
            .chain(main.ip),
    );
    let is_unresolved =
        |fault: &&&Signal| main.is_fatal && fault.ip.is_some_and(|ip| interrupted.contains(&ip));
    let first = earlier
        .iter()
        .take_while(is_unresolved)
        .last()
        .copied()
        .unwrap_or(main);
    if first.time != main.time {
        history = until(first)?;
    }

    let mut story = begin("crash", thread);
    let when = reading
        .since_start(Some(first.time))
        .map(|time| format!(", at {}", duration(time)));
    let verb = if first.is_fatal {
        "was killed by"
    } else {
        "got"
    };
    story.say(format!(
        "{} {verb} {}{}.",
        describe_thread(thread),
        describe(first),
        when.unwrap_or_default()
    ));
    match (first.is_fatal, main.is_fatal) {
        (true, _) => {}
        (false, true) => story.say(format!(
            "Its handler ran, and {} then killed it. This is the first fault.",
            signal_name(main.number)
        )),
        (false, false) => story.say("It handled that, the last fault in the selection."),
    }
    story.json["signal"] = crate::report::json::signal(reading, first);
    story.json["killed_by"] = json!(main.is_fatal.then(|| signal_name(main.number)));
    let title = if first.code > 0 {
        "Faulting instruction"
    } else {
        "Next instruction"
    };
    Moment::find(reading, &history, first.ip).tell(&mut story, reading, &history, title);
    Ok(story)
}

pub fn explain_snapshot(reading: &Reading, snapshot: &Snapshot, thread: &Thread) -> Result<Story> {
    let (mut selection, is_crash) = (
        within(reading, thread, Some(snapshot)),
        is_kernel_crash(snapshot),
    );
    selection.without_tracer |= snapshot.reason == "panic";
    let history = history(reading, selection)?;
    ensure!(
        !history.blocks.is_empty(),
        "the snapshot has no instruction of the thread that caused it"
    );
    let mut story = begin(
        if is_crash {
            &snapshot.reason
        } else {
            "trigger"
        },
        thread,
    );
    story.say(match &*snapshot.reason {
        "oops" => format!("The kernel had an oops in {}.", describe_thread(thread)),
        "panic" => format!("The kernel panicked in {}.", describe_thread(thread)),
        place => format!(
            "{} reached {}, in snapshot {}.",
            describe_thread(thread),
            escape(place),
            snapshot.number
        ),
    });
    // The trace of an oops ends just before the instruction that faulted.
    let last = history.blocks.len() - 1;
    let next = match history.exit(&reading.trace, last) {
        Some((_, Exit::Straight)) => Some(history.blocks[last].run.end()),
        Some((_, Exit::Call(target) | Exit::Jump(target))) => target,
        _ => None,
    };
    let title = if snapshot.reason == "oops" {
        "Faulting instruction"
    } else {
        "Next instruction"
    };
    let mut moment = Moment::find(reading, &history, next);
    moment.ip.take_if(|_| snapshot.reason == "panic");
    moment.tell(&mut story, reading, &history, title);
    Ok(story)
}
