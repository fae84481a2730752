// SPDX-License-Identifier: MIT OR Apache-2.0

//! A command whose process exists, so that it can be followed, before it runs.

use std::ffi::{CString, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::ptr;
use std::time::Duration;

use super::checked;

/// A command that could not be executed.
#[derive(Debug)]
pub struct LaunchError {
    program: OsString,
    cause: io::Error,
}

impl LaunchError {
    /// The status that a shell would give: 127 if it was not found, and otherwise 126.
    pub fn status(&self) -> u8 {
        if self.cause.kind() == io::ErrorKind::NotFound {
            127
        } else {
            126
        }
    }
}

impl std::fmt::Display for LaunchError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "cannot run {}: {}",
            self.program.display(),
            self.cause
        )
    }
}

impl std::error::Error for LaunchError {}

pub struct Child {
    pub pid: u32,
    program: OsString,
    /// A byte lets the child go on; closing it without one ends the child.
    gate: Option<PipeWriter>,
    /// Closed by a successful exec, and otherwise carries the errno.
    verdict: PipeReader,
    status: Option<ExitStatus>,
}

impl Child {
    /// Forks. With `output_to_stderr`, the command's standard output is its standard error.
    pub fn new(command: &[OsString], output_to_stderr: bool) -> io::Result<Self> {
        let program = command.first().ok_or(io::ErrorKind::InvalidInput)?.clone();
        let words = command.iter().map(|word| CString::new(word.as_bytes()));
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let arguments: Vec<_> = words
            .iter()
            .map(|word| word.as_ptr())
            .chain([ptr::null()])
            .collect();
        let ((waiting, gate), (verdict, complaint)) = (io::pipe()?, io::pipe()?);

        // SAFETY: The child takes no lock and allocates nothing, and never returns. The arguments
        // are C strings, and a null pointer ends them.
        let pid = unsafe {
            let pid = checked(libc::fork())?;
            if pid == 0 {
                libc::close(gate.as_raw_fd());
                // Rust's runtime ignores SIGPIPE, which the command would inherit.
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                if output_to_stderr {
                    libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
                }
                let mut stop_at_exec = [0];
                if (&waiting).read_exact(&mut stop_at_exec).is_ok() {
                    if stop_at_exec == [1] {
                        libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize);
                    }
                    libc::execvp(arguments[0], arguments.as_ptr());
                    let _ = (&complaint).write(&(*libc::__errno_location()).to_ne_bytes());
                }
                libc::_exit(127);
            }
            // An inherited SIG_IGN would throw the child's status away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            pid
        };
        Ok(Self {
            pid: pid as u32,
            program,
            gate: Some(gate),
            verdict,
            status: None,
        })
    }

    fn open_gate(
        &mut self,
        stop_at_exec: bool,
        witness: Option<BorrowedFd>,
    ) -> Result<(), LaunchError> {
        let mut outcome = || {
            if let Some(mut gate) = self.gate.take() {
                gate.write_all(&[stop_at_exec.into()])?;
            }
            loop {
                let ready = super::wait(
                    [self.verdict.as_fd()].into_iter().chain(witness),
                    Duration::from_secs(60),
                )?;
                let mut errno = [0; 4];
                if ready[0] && self.verdict.read(&mut errno)? != 0 {
                    return Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno)));
                } else if ready.contains(&true) {
                    return Ok(());
                }
            }
        };
        outcome().map_err(|cause| {
            let _ = self.wait();
            LaunchError {
                program: self.program.clone(),
                cause,
            }
        })
    }

    /// Lets the command run. A command that is held at its exec has yet to close its end of the
    /// pipe, so a `witness` that becomes readable also counts as success.
    pub fn start(&mut self, witness: Option<BorrowedFd>) -> Result<(), LaunchError> {
        self.open_gate(false, witness)
    }

    /// Lets the command run, but calls `loaded` before its first instruction. That takes ptrace.
    pub fn start_after(
        &mut self,
        loaded: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.open_gate(true, None)?;
        if self.next_status()?.stopped_signal().is_none() {
            return Ok(());
        }
        let result = loaded();
        match result {
            // SAFETY: This request takes no pointers.
            Ok(()) => _ = unsafe { libc::ptrace(libc::PTRACE_DETACH, self.pid, 0usize, 0usize) },
            Err(_) => self.signal(libc::SIGKILL),
        }
        result
    }

    fn next_status(&mut self) -> io::Result<ExitStatus> {
        let mut raw = 0;
        // SAFETY: The pointer is to a local.
        checked(unsafe { libc::waitpid(self.pid as i32, &mut raw, 0) })?;
        let status = ExitStatus::from_raw(raw);
        self.status = Some(status).filter(|status| status.stopped_signal().is_none());
        Ok(status)
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.status.map_or_else(|| self.next_status(), Ok)
    }

    pub fn signal(&self, signal: i32) {
        if self.status.is_none() {
            // SAFETY: This takes no pointers. The child has not been reaped, so the id is its own.
            unsafe { libc::kill(self.pid as i32, signal) };
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.gate.take().is_some() {
            let _ = self.wait();
        }
    }
}
