// SPDX-License-Identifier: MIT OR Apache-2.0

//! Intel PT: configuration and control.

use crate::uapi::*;
use crate::{Error, Result, Session};

flags! {
    /// What one CPU's PT can do.
    PtCapabilities {
        /// PT with ToPA output.
        PRESENT = HYPERTRACE_PT_CAP_PRESENT,
        /// Output may span regions, as streaming needs.
        MULTI_REGION = HYPERTRACE_PT_CAP_MULTI_REGION,
        /// Filtering by CR3.
        CR3_FILTER = HYPERTRACE_PT_CAP_CR3_FILTER,
        /// Filter and stop ranges.
        IP_FILTER = HYPERTRACE_PT_CAP_IP_FILTER,
        /// Cycle packets and a choice of PSB period.
        CYC = HYPERTRACE_PT_CAP_CYC,
        /// Mini time counter packets.
        MTC = HYPERTRACE_PT_CAP_MTC,
        /// The PTWRITE instruction.
        PTWRITE = HYPERTRACE_PT_CAP_PTWRITE,
        /// Branch packets can be left out.
        NO_BRANCHES = HYPERTRACE_PT_CAP_NO_BRANCHES,
        /// Addresses include the code segment's base.
        LINEAR_IP = HYPERTRACE_PT_CAP_LINEAR_IP,
        /// PT and LBR can run at once.
        WITH_LBR = HYPERTRACE_PT_CAP_WITH_LBR,
        /// VMXON does not end a trace.
        WITH_VMX = HYPERTRACE_PT_CAP_WITH_VMX,
    }
}

flags! {
    /// What goes into a trace. Neither user nor kernel mode means both.
    PtOptions {
        /// User mode.
        USER = HYPERTRACE_PT_USER,
        /// Kernel mode.
        KERNEL = HYPERTRACE_PT_KERNEL,
        /// Time-stamp packets.
        TSC = HYPERTRACE_PT_TSC,
        /// Mini time counter packets.
        MTC = HYPERTRACE_PT_MTC,
        /// Cycle packets.
        CYC = HYPERTRACE_PT_CYC,
        /// One bit for a return that matches its call.
        RETURN_COMPRESSION = HYPERTRACE_PT_RETURN_COMPRESSION,
        /// The operands of PTWRITE.
        PTWRITE = HYPERTRACE_PT_PTWRITE,
        /// With each, the instruction's address.
        PTWRITE_ADDRESS = HYPERTRACE_PT_PTWRITE_ADDRESS,
        /// Leave out the branch packets.
        NO_BRANCHES = HYPERTRACE_PT_NO_BRANCHES,
    }
}

flags! {
    /// What has befallen a trace since it was emptied.
    PtConditions {
        /// Output stopped for lack of room.
        FULL = HYPERTRACE_PT_FULL,
        /// A ring has overwritten its oldest bytes.
        WRAPPED = HYPERTRACE_PT_WRAPPED,
        /// A stop range was reached.
        STOPPED = HYPERTRACE_PT_STOPPED,
        /// The trace ended in an error.
        ERROR = HYPERTRACE_PT_ERROR,
        /// An oops or a panic paused the trace.
        CRASHED = HYPERTRACE_PT_CRASHED,
    }
}

enumeration! {
    /// What happens at the end of the buffer.
    PtMode {
        /// Tracing stops.
        Stop = HYPERTRACE_PT_MODE_STOP as "stop",
        /// The oldest bytes are overwritten.
        Ring = HYPERTRACE_PT_MODE_RING as "ring",
        /// Output goes round, over the bytes that [`Session::pt_advance`] has released.
        Stream = HYPERTRACE_PT_MODE_STREAM as "stream",
    }
}

enumeration! {
    /// What an address range does.
    RangeKind {
        /// Only code inside such ranges is traced.
        Filter = HYPERTRACE_PT_RANGE_FILTER as "filter",
        /// Tracing stops when execution gets there.
        Stop = HYPERTRACE_PT_RANGE_STOP as "stop",
    }
}

/// An address range for the processor to watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRange {
    /// Its first byte.
    pub first: u64,
    /// Its last byte.
    pub last: u64,
    /// What it does.
    pub kind: RangeKind,
}

/// A configuration. The default traces everything into 2 MiB per CPU, until that is full.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PtConfig {
    /// Bytes per CPU, a power of two; 0 for the present or the default size.
    pub buffer_size: u64,
    /// What happens at the end of the buffer.
    pub mode: PtMode,
    /// What goes into the trace.
    pub options: PtOptions,
    /// Trace only under this page table, or 0.
    pub cr3: u64,
    /// Trace only under this process's present page table, or 0.
    pub pid: u32,
    /// With MTC, a packet every 2^n ticks of the crystal clock.
    pub mtc_period: u8,
    /// With CYC, at least 2^(n-1) cycles between packets.
    pub cyc_threshold: u8,
    /// A synchronisation point about every 2 KiB << n.
    pub psb_period: u8,
    /// At most as many ranges as the CPUs have.
    pub ranges: Vec<AddressRange>,
}

impl PtConfig {
    /// Traces `options` into buffers of this size, with no filter.
    pub fn new(mode: PtMode, buffer_size: u64, options: PtOptions) -> Self {
        Self {
            mode,
            buffer_size,
            options,
            ..Self::default()
        }
    }
}

impl Default for PtConfig {
    fn default() -> Self {
        PtSetup::new(Default::default()).config
    }
}

/// A configuration as the module has stored it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PtSetup {
    /// With the defaults filled in.
    pub config: PtConfig,
    /// The value of IA32_RTIT_CTL, without TraceEn.
    pub control: u64,
    /// The value of IA32_RTIT_CR3_MATCH; 0 under lockdown.
    pub matched_cr3: u64,
}

impl PtSetup {
    fn new(raw: hypertrace_pt_filter) -> Self {
        let range = |raw: &hypertrace_pt_range| AddressRange {
            first: raw.first,
            last: raw.last,
            kind: RangeKind::from_raw(raw.kind).unwrap_or(RangeKind::Filter),
        };
        let config = PtConfig {
            buffer_size: raw.buffer_size,
            mode: PtMode::from_raw(raw.mode).unwrap_or(PtMode::Stop),
            options: PtOptions::from_bits_retain(raw.options),
            cr3: raw.cr3,
            pid: raw.pid,
            mtc_period: raw.mtc_period,
            cyc_threshold: raw.cyc_threshold,
            psb_period: raw.psb_period,
            ranges: raw
                .ranges
                .iter()
                .take(raw.range_count.into())
                .map(range)
                .collect(),
        };
        Self {
            config,
            control: raw.control,
            matched_cr3: raw.matched_cr3,
        }
    }
}

/// How much a session has traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PtSize {
    /// The valid bytes, summed over its CPUs.
    pub bytes: u64,
    /// The union of their conditions.
    pub conditions: PtConditions,
}

impl Session {
    fn configure(&self, config: &PtConfig, flags: u32) -> Result<PtSetup> {
        if config.ranges.len() > HYPERTRACE_PT_MAX_RANGES as usize {
            let here = self.cpu_info(HYPERTRACE_CPU_CURRENT)?;
            let reason = HYPERTRACE_REASON_RANGE_COUNT;
            return Err(Error::local(
                libc::EOPNOTSUPP,
                reason,
                None,
                here.pt_ranges.into(),
            ));
        }
        let fill = |raw: &mut hypertrace_pt_filter| {
            raw.buffer_size = config.buffer_size;
            raw.mode = config.mode as u32;
            raw.options = config.options.bits();
            raw.cr3 = config.cr3;
            raw.pid = config.pid;
            raw.mtc_period = config.mtc_period;
            raw.cyc_threshold = config.cyc_threshold;
            raw.psb_period = config.psb_period;
            raw.range_count = config.ranges.len() as u8;
            for (raw, range) in raw.ranges.iter_mut().zip(&config.ranges) {
                (raw.first, raw.last, raw.kind) = (range.first, range.last, range.kind as u32);
            }
        };
        self.request(HYPERTRACE_CMD_PT_FILTER, flags, fill)
            .map(PtSetup::new)
    }

    /// Replaces the configuration. If PT is enabled, also empties the buffers and keeps a pause.
    pub fn pt_filter(&self, config: &PtConfig) -> Result<PtSetup> {
        self.configure(config, 0)
    }

    /// Replaces the configuration of an enabled trace, but not its size or mode, and appends.
    pub fn pt_filter_keeping(&self, config: &PtConfig) -> Result<PtSetup> {
        self.configure(config, HYPERTRACE_PT_FILTER_KEEP)
    }

    /// The stored configuration.
    pub fn pt_setup(&self) -> Result<PtSetup> {
        self.request(HYPERTRACE_CMD_PT_GET_FILTER, 0, |_| ())
            .map(PtSetup::new)
    }

    /// Claims PT on the session's CPUs, allocates the buffers and starts.
    pub fn pt_enable(&self) -> Result<()> {
        self.command(HYPERTRACE_CMD_PT_ENABLE, 0)
    }

    /// Claims and allocates, but does not start yet.
    pub fn pt_enable_paused(&self) -> Result<()> {
        self.command(HYPERTRACE_CMD_PT_ENABLE, HYPERTRACE_PT_ENABLE_PAUSED)
    }

    /// Stops, and gives up the CPUs and the buffers. The configuration stays.
    pub fn pt_disable(&self) -> Result<()> {
        self.command(HYPERTRACE_CMD_PT_DISABLE, 0)
    }

    /// Empties and zeroes the buffers in place, and keeps a pause.
    pub fn pt_flush(&self) -> Result<()> {
        self.command(HYPERTRACE_CMD_PT_FLUSH, 0)
    }

    /// Writes each CPU's state to the kernel log.
    pub fn pt_dump(&self) -> Result<()> {
        self.command(HYPERTRACE_CMD_PT_DUMP, 0)
    }

    #[inline]
    fn sized(&self, command: hypertrace_command, flags: u32) -> Result<PtSize> {
        let answer: hypertrace_pt_size = self.request(command, flags, |_| ())?;
        Ok(PtSize {
            bytes: answer.bytes,
            conditions: PtConditions::from_bits_retain(answer.conditions),
        })
    }

    /// Stops tracing, and brings the status pages up to date.
    #[inline]
    pub fn pt_pause(&self) -> Result<PtSize> {
        self.sized(HYPERTRACE_CMD_PT_PAUSE, 0)
    }

    /// Goes on tracing, and appends.
    #[inline]
    pub fn pt_resume(&self) -> Result<PtSize> {
        self.sized(HYPERTRACE_CMD_PT_RESUME, 0)
    }

    /// Rewinds to position 0, clears every condition and goes on tracing. Zeroes no memory.
    #[inline]
    pub fn pt_restart(&self) -> Result<()> {
        self.sized(HYPERTRACE_CMD_PT_RESUME, HYPERTRACE_PT_RESUME_RESET)
            .map(drop)
    }

    /// Brings the status pages up to date, for which it stops and restarts a running trace.
    #[inline]
    pub fn pt_size(&self) -> Result<PtSize> {
        self.sized(HYPERTRACE_CMD_PT_SIZE, 0)
    }

    /// Hands the bytes before position `tail` back to the stream of `cpu`.
    pub fn pt_advance(&self, cpu: u32, tail: u64) -> Result<()> {
        let fill = |raw: &mut hypertrace_pt_advance| (raw.cpu, raw.tail) = (cpu, tail);
        self.request(HYPERTRACE_CMD_PT_ADVANCE, 0, fill).map(drop)
    }
}
