// SPDX-License-Identifier: MIT OR Apache-2.0

//! The commands that use the module, run in guests. Expected counts come from the arithmetic of
//! `work.c`. A test is named `GUEST/CASE`, and a guest runs only the cases that are selected.

mod answers;
mod captured;
mod coroutines;
mod crowds;
mod files;
mod guest;
mod holes;
mod info;
mod lbr;
mod lifetimes;
mod names;
mod parallel;
mod partners;
mod places;
mod released;
mod run;
mod sessions;
mod silicon;
mod streams;
mod targets;
mod without_module;

use std::process::ExitCode;

use libtest_mimic::Arguments;

use guest::{Case, Guest};
use run::Run;

static GUESTS: &[&Guest] = &[
    &answers::ANSWERS,
    &captured::CAPTURED,
    &coroutines::COROUTINES,
    &crowds::TWO_CPUS,
    &crowds::FOUR_CPUS,
    &crowds::LINUX_6_18,
    &crowds::LINUX_7_0,
    &crowds::LINUX_7_2,
    &files::FILES,
    &holes::HOLES,
    &info::DIAGNOSES,
    &info::NO_TRACING,
    &lbr::ARCHITECTURAL_LBR,
    &lbr::LEGACY_LBR,
    &lbr::AMD_LBR,
    &lifetimes::WITH_MTC,
    &lifetimes::WITHOUT_MTC,
    &names::NAMES,
    &parallel::PARALLEL,
    &partners::AFL,
    &partners::GDB,
    &partners::OPTIMISERS,
    &partners::REAL,
    &places::FILTERS,
    &places::TRIGGERS,
    &sessions::SESSIONS,
    &silicon::ICE_LAKE,
    &streams::STREAMS,
    &targets::TARGETS,
    &targets::PAGE_TABLE_ISOLATION,
    &targets::BROADWELL,
    &without_module::AMD,
    &without_module::INTEL,
    &without_module::KERNEL,
];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // The cases of a guest share a folder.
    arguments.test_threads = Some(1);
    let trials = GUESTS.iter().flat_map(|guest| guest.trials(&arguments));
    hypertrace_testing::run_trials(&arguments, trials.collect())
}
