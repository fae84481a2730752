// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace export`: a trace in the formats of other tools.

mod branches;
mod drcov;
mod lcov;
mod lines;
mod modules;
mod perfetto;
mod stacks;
mod timeline;
mod trace_event;
mod tree;

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;
use hypertrace_trace::State;

use crate::parse;
use crate::reading::{self, Reading};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// A timeline for ui.perfetto.dev; as Trace Event JSON if OUT ends in .json
    Perfetto,
    /// One line for each call stack, with its weight
    Folded,
    /// The same as an interactive SVG picture
    Flamegraph,
    /// Line and function coverage, for genhtml
    Lcov,
    /// The blocks that ran, for disassembler plug-ins
    Drcov,
    /// Branch counts for perf2bolt --pa
    Bolt,
    /// Branch counts for llvm-profgen --unsymbolized-profile
    Llvm,
}

const ENDINGS: [(&str, Format); 11] = [
    ("pftrace", Format::Perfetto),
    ("perfetto", Format::Perfetto),
    ("perfetto-trace", Format::Perfetto),
    ("json", Format::Perfetto),
    ("folded", Format::Folded),
    ("svg", Format::Flamegraph),
    ("info", Format::Lcov),
    ("lcov", Format::Lcov),
    ("drcov", Format::Drcov),
    ("bolt", Format::Bolt),
    ("llvm", Format::Llvm),
];

#[derive(clap::Args)]
pub struct Args {
    /// What to write [default: by the ending of OUT]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// The file to write, or - for the standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// For perfetto: leave out calls shorter than this, such as 10us
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    min_duration: Option<Duration>,
    /// For folded and flamegraph: what to add up [default: time, or instructions without it]
    #[arg(long, value_enum, ignore_case = true)]
    weight: Option<tree::Weight>,
    /// For perfetto, folded and flamegraph: count calls deeper than N as their callers
    #[arg(long, value_name = "N")]
    depth: Option<NonZeroUsize>,
    /// For lcov, drcov, bolt and llvm: only these programs and libraries, by file name or path
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    module: Vec<String>,
    /// For lcov: keep the source files that are not on this machine
    #[arg(long)]
    all_sources: bool,
    #[command(flatten)]
    reading: reading::Args,
}

impl Args {
    fn ends_in(&self, ending: &str) -> bool {
        self.output
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case(ending))
    }

    fn format(&self) -> Result<Format> {
        let implied = ENDINGS.into_iter().find(|(ending, _)| self.ends_in(ending));
        self.format
            .or(implied.map(|(_, format)| format))
            .with_context(|| {
                let endings = ENDINGS.map(|(ending, _)| ending).join(", .");
                format!("give --format, or a name for the file that ends in one of .{endings}")
            })
    }

    fn check_options(&self) -> Result<()> {
        use Format::*;
        let format = self.format()?;
        let options: [(_, _, &[_]); 5] = [
            (
                "--depth",
                self.depth.is_some(),
                &[Perfetto, Folded, Flamegraph],
            ),
            ("--min-duration", self.min_duration.is_some(), &[Perfetto]),
            ("--weight", self.weight.is_some(), &[Folded, Flamegraph]),
            (
                "--module",
                !self.module.is_empty(),
                &[Lcov, Drcov, Bolt, Llvm],
            ),
            ("--all-sources", self.all_sources, &[Lcov]),
        ];
        for (option, given, formats) in options {
            ensure!(
                !given || formats.contains(&format),
                "{option} does not apply to this format"
            );
        }
        Ok(())
    }

    fn export(&self, reading: &Reading, out: impl Write) -> Result<()> {
        let out = &mut BufWriter::new(out);
        let shortest = self.min_duration.map_or(0, |time| time.as_nanos() as u64);
        let depth = self.depth.map(NonZeroUsize::get);
        match self.format()? {
            Format::Perfetto if self.ends_in("json") => timeline::write(
                reading,
                shortest,
                depth,
                trace_event::Writer::new(&mut *out)?,
            ),
            Format::Perfetto => {
                timeline::write(reading, shortest, depth, perfetto::Writer::new(&mut *out)?)
            }
            Format::Folded => stacks::write_folded(reading, self.weight, depth, out),
            Format::Flamegraph => stacks::write_flamegraph(reading, self.weight, depth, out),
            Format::Bolt => branches::write_bolt(reading, &self.module, out),
            Format::Llvm => branches::write_llvm(reading, &self.module, out),
            Format::Lcov => lcov::write(reading, &self.module, self.all_sources, out),
            Format::Drcov => drcov::write(reading, &self.module, out),
        }?;
        Ok(out.flush()?)
    }

    /// A file is replaced only by a complete export.
    fn export_to_file(&self, reading: &Reading) -> Result<()> {
        let cannot_write = || format!("cannot write {}", self.output.display());
        let existing = fs::metadata(&self.output).ok();
        let identity = |file: &fs::Metadata| (file.dev(), file.ino());
        if let Some(output) = &existing {
            let input = fs::metadata(self.reading.file());
            ensure!(
                !input.is_ok_and(|input| identity(&input) == identity(output)),
                "{} is the trace itself",
                self.output.display()
            );
        }
        // Such as /dev/stdout, which must stay what it is.
        if fs::symlink_metadata(&self.output).is_ok_and(|output| !output.is_file()) {
            return self.export(
                reading,
                File::create(&self.output).with_context(cannot_write)?,
            );
        }
        let folder = self.output.parent().unwrap_or(Path::new(""));
        let permissions = existing.map_or(Permissions::from_mode(0o666), |file| file.permissions());
        let draft = tempfile::Builder::new()
            .permissions(permissions)
            .tempfile_in(folder);
        let draft = draft
            .map_err(|error| io::Error::from(error.kind()))
            .with_context(cannot_write)?;
        self.export(reading, draft.as_file())?;
        draft.persist(&self.output).with_context(cannot_write)?;
        Ok(())
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    args.check_options()?;
    let mut reading = args.reading.open()?;
    let exported = if args.output == Path::new("-") {
        let on_screen = io::stdout().is_terminal();
        ensure!(
            !on_screen || !matches!(args.format()?, Format::Perfetto | Format::Drcov),
            "this format is binary: name a file after -o"
        );
        reading.show_progress = !on_screen;
        args.export(&reading, io::stdout().lock())
    } else {
        args.export_to_file(&reading)
    };
    reading.warn();
    exported.map(|()| ExitCode::SUCCESS)
}

/// What stands in a call stack for time off the CPU.
fn absence(state: State) -> Option<&'static str> {
    match state {
        State::OnCpu => None,
        State::Descheduled => Some("[descheduled]"),
        State::Held => Some("[held]"),
    }
}
