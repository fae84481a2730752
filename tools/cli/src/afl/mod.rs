// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace afl`: stands between AFL++ and a program that has no instrumentation.

mod server;
mod stub;
mod tracee;

use std::ffi::{CStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use hypertrace_fuzz::{Coverage, Gap};
use stub::{REPLIES, REQUESTS};

use crate::parse;

/// AFL++ takes a program that has this string, with its null, for an instrumented one.
static MAP_VARIABLE: &CStr = c"__AFL_SHM_ID";
/// The bits of a server's first message that say that it has options, and the size of its map.
const HAS_MAP_SIZE: u32 = 0xc000_0001;

#[derive(clap::Args)]
#[command(after_help = "Example: afl-fuzz -i in -o out -- hypertrace afl -- ./target @@")]
pub struct Args {
    /// The libraries, programs or functions whose edges count [default: the program]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    module: Vec<PathBuf>,
    /// Fork when the target first gets to this function, which must be before it reads its input
    #[arg(long, value_name = "FUNCTION")]
    start_at: Option<String>,
    /// The most trace of one run, a power of two
    #[arg(short, long, value_name = "SIZE", value_parser = parse::size, default_value = "16M")]
    buffer: u64,
    /// The bytes of the coverage map
    #[arg(long, value_name = "SIZE", value_parser = parse::size, default_value = "64K")]
    map_size: u64,
    /// The target, with its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn attach_map(id: i32, wanted: u64) -> Result<&'static mut [u8]> {
    ensure!(
        (64..=8 << 20).contains(&wanted) && wanted.is_multiple_of(64),
        "the map's size must be a multiple of 64, up to 8M"
    );
    // SAFETY: The description is plain data. The segment stays attached, and AFL++ only touches it
    // between our replies and its requests.
    unsafe {
        let (mut description, start) = (
            std::mem::zeroed::<libc::shmid_ds>(),
            libc::shmat(id, std::ptr::null(), 0),
        );
        if start as isize == -1 || libc::shmctl(id, libc::IPC_STAT, &mut description) != 0 {
            return Err(io::Error::last_os_error()).context("cannot attach AFL's coverage map");
        }
        Ok(std::slice::from_raw_parts_mut(
            start.cast(),
            description.shm_segsz.min(wanted as usize),
        ))
    }
}

/// Waits for the server's next child and fills the map. `None` if the server has ended.
fn finish_run(server: u32, coverage: &mut Coverage, map: &mut [u8]) -> Result<Option<ExitStatus>> {
    let (pid, status) = tracee::wait(-1)?;
    if pid == server {
        let error = status.code().map_or(status.to_string(), |errno| {
            io::Error::from_raw_os_error(errno).to_string()
        });
        ensure!(status.success(), "the fork server failed: {error}");
        return Ok(None);
    }
    match coverage.stop(map)? {
        None => {}
        // AFL++ never queues such a run, and the edges that it has tell crashes and hangs apart.
        Some(Gap::BufferFull) if status.signal().is_some() => {}
        Some(_) => map.fill(0),
    }
    // AFL++ takes an empty map for a broken target, and drops a crash that has one.
    map[0] = 1;
    Ok(Some(status))
}

fn serve(args: &Args, map: &mut [u8], mut replies: File) -> Result<ExitCode> {
    let (server, mut coverage) = server::start(args)?;
    let mut reply = HAS_MAP_SIZE | (map.len() as u32 - 1) << 1;
    loop {
        coverage.start()?;
        replies.write_all(&reply.to_ne_bytes())?;
        let Some(status) = finish_run(server, &mut coverage, map)? else {
            return Ok(ExitCode::SUCCESS);
        };
        reply = status.into_raw() as u32;
    }
}

/// For one input, `afl-showmap` starts no fork server, and goes by how we end.
fn run_once(args: &Args, map: &mut [u8]) -> Result<ExitCode> {
    let ((requests, mut ask), (_ids, replies)) = (io::pipe()?, io::pipe()?);
    // SAFETY: Nothing else here has these two numbers.
    unsafe {
        (
            libc::dup2(requests.as_raw_fd(), REQUESTS),
            libc::dup2(replies.as_raw_fd(), REPLIES),
        )
    };
    let (server, mut coverage) = server::start(args)?;
    coverage.start()?;
    // At a time-out it kills us, before the map is filled.
    map[0] = 1;
    ask.write_all(&[0; 4])?;
    let status = finish_run(server, &mut coverage, map)?.context("the fork server ended")?;
    if let Some(signal) = status.signal() {
        // SAFETY: These take no memory. The target has left its own core file, if any.
        unsafe {
            (
                libc::prctl(libc::PR_SET_DUMPABLE, 0),
                libc::signal(signal, libc::SIG_DFL),
                libc::raise(signal),
            )
        };
    }
    Ok((status.code().unwrap_or(1) as u8).into())
}

pub fn run(args: Args) -> Result<ExitCode> {
    let id = std::env::var(std::hint::black_box(MAP_VARIABLE).to_str()?)
        .ok()
        .and_then(|id| id.parse().ok());
    let id = id.context("this command is for AFL++ to run, as in: afl-fuzz -i in -o out -- hypertrace afl -- ./target @@")?;
    // SAFETY: If AFL++ has not opened it, the copy fails.
    let replies = unsafe { BorrowedFd::borrow_raw(REPLIES) }.try_clone_to_owned();
    let ran = attach_map(id, args.map_size).and_then(|map| match replies {
        Ok(replies) => serve(&args, map, replies.into()),
        Err(_) => run_once(&args, map),
    });
    // AFL++ discards what we write, and would only say that the handshake failed.
    let is_unheard = std::fs::read_link("/proc/self/fd/2").is_ok_and(|it| it == *"/dev/null");
    let parent = format!("/proc/{}/fd/2", std::os::unix::process::parent_id());
    if let Some(error) = ran
        .as_ref()
        .err()
        .filter(|it| is_unheard && !crate::is_closed_pipe(it))
        && let Ok(mut out) = File::options().append(true).open(parent)
    {
        writeln!(
            out,
            "hypertrace: error: {}",
            crate::terminal::escape(&format!("{error:#}"))
        )?;
    }
    ran
}
