// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace debug`: a recording in gdb, as a remote target that has a branch trace.

mod core_file;
mod process;
mod protocol;
mod stub;

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use core_file::Core;
use process::Process;

use crate::{reading, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A core file of the same run, for the registers and the memory at its last moment
    #[arg(long, value_name = "FILE")]
    core: Option<PathBuf>,
    /// Serve the remote protocol on the standard streams, for `target remote | hypertrace debug --stdio FILE`
    #[arg(long)]
    stdio: bool,
    /// The debugger to run
    #[arg(
        long,
        value_name = "PROGRAM",
        default_value = "gdb",
        conflicts_with = "stdio"
    )]
    gdb: OsString,
    #[command(flatten)]
    reading: reading::Args,
    /// More arguments for gdb
    #[arg(last = true, value_name = "GDB-ARGUMENTS", conflicts_with = "stdio")]
    arguments: Vec<OsString>,
}

/// Links the debug files that were found into `folder`, where gdb looks for them by build id.
fn link_debug_files(process: &Process, folder: &Path) -> io::Result<()> {
    for (path, id) in process
        .images
        .iter()
        .flat_map(|image| image.binary.debug_paths())
        .flatten()
    {
        if let [first, rest @ ..] = &id[..] {
            let parent = folder.join(format!(".build-id/{first:02x}"));
            std::fs::create_dir_all(&parent)?;
            let _ = std::os::unix::fs::symlink(
                std::path::absolute(path)?,
                parent.join(hex::encode(rest) + ".debug"),
            );
        }
    }
    Ok(())
}

fn run_gdb(args: &Args, mut process: Process) -> Result<ExitCode> {
    let folder = tempfile::tempdir()?;
    link_debug_files(&process, folder.path())?;
    let (ours, theirs) = UnixStream::pair()?;
    let end = theirs.as_raw_fd();
    let mut command = Command::new(&args.gdb);
    let debug_files = format!(
        "set debug-file-directory {}:/usr/lib/debug",
        folder.path().display()
    );
    for setting in [
        &debug_files,
        "set sysroot",
        "set record function-call-history-size 40",
    ] {
        command.args(["-iex", setting]);
    }
    command
        .arg("-q")
        .args(process.program().and_then(|image| image.binary.found_at()));
    // gdb takes a pipe only from a command of its own.
    let mut relay = OsString::from("target remote | exec '");
    relay.push(
        std::env::current_exe()?
            .to_string_lossy()
            .replace('\'', r"'\''"),
    );
    relay.push(format!("' relay {end}"));
    command.arg("-ex").arg(relay);
    if process.core.is_none() && process.repeat_last_instruction() {
        command.args(["-ex", "reverse-stepi"]);
    }
    // SAFETY: `fcntl` and `signal` are safe between a fork and an exec.
    unsafe {
        // Ctrl-C is for gdb.
        libc::signal(libc::SIGINT, libc::SIG_IGN);
        command.pre_exec(move || {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            libc::fcntl(end, libc::F_SETFD, 0);
            Ok(())
        });
    }
    let name = args.gdb.to_string_lossy();
    let mut gdb = command
        .args(&args.arguments)
        .spawn()
        .with_context(|| format!("cannot run {name}; install gdb, or name it with --gdb"))?;
    drop(theirs);
    let served = stub::serve(&process, BufReader::new(&ours), &ours);
    drop(ours);
    let status = gdb.wait()?;
    served.or_else(|error| {
        if error.kind() == io::ErrorKind::ConnectionReset {
            Ok(())
        } else {
            Err(error)
        }
    })?;
    Ok((status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(1) as u8)
        .into())
}

#[derive(clap::Args)]
pub struct RelayArgs {
    socket: i32,
}

/// Joins the standard streams to the socket that gdb has inherited.
pub fn relay(args: RelayArgs) -> Result<ExitCode> {
    use std::io::{Read, Write};
    use std::os::fd::{AsFd, FromRawFd};
    // SAFETY: `fcntl` only tells whether the descriptor is open. Nothing else here owns it.
    let socket = unsafe {
        (args.socket > 2 && libc::fcntl(args.socket, libc::F_GETFD) >= 0)
            .then(|| UnixStream::from_raw_fd(args.socket))
    };
    let socket = socket.context("this command is only for `hypertrace debug`")?;
    let copy = |from: &mut dyn Read, to: &mut dyn Write| io::copy(from, to);
    let (mut replies, mut output) = (
        socket.try_clone()?,
        std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?),
    );
    std::thread::spawn(move || copy(&mut replies, &mut output));
    copy(&mut io::stdin(), &mut &socket)?;
    socket.shutdown(std::net::Shutdown::Both)?;
    Ok(ExitCode::SUCCESS)
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let reading = args.reading.open()?;
    let core = args.core.as_deref().map(Core::open).transpose()?;
    let process = Process::read(&reading, core)?;
    reading.warn();
    process
        .notes
        .iter()
        .for_each(|note| terminal::message("note", note));
    if !args.stdio {
        return run_gdb(&args, process);
    }
    stub::serve(&process, io::stdin().lock(), io::stdout().lock())?;
    Ok(ExitCode::SUCCESS)
}
