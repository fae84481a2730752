// SPDX-License-Identifier: MIT OR Apache-2.0

//! Fuzzes `LLVMFuzzerTestOneInput` in a shared library that has no instrumentation, until it
//! crashes. The input that did it is left in `crashes/`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, slice};

use hypertrace_fuzz::{Coverage, Options, Target};
use libafl::corpus::{InMemoryCorpus, OnDiskCorpus};
use libafl::events::SimpleEventManager;
use libafl::executors::{ExitKind, InProcessExecutor};
use libafl::feedbacks::{CrashFeedback, MaxMapFeedback};
use libafl::inputs::BytesInput;
use libafl::monitors::SimpleMonitor;
use libafl::mutators::{HavocScheduledMutator, havoc_mutations};
use libafl::observers::{HitcountsMapObserver, StdMapObserver};
use libafl::schedulers::QueueScheduler;
use libafl::stages::StdMutationalStage;
use libafl::state::StdState;
use libafl::{Evaluator, Fuzzer, StdFuzzer};
use libafl_bolts::rands::StdRand;
use libafl_bolts::tuples::tuple_list;

const MAP_SIZE: usize = 1 << 12;

type Harness = unsafe extern "C" fn(*const u8, usize) -> i32;

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args_os()
        .nth(1)
        .ok_or("usage: libafl-example LIBRARY")?;
    let path = PathBuf::from(path).canonicalize()?;
    // SAFETY: Running the library's code is what the user asked for.
    let library = unsafe { libloading::Library::new(&path)? };
    // SAFETY: libFuzzer's convention gives this symbol this type.
    let target = unsafe { library.get::<Harness>(b"LLVMFuzzerTestOneInput")? };

    let mut options = Options::new(Target::ThisThread);
    options.modules.push(path);
    let mut coverage = Coverage::open(&options).map_err(|error| error.to_string())?;

    let map = vec![0_u8; MAP_SIZE].leak().as_mut_ptr();
    // SAFETY: The map lives for ever. The observer uses it between runs, the harness during them.
    let edges = unsafe { StdMapObserver::from_mut_ptr("edges", map, MAP_SIZE) };
    let edges = HitcountsMapObserver::new(edges);
    let mut harness = |input: &BytesInput| {
        let bytes: &[u8] = input.as_ref();
        coverage.start().expect("cannot start tracing");
        // SAFETY: The target gets a valid buffer. If it crashes, LibAFL's handler takes over.
        unsafe { target(bytes.as_ptr(), bytes.len()) };
        // SAFETY: See the observer.
        let map = unsafe { slice::from_raw_parts_mut(map, MAP_SIZE) };
        if coverage.stop(map).expect("cannot stop tracing").is_some() {
            // Where a gap falls is chance, so such a run must not look new.
            map.fill(0);
        }
        ExitKind::Ok
    };

    let (mut feedback, mut objective) = (MaxMapFeedback::new(&edges), CrashFeedback::new());
    let mut state = StdState::new(
        StdRand::with_seed(1),
        InMemoryCorpus::new(),
        OnDiskCorpus::new("crashes")?,
        &mut feedback,
        &mut objective,
    )?;
    let mut fuzzer = StdFuzzer::new(QueueScheduler::new(), feedback, objective);
    let mut manager = SimpleEventManager::new(SimpleMonitor::new(|line| println!("{line}")));
    let mut executor = InProcessExecutor::new(
        &mut harness,
        tuple_list!(edges),
        &mut fuzzer,
        &mut state,
        &mut manager,
    )?;
    let seed = BytesInput::new(b"any seed".to_vec());
    fuzzer.add_input(&mut state, &mut executor, &mut manager, seed)?;
    let mutator = HavocScheduledMutator::with_max_stack_pow(havoc_mutations(), 2);
    let mut stages = tuple_list!(StdMutationalStage::new(mutator));
    Ok(fuzzer.fuzz_loop(&mut stages, &mut executor, &mut state, &mut manager)?)
}
