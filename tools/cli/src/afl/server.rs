// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes a fork server of any program.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hypertrace_fuzz::{Coverage, Options, Target};
use hypertrace_proc::Layout;
use hypertrace_trace::{functions_in_process, means_file};

use super::tracee::Tracee;
use super::{Args, MAP_VARIABLE, stub};

fn entries(pid: u32, wanted: &str) -> Vec<u64> {
    let functions = functions_in_process(pid, wanted);
    functions.iter().map(|parts| parts[0].start).collect()
}

/// Runs the target up to a function, which may be in a library that it has yet to load.
fn run_to_function(tracee: &Tracee, name: &str) -> Result<()> {
    let mut is_known = false;
    let mut run = || loop {
        if let found @ [_, ..] = &entries(tracee.pid, name)[..] {
            is_known = true;
            return tracee.run_to(found).map(drop);
        }
        tracee.run_to(&entries(tracee.pid, "_dl_debug_state"))?;
        tracee.step()?;
    };
    let ran = run();
    let fault = if is_known {
        "was not reached"
    } else {
        "is not in the target or its libraries"
    };
    ran.with_context(|| format!("{name}, the function of --start-at, {fault}"))
}

/// Loads a library now, so that every child has it at the same place.
fn load(tracee: &Tracee, name: &Path) -> Result<()> {
    let beside = hypertrace_proc::program(tracee.pid)
        .and_then(|program| Some(Path::new(&program).parent()?.join(name)));
    let places = [Some(Path::new(".").join(name)), beside, Some(name.into())]
        .into_iter()
        .flatten();
    let with_ending = |path: PathBuf| {
        [
            path.clone(),
            OsString::from_iter([path.as_os_str(), ".so".as_ref()]).into(),
        ]
    };
    if let Some(&open) = entries(tracee.pid, "dlopen").first() {
        for path in places.flat_map(with_ending) {
            if tracee.call(open, path.as_os_str().as_bytes(), libc::RTLD_NOW as u64)? != 0 {
                break;
            }
        }
    }
    Ok(())
}

/// Starts the server, which waits for requests, and gives its id and the coverage of its children.
pub fn start(args: &Args) -> Result<(u32, Coverage)> {
    let mut command = Command::new(&args.command[0]);
    // Otherwise each child would look its functions up anew.
    command
        .args(&args.command[1..])
        .env("LD_BIND_NOW", "1")
        .env_remove(MAP_VARIABLE.to_str()?);
    let tracee = Tracee::start(&mut command)?;
    let entry = tracee.entry_point()?;
    if tracee.registers()?.rip != entry {
        tracee
            .run_to(&[entry])
            .context("the target did not reach its entry point")?;
    }
    if let Some(name) = &args.start_at {
        run_to_function(&tracee, name)?;
    }
    let mut options = Options::new(Target::Children(tracee.pid));
    for module in &args.module {
        let name = module.to_string_lossy();
        let is_there = || {
            Layout::read(tracee.pid)
                .objects
                .iter()
                .any(|it| means_file(&name, it.path()))
                || !entries(tracee.pid, &name).is_empty()
        };
        if !is_there() {
            load(&tracee, module)?;
        }
        ensure!(
            is_there(),
            "the target has no module or function {name}; give the path of a library that it loads later"
        );
    }
    (options.modules, options.buffer_size) = (args.module.clone(), args.buffer);
    tracee.divert(&stub::code(tracee.registers()?.rip))?;
    let (pid, coverage) = (tracee.pid, Coverage::open(&options)?);
    tracee.release()?;
    Ok((pid, coverage))
}
