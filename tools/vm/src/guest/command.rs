// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs the command, and connects it to the host's streams and signals.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use super::{Host, system};
use crate::wire::{CHUNK, Job, Message};

/// In place of a descriptor's number on the notice pipe: the command has ended.
const ENDED: u8 = 0;

struct Terminal {
    ours: File,
    theirs: OwnedFd,
}

impl Terminal {
    fn open(host_is_raw: bool) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags)?;
        pty::unlockpt(&ours)?;
        let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
        if !host_is_raw {
            // The host's terminal will add the carriage returns.
            let mut modes = termios::tcgetattr(&theirs)?;
            modes.output_modes.remove(OutputModes::OPOST);
            termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
        }
        let ours = ours.into();
        Ok(Self { ours, theirs })
    }
}

fn resize(terminal: &File, ws_row: u16, ws_col: u16) {
    let size = Winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let _ = termios::tcsetwinsize(terminal, size);
}

/// Our end of one of the command's descriptors, and its own.
fn connect(job: &Job, terminal: &Terminal, descriptor: usize) -> io::Result<(File, Stdio)> {
    if job.terminals[descriptor] {
        let theirs = terminal.theirs.try_clone()?;
        return Ok((terminal.ours.try_clone()?, theirs.into()));
    }
    let (reader, writer) = io::pipe()?;
    // So that the command can still open /dev/stdout after it has become another user.
    rustix::fs::fchmod(&reader, 0o666.into())?;
    Ok(match descriptor {
        0 => (OwnedFd::from(writer).into(), reader.into()),
        _ => (OwnedFd::from(reader).into(), writer.into()),
    })
}

fn describe(job: &Job) -> Result<Command> {
    let (program, arguments) = job.command.split_first().context("no command")?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&job.folder).env_clear();
    let mut host_path = OsStr::new("/usr/local/bin");
    for pair in &job.environment {
        let mut parts = pair.as_bytes().splitn(2, |&byte| byte == b'=');
        let mut part = || OsStr::from_bytes(parts.next().unwrap_or_default());
        let (name, value) = (part(), part());
        command.env(name, value);
        if name == "PATH" {
            host_path = value;
        }
    }
    let system = "/usr/bin:/bin:/usr/sbin:/sbin".as_ref();
    let path = [
        system::PROGRAMS.as_ref(),
        host_path,
        system,
        system::FALLBACKS.as_ref(),
    ];
    command.env("PATH", path.join(":".as_ref()));
    command.envs(job.module.iter().map(|path| ("HYPERTRACE_MODULE", path)));

    let has_terminal = job.terminals[0];
    let lead_session = move || {
        process::setsid()?;
        if has_terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: `lead_session` only makes system calls, which is safe between fork and exec.
    unsafe { command.pre_exec(lead_session) };
    Ok(command)
}

/// `Command::spawn` would need Unix sockets, which the debug kernel is too small to have.
fn spawn(mut command: Command) -> io::Result<Pid> {
    let (mut failure, mut report) = io::pipe()?;
    // SAFETY: The child only allocates, which libc allows after a fork, and makes system calls.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let errno = command.exec().raw_os_error().unwrap_or(libc::EINVAL);
        let _ = report.write_all(&errno.to_ne_bytes());
        // SAFETY: It ends the child, and touches no memory.
        unsafe { libc::_exit(127) };
    }
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    drop(report);
    let mut errno = [0; 4];
    match failure.read_exact(&mut errno) {
        Ok(()) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
        Err(_) => Ok(pid),
    }
}

fn feed(mut input: File, chunks: &Receiver<Vec<u8>>, host: &Host) {
    for chunk in chunks {
        if chunk.is_empty() || input.write_all(&chunk).is_err() {
            return;
        }
        host.send(&Message::WantInput);
    }
}

/// Forwards a chunk, and says whether there may be more.
fn forward(output: &mut File, descriptor: u8, host: &Host, buffer: &mut [u8]) -> bool {
    let length = output.read(buffer).unwrap_or(0);
    if length > 0 {
        host.send(&Message::Output(descriptor, buffer[..length].to_vec()));
    }
    length > 0
}

/// Forwards output until a notice says that the command has ended, and then what is left.
fn drain(mut outputs: Vec<(u8, File)>, mut notices: impl Read + AsFd, host: &Host) -> Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        let sources = outputs.iter().map(|(_, file)| file.as_fd());
        let watch = |source| PollFd::from_borrowed_fd(source, PollFlags::IN);
        let mut watched: Vec<_> = sources.chain([notices.as_fd()]).map(watch).collect();
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let ready: Vec<_> = watched.iter().map(|w| !w.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        outputs.retain_mut(|(descriptor, file)| {
            ready.next() == Some(false) || forward(file, *descriptor, host, &mut buffer)
        });
        if ready.next() == Some(true) {
            let mut notice = [ENDED];
            notices.read_exact(&mut notice)?;
            match notice {
                [ENDED] => break,
                [closed] => outputs.retain(|(descriptor, _)| *descriptor != closed),
            }
        }
    }
    for (descriptor, mut file) in outputs {
        ioctl_fionbio(&file, true)?;
        while forward(&mut file, descriptor, host, &mut buffer) {}
    }
    Ok(())
}

/// Reaps orphans until `leader` ends, and returns its status as a shell would.
fn reap(leader: Pid) -> Result<u8> {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == leader => {
                let killed = status.terminating_signal().map(|signal| 128 + signal);
                return Ok(killed.or(status.exit_status()).unwrap_or(1) as u8);
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("lost the command"),
        }
    }
}

pub fn run(job: &Job, host: &Host, orders: Receiver<Message>) -> Result<u8> {
    let terminal = Terminal::open(job.terminals[0]).context("cannot open a terminal")?;
    if job.terminals.contains(&true)
        && let Ok(Message::Resize(rows, columns)) = orders.recv()
    {
        resize(&terminal.ours, rows, columns);
    }
    let (input, their_input) = connect(job, &terminal, 0)?;
    let (output, their_output) = connect(job, &terminal, 1)?;
    let mut outputs = vec![(1, output)];
    let (error, their_error) = connect(job, &terminal, 2)?;
    if job.terminals[1..] != [true, true] {
        outputs.push((2, error));
    }
    let mut command = describe(job)?;
    command.stdin(their_input);
    command.stdout(their_output).stderr(their_error);
    let leader = match spawn(command) {
        Ok(leader) => leader,
        Err(error) => {
            let text = format!(
                "hypertrace: error: cannot run {:?}: {error}\n",
                job.command[0]
            );
            host.send(&Message::Output(2, text.into_bytes()));
            let is_missing = error.kind() == io::ErrorKind::NotFound;
            return Ok(if is_missing { 127 } else { 126 });
        }
    };
    host.send(&Message::Started);

    let (notices, mut notify) = io::pipe()?;
    let (chunks, queue) = mpsc::channel();
    let (feeder_host, drainer_host) = (host.clone(), host.clone());
    thread::spawn(move || feed(input, &queue, &feeder_host));
    let drainer = thread::spawn(move || drain(outputs, notices, &drainer_host));
    let (mut closures, window) = (notify.try_clone()?, terminal.ours.try_clone()?);
    thread::spawn(move || {
        for order in orders {
            match order {
                Message::Input(chunk) => drop(chunks.send(chunk)),
                Message::Closed(descriptor) => drop(closures.write(&[descriptor])),
                Message::Resize(rows, columns) => resize(&window, rows, columns),
                Message::Signal(number) => {
                    let signal = Signal::from_named_raw(number.into());
                    let _ = signal.map(|signal| process::kill_process_group(leader, signal));
                }
                _ => {}
            }
        }
    });

    let status = reap(leader)?;
    // SAFETY: `kill` touches no memory. From init, -1 means every other process.
    unsafe { libc::kill(-1, libc::SIGKILL) };
    // Writes through a mapping are still in the guest's memory.
    rustix::fs::sync();
    notify.write_all(&[ENDED])?;
    drainer.join().ok().context("lost the command's output")??;
    Ok(status)
}
