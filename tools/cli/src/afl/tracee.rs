// SPDX-License-Identifier: MIT OR Apache-2.0

//! A program under ptrace, for as long as it takes to make a fork server of it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use libc::{c_uint, user_regs_struct};

const BREAKPOINT: u8 = 0xcc;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Beneath the stack pointer, this much may be in use.
const RED_ZONE: u64 = 128;

pub struct Tracee {
    pub pid: u32,
    memory: File,
}

/// Waits for a child, or for any with -1.
pub fn wait(pid: i32) -> io::Result<(u32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: The status is ours to write.
    match unsafe { libc::waitpid(pid, &mut status, 0) } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok((pid as u32, ExitStatus::from_raw(status))),
    }
}

impl Tracee {
    /// Starts a program, which stops after its exec and dies with us.
    pub fn start(command: &mut Command) -> Result<Self> {
        // SAFETY: These calls take no memory, and are safe between a fork and an exec.
        unsafe {
            command.pre_exec(|| {
                match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) as i64
                    | libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0)
                {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                }
            })
        };
        let pid = command
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?
            .id();
        wait(pid as i32)?;
        let tracee = Self {
            pid,
            memory: File::options()
                .read(true)
                .write(true)
                .open(format!("/proc/{pid}/mem"))?,
        };
        const CODE_SEGMENT_64: u64 = 0x33;
        ensure!(
            tracee.registers()?.cs == CODE_SEGMENT_64,
            "the target is a 32-bit program; only 64-bit ones can be fuzzed"
        );
        Ok(tracee)
    }

    fn request(&self, request: c_uint, data: usize) -> io::Result<()> {
        // SAFETY: The callers pass a number, or the address of registers that they own.
        match unsafe { libc::ptrace(request, self.pid, 0, data) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn registers(&self) -> io::Result<user_regs_struct> {
        // SAFETY: They are plain numbers.
        let mut registers = unsafe { std::mem::zeroed() };
        self.request(libc::PTRACE_GETREGS, &raw mut registers as usize)
            .map(|()| registers)
    }

    fn set_registers(&self, registers: user_regs_struct) -> io::Result<()> {
        self.request(libc::PTRACE_SETREGS, &raw const registers as usize)
    }

    pub fn entry_point(&self) -> Result<u64> {
        let vector = fs::read(format!("/proc/{}/auxv", self.pid))?;
        let words = Vec::from_iter(
            vector
                .as_chunks()
                .0
                .iter()
                .map(|word| u64::from_le_bytes(*word)),
        );
        Ok(words
            .chunks_exact(2)
            .find(|pair| pair[0] == libc::AT_ENTRY)
            .context("the target has no entry point")?[1])
    }

    /// Puts `bytes` at `address`, and gives what was there.
    fn patch(&self, address: u64, bytes: &[u8]) -> io::Result<Vec<u8>> {
        let mut old = vec![0; bytes.len()];
        self.memory.read_exact_at(&mut old, address)?;
        self.memory.write_all_at(bytes, address).map(|()| old)
    }

    /// Resumes it by `request` until it traps.
    fn resume(&self, request: c_uint) -> Result<()> {
        let mut signal = 0;
        loop {
            self.request(request, signal as usize)?;
            let (_, status) = wait(self.pid as i32)?;
            match status.stopped_signal() {
                Some(libc::SIGTRAP) => return Ok(()),
                Some(other) => signal = other,
                None => bail!("the target ended, with {status}"),
            }
        }
    }

    pub fn step(&self) -> Result<()> {
        self.resume(libc::PTRACE_SINGLESTEP)
    }

    /// Runs it up to one of `addresses`, which differ, and tells which.
    pub fn run_to(&self, addresses: &[u64]) -> Result<u64> {
        let saved = addresses
            .iter()
            .map(|&address| self.patch(address, &[BREAKPOINT]))
            .collect::<io::Result<Vec<_>>>()?;
        self.resume(libc::PTRACE_CONT)?;
        let registers = self.registers()?;
        let rip = registers.rip - 1;
        ensure!(
            addresses.contains(&rip),
            "the target ran another program, or a breakpoint of its own"
        );
        addresses
            .iter()
            .zip(saved)
            .try_for_each(|(&address, old)| self.patch(address, &old).map(drop))?;
        self.set_registers(user_regs_struct { rip, ..registers })?;
        Ok(rip)
    }

    /// Has it call `function(text, number)`, and gives the result.
    pub fn call(&self, function: u64, text: &[u8], number: u64) -> Result<u64> {
        let (before, back) = (self.registers()?, self.entry_point()?);
        let argument = (before.rsp - RED_ZONE - text.len() as u64 - 1) & !15;
        self.memory
            .write_all_at(&[&back.to_le_bytes(), text, b"\0"].concat(), argument - 8)?;
        self.set_registers(user_regs_struct {
            rip: function,
            rsp: argument - 8,
            rdi: argument,
            rsi: number,
            ..before
        })?;
        self.run_to(&[back])?;
        let result = self.registers()?.rax;
        self.set_registers(before)?;
        Ok(result)
    }

    /// Has it run `code`, in a page of its own, once it is released.
    pub fn divert(&self, code: &[u8]) -> Result<()> {
        let before = self.registers()?;
        let old = self.patch(before.rip, &SYSCALL)?;
        let (access, kind) = (
            libc::PROT_READ | libc::PROT_EXEC,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        let (rax, rsi, rdx, r10) = (
            libc::SYS_mmap as u64,
            code.len() as u64,
            access as u64,
            kind as u64,
        );
        self.set_registers(user_regs_struct {
            rax,
            rdi: 0,
            rsi,
            rdx,
            r10,
            r8: u64::MAX,
            r9: 0,
            ..before
        })?;
        self.step()?;
        let page = self.registers()?.rax;
        self.patch(before.rip, &old)?;
        self.patch(page, code)
            .context("cannot put the fork server into the target")?;
        Ok(self.set_registers(user_regs_struct {
            rip: page,
            ..before
        })?)
    }

    pub fn release(self) -> io::Result<()> {
        self.request(libc::PTRACE_DETACH, 0)
    }
}
