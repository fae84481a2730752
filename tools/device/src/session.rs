// SPDX-License-Identifier: MIT OR Apache-2.0

//! Sessions: their CPUs, their target and their lifetime.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use crate::request::task_name;
use crate::uapi::*;
use crate::{Error, LbrFilter, PtCapabilities, Result};

/// One bit for each of the 8192 CPUs that an x86-64 kernel can have.
type CpuBitmap = [u8; 1024];

flags! {
    /// What the kernel lets the module do.
    Features {
        /// Follow tasks.
        FOLLOW = HYPERTRACE_FEATURE_FOLLOW,
        /// Hold a task.
        HOLD = HYPERTRACE_FEATURE_HOLD,
        /// Stream mode.
        STREAM = HYPERTRACE_FEATURE_STREAM,
        /// Triggers in kernel code.
        KERNEL_TRIGGER = HYPERTRACE_FEATURE_KERNEL_TRIGGER,
        /// Act at an oops or a panic.
        CRASH_RECORDER = HYPERTRACE_FEATURE_CRASH_RECORDER,
    }
}

flags! {
    /// Facts about the running kernel.
    System {
        /// Page-table isolation is on.
        ISOLATION = HYPERTRACE_SYSTEM_ISOLATION,
        /// Lockdown forbids tracing the kernel.
        LOCKDOWN = HYPERTRACE_SYSTEM_LOCKDOWN,
        /// A module has registered hypervisor callbacks.
        HYPERVISOR = HYPERTRACE_SYSTEM_HYPERVISOR,
    }
}

flags! {
    /// What a session is doing.
    SessionState {
        /// It outlives its files.
        PERSISTENT = HYPERTRACE_SESSION_PERSISTENT,
        /// PT is enabled.
        PT = HYPERTRACE_SESSION_PT,
        /// PT is enabled and paused.
        PT_PAUSED = HYPERTRACE_SESSION_PT_PAUSED,
        /// LBR is enabled.
        LBR = HYPERTRACE_SESSION_LBR,
        /// It writes to the kernel log at a crash.
        CRASH_RECORDER = HYPERTRACE_SESSION_CRASH_RECORDER,
    }
}

flags! {
    /// How a session follows its target.
    FollowFlags {
        /// Also follow the processes that it creates from now on.
        CHILDREN = HYPERTRACE_FOLLOW_CHILDREN,
        /// Follow only those, as for a fork server.
        CHILDREN_ONLY = HYPERTRACE_FOLLOW_CHILDREN_ONLY,
        /// Begin at its next exec.
        FROM_EXEC = HYPERTRACE_FOLLOW_FROM_EXEC,
        /// Hold it while the stream or the event queue is short of room.
        HOLD = HYPERTRACE_FOLLOW_HOLD,
    }
}

/// The tasks during which a session traces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Follow {
    /// Whatever its CPUs run.
    Everything,
    /// One thread.
    Thread(u32),
    /// Every present and future thread of a process.
    Process(u32),
    /// Every task that has this page table. [`SessionInfo`] reports the address as 0.
    Cr3(u64),
}

/// The module and the kernel.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The version of the ABI.
    pub abi_version: u32,
    /// What the module can do here.
    pub features: Features,
    /// Facts about the kernel.
    pub system: System,
    /// One more than the highest possible CPU number.
    pub cpu_count: u32,
    /// The most bytes of trace buffer, over all sessions.
    pub memory_limit: u64,
    /// The bytes that sessions and mappings hold.
    pub memory_used: u64,
    /// The frequency of the time-stamp counter.
    pub tsc_khz: u64,
}

/// One CPU. Those of a hybrid processor differ.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CpuInfo {
    /// Its number.
    pub cpu: u32,
    /// CPUID leaf 1, EAX.
    pub signature: u32,
    /// What its PT can do; empty without PT.
    pub pt: PtCapabilities,
    /// The number of address ranges.
    pub pt_ranges: u32,
    /// Bit n is set if n is a valid MTC period.
    pub mtc_periods: u32,
    /// The same for cycle thresholds.
    pub cyc_thresholds: u32,
    /// The same for PSB periods.
    pub psb_periods: u32,
    /// The highest ratio to the bus clock without turbo, or 0.
    pub nominal_ratio: u32,
    /// TSC ticks per crystal tick, as numerator and denominator, or zeros.
    pub tsc_per_crystal: (u32, u32),
    /// The session that has its PT.
    pub pt_owner: Option<u32>,
    /// The session that has its LBR.
    pub lbr_owner: Option<u32>,
}

/// A session, whoever made it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its id.
    pub id: u32,
    /// What it is doing.
    pub state: SessionState,
    /// The creator's effective user id.
    pub uid: u32,
    /// The creator's process id.
    pub pid: u32,
    /// The creator's name.
    pub name: String,
    /// Its target.
    pub follow: Follow,
    /// The stored LBR filter.
    pub lbr_filter: LbrFilter,
    /// Its CPUs, in ascending order.
    pub cpus: Vec<u32>,
}

/// An open `/dev/hypertrace`. Poll it to wait for stream data and events.
#[derive(Debug)]
pub struct Session {
    pub(crate) file: File,
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Session {
    /// A new, idle session on all online CPUs. It claims no hardware yet.
    pub fn open() -> Result<Self> {
        let file = File::open("/dev/hypertrace").map_err(Error::opening)?;
        Ok(Self { file })
    }

    /// A handle on a persistent session.
    pub fn attach(id: u32) -> Result<Self> {
        let session = Self::open()?;
        session.request(
            HYPERTRACE_CMD_ATTACH,
            0,
            |request: &mut hypertrace_session_id| request.id = id,
        )?;
        Ok(session)
    }

    /// Lets the session outlive its files, and gives the id to [`attach`](Self::attach) by.
    pub fn persist(&self) -> Result<u32> {
        let answer: hypertrace_session_id = self.request(HYPERTRACE_CMD_PERSIST, 0, |_| ())?;
        Ok(answer.id)
    }

    /// Ends the session now, whatever files and mappings remain.
    pub fn destroy(&self) -> Result<()> {
        self.command(HYPERTRACE_CMD_DESTROY, 0)
    }

    /// Describes the module and the kernel.
    pub fn info(&self) -> Result<Info> {
        let answer: hypertrace_info = self.request(HYPERTRACE_CMD_INFO, 0, |_| ())?;
        Ok(Info {
            abi_version: answer.abi_version,
            features: Features::from_bits_retain(answer.features),
            system: System::from_bits_retain(answer.system),
            cpu_count: answer.cpu_count,
            memory_limit: answer.memory_limit,
            memory_used: answer.memory_used,
            tsc_khz: answer.tsc_khz,
        })
    }

    /// Describes any online CPU.
    pub fn cpu_info(&self, cpu: u32) -> Result<CpuInfo> {
        let answer = self.request(
            HYPERTRACE_CMD_CPU_INFO,
            0,
            |request: &mut hypertrace_cpu_info| request.cpu = cpu,
        )?;
        let owner = |id| (id != 0).then_some(id);
        Ok(CpuInfo {
            cpu: answer.cpu,
            signature: answer.signature,
            pt: PtCapabilities::from_bits_retain(answer.pt_capabilities),
            pt_ranges: answer.pt_ranges,
            mtc_periods: answer.mtc_periods,
            cyc_thresholds: answer.cyc_thresholds,
            psb_periods: answer.psb_periods,
            nominal_ratio: answer.nominal_ratio,
            tsc_per_crystal: (answer.tsc_numerator, answer.tsc_denominator),
            pt_owner: owner(answer.pt_owner),
            lbr_owner: owner(answer.lbr_owner),
        })
    }

    fn session_info(&self, id: u32, flags: u32) -> Result<SessionInfo> {
        let mut bitmap: CpuBitmap = [0; _];
        let answer = self.request(
            HYPERTRACE_CMD_SESSION_INFO,
            flags,
            |request: &mut hypertrace_session_info| {
                request.id = id;
                request.cpus = bitmap.as_mut_ptr() as u64;
                request.cpus_size = bitmap.len() as u32;
            },
        )?;
        let has = |&cpu: &u32| bitmap[cpu as usize / 8] >> (cpu % 8) & 1 != 0;
        Ok(SessionInfo {
            id: answer.id,
            state: SessionState::from_bits_retain(answer.state),
            uid: answer.uid,
            pid: answer.pid,
            name: task_name(&answer.comm),
            follow: match answer.follow_scope {
                HYPERTRACE_SCOPE_THREAD => Follow::Thread(answer.follow_pid),
                HYPERTRACE_SCOPE_PROCESS => Follow::Process(answer.follow_pid),
                HYPERTRACE_SCOPE_CR3 => Follow::Cr3(0),
                _ => Follow::Everything,
            },
            lbr_filter: LbrFilter::from_bits_retain(answer.lbr_filter),
            cpus: (0..bitmap.len() as u32 * 8).filter(has).collect(),
        })
    }

    /// Describes this session.
    pub fn describe(&self) -> Result<SessionInfo> {
        self.session_info(0, 0)
    }

    /// Describes every session, this one included, in the order of their ids.
    pub fn sessions(&self) -> Result<Vec<SessionInfo>> {
        let mut sessions: Vec<SessionInfo> = Vec::new();
        loop {
            let last = sessions.last().map_or(0, |session| session.id);
            match self.session_info(last, HYPERTRACE_SESSION_INFO_NEXT) {
                Err(error) if error.errno() == libc::ENOENT => return Ok(sessions),
                next => sessions.push(next?),
            }
        }
    }

    /// Chooses the CPUs of an idle session.
    pub fn set_cpus(&self, cpus: &[u32]) -> Result<()> {
        self.choose_cpus(cpus, 0)
    }

    /// The same for CPUs that may be offline, and are traced from when they come online.
    pub fn set_cpus_online_or_not(&self, cpus: &[u32]) -> Result<()> {
        self.choose_cpus(cpus, HYPERTRACE_SET_CPUS_OFFLINE)
    }

    fn choose_cpus(&self, cpus: &[u32], flags: u32) -> Result<()> {
        let mut bitmap: CpuBitmap = [0; _];
        for &cpu in cpus {
            let missing = Error::local(libc::ENXIO, HYPERTRACE_REASON_CPU, Some(cpu), 0);
            *bitmap.get_mut(cpu as usize / 8).ok_or(missing)? |= 1 << (cpu % 8);
        }
        self.request(
            HYPERTRACE_CMD_SET_CPUS,
            flags,
            |request: &mut hypertrace_set_cpus| {
                request.cpus = bitmap.as_ptr() as u64;
                request.cpus_size = bitmap.len() as u32;
            },
        )
        .map(drop)
    }

    /// Makes PT and LBR of an idle session run only while `target` does.
    pub fn follow(&self, target: Follow, flags: FollowFlags) -> Result<()> {
        self.request(
            HYPERTRACE_CMD_FOLLOW,
            flags.bits(),
            |request: &mut hypertrace_follow| {
                (request.scope, request.pid, request.cr3) = match target {
                    Follow::Everything => (HYPERTRACE_SCOPE_NONE, 0, 0),
                    Follow::Thread(tid) => (HYPERTRACE_SCOPE_THREAD, tid, 0),
                    Follow::Process(pid) => (HYPERTRACE_SCOPE_PROCESS, pid, 0),
                    Follow::Cr3(cr3) => (HYPERTRACE_SCOPE_CR3, 0, cr3),
                };
            },
        )
        .map(drop)
    }

    /// The most that [`record_crash`](Self::record_crash) takes.
    pub const MAX_CRASH_BYTES: u32 = HYPERTRACE_MAX_CRASH_BYTES;

    /// At an oops or a panic, writes this much of each CPU's newest trace, and the LBR, to the
    /// kernel log. 0 turns that off.
    pub fn record_crash(&self, tail_bytes: u32) -> Result<()> {
        self.request(
            HYPERTRACE_CMD_RECORD_CRASH,
            0,
            |request: &mut hypertrace_record_crash| request.tail_bytes = tail_bytes,
        )
        .map(drop)
    }
}
