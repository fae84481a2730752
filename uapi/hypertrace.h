/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
#ifndef _UAPI_LINUX_HYPERTRACE_H
#define _UAPI_LINUX_HYPERTRACE_H

#include <linux/ioctl.h>
#include <linux/types.h>

/**
 * DOC: Conventions
 *
 * Every ioctl takes one structure that begins with a &struct hypertrace_header.
 * Structures only grow. The kernel accepts a longer one than it knows if the
 * excess is zero, and a shorter one down to the first version, as if the rest
 * were zero. It touches nothing beyond the size, and refuses unknown flags and
 * non-zero reserved fields. Fields marked "out" are ignored on input. The layout
 * is the same for 32-bit callers.
 *
 * A refused request changes nothing. It returns an errno, which has one meaning,
 * and stores an &enum hypertrace_reason in the header:
 *
 * - ENOTTY: no such ioctl (no reason is stored).
 * - EFAULT: a bad pointer.
 * - E2BIG: the structure has a non-zero tail that the kernel does not know.
 * - EINVAL: a field is wrong on any machine.
 * - ENODEV: the CPU has no PT, or no LBR.
 * - EOPNOTSUPP: the CPU or the kernel lacks a capability that was asked for.
 * - ENXIO: the CPU does not exist, is offline or is not the session's.
 * - ESRCH: no such task.
 * - ENOENT: no such session or trigger.
 * - EBUSY: someone else has the hardware.
 * - EALREADY: PT is already enabled.
 * - EBADFD: the session is in the wrong state for this request.
 * - EIDRM: the session was destroyed.
 * - EPERM: the caller lacks the right, or the kernel is locked down.
 * - ENOMEM: memory ran out.
 * - EDQUOT: the buffers would pass the module's memory limit.
 * - ENOSPC: no room for another trigger.
 * - EDEADLK: the caller asked to hold itself.
 * - EAGAIN: no event is waiting.
 * - EIO: a register access faulted.
 */

#define HYPERTRACE_TYPE			0xB9
#define HYPERTRACE_ABI_VERSION		1

/* In a cpu field that allows them: every CPU of the session, or the caller's. */
#define HYPERTRACE_CPU_ALL		0xffffffffU
#define HYPERTRACE_CPU_CURRENT		0xfffffffeU
/* In &hypertrace_header.cpu: the failure concerns no particular CPU. */
#define HYPERTRACE_CPU_NONE		0xfffffffdU

#define HYPERTRACE_COMM_SIZE		16
#define HYPERTRACE_MAX_STRUCT_SIZE	4096
#define HYPERTRACE_MAX_TRIGGERS		16
#define HYPERTRACE_MAX_EVENTS		256
#define HYPERTRACE_MAX_CRASH_BYTES	0x100000
#define HYPERTRACE_PT_MAX_RANGES	4
#define HYPERTRACE_PT_MIN_SIZE		0x1000
#define HYPERTRACE_PT_MIN_STREAM_SIZE	0x4000
#define HYPERTRACE_PT_DEFAULT_SIZE	0x200000
#define HYPERTRACE_PT_MAX_SIZE		0x40000000
#define HYPERTRACE_LBR_MAX_RECORDS	32

/**
 * enum hypertrace_command - The number of each ioctl within HYPERTRACE_TYPE
 */
enum hypertrace_command {
	/* private: Each is documented with the structure that it takes. */
	HYPERTRACE_CMD_INFO = 0x00,
	HYPERTRACE_CMD_CPU_INFO = 0x01,
	HYPERTRACE_CMD_SESSION_INFO = 0x02,
	HYPERTRACE_CMD_SET_CPUS = 0x03,
	HYPERTRACE_CMD_PERSIST = 0x04,
	HYPERTRACE_CMD_ATTACH = 0x05,
	HYPERTRACE_CMD_DESTROY = 0x06,
	HYPERTRACE_CMD_FOLLOW = 0x07,
	HYPERTRACE_CMD_RECORD_CRASH = 0x08,
	HYPERTRACE_CMD_TRIGGER_ADD = 0x09,
	HYPERTRACE_CMD_TRIGGER_REMOVE = 0x0a,
	HYPERTRACE_CMD_NEXT_EVENT = 0x0b,
	HYPERTRACE_CMD_RELEASE = 0x0c,

	HYPERTRACE_CMD_PT_ENABLE = 0x20,
	HYPERTRACE_CMD_PT_DISABLE = 0x21,
	HYPERTRACE_CMD_PT_PAUSE = 0x22,
	HYPERTRACE_CMD_PT_RESUME = 0x23,
	HYPERTRACE_CMD_PT_SIZE = 0x24,
	HYPERTRACE_CMD_PT_FLUSH = 0x25,
	HYPERTRACE_CMD_PT_DUMP = 0x26,
	HYPERTRACE_CMD_PT_FILTER = 0x27,
	HYPERTRACE_CMD_PT_GET_FILTER = 0x28,
	HYPERTRACE_CMD_PT_MMAP = 0x29,
	HYPERTRACE_CMD_PT_ADVANCE = 0x2a,

	HYPERTRACE_CMD_LBR_IS_SUPPORTED = 0x40,
	HYPERTRACE_CMD_LBR_ENABLE = 0x41,
	HYPERTRACE_CMD_LBR_DISABLE = 0x42,
	HYPERTRACE_CMD_LBR_FLUSH = 0x43,
	HYPERTRACE_CMD_LBR_FILTER = 0x44,
	HYPERTRACE_CMD_LBR_CHECK = 0x45,
	HYPERTRACE_CMD_LBR_SAVE = 0x46,
	HYPERTRACE_CMD_LBR_PRINT = 0x47,
	HYPERTRACE_CMD_LBR_DUMP = 0x48,
	HYPERTRACE_CMD_LBR_RESTORE = 0x49,
	HYPERTRACE_CMD_LBR_RESTORE_BY_FILTER = 0x4a,
	HYPERTRACE_CMD_LBR_VM_CONTROLS = 0x4b,
};

/**
 * enum hypertrace_reason - Why a request was refused
 * @HYPERTRACE_REASON_NONE: Nothing is known beyond the errno.
 * @HYPERTRACE_REASON_STRUCT_SIZE: EINVAL. The size is below the structure's
 *	first version or above HYPERTRACE_MAX_STRUCT_SIZE. Detail: the kernel's.
 *	A size below the header's leaves no room for a reason.
 * @HYPERTRACE_REASON_STRUCT_TAIL: E2BIG. Detail: the size that the kernel knows.
 * @HYPERTRACE_REASON_FLAGS: EINVAL. Unknown or contradictory header flags.
 *	Detail: those flags.
 * @HYPERTRACE_REASON_FIELD: EINVAL. A field is out of range, or is set though
 *	it is reserved or does not apply. Detail: its offset in the structure.
 * @HYPERTRACE_REASON_BUFFER_SIZE: EINVAL. Not a power of two within the limits.
 *	Detail: the least size in this mode.
 * @HYPERTRACE_REASON_RANGE: EINVAL. A range is backwards, not canonical or of
 *	an unknown kind, or is set though unused. Detail: its index.
 * @HYPERTRACE_REASON_ADDRESS: EINVAL. A trigger cannot be placed there.
 * @HYPERTRACE_REASON_CPU: ENXIO.
 * @HYPERTRACE_REASON_TASK: ESRCH. Detail: the id.
 * @HYPERTRACE_REASON_NOT_FOUND: ENOENT. Detail: the id.
 * @HYPERTRACE_REASON_NO_PT: ENODEV.
 * @HYPERTRACE_REASON_NO_LBR: ENODEV. The CPU has no LBR that the module knows.
 * @HYPERTRACE_REASON_DEAD_LBR: ENODEV. The registers are advertised but fault
 *	or keep no value, as in many virtual machines.
 * @HYPERTRACE_REASON_PT_CAPABILITY: EOPNOTSUPP. Detail: the missing
 *	&enum hypertrace_pt_capability.
 * @HYPERTRACE_REASON_RANGE_COUNT: EOPNOTSUPP. Detail: how many the CPU has.
 * @HYPERTRACE_REASON_PERIOD: EOPNOTSUPP. The CPU lacks that period or
 *	threshold. Detail: the field's offset.
 * @HYPERTRACE_REASON_ISOLATION: EOPNOTSUPP. With page-table isolation one CR3
 *	cannot match both user and kernel mode: use HYPERTRACE_FOLLOW.
 * @HYPERTRACE_REASON_LBR_FILTER: EOPNOTSUPP. Detail: the bits that the CPU lacks.
 * @HYPERTRACE_REASON_FEATURE: EOPNOTSUPP. Detail: the missing
 *	&enum hypertrace_feature.
 * @HYPERTRACE_REASON_VM_CONTROLS: EOPNOTSUPP. The registered hypervisor cannot
 *	carry LBR across VM exits.
 * @HYPERTRACE_REASON_OWNED: EBUSY. Detail: the session that has the CPU.
 * @HYPERTRACE_REASON_FOREIGN: EBUSY. perf or another driver has the hardware.
 * @HYPERTRACE_REASON_EXCLUSIVE: EBUSY. This CPU cannot run PT and LBR at once.
 *	Detail: the session that runs the other, or 0 if it is perf.
 * @HYPERTRACE_REASON_VMX: EBUSY. This CPU cannot trace while VMX is on.
 * @HYPERTRACE_REASON_SHUTDOWN: EBUSY. The machine is going down.
 * @HYPERTRACE_REASON_PT_ON: EALREADY.
 * @HYPERTRACE_REASON_PT_OFF: EBADFD.
 * @HYPERTRACE_REASON_LBR_OFF: EBADFD.
 * @HYPERTRACE_REASON_NOT_IDLE: EBADFD. PT, LBR or a trigger is in use.
 * @HYPERTRACE_REASON_NOT_STREAM: EBADFD. The trace is not in stream mode.
 * @HYPERTRACE_REASON_NO_TARGET: EBADFD. The trigger needs HYPERTRACE_FOLLOW
 *	first, with HYPERTRACE_FOLLOW_HOLD if it is to hold.
 * @HYPERTRACE_REASON_DESTROYED: EIDRM.
 * @HYPERTRACE_REASON_LOCKDOWN: EPERM. Lockdown forbids kernel addresses.
 * @HYPERTRACE_REASON_NOT_OWNER: EPERM. The session is another user's, or is
 *	not persistent.
 * @HYPERTRACE_REASON_MAY_NOT_SIGNAL: EPERM. Holding a task takes the right to
 *	signal it.
 * @HYPERTRACE_REASON_MEMORY: ENOMEM.
 * @HYPERTRACE_REASON_MEMORY_LIMIT: EDQUOT. Detail: the bytes still available.
 * @HYPERTRACE_REASON_TRIGGER_COUNT: ENOSPC. The session has its most triggers.
 * @HYPERTRACE_REASON_DEBUG_REGISTERS: ENOSPC. The CPU's four are taken.
 * @HYPERTRACE_REASON_HOLDS_ITSELF: EDEADLK.
 * @HYPERTRACE_REASON_NO_EVENT: EAGAIN.
 * @HYPERTRACE_REASON_REGISTER: EIO. Detail: the MSR's number.
 */
enum hypertrace_reason {
	HYPERTRACE_REASON_NONE = 0,
	HYPERTRACE_REASON_STRUCT_SIZE = 1,
	HYPERTRACE_REASON_STRUCT_TAIL = 2,
	HYPERTRACE_REASON_FLAGS = 3,
	HYPERTRACE_REASON_FIELD = 4,
	HYPERTRACE_REASON_BUFFER_SIZE = 5,
	HYPERTRACE_REASON_RANGE = 6,
	HYPERTRACE_REASON_ADDRESS = 7,
	HYPERTRACE_REASON_CPU = 8,
	HYPERTRACE_REASON_TASK = 9,
	HYPERTRACE_REASON_NOT_FOUND = 10,
	HYPERTRACE_REASON_NO_PT = 11,
	HYPERTRACE_REASON_NO_LBR = 12,
	HYPERTRACE_REASON_DEAD_LBR = 13,
	HYPERTRACE_REASON_PT_CAPABILITY = 14,
	HYPERTRACE_REASON_RANGE_COUNT = 15,
	HYPERTRACE_REASON_PERIOD = 16,
	HYPERTRACE_REASON_ISOLATION = 17,
	HYPERTRACE_REASON_LBR_FILTER = 18,
	HYPERTRACE_REASON_FEATURE = 19,
	HYPERTRACE_REASON_VM_CONTROLS = 20,
	HYPERTRACE_REASON_OWNED = 21,
	HYPERTRACE_REASON_FOREIGN = 22,
	HYPERTRACE_REASON_EXCLUSIVE = 23,
	HYPERTRACE_REASON_VMX = 24,
	HYPERTRACE_REASON_SHUTDOWN = 25,
	HYPERTRACE_REASON_PT_ON = 26,
	HYPERTRACE_REASON_PT_OFF = 27,
	HYPERTRACE_REASON_LBR_OFF = 28,
	HYPERTRACE_REASON_NOT_IDLE = 29,
	HYPERTRACE_REASON_NOT_STREAM = 30,
	HYPERTRACE_REASON_NO_TARGET = 31,
	HYPERTRACE_REASON_DESTROYED = 32,
	HYPERTRACE_REASON_LOCKDOWN = 33,
	HYPERTRACE_REASON_NOT_OWNER = 34,
	HYPERTRACE_REASON_MAY_NOT_SIGNAL = 35,
	HYPERTRACE_REASON_MEMORY = 36,
	HYPERTRACE_REASON_MEMORY_LIMIT = 37,
	HYPERTRACE_REASON_TRIGGER_COUNT = 38,
	HYPERTRACE_REASON_DEBUG_REGISTERS = 39,
	HYPERTRACE_REASON_HOLDS_ITSELF = 40,
	HYPERTRACE_REASON_NO_EVENT = 41,
	HYPERTRACE_REASON_REGISTER = 42,
};

/**
 * struct hypertrace_header - The start of every request
 * @size: The size of the whole structure.
 * @flags: The ioctl's own flags, or 0.
 * @reason: Out, on failure: an &enum hypertrace_reason.
 * @cpu: Out, on failure: the CPU concerned, or HYPERTRACE_CPU_NONE.
 * @detail: Out, on failure: as the reason describes, or 0.
 *
 * An ioctl that needs no more takes the header alone.
 */
struct hypertrace_header {
	__u32 size;
	__u32 flags;
	__u32 reason;
	__u32 cpu;
	__aligned_u64 detail;
};

/**
 * enum hypertrace_feature - What this kernel lets the module do
 * @HYPERTRACE_FEATURE_FOLLOW: Follow tasks (the kernel has tracepoints).
 * @HYPERTRACE_FEATURE_HOLD: Hold a task.
 * @HYPERTRACE_FEATURE_STREAM: Stream mode (perf has drivers for PT and the counters).
 * @HYPERTRACE_FEATURE_KERNEL_TRIGGER: Triggers in kernel code (kprobes).
 * @HYPERTRACE_FEATURE_CRASH_RECORDER: Act at an oops or panic (kprobes).
 */
enum hypertrace_feature {
	HYPERTRACE_FEATURE_FOLLOW = 1 << 0,
	HYPERTRACE_FEATURE_HOLD = 1 << 1,
	HYPERTRACE_FEATURE_STREAM = 1 << 2,
	HYPERTRACE_FEATURE_KERNEL_TRIGGER = 1 << 3,
	HYPERTRACE_FEATURE_CRASH_RECORDER = 1 << 4,
};

/**
 * enum hypertrace_system - Facts about the running kernel
 * @HYPERTRACE_SYSTEM_ISOLATION: Page-table isolation is on.
 * @HYPERTRACE_SYSTEM_LOCKDOWN: Lockdown forbids tracing the kernel.
 * @HYPERTRACE_SYSTEM_HYPERVISOR: A module has registered hypervisor callbacks.
 */
enum hypertrace_system {
	HYPERTRACE_SYSTEM_ISOLATION = 1 << 0,
	HYPERTRACE_SYSTEM_LOCKDOWN = 1 << 1,
	HYPERTRACE_SYSTEM_HYPERVISOR = 1 << 2,
};

/**
 * struct hypertrace_info - ioctl(HYPERTRACE_INFO)
 * @header: No flags.
 * @abi_version: Out: HYPERTRACE_ABI_VERSION.
 * @features: Out: a set of &enum hypertrace_feature.
 * @system: Out: a set of &enum hypertrace_system.
 * @cpu_count: Out: one more than the highest possible CPU number.
 * @memory_limit: Out: the most bytes of trace buffer, over all sessions.
 * @memory_used: Out: the bytes that sessions and mappings hold.
 * @tsc_khz: Out: the time-stamp counter's frequency.
 */
struct hypertrace_info {
	struct hypertrace_header header;
	__u32 abi_version;
	__u32 features;
	__u32 system;
	__u32 cpu_count;
	__aligned_u64 memory_limit;
	__aligned_u64 memory_used;
	__aligned_u64 tsc_khz;
};

#define HYPERTRACE_INFO _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_INFO)

/**
 * enum hypertrace_pt_capability - What one CPU's PT can do
 * @HYPERTRACE_PT_CAP_PRESENT: PT with ToPA output.
 * @HYPERTRACE_PT_CAP_MULTI_REGION: Output may span regions; streaming needs it.
 * @HYPERTRACE_PT_CAP_CR3_FILTER: Filtering by CR3.
 * @HYPERTRACE_PT_CAP_IP_FILTER: Filter and stop ranges.
 * @HYPERTRACE_PT_CAP_CYC: Cycle packets and a choice of PSB period.
 * @HYPERTRACE_PT_CAP_MTC: Mini time counter packets.
 * @HYPERTRACE_PT_CAP_PTWRITE: The PTWRITE instruction.
 * @HYPERTRACE_PT_CAP_NO_BRANCHES: Branch packets can be left out.
 * @HYPERTRACE_PT_CAP_LINEAR_IP: Addresses include the code segment's base.
 * @HYPERTRACE_PT_CAP_WITH_LBR: PT and LBR can run at once.
 * @HYPERTRACE_PT_CAP_WITH_VMX: VMXON does not end a trace.
 */
enum hypertrace_pt_capability {
	HYPERTRACE_PT_CAP_PRESENT = 1 << 0,
	HYPERTRACE_PT_CAP_MULTI_REGION = 1 << 1,
	HYPERTRACE_PT_CAP_CR3_FILTER = 1 << 2,
	HYPERTRACE_PT_CAP_IP_FILTER = 1 << 3,
	HYPERTRACE_PT_CAP_CYC = 1 << 4,
	HYPERTRACE_PT_CAP_MTC = 1 << 5,
	HYPERTRACE_PT_CAP_PTWRITE = 1 << 6,
	HYPERTRACE_PT_CAP_NO_BRANCHES = 1 << 7,
	HYPERTRACE_PT_CAP_LINEAR_IP = 1 << 8,
	HYPERTRACE_PT_CAP_WITH_LBR = 1 << 9,
	HYPERTRACE_PT_CAP_WITH_VMX = 1 << 10,
};

/**
 * struct hypertrace_cpu_info - ioctl(HYPERTRACE_CPU_INFO)
 * @header: No flags.
 * @cpu: Any online CPU, or HYPERTRACE_CPU_CURRENT. Out: its number.
 * @signature: Out: CPUID leaf 1, EAX.
 * @pt_capabilities: Out: a set of &enum hypertrace_pt_capability; 0 without PT.
 * @pt_ranges: Out: the number of address ranges.
 * @mtc_periods: Out: bit n is set if n is a valid &hypertrace_pt_filter.mtc_period.
 * @cyc_thresholds: Out: the same for &hypertrace_pt_filter.cyc_threshold.
 * @psb_periods: Out: the same for &hypertrace_pt_filter.psb_period.
 * @nominal_ratio: Out: the highest ratio to the bus clock without turbo, or 0.
 * @tsc_numerator: Out: CPUID leaf 0x15, EBX: TSC ticks per @tsc_denominator
 *	ticks of the crystal clock; or 0.
 * @tsc_denominator: Out: CPUID leaf 0x15, EAX; or 0.
 * @pt_owner: Out: the session that has this CPU's PT, or 0.
 * @lbr_owner: Out: the session that has this CPU's LBR, or 0.
 */
struct hypertrace_cpu_info {
	struct hypertrace_header header;
	__u32 cpu;
	__u32 signature;
	__u32 pt_capabilities;
	__u32 pt_ranges;
	__u32 mtc_periods;
	__u32 cyc_thresholds;
	__u32 psb_periods;
	__u32 nominal_ratio;
	__u32 tsc_numerator;
	__u32 tsc_denominator;
	__u32 pt_owner;
	__u32 lbr_owner;
};

#define HYPERTRACE_CPU_INFO _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_CPU_INFO)

/**
 * enum hypertrace_session_state - What a session is doing
 * @HYPERTRACE_SESSION_PERSISTENT: It outlives its files.
 * @HYPERTRACE_SESSION_PT: PT is enabled.
 * @HYPERTRACE_SESSION_PT_PAUSED: PT is enabled and paused.
 * @HYPERTRACE_SESSION_LBR: LBR is enabled.
 * @HYPERTRACE_SESSION_CRASH_RECORDER: It writes to the kernel log at a crash.
 */
enum hypertrace_session_state {
	HYPERTRACE_SESSION_PERSISTENT = 1 << 0,
	HYPERTRACE_SESSION_PT = 1 << 1,
	HYPERTRACE_SESSION_PT_PAUSED = 1 << 2,
	HYPERTRACE_SESSION_LBR = 1 << 3,
	HYPERTRACE_SESSION_CRASH_RECORDER = 1 << 4,
};

/**
 * enum hypertrace_session_info_flags - Flags of HYPERTRACE_SESSION_INFO
 * @HYPERTRACE_SESSION_INFO_NEXT: Describe the first session whose id is above
 *	the one given. ENOENT ends the list.
 */
enum hypertrace_session_info_flags {
	HYPERTRACE_SESSION_INFO_NEXT = 1 << 0,
};

/**
 * struct hypertrace_session_info - ioctl(HYPERTRACE_SESSION_INFO)
 * @header: Flags from &enum hypertrace_session_info_flags.
 * @id: A session, or 0 for this file's. Out: its id.
 * @state: Out: a set of &enum hypertrace_session_state.
 * @uid: Out: the creator's effective user id.
 * @pid: Out: the creator's process id, in the creator's namespace.
 * @comm: Out: the creator's name.
 * @follow_scope: Out: the &enum hypertrace_scope in force.
 * @follow_pid: Out: the id that HYPERTRACE_FOLLOW was given.
 * @lbr_filter: Out: the stored LBR filter.
 * @cpus_size: The bytes at @cpus: 0, or at least one bit per possible CPU.
 * @cpus: Where to store the session's CPUs as a bitmap, like a cpu_set_t.
 */
struct hypertrace_session_info {
	struct hypertrace_header header;
	__u32 id;
	__u32 state;
	__u32 uid;
	__u32 pid;
	__u8 comm[HYPERTRACE_COMM_SIZE];
	__u32 follow_scope;
	__u32 follow_pid;
	__u32 lbr_filter;
	__u32 cpus_size;
	__aligned_u64 cpus;
};

#define HYPERTRACE_SESSION_INFO _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_SESSION_INFO)

/**
 * enum hypertrace_set_cpus_flags - Flags of HYPERTRACE_SET_CPUS
 * @HYPERTRACE_SET_CPUS_OFFLINE: Accept CPUs that are offline, and trace them from
 *	when they come online. One that was never seen is taken to be like CPU 0;
 *	if it then refuses the configuration, its trace ends in an error.
 */
enum hypertrace_set_cpus_flags {
	HYPERTRACE_SET_CPUS_OFFLINE = 1 << 0,
};

/**
 * struct hypertrace_set_cpus - ioctl(HYPERTRACE_SET_CPUS)
 * @header: Flags from &enum hypertrace_set_cpus_flags.
 * @cpus: A bitmap of one or more online CPUs, like a cpu_set_t.
 * @cpus_size: Its size in bytes, from 1 to HYPERTRACE_MAX_STRUCT_SIZE.
 * @reserved: Zero.
 *
 * A new session has the CPUs that were online when the device was opened. They
 * can be changed while it is idle: PT and LBR are off and it has no triggers.
 * The session claims their PT or LBR when it enables that facility.
 */
struct hypertrace_set_cpus {
	struct hypertrace_header header;
	__aligned_u64 cpus;
	__u32 cpus_size;
	__u32 reserved;
};

#define HYPERTRACE_SET_CPUS _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_SET_CPUS)

/**
 * struct hypertrace_session_id - ioctl(HYPERTRACE_PERSIST), ioctl(HYPERTRACE_ATTACH)
 * @header: No flags.
 * @id: Out for HYPERTRACE_PERSIST, in for HYPERTRACE_ATTACH.
 * @reserved: Zero.
 *
 * HYPERTRACE_PERSIST lets the session outlive its files, until
 * HYPERTRACE_DESTROY or the module's removal.
 *
 * HYPERTRACE_ATTACH turns this file into a handle on a persistent session, once.
 * The file's own session must be idle and not persistent, and is destroyed. The
 * caller needs the creator's effective user id, or CAP_SYS_ADMIN.
 *
 * HYPERTRACE_DESTROY takes a bare header and ends the session at once, whatever
 * files and mappings remain. Requests that concern it then fail with EIDRM.
 */
struct hypertrace_session_id {
	struct hypertrace_header header;
	__u32 id;
	__u32 reserved;
};

#define HYPERTRACE_PERSIST _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PERSIST)
#define HYPERTRACE_ATTACH _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_ATTACH)
#define HYPERTRACE_DESTROY _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_DESTROY)

/**
 * enum hypertrace_scope - Which tasks a session follows
 * @HYPERTRACE_SCOPE_NONE: None: it traces whatever its CPUs run.
 * @HYPERTRACE_SCOPE_THREAD: One thread.
 * @HYPERTRACE_SCOPE_PROCESS: Every present and future thread of a process.
 * @HYPERTRACE_SCOPE_CR3: Every task whose user or kernel page table is this.
 */
enum hypertrace_scope {
	HYPERTRACE_SCOPE_NONE = 0,
	HYPERTRACE_SCOPE_THREAD = 1,
	HYPERTRACE_SCOPE_PROCESS = 2,
	HYPERTRACE_SCOPE_CR3 = 3,
};

/**
 * enum hypertrace_follow_flags - Flags of HYPERTRACE_FOLLOW
 * @HYPERTRACE_FOLLOW_CHILDREN: Also follow the processes that followed tasks
 *	create from now on, with their threads. For a process only.
 * @HYPERTRACE_FOLLOW_CHILDREN_ONLY: The same, but leave out the process itself,
 *	as for a fork server. Excludes the flags before and after it.
 * @HYPERTRACE_FOLLOW_FROM_EXEC: Begin at the process's next exec.
 * @HYPERTRACE_FOLLOW_HOLD: Keep a followed task from returning to user mode
 *	while the stream or the event queue is short of room. For a thread or a
 *	process, which the caller must have the right to signal and not be part of.
 */
enum hypertrace_follow_flags {
	HYPERTRACE_FOLLOW_CHILDREN = 1 << 0,
	HYPERTRACE_FOLLOW_CHILDREN_ONLY = 1 << 1,
	HYPERTRACE_FOLLOW_FROM_EXEC = 1 << 2,
	HYPERTRACE_FOLLOW_HOLD = 1 << 3,
};

/**
 * struct hypertrace_follow - ioctl(HYPERTRACE_FOLLOW)
 * @header: Flags from &enum hypertrace_follow_flags.
 * @scope: An &enum hypertrace_scope.
 * @pid: The thread, or any thread of the process, in the caller's namespace.
 * @cr3: For HYPERTRACE_SCOPE_CR3, the page table's address; bits 11:0 are zero.
 *
 * From now on PT and LBR run only while a followed task is on the CPU, and each
 * thread takes its LBR records along. Following goes on across exec, but ends
 * for a task whose exec raises its privileges. The session must be idle.
 */
struct hypertrace_follow {
	struct hypertrace_header header;
	__u32 scope;
	__u32 pid;
	__aligned_u64 cr3;
};

#define HYPERTRACE_FOLLOW _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_FOLLOW)

/**
 * struct hypertrace_record_crash - ioctl(HYPERTRACE_RECORD_CRASH)
 * @header: No flags.
 * @tail_bytes: How much of each CPU's newest trace to write to the kernel log,
 *	up to HYPERTRACE_MAX_CRASH_BYTES; 0 turns the recorder off.
 * @reserved: Zero.
 *
 * An oops or a panic pauses PT in every session. A crash recorder also writes
 * its traces and LBR records to the kernel log, once.
 */
struct hypertrace_record_crash {
	struct hypertrace_header header;
	__u32 tail_bytes;
	__u32 reserved;
};

#define HYPERTRACE_RECORD_CRASH _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_RECORD_CRASH)

/**
 * enum hypertrace_pt_mode - What happens at the end of the buffer
 * @HYPERTRACE_PT_MODE_STOP: Tracing stops. Bytes [0, head) are valid.
 * @HYPERTRACE_PT_MODE_RING: The oldest bytes are overwritten.
 * @HYPERTRACE_PT_MODE_STREAM: Output goes round, but never over bytes that
 *	HYPERTRACE_PT_ADVANCE has not yet released.
 */
enum hypertrace_pt_mode {
	HYPERTRACE_PT_MODE_STOP = 0,
	HYPERTRACE_PT_MODE_RING = 1,
	HYPERTRACE_PT_MODE_STREAM = 2,
};

/**
 * enum hypertrace_pt_option - What goes into a trace
 * @HYPERTRACE_PT_USER: User mode.
 * @HYPERTRACE_PT_KERNEL: Kernel mode. Neither this nor user mode means both.
 * @HYPERTRACE_PT_TSC: Time-stamp packets.
 * @HYPERTRACE_PT_MTC: Mini time counter packets.
 * @HYPERTRACE_PT_CYC: Cycle packets.
 * @HYPERTRACE_PT_RETURN_COMPRESSION: One bit for a return that matches its call.
 * @HYPERTRACE_PT_PTWRITE: The operands of PTWRITE.
 * @HYPERTRACE_PT_PTWRITE_ADDRESS: With each, the instruction's address.
 * @HYPERTRACE_PT_NO_BRANCHES: Leave out the branch packets.
 */
enum hypertrace_pt_option {
	HYPERTRACE_PT_USER = 1 << 0,
	HYPERTRACE_PT_KERNEL = 1 << 1,
	HYPERTRACE_PT_TSC = 1 << 2,
	HYPERTRACE_PT_MTC = 1 << 3,
	HYPERTRACE_PT_CYC = 1 << 4,
	HYPERTRACE_PT_RETURN_COMPRESSION = 1 << 5,
	HYPERTRACE_PT_PTWRITE = 1 << 6,
	HYPERTRACE_PT_PTWRITE_ADDRESS = 1 << 7,
	HYPERTRACE_PT_NO_BRANCHES = 1 << 8,
};

/**
 * enum hypertrace_pt_range_kind - What an address range does
 * @HYPERTRACE_PT_RANGE_FILTER: Only code inside such ranges is traced.
 * @HYPERTRACE_PT_RANGE_STOP: Tracing stops when execution gets there.
 */
enum hypertrace_pt_range_kind {
	HYPERTRACE_PT_RANGE_FILTER = 0,
	HYPERTRACE_PT_RANGE_STOP = 1,
};

/**
 * struct hypertrace_pt_range - An address range
 * @first: Its first byte.
 * @last: Its last byte.
 * @kind: An &enum hypertrace_pt_range_kind.
 * @reserved: Zero.
 */
struct hypertrace_pt_range {
	__aligned_u64 first;
	__aligned_u64 last;
	__u32 kind;
	__u32 reserved;
};

/**
 * enum hypertrace_pt_filter_flags - Flags of HYPERTRACE_PT_FILTER
 * @HYPERTRACE_PT_FILTER_KEEP: Keep the trace so far and append to it. PT must
 *	be enabled, and the size and mode must stay as they are.
 */
enum hypertrace_pt_filter_flags {
	HYPERTRACE_PT_FILTER_KEEP = 1 << 0,
};

/**
 * struct hypertrace_pt_filter - ioctl(HYPERTRACE_PT_FILTER), ioctl(HYPERTRACE_PT_GET_FILTER)
 * @header: Flags from &enum hypertrace_pt_filter_flags; none for reading.
 * @buffer_size: Bytes per CPU, a power of two. 0 is the present size while PT is
 *	enabled, and otherwise HYPERTRACE_PT_DEFAULT_SIZE.
 * @mode: An &enum hypertrace_pt_mode.
 * @options: A set of &enum hypertrace_pt_option.
 * @cr3: Trace only under this page table, or 0. Bits 11:0 are zero.
 * @pid: Trace only under this process's present page table, or 0. Excludes @cr3.
 * @mtc_period: With MTC, a packet every 2^n ticks of the crystal clock.
 * @cyc_threshold: With CYC, at least 2^(n-1) cycles between packets.
 * @psb_period: A synchronisation point about every 2 KiB << n.
 * @range_count: How many @ranges are in use. The others are zero.
 * @ranges: The address ranges.
 * @control: Out: the value of IA32_RTIT_CTL, without TraceEn, for decoders.
 * @matched_cr3: Out: the value of IA32_RTIT_CR3_MATCH; 0 under lockdown.
 *
 * HYPERTRACE_PT_FILTER replaces the whole configuration, and returns it with the
 * defaults filled in. While PT is disabled it only stores. While PT is enabled
 * it also empties the buffers and keeps a pause. Mappings stay valid unless the
 * size changes. HYPERTRACE_PT_GET_FILTER returns the stored configuration.
 */
struct hypertrace_pt_filter {
	struct hypertrace_header header;
	__aligned_u64 buffer_size;
	__u32 mode;
	__u32 options;
	__aligned_u64 cr3;
	__u32 pid;
	__u8 mtc_period;
	__u8 cyc_threshold;
	__u8 psb_period;
	__u8 range_count;
	struct hypertrace_pt_range ranges[HYPERTRACE_PT_MAX_RANGES];
	__aligned_u64 control;
	__aligned_u64 matched_cr3;
};

#define HYPERTRACE_PT_FILTER _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_FILTER)
#define HYPERTRACE_PT_GET_FILTER _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_GET_FILTER)

/**
 * enum hypertrace_pt_enable_flags - Flags of HYPERTRACE_PT_ENABLE
 * @HYPERTRACE_PT_ENABLE_PAUSED: Claim and allocate, but do not start yet.
 *
 * These ioctls take a bare header. HYPERTRACE_PT_ENABLE claims PT on the
 * session's CPUs, allocates zeroed buffers and starts with the stored
 * configuration. HYPERTRACE_PT_DISABLE stops and gives all of that up, but keeps
 * the configuration. HYPERTRACE_PT_FLUSH empties and zeroes the buffers in place
 * and keeps a pause. HYPERTRACE_PT_DUMP writes each CPU's state to the kernel log.
 */
enum hypertrace_pt_enable_flags {
	HYPERTRACE_PT_ENABLE_PAUSED = 1 << 0,
};

#define HYPERTRACE_PT_ENABLE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_ENABLE)
#define HYPERTRACE_PT_DISABLE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_DISABLE)
#define HYPERTRACE_PT_FLUSH _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_FLUSH)
#define HYPERTRACE_PT_DUMP _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_DUMP)

/**
 * enum hypertrace_pt_state - What one CPU's PT is doing
 * @HYPERTRACE_PT_STATE_OFF: The session has no buffer on this CPU.
 * @HYPERTRACE_PT_STATE_TRACING: It traces, or will when a followed task runs.
 * @HYPERTRACE_PT_STATE_PAUSED: It waits to be resumed.
 * @HYPERTRACE_PT_STATE_STOPPED: The buffer is full or a stop range was reached.
 * @HYPERTRACE_PT_STATE_ERROR: The trace ended in an error.
 * @HYPERTRACE_PT_STATE_OFFLINE: The CPU is offline; tracing goes on when it returns.
 */
enum hypertrace_pt_state {
	HYPERTRACE_PT_STATE_OFF = 0,
	HYPERTRACE_PT_STATE_TRACING = 1,
	HYPERTRACE_PT_STATE_PAUSED = 2,
	HYPERTRACE_PT_STATE_STOPPED = 3,
	HYPERTRACE_PT_STATE_ERROR = 4,
	HYPERTRACE_PT_STATE_OFFLINE = 5,
};

/**
 * enum hypertrace_pt_condition - What has befallen a trace since it was emptied
 * @HYPERTRACE_PT_FULL: Output stopped at the head for lack of room; the last
 *	packet may be cut. A stream goes on, after a gap, once its tail reaches
 *	the head, and this bit is then cleared.
 * @HYPERTRACE_PT_WRAPPED: A ring has overwritten its oldest bytes.
 * @HYPERTRACE_PT_STOPPED: A stop range was reached.
 * @HYPERTRACE_PT_ERROR: The CPU reported an error, a register faulted, VMXON
 *	ended the trace, or perf took the CPU while it was offline.
 * @HYPERTRACE_PT_CRASHED: An oops or a panic paused the trace. Resuming clears it.
 */
enum hypertrace_pt_condition {
	HYPERTRACE_PT_FULL = 1 << 0,
	HYPERTRACE_PT_WRAPPED = 1 << 1,
	HYPERTRACE_PT_STOPPED = 1 << 2,
	HYPERTRACE_PT_ERROR = 1 << 3,
	HYPERTRACE_PT_CRASHED = 1 << 4,
};

/**
 * struct hypertrace_pt_status - One CPU's entry in the status pages
 * @sequence: Odd while the kernel writes. Read it, read the rest, and try again
 *	if it was odd or has changed.
 * @generation: Changes when the buffer is replaced and must be mapped anew.
 * @state: An &enum hypertrace_pt_state.
 * @conditions: A set of &enum hypertrace_pt_condition.
 * @buffer_size: The buffer's size.
 * @head: The position after the newest byte. Position p is at offset
 *	p % @buffer_size. No register counts laps, so in a ring that has wrapped
 *	the number of laps is a lower bound.
 * @tail: The position of the oldest valid byte.
 * @losses: How often output stopped for lack of room.
 * @reserved: Zero.
 *
 * The entry is as of the CPU's last start, stop, interrupt or HYPERTRACE_PT_SIZE.
 */
struct hypertrace_pt_status {
	__aligned_u64 sequence;
	__aligned_u64 generation;
	__u32 state;
	__u32 conditions;
	__aligned_u64 buffer_size;
	__aligned_u64 head;
	__aligned_u64 tail;
	__aligned_u64 losses;
	__aligned_u64 reserved;
};

/**
 * enum hypertrace_pt_resume_flags - Flags of HYPERTRACE_PT_RESUME
 * @HYPERTRACE_PT_RESUME_RESET: First rewind to position 0 and clear every
 *	condition. No memory is zeroed.
 */
enum hypertrace_pt_resume_flags {
	HYPERTRACE_PT_RESUME_RESET = 1 << 0,
};

/**
 * struct hypertrace_pt_size - ioctl(HYPERTRACE_PT_PAUSE), ioctl(HYPERTRACE_PT_RESUME),
 *	ioctl(HYPERTRACE_PT_SIZE)
 * @header: Flags from &enum hypertrace_pt_resume_flags, for resuming only.
 * @bytes: Out: the valid bytes (head less tail), summed over the session's CPUs.
 * @conditions: Out: the union of their &enum hypertrace_pt_condition.
 * @reserved: Zero.
 *
 * All three act on every CPU of the session and bring the status pages up to
 * date. Pausing and resuming may be repeated. Without a reset, resuming appends,
 * and a CPU that is full, stopped or in error stays so. Every start opens with a
 * PSB, perhaps after PADs; HYPERTRACE_PT_SIZE stops and restarts a running trace.
 */
struct hypertrace_pt_size {
	struct hypertrace_header header;
	__aligned_u64 bytes;
	__u32 conditions;
	__u32 reserved;
};

#define HYPERTRACE_PT_PAUSE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_PAUSE)
#define HYPERTRACE_PT_RESUME _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_RESUME)
#define HYPERTRACE_PT_SIZE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_SIZE)

/**
 * struct hypertrace_pt_mmap - ioctl(HYPERTRACE_PT_MMAP)
 * @header: No flags.
 * @cpu: One of the session's CPUs.
 * @regions: Out: how many physically contiguous pieces make up its buffer.
 * @generation: Out: the buffer's &hypertrace_pt_status.generation.
 * @buffer_offset: Out: the mmap() offset of the buffer.
 * @buffer_size: Out: its size.
 * @status_offset: Out: the mmap() offset of the status pages, an array of
 *	&struct hypertrace_pt_status indexed by CPU number.
 * @status_size: Out: their size.
 *
 * Map at exactly these offsets, at most these sizes, with PROT_READ alone.
 * mmap() fails with EACCES for any other protection, with EINVAL for too great a
 * length, and with ENXIO for an offset that names no present buffer. A mapping
 * keeps its pages, so after a disable or a resize it shows the old trace. The
 * status pages last as long as the session. Children inherit no mapping.
 */
struct hypertrace_pt_mmap {
	struct hypertrace_header header;
	__u32 cpu;
	__u32 regions;
	__aligned_u64 generation;
	__aligned_u64 buffer_offset;
	__aligned_u64 buffer_size;
	__aligned_u64 status_offset;
	__aligned_u64 status_size;
};

#define HYPERTRACE_PT_MMAP _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_MMAP)

/**
 * struct hypertrace_pt_advance - ioctl(HYPERTRACE_PT_ADVANCE)
 * @header: No flags.
 * @cpu: One of the session's CPUs.
 * @reserved: Zero.
 * @tail: The new tail, from the present one to the published head.
 *
 * Hands the bytes before @tail back to a stream. poll() reports POLLIN when a
 * stream's head is two quarters of the buffer beyond the start of its tail's
 * quarter, when a stream that is not tracing has unread bytes, or when an event is
 * waiting. It reports POLLHUP once the session is destroyed.
 */
struct hypertrace_pt_advance {
	struct hypertrace_header header;
	__u32 cpu;
	__u32 reserved;
	__aligned_u64 tail;
};

#define HYPERTRACE_PT_ADVANCE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_PT_ADVANCE)

/**
 * enum hypertrace_lbr_kind - The families of last branch records
 * @HYPERTRACE_LBR_INTEL_LEGACY: Model-specific, from Core 2 to Tiger Lake.
 * @HYPERTRACE_LBR_INTEL_ARCH: Architectural, from Alder Lake on.
 * @HYPERTRACE_LBR_AMD_V2: LbrExtV2, from Zen 4 on.
 */
enum hypertrace_lbr_kind {
	HYPERTRACE_LBR_INTEL_LEGACY = 1,
	HYPERTRACE_LBR_INTEL_ARCH = 2,
	HYPERTRACE_LBR_AMD_V2 = 3,
};

/**
 * enum hypertrace_lbr_filter_bit - The LBR filter; 0 records everything
 * @HYPERTRACE_LBR_HIDE_KERNEL: Branches that end in ring 0, and every record
 *	with a kernel address.
 * @HYPERTRACE_LBR_HIDE_USER: Branches that end in rings 1 to 3.
 * @HYPERTRACE_LBR_HIDE_CONDITIONAL: Conditional branches.
 * @HYPERTRACE_LBR_HIDE_DIRECT_CALL: Near relative calls.
 * @HYPERTRACE_LBR_HIDE_INDIRECT_CALL: Near indirect calls.
 * @HYPERTRACE_LBR_HIDE_RETURN: Near returns.
 * @HYPERTRACE_LBR_HIDE_INDIRECT_JUMP: Near indirect jumps.
 * @HYPERTRACE_LBR_HIDE_DIRECT_JUMP: Near relative jumps.
 * @HYPERTRACE_LBR_HIDE_FAR: Far branches, system calls and interrupts.
 * @HYPERTRACE_LBR_CALL_STACK: A return removes its call. This hides conditional
 *	and far branches and jumps; calls and returns must not be hidden.
 */
enum hypertrace_lbr_filter_bit {
	HYPERTRACE_LBR_HIDE_KERNEL = 1 << 0,
	HYPERTRACE_LBR_HIDE_USER = 1 << 1,
	HYPERTRACE_LBR_HIDE_CONDITIONAL = 1 << 2,
	HYPERTRACE_LBR_HIDE_DIRECT_CALL = 1 << 3,
	HYPERTRACE_LBR_HIDE_INDIRECT_CALL = 1 << 4,
	HYPERTRACE_LBR_HIDE_RETURN = 1 << 5,
	HYPERTRACE_LBR_HIDE_INDIRECT_JUMP = 1 << 6,
	HYPERTRACE_LBR_HIDE_DIRECT_JUMP = 1 << 7,
	HYPERTRACE_LBR_HIDE_FAR = 1 << 8,
	HYPERTRACE_LBR_CALL_STACK = 1 << 9,
};

/**
 * enum hypertrace_lbr_record_flags - Which fields of a record are valid
 * @HYPERTRACE_LBR_HAS_PREDICTION: The next flag is meaningful.
 * @HYPERTRACE_LBR_MISPREDICTED: The branch was mispredicted.
 * @HYPERTRACE_LBR_HAS_CYCLES: &hypertrace_lbr_record.cycles is valid.
 * @HYPERTRACE_LBR_HAS_TYPE: &hypertrace_lbr_record.type is valid.
 */
enum hypertrace_lbr_record_flags {
	HYPERTRACE_LBR_HAS_PREDICTION = 1 << 0,
	HYPERTRACE_LBR_MISPREDICTED = 1 << 1,
	HYPERTRACE_LBR_HAS_CYCLES = 1 << 2,
	HYPERTRACE_LBR_HAS_TYPE = 1 << 3,
};

/**
 * enum hypertrace_branch_type - The kind of a recorded branch
 * @HYPERTRACE_BRANCH_CONDITIONAL: A conditional branch.
 * @HYPERTRACE_BRANCH_INDIRECT_JUMP: A near indirect jump.
 * @HYPERTRACE_BRANCH_DIRECT_JUMP: A near relative jump.
 * @HYPERTRACE_BRANCH_INDIRECT_CALL: A near indirect call.
 * @HYPERTRACE_BRANCH_DIRECT_CALL: A near relative call.
 * @HYPERTRACE_BRANCH_RETURN: A near return.
 * @HYPERTRACE_BRANCH_OTHER: Anything else.
 */
enum hypertrace_branch_type {
	HYPERTRACE_BRANCH_CONDITIONAL = 0,
	HYPERTRACE_BRANCH_INDIRECT_JUMP = 1,
	HYPERTRACE_BRANCH_DIRECT_JUMP = 2,
	HYPERTRACE_BRANCH_INDIRECT_CALL = 3,
	HYPERTRACE_BRANCH_DIRECT_CALL = 4,
	HYPERTRACE_BRANCH_RETURN = 5,
	HYPERTRACE_BRANCH_OTHER = 8,
};

/**
 * struct hypertrace_lbr_record - One branch, on any CPU
 * @from: The branch's address. All ones is no address: with architectural LBR, the
 *	branch came from a ring that the filter hides.
 * @to: Its target.
 * @flags: A set of &enum hypertrace_lbr_record_flags.
 * @cycles: Core cycles since the record before, up to 65535.
 * @type: An &enum hypertrace_branch_type.
 */
struct hypertrace_lbr_record {
	__aligned_u64 from;
	__aligned_u64 to;
	__u32 flags;
	__u16 cycles;
	__u16 type;
};

/**
 * enum hypertrace_lbr_cause - Why a snapshot was taken
 * @HYPERTRACE_LBR_CAUSE_NONE: There is no snapshot.
 * @HYPERTRACE_LBR_CAUSE_REQUEST: An ioctl or another module asked.
 * @HYPERTRACE_LBR_CAUSE_SWITCH: A followed thread left the CPU.
 * @HYPERTRACE_LBR_CAUSE_SIGNAL: A followed thread took a fatal signal.
 * @HYPERTRACE_LBR_CAUSE_EXIT: A followed thread exited.
 * @HYPERTRACE_LBR_CAUSE_TRIGGER: A trigger fired.
 * @HYPERTRACE_LBR_CAUSE_CRASH: The kernel oopsed or panicked.
 */
enum hypertrace_lbr_cause {
	HYPERTRACE_LBR_CAUSE_NONE = 0,
	HYPERTRACE_LBR_CAUSE_REQUEST = 1,
	HYPERTRACE_LBR_CAUSE_SWITCH = 2,
	HYPERTRACE_LBR_CAUSE_SIGNAL = 3,
	HYPERTRACE_LBR_CAUSE_EXIT = 4,
	HYPERTRACE_LBR_CAUSE_TRIGGER = 5,
	HYPERTRACE_LBR_CAUSE_CRASH = 6,
};

/**
 * enum hypertrace_lbr_condition - Reasons to doubt a snapshot
 * @HYPERTRACE_LBR_STOPPED: Recording had been switched off, by a debug exception
 *	or another user, so the records may be old.
 * @HYPERTRACE_LBR_DISTURBED: Another user, such as perf, had changed the settings.
 * @HYPERTRACE_LBR_WIPED: Records have vanished since the last snapshot, as they
 *	do in deep idle.
 */
enum hypertrace_lbr_condition {
	HYPERTRACE_LBR_STOPPED = 1 << 0,
	HYPERTRACE_LBR_DISTURBED = 1 << 1,
	HYPERTRACE_LBR_WIPED = 1 << 2,
};

/**
 * struct hypertrace_origin - Where and when something happened
 * @time: CLOCK_MONOTONIC, in nanoseconds.
 * @tsc: The time-stamp counter.
 * @cpu: The CPU.
 * @pid: The running process, in the namespace of the session's creator.
 * @tid: The running thread, likewise.
 * @reserved: Zero.
 * @comm: The thread's name.
 */
struct hypertrace_origin {
	__aligned_u64 time;
	__aligned_u64 tsc;
	__u32 cpu;
	__u32 pid;
	__u32 tid;
	__u32 reserved;
	__u8 comm[HYPERTRACE_COMM_SIZE];
};

/**
 * struct hypertrace_lbr_snapshot - A copy of one CPU's records
 * @origin: Where and when it was taken.
 * @cause: An &enum hypertrace_lbr_cause.
 * @signal: For HYPERTRACE_LBR_CAUSE_SIGNAL, the signal.
 * @filter: The filter in force.
 * @conditions: A set of &enum hypertrace_lbr_condition.
 * @count: How many @records are valid. The others are zero.
 * @reserved: Zero.
 * @records: The branches, newest first.
 */
struct hypertrace_lbr_snapshot {
	struct hypertrace_origin origin;
	__u32 cause;
	__u32 signal;
	__u32 filter;
	__u32 conditions;
	__u32 count;
	__u32 reserved;
	struct hypertrace_lbr_record records[HYPERTRACE_LBR_MAX_RECORDS];
};

/**
 * struct hypertrace_lbr_support - ioctl(HYPERTRACE_LBR_IS_SUPPORTED)
 * @header: No flags.
 * @cpu: Any online CPU, or HYPERTRACE_CPU_CURRENT. Out: its number.
 * @kind: Out: an &enum hypertrace_lbr_kind.
 * @depth: Out: the number of records.
 * @filters: Out: the &enum hypertrace_lbr_filter_bit that the CPU has.
 * @record_flags: Out: the &enum hypertrace_lbr_record_flags that it can give.
 * @reserved: Zero.
 *
 * Tries the registers, and fails with ENODEV if they are absent or do not work.
 */
struct hypertrace_lbr_support {
	struct hypertrace_header header;
	__u32 cpu;
	__u32 kind;
	__u32 depth;
	__u32 filters;
	__u32 record_flags;
	__u32 reserved;
};

#define HYPERTRACE_LBR_IS_SUPPORTED _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_IS_SUPPORTED)

/**
 * struct hypertrace_lbr_filter - ioctl(HYPERTRACE_LBR_FILTER)
 * @header: No flags.
 * @filter: A set of &enum hypertrace_lbr_filter_bit. Out: with the bits that
 *	HYPERTRACE_LBR_CALL_STACK implies.
 * @reserved: Zero.
 *
 * Stores the filter. While LBR is enabled, also clears the records and restarts.
 *
 * These ioctls take a bare header. HYPERTRACE_LBR_ENABLE claims LBR on the
 * session's CPUs, clears the records and starts with the stored filter; it may be
 * repeated. HYPERTRACE_LBR_DISABLE stops and gives LBR up; the snapshots and the
 * filter remain. HYPERTRACE_LBR_FLUSH disables LBR if it is enabled, clearing the
 * records, and forgets the snapshots.
 */
struct hypertrace_lbr_filter {
	struct hypertrace_header header;
	__u32 filter;
	__u32 reserved;
};

#define HYPERTRACE_LBR_FILTER _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_FILTER)
#define HYPERTRACE_LBR_ENABLE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_ENABLE)
#define HYPERTRACE_LBR_DISABLE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_DISABLE)
#define HYPERTRACE_LBR_FLUSH _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_FLUSH)

/**
 * struct hypertrace_lbr_cpu - The LBR ioctls that act on chosen CPUs
 * @header: No flags.
 * @cpu: An online CPU of the session, HYPERTRACE_CPU_CURRENT or HYPERTRACE_CPU_ALL.
 * @value: As each ioctl describes, and otherwise zero.
 *
 * HYPERTRACE_LBR_CHECK sets @value to 1 if each of these CPUs records, or will
 * when a followed task runs, and otherwise to 0. HYPERTRACE_LBR_SAVE takes a
 * snapshot and lets recording go on; a CPU that runs no followed task keeps its
 * last one. HYPERTRACE_LBR_PRINT also writes it to the kernel log.
 * HYPERTRACE_LBR_RESTORE clears the records and restarts with the stored filter;
 * HYPERTRACE_LBR_RESTORE_BY_FILTER does so with @value, which is not stored.
 * All of these need LBR enabled.
 *
 * HYPERTRACE_LBR_VM_CONTROLS takes any online CPU, but not HYPERTRACE_CPU_ALL. It
 * sets @value to 1 if LBR there relies on the registered hypervisor's VM-entry
 * and VM-exit controls, and otherwise to 0.
 */
struct hypertrace_lbr_cpu {
	struct hypertrace_header header;
	__u32 cpu;
	__u32 value;
};

#define HYPERTRACE_LBR_CHECK _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_CHECK)
#define HYPERTRACE_LBR_SAVE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_SAVE)
#define HYPERTRACE_LBR_PRINT _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_PRINT)
#define HYPERTRACE_LBR_RESTORE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_RESTORE)
#define HYPERTRACE_LBR_RESTORE_BY_FILTER \
	_IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_RESTORE_BY_FILTER)
#define HYPERTRACE_LBR_VM_CONTROLS _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_VM_CONTROLS)

/**
 * enum hypertrace_lbr_dump_flags - Flags of HYPERTRACE_LBR_DUMP
 * @HYPERTRACE_LBR_DUMP_FATAL: Return the snapshot of the last fatal signal, which
 *	is kept apart. The CPU must be HYPERTRACE_CPU_ALL.
 */
enum hypertrace_lbr_dump_flags {
	HYPERTRACE_LBR_DUMP_FATAL = 1 << 0,
};

/**
 * struct hypertrace_lbr_dump - ioctl(HYPERTRACE_LBR_DUMP)
 * @header: Flags from &enum hypertrace_lbr_dump_flags.
 * @cpu: One of the session's CPUs, HYPERTRACE_CPU_CURRENT, or HYPERTRACE_CPU_ALL
 *	for the newest snapshot of any.
 * @reserved: Zero.
 * @snapshot: Out: the last snapshot, or zeros if there is none.
 *
 * Reads no hardware, and works while LBR is disabled.
 */
struct hypertrace_lbr_dump {
	struct hypertrace_header header;
	__u32 cpu;
	__u32 reserved;
	struct hypertrace_lbr_snapshot snapshot;
};

#define HYPERTRACE_LBR_DUMP _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_LBR_DUMP)

/**
 * enum hypertrace_trigger_kind - When a trigger fires
 * @HYPERTRACE_ON_USER_ADDRESS: A followed task reaches the address on one of the
 *	session's CPUs. Takes a debug register, or two if it times calls.
 * @HYPERTRACE_ON_KERNEL_ADDRESS: One of the session's CPUs reaches the address,
 *	in a followed task if the session follows any.
 * @HYPERTRACE_ON_SIGNAL: The signal is delivered to a followed task.
 * @HYPERTRACE_ON_FATAL_SIGNAL: A signal that will kill it is.
 * @HYPERTRACE_ON_EXIT: A followed thread exits.
 * @HYPERTRACE_ON_EXEC: A followed task has loaded a new program.
 * @HYPERTRACE_ON_CODE: A task, a followed one if there are any, has made memory
 *	executable and is about to return to user mode. A private, unmodified mapping
 *	of a file counts only if the trigger has not lately seen that file with its
 *	present contents. Every executable mapping, counted or not, gets a PSB before
 *	and after it, which orders it in a trace without MTC. The action must be
 *	HYPERTRACE_DO_NOTHING. Takes HYPERTRACE_FEATURE_KERNEL_TRIGGER and
 *	HYPERTRACE_FEATURE_HOLD.
 * @HYPERTRACE_ON_FAULT: A signal that dumps core by default, such as SIGSEGV, is
 *	delivered to a followed task, whether or not it has a handler.
 */
enum hypertrace_trigger_kind {
	HYPERTRACE_ON_USER_ADDRESS = 0,
	HYPERTRACE_ON_KERNEL_ADDRESS = 1,
	HYPERTRACE_ON_SIGNAL = 2,
	HYPERTRACE_ON_FATAL_SIGNAL = 3,
	HYPERTRACE_ON_EXIT = 4,
	HYPERTRACE_ON_EXEC = 5,
	HYPERTRACE_ON_CODE = 7,
	HYPERTRACE_ON_FAULT = 8,
};

/**
 * enum hypertrace_trigger_action - What a trigger does, besides queueing an event
 * @HYPERTRACE_DO_NOTHING: No more than that.
 * @HYPERTRACE_DO_START: Resume a paused trace.
 * @HYPERTRACE_DO_PAUSE: Pause a running trace.
 * @HYPERTRACE_DO_SNAPSHOT: Pause a running trace so that no trigger restarts it.
 *	Read the ring, then re-arm with HYPERTRACE_PT_RESUME.
 * @HYPERTRACE_DO_SAVE_LBR: Take an LBR snapshot and put it in the event.
 *
 * A hit that finds nothing to do counts as missed and queues no event. The CPU of
 * the hit acts at once and the others within an interrupt's delay, so issue
 * HYPERTRACE_PT_SIZE before reading their rings.
 */
enum hypertrace_trigger_action {
	HYPERTRACE_DO_NOTHING = 0,
	HYPERTRACE_DO_START = 1,
	HYPERTRACE_DO_PAUSE = 2,
	HYPERTRACE_DO_SNAPSHOT = 3,
	HYPERTRACE_DO_SAVE_LBR = 4,
};

/**
 * enum hypertrace_trigger_flags - Flags of HYPERTRACE_TRIGGER_ADD
 * @HYPERTRACE_TRIGGER_HOLD: Hold the task until its event has been read and
 *	HYPERTRACE_RELEASE, which takes a bare header, is issued.
 * @HYPERTRACE_TRIGGER_RESULT: The address is a function's entry, and the trigger
 *	fires when a call returns one of certain results.
 */
enum hypertrace_trigger_flags {
	HYPERTRACE_TRIGGER_HOLD = 1 << 0,
	HYPERTRACE_TRIGGER_RESULT = 1 << 1,
};

/**
 * enum hypertrace_register - A general register, by one more than its x86 encoding
 * @HYPERTRACE_REGISTER_NONE: None.
 * @HYPERTRACE_REGISTER_RAX: The first. RCX, RDX, RBX, RSP, RBP, RSI, RDI and R8 follow.
 * @HYPERTRACE_REGISTER_R15: The last.
 */
enum hypertrace_register {
	HYPERTRACE_REGISTER_NONE = 0,
	HYPERTRACE_REGISTER_RAX = 1,
	HYPERTRACE_REGISTER_R15 = 16,
};

/**
 * struct hypertrace_trigger_add - ioctl(HYPERTRACE_TRIGGER_ADD)
 * @header: Flags from &enum hypertrace_trigger_flags.
 * @kind: An &enum hypertrace_trigger_kind.
 * @action: An &enum hypertrace_trigger_action.
 * @argument: The address or the signal that the kind takes, and otherwise zero.
 * @slower_than: If not zero, the address is a function's entry, and the trigger
 *	fires when a call returns after at least this many nanoseconds. In user
 *	code only the outermost of recursive calls is timed.
 * @limit: Fire at most this often, or 0 for no limit.
 * @id: Out: names the trigger in events and for removal.
 * @first_result: With HYPERTRACE_TRIGGER_RESULT, the least signed value of RAX that
 *	fires, and otherwise zero. If the upper half of RAX is zero, EAX as a signed
 *	int counts too.
 * @last_result: The greatest, likewise.
 * @switch_address: For calls in user code that may move between threads, where
 *	a thread takes up another coroutine; otherwise zero. There, at the entry and
 *	at the return, @reg must identify the coroutine. Takes a debug register.
 * @reg: For a user address, an &enum hypertrace_register to put in the event.
 * @reserved: Zero.
 */
struct hypertrace_trigger_add {
	struct hypertrace_header header;
	__u32 kind;
	__u32 action;
	__aligned_u64 argument;
	__aligned_u64 slower_than;
	__u32 limit;
	__u32 id;
	__aligned_u64 first_result;
	__aligned_u64 last_result;
	__aligned_u64 switch_address;
	__u32 reg;
	__u32 reserved;
};

#define HYPERTRACE_TRIGGER_ADD _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_TRIGGER_ADD)
#define HYPERTRACE_RELEASE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_RELEASE)

/**
 * struct hypertrace_trigger_remove - ioctl(HYPERTRACE_TRIGGER_REMOVE)
 * @header: No flags.
 * @id: The trigger.
 * @reserved: Zero.
 * @fired: Out: how often it fired.
 * @missed: Out: how often it was hit, within its limit, and could not act. That
 *	includes calls that there was no room to watch.
 */
struct hypertrace_trigger_remove {
	struct hypertrace_header header;
	__u32 id;
	__u32 reserved;
	__aligned_u64 fired;
	__aligned_u64 missed;
};

#define HYPERTRACE_TRIGGER_REMOVE _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_TRIGGER_REMOVE)

/**
 * enum hypertrace_event_type - What an event reports
 * @HYPERTRACE_EVENT_TRIGGER: A trigger fired.
 * @HYPERTRACE_EVENT_HOLD: A task was held, from the event's time on.
 * @HYPERTRACE_EVENT_UNFOLLOWED: An exec raised a task's privileges.
 */
enum hypertrace_event_type {
	HYPERTRACE_EVENT_TRIGGER = 0,
	HYPERTRACE_EVENT_HOLD = 1,
	HYPERTRACE_EVENT_UNFOLLOWED = 2,
};

/**
 * struct hypertrace_event - ioctl(HYPERTRACE_NEXT_EVENT)
 * @header: No flags.
 * @type: Out: an &enum hypertrace_event_type. Skip those you do not know.
 * @trigger: Out: the trigger's id, or 0.
 * @origin: Out: where and when it happened.
 * @argument: Out: the trigger's address, the signal, or the exit's wait status.
 * @duration: Out: the nanoseconds of the slow call or the hold, or 0.
 * @dropped: Out: how many events the session has lost to a full queue so far.
 * @lbr: Out: the snapshot of HYPERTRACE_DO_SAVE_LBR, and otherwise zeros.
 * @value: Out: the result for HYPERTRACE_TRIGGER_RESULT, or else the register that
 *	the trigger names, or the address that a signal's fault concerns, or 0.
 * @ip: Out: for a signal, the user-mode instruction pointer; otherwise 0.
 * @signal_code: Out: for a signal, its si_code; otherwise 0.
 * @is_fatal: Out: 1 for a signal that will kill the task; otherwise 0.
 *
 * Takes the oldest of up to HYPERTRACE_MAX_EVENTS waiting events. Never blocks.
 */
struct hypertrace_event {
	struct hypertrace_header header;
	__u32 type;
	__u32 trigger;
	struct hypertrace_origin origin;
	__aligned_u64 argument;
	__aligned_u64 duration;
	__aligned_u64 dropped;
	struct hypertrace_lbr_snapshot lbr;
	__aligned_u64 value;
	__aligned_u64 ip;
	__s32 signal_code;
	__u32 is_fatal;
};

#define HYPERTRACE_NEXT_EVENT _IO(HYPERTRACE_TYPE, HYPERTRACE_CMD_NEXT_EVENT)

#endif /* _UAPI_LINUX_HYPERTRACE_H */
