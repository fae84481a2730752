// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options of every command that reads a trace: what to open, and which part of it.

use std::fs::File;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use clap::ValueEnum;
use hypertrace_perfdata::read;
use hypertrace_trace::{Cpu, Engine, Error, Image, Input, Last, Options, Selection, Thread, Trace};

use super::Reading;
use crate::parse::{self, CpuList};
use crate::terminal;

const DEFAULT_FILE: &str = "hypertrace.data";

#[derive(Clone)]
enum CpuChoice {
    Model(Cpu),
    Numbers(CpuList),
}

#[derive(Clone, Copy, ValueEnum)]
enum EngineChoice {
    Cached,
    Libipt,
}

/// Where the binaries of a recording are.
#[derive(clap::Args, Default, PartialEq)]
pub struct SearchArgs {
    /// Look for the recording machine's files beneath this folder, instead of /
    #[arg(long, value_name = "DIR", help_heading = "Code")]
    symfs: Option<PathBuf>,
    /// Look for separate debug files here too
    #[arg(long, value_name = "DIR", help_heading = "Code")]
    debug_dir: Vec<PathBuf>,
}

impl SearchArgs {
    pub fn input(&self) -> Result<Input> {
        let mut input = Input::default();
        input.search.root = self.symfs.clone();
        input
            .search
            .debug
            .splice(0..0, self.debug_dir.iter().cloned());
        for folder in self.symfs.iter().chain(&self.debug_dir) {
            ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        }
        Ok(input)
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A recording by hypertrace or perf, or - for the standard input
    #[arg(default_value = DEFAULT_FILE)]
    file: PathBuf,
    #[command(flatten)]
    pub choice: Choice,
}

/// All but the file.
#[derive(clap::Args)]
#[group(skip)]
pub struct Choice {
    /// Only these threads, by id or name
    #[arg(
        short,
        long,
        visible_alias = "tid",
        value_name = "TID|NAME",
        value_delimiter = ',',
        help_heading = "Selection"
    )]
    thread: Vec<String>,
    /// Only the threads of these processes
    #[arg(short, long, value_delimiter = ',', help_heading = "Selection")]
    pid: Vec<u32>,
    /// Only these CPUs, such as 0-3,8. Or, as FAMILY/MODEL/STEPPING, the processor that made a raw stream
    #[arg(long, alias = "cpus", value_name = "LIST|F/M/S", value_parser = cpu_choice, help_heading = "Selection")]
    cpu: Vec<CpuChoice>,
    /// Only this time since the start of the trace, such as 1ms..2.5ms, 3s.. or ..200us
    #[arg(long, value_name = "FROM..TO", value_parser = time_range, help_heading = "Selection")]
    time: Option<Range<u64>>,
    /// Only the calls of this function, with all that they call
    #[arg(short, long, value_name = "NAME", help_heading = "Selection")]
    function: Option<String>,
    /// Only the slowest call of the function
    #[arg(long, value_name = "NAME", num_args = 0..=1, help_heading = "Selection")]
    slowest: Option<Option<String>>,
    /// Only this snapshot, counted from 1
    #[arg(long, value_name = "N", help_heading = "Selection")]
    snapshot: Option<NonZeroUsize>,
    /// Only the last N instructions, or the last N of what `decode` shows
    #[arg(long, value_name = "N", help_heading = "Selection")]
    pub last: Option<u64>,

    /// FILE is a bare Intel PT stream
    #[arg(long, help_heading = "Code")]
    raw: bool,
    /// An ELF file that ran, loaded at BASE if not where it was linked
    #[arg(long, value_name = "FILE[@BASE]", value_parser = elf_image, help_heading = "Code")]
    elf: Vec<Image>,
    /// A copy of the memory at ADDR
    #[arg(long, value_name = "FILE@ADDR", value_parser = memory_image, help_heading = "Code")]
    image: Vec<Image>,
    #[command(flatten)]
    search: SearchArgs,
    /// Give inlined functions frames of their own [default: in pictures and explanations]
    #[arg(long, overrides_with = "no_inline", help_heading = "Code")]
    inline: bool,
    /// Count inlined functions as their callers
    #[arg(long, help_heading = "Code")]
    no_inline: bool,
    /// Keep the frames of hypertrace_rs and its probes in snapshots and LBR listings
    #[arg(long, help_heading = "Selection")]
    pub own_frames: bool,
    /// Decode on this many threads [default: one for each CPU]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// What follows the flow; libipt is slower, and gives a second opinion
    #[arg(long, value_enum, default_value = "cached", ignore_case = true)]
    engine: EngineChoice,
}

fn cpu_choice(text: &str) -> Result<CpuChoice, String> {
    match text.contains('/') {
        true => text.parse().map(CpuChoice::Model),
        false => text.parse().map(CpuChoice::Numbers),
    }
}

fn time_range(text: &str) -> Result<Range<u64>, String> {
    let parts = text
        .split_once("..")
        .or_else(|| text.split_once([',', '-']));
    let (from, to) = parts.ok_or("expected FROM..TO, such as 1ms..2.5ms")?;
    // Listings show seconds without a unit.
    let bound = |text: &str, default| match text.trim() {
        "" => Ok(default),
        text => parse::duration(text)
            .or_else(|error| parse::duration(&format!("{text}s")).map_err(|_| error))
            .map(|duration| duration.as_nanos() as u64),
    };
    let range = bound(from, 0)?..bound(to, u64::MAX)?;
    if range.is_empty() {
        Err("the time must end after it begins".into())
    } else {
        Ok(range)
    }
}

fn elf_image(text: &str) -> Result<Image, String> {
    match text.rsplit_once('@') {
        Some((path, base)) if !std::path::Path::new(text).exists() => {
            Ok(Image::Elf(path.into(), Some(parse::address(base)?)))
        }
        _ => Ok(Image::Elf(text.into(), None)),
    }
}

fn memory_image(text: &str) -> Result<Image, String> {
    let (path, address) = text.rsplit_once('@').ok_or("expected FILE@ADDR")?;
    Ok(Image::Memory(path.into(), parse::address(address)?))
}

fn is_recording(path: &Path) -> bool {
    let mut magic = [0; 8];
    let read =
        File::open(path).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut magic));
    path == Path::new("-")
        || path.is_dir() && path.join("data").exists()
        || read.is_ok() && magic == *b"PERFILE2"
}

impl Args {
    /// Opens the trace, and checks the selection against it.
    pub fn open(&mut self) -> Result<Reading> {
        // In `--slowest FILE`, the option has taken the file for its function.
        if let Some(name) = self
            .choice
            .slowest
            .as_mut()
            .filter(|_| self.file == Path::new(DEFAULT_FILE))
            && let Some(file) = name.take_if(|name| is_recording(name.as_ref()))
        {
            self.file = file.into();
        }
        self.choice.open(self.file())
    }

    pub fn file(&self) -> &Path {
        &self.file
    }
}

impl Choice {
    fn open_trace(&self, file: &Path) -> Result<Trace> {
        let mut input = self.search.input()?;
        input.raw = self.raw;
        input.images = [&self.elf[..], &self.image].concat();
        for choice in &self.cpu {
            if let CpuChoice::Model(model) = choice {
                input.cpu = Some(*model);
            }
        }
        match Trace::open_with(file, &input) {
            Err(Error::Format(path, read::Error::NotPerfData)) => {
                bail!(
                    "{} is not a perf.data file; for a bare Intel PT stream, add --raw",
                    path.display()
                )
            }
            trace => Ok(trace?),
        }
    }

    fn threads(&self, trace: &Trace) -> Result<Vec<usize>> {
        let matching = |wanted: &dyn Fn(&Thread) -> bool| {
            let threads: Vec<_> = trace
                .threads()
                .iter()
                .filter(|thread| wanted(thread))
                .map(Thread::index)
                .collect();
            Some(threads).filter(|threads| !threads.is_empty())
        };
        let mut threads = Vec::new();
        for word in &self.thread {
            let found = matching(&|thread| {
                thread.name == *word || thread.tid.is_some() && thread.tid == word.parse().ok()
            });
            threads.extend(found.with_context(|| {
                format!("the trace has no thread {word}; `hypertrace report` lists them")
            })?);
        }
        for &pid in &self.pid {
            let found = matching(&|thread| thread.pid == Some(pid));
            threads.extend(found.with_context(|| {
                format!("the trace has no process {pid}; `hypertrace report` lists them")
            })?);
        }
        Ok(threads)
    }

    fn selection(&self, trace: &Trace, start: Option<u64>) -> Result<Selection> {
        let mut selection = Selection::default();
        selection.threads = self.threads(trace)?;
        for choice in &self.cpu {
            if let CpuChoice::Numbers(CpuList(cpus)) = choice {
                selection.cpus.extend(cpus);
            }
        }
        let traced = trace.cpus();
        if !(selection.cpus.is_empty()
            || trace.has_samples()
            || selection.cpus.iter().any(|cpu| traced.contains(cpu)))
        {
            ensure!(
                !traced.is_empty(),
                "the trace does not say on which CPU anything ran"
            );
            bail!("the trace has nothing of those CPUs, only of {traced:?}");
        }

        let slowest = self.slowest.clone().flatten();
        ensure!(
            slowest.is_none() || self.function.is_none(),
            "name the function after --slowest or --function, not both"
        );
        selection.function = slowest.or(self.function.clone());
        selection.slowest = self.slowest.is_some();
        ensure!(
            start.is_some() || self.time.is_none() && !selection.slowest,
            "the trace has no time, which --time and --slowest need"
        );
        selection.time = (self.time.as_ref().zip(start))
            .map(|(time, start)| start.saturating_add(time.start)..start.saturating_add(time.end));
        selection.last = self.last.map(Last::Instructions);

        selection.snapshot = self.snapshot.map(NonZeroUsize::get);
        let snapshots = match trace.snapshots().len() {
            0 if selection.snapshot.is_some() && trace.size() == 0 => {
                trace.samples(&Selection::default()).count()
            }
            count => count,
        };
        if let Some(wanted) = selection.snapshot.filter(|&wanted| wanted > snapshots) {
            bail!("there is no snapshot {wanted}: the trace has {snapshots}");
        }
        // A crash log and a snapshot by signal have no way into a trigger to leave out.
        let is_triggered =
            |it: &hypertrace_trace::Snapshot| it.tid.is_some() && !super::is_kernel_crash(it);
        selection.without_tracer =
            !self.own_frames && trace.has_kernel() && trace.snapshots().iter().any(is_triggered);
        Ok(selection)
    }

    pub fn open(&self, file: &Path) -> Result<Reading> {
        let trace = self.open_trace(file)?;
        if trace.size() == 0 && !trace.has_samples() {
            trace.warnings().iter().for_each(terminal::warn);
            bail!(
                "{} holds no Intel PT data and no LBR samples",
                file.display()
            );
        }
        let start = trace.start_time();
        let selection = self.selection(&trace, start)?;
        let mut options = Options::default();
        options.threads = self.jobs.unwrap_or(options.threads);
        options.engine = match self.engine {
            EngineChoice::Cached => Engine::Cached,
            EngineChoice::Libipt => Engine::Libipt,
        };
        Ok(Reading {
            trace,
            selection,
            show_progress: true,
            start,
            inline: (self.inline || self.no_inline).then_some(self.inline),
            options,
        })
    }
}
