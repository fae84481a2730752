// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace diff`: where two runs part.

mod branches;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use branches::{Edge, Names, Place};
use foldhash::HashMap;
use hypertrace_trace::{Event, Location, Sources, Thread};

use crate::labels::{ByIndex, label};
use crate::reading::{Choice, Reading, describe_thread};
use crate::story::{History, Sites, Story};
use crate::terminal::{self, count, escape};

/// Each takes four bytes.
const MOST_BRANCHES: usize = 1 << 28;
/// How many branches before and after the parting are looked at.
const AROUND: usize = 2000;
const LISTED: usize = 6;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 0 if the runs are the same, 1 if they differ, and 2 on an error."
)]
pub struct Args {
    /// Two recordings of the same build
    #[arg(num_args = 2, required = true, value_names = ["A", "B"])]
    files: Vec<PathBuf>,
    /// Compare the code of these programs and libraries, or of `all` [default: the program]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    module: Vec<String>,
    #[command(flatten)]
    choice: Choice,
}

struct Path<'t> {
    thread: &'t Thread,
    /// By their numbers.
    edges: Vec<u32>,
    /// How many edges came before its first gap.
    gap: Option<usize>,
}

struct Run<'t> {
    reading: &'t Reading,
    /// Of the threads that ran compared code, in the order of their births.
    paths: Vec<Path<'t>>,
    blocks: HashMap<Place, Location<'t>>,
}

impl<'t> Run<'t> {
    fn read(
        reading: &'t Reading,
        names: &mut Names,
        numbers: &mut HashMap<Edge, u32>,
    ) -> Result<Self> {
        let (mut paths, mut blocks, mut total) = (ByIndex::default(), HashMap::default(), 0);
        branches::walk(reading, names, &mut |context, event, edge| {
            let path = paths.get(context.thread.index(), || Path {
                thread: context.thread,
                edges: Vec::new(),
                gap: None,
            });
            match (event, edge) {
                (Event::Run(run), Some(edge)) => {
                    let new = numbers.len() as u32;
                    path.edges.push(*numbers.entry(edge).or_insert(new));
                    blocks
                        .entry(edge.1)
                        .or_insert_with(|| context.locate(run.address));
                    total += 1;
                }
                (Event::Gap(_), _) => _ = path.gap.get_or_insert(path.edges.len()),
                _ => {}
            }
            match total > MOST_BRANCHES {
                true => Err(io::Error::other(format!(
                    "a run has over {MOST_BRANCHES} branches; choose fewer with --function or --module"
                ))),
                false => Ok(()),
            }
        })?;
        blocks.retain(|(module, _), _| names.modules[*module as usize].2);
        Ok(Self {
            reading,
            paths: paths
                .into_values()
                .filter(|path| !path.edges.is_empty())
                .collect(),
            blocks,
        })
    }

    /// The history of a thread around its edge number `parting`, and the block that this leads to.
    fn around(
        &self,
        names: &mut Names,
        thread: &Thread,
        parting: usize,
    ) -> Result<(History<'t>, usize)> {
        let (mut history, mut seen, mut block) = (History::default(), 0, None);
        let mut has_begun = false;
        branches::walk(self.reading, names, &mut |context, event, edge| {
            if context.thread.index() != thread.index()
                || seen > parting + AROUND
                || history.blocks.len() > 64 * AROUND && block.is_some()
            {
                return Ok(());
            }
            if !has_begun && seen + AROUND >= parting && matches!(event, Event::Run(_)) {
                has_begun = true;
                (1..=context.stack.len()).for_each(|depth| {
                    history.add(
                        &context.cut_to(depth),
                        &Event::Enter(hypertrace_trace::Entry::Ongoing),
                    )
                });
            }
            if edge.is_some() {
                block = block.or((seen == parting).then_some(history.blocks.len()));
                seen += 1;
            }
            if has_begun {
                history.add(context, event);
            }
            Ok(())
        })?;
        let block = block.unwrap_or(history.blocks.len());
        Ok((history, block))
    }

    fn tell_own_code(&self, story: &mut Story, letter: char, other: &Run) {
        let functions = |run: &Run| {
            BTreeSet::from_iter(run.blocks.values().filter_map(|it| it.function).map(label))
        };
        let functions = Vec::from_iter(
            functions(self)
                .difference(&functions(other))
                .map(|name| terminal::shorten(name, 100)),
        );
        let mut blocks = Vec::from_iter(
            self.blocks
                .iter()
                .filter(|(place, _)| !other.blocks.contains_key(place)),
        );
        blocks.sort_by_key(|(place, _)| **place);
        story.heading(format!(
            "Only {letter} ran {} and {}.",
            count(functions.len() as u64, "function"),
            count(blocks.len() as u64, "block")
        ));
        let describe = |(_, location): &(_, &Location)| {
            let source = Sources::default()
                .line(location)
                .map(|line| format!("  {line}"));
            escape(&format!("{location}{}", source.unwrap_or_default())).into_owned()
        };
        for (all, shown) in [
            (
                functions.len(),
                functions.iter().take(LISTED).cloned().collect(),
            ),
            (
                blocks.len(),
                Vec::from_iter(blocks.iter().take(LISTED).map(describe)),
            ),
        ] {
            shown.iter().for_each(|line| story.say(format!("  {line}")));
            if all > LISTED {
                story.say(format!("  ... and {} more", all - LISTED));
            }
        }
    }
}

fn tell_parting(
    story: &mut Story,
    names: &mut Names,
    runs: &[Run; 2],
    pair: usize,
    parting: usize,
) -> Result<()> {
    let threads = runs.each_ref().map(|run| run.paths[pair].thread);
    story.say(format!(
        "The runs part after {} branches, in {} and {}.",
        parting,
        describe_thread(threads[0]),
        describe_thread(threads[1])
    ));
    let mut sequels = Vec::new();
    for ((run, thread), letter) in runs.iter().zip(threads).zip(['A', 'B']) {
        let (trace, (history, next)) = (&run.reading.trace, run.around(names, thread, parting)?);
        let mut sites = Sites::new(trace, run.reading.inline != Some(false));
        if letter == 'A'
            && let Some((last, (address, _))) = next
                .checked_sub(1)
                .and_then(|last| Some((last, history.exit(trace, last)?)))
        {
            let block = history.blocks[last];
            let text = trace
                .instruction_at(block.view, address, &block.run)
                .unwrap_or_default();
            story.say(escape(&format!(
                "Branch: {text}, at {}",
                trace.locate(block.view, address)
            )));
            let mut before = Story::new("");
            before.stack(
                "Stack, innermost first:",
                &history.stack(&mut sites, Some(block.call), Some(address)),
                10,
            );
            before.path(
                "Lines before, oldest first:",
                "lines",
                &history.path(&mut sites, 0..next, None),
                8,
                true,
            );
            sequels.push(before);
        }
        let (mut after, goes_on) = (Story::new(""), parting < run.paths[pair].edges.len());
        story.say(match history.blocks.get(next).filter(|_| goes_on) {
            Some(block) => escape(&format!(
                "  {letter} goes to {}",
                trace.locate(block.view, block.run.address)
            ))
            .into_owned(),
            None => format!("  {letter} ends"),
        });
        let path = history.path(&mut sites, next..history.blocks.len().min(next + 100), None);
        after.path(&format!("Then {letter} runs:"), "lines", &path, 5, false);
        sequels.push(after);
    }
    story
        .lines
        .extend(sequels.into_iter().flat_map(|sequel| sequel.lines));
    Ok(())
}

/// Whether the runs differ.
fn compare(args: &Args) -> Result<bool> {
    let readings = [
        args.choice.open(&args.files[0])?,
        args.choice.open(&args.files[1])?,
    ];
    let (mut names, mut numbers) = (Names::new(&args.module), HashMap::default());
    let runs = [
        Run::read(&readings[0], &mut names, &mut numbers)?,
        Run::read(&readings[1], &mut names, &mut numbers)?,
    ];
    names.check()?;
    let list = |compared: bool| {
        Vec::from_iter(
            names
                .modules
                .iter()
                .filter(|it| it.2 || !compared)
                .map(|it| &*it.0),
        )
        .join(", ")
    };
    let (scope, all) = (escape(&list(true)).into_owned(), list(false));
    ensure!(
        runs.iter().any(|run| !run.paths.is_empty()),
        "none of the code to compare ran; choose with --module, from {all}"
    );

    let mut story = Story::new("diff");
    let pairs = runs[0].paths.iter().zip(&runs[1].paths).enumerate();
    let parting = pairs
        .filter(|(_, (a, b))| a.edges != b.edges)
        .map(|(pair, (a, b))| {
            (
                pair,
                a.edges
                    .iter()
                    .zip(&b.edges)
                    .take_while(|(a, b)| a == b)
                    .count(),
            )
        })
        .next();
    let counts = runs.each_ref().map(|run| run.paths.len());
    match parting {
        Some((pair, parting)) => tell_parting(&mut story, &mut names, &runs, pair, parting)?,
        None if counts[0] != counts[1] => story.say(format!(
            "A has {} and B has {}.",
            count(counts[0] as u64, "thread"),
            counts[1]
        )),
        None => story.say(format!(
            "The runs take the same {} branches.",
            runs[0].paths.iter().map(|it| it.edges.len()).sum::<usize>()
        )),
    }
    let differs = parting.is_some() || counts[0] != counts[1];
    if differs {
        runs[0].tell_own_code(&mut story, 'A', &runs[1]);
        runs[1].tell_own_code(&mut story, 'B', &runs[0]);
    }
    let hint = if args.module.is_empty() {
        " --module chooses other code."
    } else {
        ""
    };
    story.heading(format!("Compared: {scope}.{hint}"));
    story
        .lines
        .iter()
        .try_for_each(|line| writeln!(io::stdout(), "{line}"))?;

    for (run, file) in runs.iter().zip(&args.files) {
        let is_doubtful = |(pair, path): (usize, &Path)| {
            path.gap
                .is_some_and(|gap| parting.is_none_or(|parting| (pair, gap) <= parting))
        };
        if run.paths.iter().enumerate().any(is_doubtful) {
            terminal::warn(format_args!(
                "{} has a gap in what was compared, which may hide a difference or pass for one",
                file.display()
            ));
        }
        run.reading.warn();
    }
    Ok(differs)
}

pub fn run(args: Args) -> Result<ExitCode> {
    Ok(match compare(&args) {
        Ok(differs) => u8::from(differs).into(),
        Err(error) if crate::is_closed_pipe(&error) => ExitCode::FAILURE,
        Err(error) => {
            terminal::message("error", format_args!("{error:#}"));
            2.into()
        }
    })
}
