// SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note
// Generated from uapi/hypertrace.h by scripts/device-bindings. Do not edit.

pub const HYPERTRACE_TYPE: u32 = 185;
pub const HYPERTRACE_ABI_VERSION: u32 = 1;
pub const HYPERTRACE_CPU_ALL: u32 = 4294967295;
pub const HYPERTRACE_CPU_CURRENT: u32 = 4294967294;
pub const HYPERTRACE_CPU_NONE: u32 = 4294967293;
pub const HYPERTRACE_COMM_SIZE: u32 = 16;
pub const HYPERTRACE_MAX_STRUCT_SIZE: u32 = 4096;
pub const HYPERTRACE_MAX_TRIGGERS: u32 = 16;
pub const HYPERTRACE_MAX_EVENTS: u32 = 256;
pub const HYPERTRACE_MAX_CRASH_BYTES: u32 = 1048576;
pub const HYPERTRACE_PT_MAX_RANGES: u32 = 4;
pub const HYPERTRACE_PT_MIN_SIZE: u32 = 4096;
pub const HYPERTRACE_PT_MIN_STREAM_SIZE: u32 = 16384;
pub const HYPERTRACE_PT_DEFAULT_SIZE: u32 = 2097152;
pub const HYPERTRACE_PT_MAX_SIZE: u32 = 1073741824;
pub const HYPERTRACE_LBR_MAX_RECORDS: u32 = 32;
pub type __u8 = ::core::ffi::c_uchar;
pub type __u16 = ::core::ffi::c_ushort;
pub type __s32 = ::core::ffi::c_int;
pub type __u32 = ::core::ffi::c_uint;
pub type __u64 = ::core::ffi::c_ulonglong;
pub const HYPERTRACE_CMD_INFO: hypertrace_command = 0;
pub const HYPERTRACE_CMD_CPU_INFO: hypertrace_command = 1;
pub const HYPERTRACE_CMD_SESSION_INFO: hypertrace_command = 2;
pub const HYPERTRACE_CMD_SET_CPUS: hypertrace_command = 3;
pub const HYPERTRACE_CMD_PERSIST: hypertrace_command = 4;
pub const HYPERTRACE_CMD_ATTACH: hypertrace_command = 5;
pub const HYPERTRACE_CMD_DESTROY: hypertrace_command = 6;
pub const HYPERTRACE_CMD_FOLLOW: hypertrace_command = 7;
pub const HYPERTRACE_CMD_RECORD_CRASH: hypertrace_command = 8;
pub const HYPERTRACE_CMD_TRIGGER_ADD: hypertrace_command = 9;
pub const HYPERTRACE_CMD_TRIGGER_REMOVE: hypertrace_command = 10;
pub const HYPERTRACE_CMD_NEXT_EVENT: hypertrace_command = 11;
pub const HYPERTRACE_CMD_RELEASE: hypertrace_command = 12;
pub const HYPERTRACE_CMD_PT_ENABLE: hypertrace_command = 32;
pub const HYPERTRACE_CMD_PT_DISABLE: hypertrace_command = 33;
pub const HYPERTRACE_CMD_PT_PAUSE: hypertrace_command = 34;
pub const HYPERTRACE_CMD_PT_RESUME: hypertrace_command = 35;
pub const HYPERTRACE_CMD_PT_SIZE: hypertrace_command = 36;
pub const HYPERTRACE_CMD_PT_FLUSH: hypertrace_command = 37;
pub const HYPERTRACE_CMD_PT_DUMP: hypertrace_command = 38;
pub const HYPERTRACE_CMD_PT_FILTER: hypertrace_command = 39;
pub const HYPERTRACE_CMD_PT_GET_FILTER: hypertrace_command = 40;
pub const HYPERTRACE_CMD_PT_MMAP: hypertrace_command = 41;
pub const HYPERTRACE_CMD_PT_ADVANCE: hypertrace_command = 42;
pub const HYPERTRACE_CMD_LBR_IS_SUPPORTED: hypertrace_command = 64;
pub const HYPERTRACE_CMD_LBR_ENABLE: hypertrace_command = 65;
pub const HYPERTRACE_CMD_LBR_DISABLE: hypertrace_command = 66;
pub const HYPERTRACE_CMD_LBR_FLUSH: hypertrace_command = 67;
pub const HYPERTRACE_CMD_LBR_FILTER: hypertrace_command = 68;
pub const HYPERTRACE_CMD_LBR_CHECK: hypertrace_command = 69;
pub const HYPERTRACE_CMD_LBR_SAVE: hypertrace_command = 70;
pub const HYPERTRACE_CMD_LBR_PRINT: hypertrace_command = 71;
pub const HYPERTRACE_CMD_LBR_DUMP: hypertrace_command = 72;
pub const HYPERTRACE_CMD_LBR_RESTORE: hypertrace_command = 73;
pub const HYPERTRACE_CMD_LBR_RESTORE_BY_FILTER: hypertrace_command = 74;
pub const HYPERTRACE_CMD_LBR_VM_CONTROLS: hypertrace_command = 75;
pub type hypertrace_command = ::core::ffi::c_uint;
pub const HYPERTRACE_REASON_NONE: hypertrace_reason = 0;
pub const HYPERTRACE_REASON_STRUCT_SIZE: hypertrace_reason = 1;
pub const HYPERTRACE_REASON_STRUCT_TAIL: hypertrace_reason = 2;
pub const HYPERTRACE_REASON_FLAGS: hypertrace_reason = 3;
pub const HYPERTRACE_REASON_FIELD: hypertrace_reason = 4;
pub const HYPERTRACE_REASON_BUFFER_SIZE: hypertrace_reason = 5;
pub const HYPERTRACE_REASON_RANGE: hypertrace_reason = 6;
pub const HYPERTRACE_REASON_ADDRESS: hypertrace_reason = 7;
pub const HYPERTRACE_REASON_CPU: hypertrace_reason = 8;
pub const HYPERTRACE_REASON_TASK: hypertrace_reason = 9;
pub const HYPERTRACE_REASON_NOT_FOUND: hypertrace_reason = 10;
pub const HYPERTRACE_REASON_NO_PT: hypertrace_reason = 11;
pub const HYPERTRACE_REASON_NO_LBR: hypertrace_reason = 12;
pub const HYPERTRACE_REASON_DEAD_LBR: hypertrace_reason = 13;
pub const HYPERTRACE_REASON_PT_CAPABILITY: hypertrace_reason = 14;
pub const HYPERTRACE_REASON_RANGE_COUNT: hypertrace_reason = 15;
pub const HYPERTRACE_REASON_PERIOD: hypertrace_reason = 16;
pub const HYPERTRACE_REASON_ISOLATION: hypertrace_reason = 17;
pub const HYPERTRACE_REASON_LBR_FILTER: hypertrace_reason = 18;
pub const HYPERTRACE_REASON_FEATURE: hypertrace_reason = 19;
pub const HYPERTRACE_REASON_VM_CONTROLS: hypertrace_reason = 20;
pub const HYPERTRACE_REASON_OWNED: hypertrace_reason = 21;
pub const HYPERTRACE_REASON_FOREIGN: hypertrace_reason = 22;
pub const HYPERTRACE_REASON_EXCLUSIVE: hypertrace_reason = 23;
pub const HYPERTRACE_REASON_VMX: hypertrace_reason = 24;
pub const HYPERTRACE_REASON_SHUTDOWN: hypertrace_reason = 25;
pub const HYPERTRACE_REASON_PT_ON: hypertrace_reason = 26;
pub const HYPERTRACE_REASON_PT_OFF: hypertrace_reason = 27;
pub const HYPERTRACE_REASON_LBR_OFF: hypertrace_reason = 28;
pub const HYPERTRACE_REASON_NOT_IDLE: hypertrace_reason = 29;
pub const HYPERTRACE_REASON_NOT_STREAM: hypertrace_reason = 30;
pub const HYPERTRACE_REASON_NO_TARGET: hypertrace_reason = 31;
pub const HYPERTRACE_REASON_DESTROYED: hypertrace_reason = 32;
pub const HYPERTRACE_REASON_LOCKDOWN: hypertrace_reason = 33;
pub const HYPERTRACE_REASON_NOT_OWNER: hypertrace_reason = 34;
pub const HYPERTRACE_REASON_MAY_NOT_SIGNAL: hypertrace_reason = 35;
pub const HYPERTRACE_REASON_MEMORY: hypertrace_reason = 36;
pub const HYPERTRACE_REASON_MEMORY_LIMIT: hypertrace_reason = 37;
pub const HYPERTRACE_REASON_TRIGGER_COUNT: hypertrace_reason = 38;
pub const HYPERTRACE_REASON_DEBUG_REGISTERS: hypertrace_reason = 39;
pub const HYPERTRACE_REASON_HOLDS_ITSELF: hypertrace_reason = 40;
pub const HYPERTRACE_REASON_NO_EVENT: hypertrace_reason = 41;
pub const HYPERTRACE_REASON_REGISTER: hypertrace_reason = 42;
pub type hypertrace_reason = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_header {
    pub size: __u32,
    pub flags: __u32,
    pub reason: __u32,
    pub cpu: __u32,
    pub detail: __u64,
}
pub const HYPERTRACE_FEATURE_FOLLOW: hypertrace_feature = 1;
pub const HYPERTRACE_FEATURE_HOLD: hypertrace_feature = 2;
pub const HYPERTRACE_FEATURE_STREAM: hypertrace_feature = 4;
pub const HYPERTRACE_FEATURE_KERNEL_TRIGGER: hypertrace_feature = 8;
pub const HYPERTRACE_FEATURE_CRASH_RECORDER: hypertrace_feature = 16;
pub type hypertrace_feature = ::core::ffi::c_uint;
pub const HYPERTRACE_SYSTEM_ISOLATION: hypertrace_system = 1;
pub const HYPERTRACE_SYSTEM_LOCKDOWN: hypertrace_system = 2;
pub const HYPERTRACE_SYSTEM_HYPERVISOR: hypertrace_system = 4;
pub type hypertrace_system = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_info {
    pub header: hypertrace_header,
    pub abi_version: __u32,
    pub features: __u32,
    pub system: __u32,
    pub cpu_count: __u32,
    pub memory_limit: __u64,
    pub memory_used: __u64,
    pub tsc_khz: __u64,
}
pub const HYPERTRACE_PT_CAP_PRESENT: hypertrace_pt_capability = 1;
pub const HYPERTRACE_PT_CAP_MULTI_REGION: hypertrace_pt_capability = 2;
pub const HYPERTRACE_PT_CAP_CR3_FILTER: hypertrace_pt_capability = 4;
pub const HYPERTRACE_PT_CAP_IP_FILTER: hypertrace_pt_capability = 8;
pub const HYPERTRACE_PT_CAP_CYC: hypertrace_pt_capability = 16;
pub const HYPERTRACE_PT_CAP_MTC: hypertrace_pt_capability = 32;
pub const HYPERTRACE_PT_CAP_PTWRITE: hypertrace_pt_capability = 64;
pub const HYPERTRACE_PT_CAP_NO_BRANCHES: hypertrace_pt_capability = 128;
pub const HYPERTRACE_PT_CAP_LINEAR_IP: hypertrace_pt_capability = 256;
pub const HYPERTRACE_PT_CAP_WITH_LBR: hypertrace_pt_capability = 512;
pub const HYPERTRACE_PT_CAP_WITH_VMX: hypertrace_pt_capability = 1024;
pub type hypertrace_pt_capability = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_cpu_info {
    pub header: hypertrace_header,
    pub cpu: __u32,
    pub signature: __u32,
    pub pt_capabilities: __u32,
    pub pt_ranges: __u32,
    pub mtc_periods: __u32,
    pub cyc_thresholds: __u32,
    pub psb_periods: __u32,
    pub nominal_ratio: __u32,
    pub tsc_numerator: __u32,
    pub tsc_denominator: __u32,
    pub pt_owner: __u32,
    pub lbr_owner: __u32,
}
pub const HYPERTRACE_SESSION_PERSISTENT: hypertrace_session_state = 1;
pub const HYPERTRACE_SESSION_PT: hypertrace_session_state = 2;
pub const HYPERTRACE_SESSION_PT_PAUSED: hypertrace_session_state = 4;
pub const HYPERTRACE_SESSION_LBR: hypertrace_session_state = 8;
pub const HYPERTRACE_SESSION_CRASH_RECORDER: hypertrace_session_state = 16;
pub type hypertrace_session_state = ::core::ffi::c_uint;
pub const HYPERTRACE_SESSION_INFO_NEXT: hypertrace_session_info_flags = 1;
pub type hypertrace_session_info_flags = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_session_info {
    pub header: hypertrace_header,
    pub id: __u32,
    pub state: __u32,
    pub uid: __u32,
    pub pid: __u32,
    pub comm: [__u8; 16usize],
    pub follow_scope: __u32,
    pub follow_pid: __u32,
    pub lbr_filter: __u32,
    pub cpus_size: __u32,
    pub cpus: __u64,
}
pub const HYPERTRACE_SET_CPUS_OFFLINE: hypertrace_set_cpus_flags = 1;
pub type hypertrace_set_cpus_flags = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_set_cpus {
    pub header: hypertrace_header,
    pub cpus: __u64,
    pub cpus_size: __u32,
    pub reserved: __u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_session_id {
    pub header: hypertrace_header,
    pub id: __u32,
    pub reserved: __u32,
}
pub const HYPERTRACE_SCOPE_NONE: hypertrace_scope = 0;
pub const HYPERTRACE_SCOPE_THREAD: hypertrace_scope = 1;
pub const HYPERTRACE_SCOPE_PROCESS: hypertrace_scope = 2;
pub const HYPERTRACE_SCOPE_CR3: hypertrace_scope = 3;
pub type hypertrace_scope = ::core::ffi::c_uint;
pub const HYPERTRACE_FOLLOW_CHILDREN: hypertrace_follow_flags = 1;
pub const HYPERTRACE_FOLLOW_CHILDREN_ONLY: hypertrace_follow_flags = 2;
pub const HYPERTRACE_FOLLOW_FROM_EXEC: hypertrace_follow_flags = 4;
pub const HYPERTRACE_FOLLOW_HOLD: hypertrace_follow_flags = 8;
pub type hypertrace_follow_flags = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_follow {
    pub header: hypertrace_header,
    pub scope: __u32,
    pub pid: __u32,
    pub cr3: __u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_record_crash {
    pub header: hypertrace_header,
    pub tail_bytes: __u32,
    pub reserved: __u32,
}
pub const HYPERTRACE_PT_MODE_STOP: hypertrace_pt_mode = 0;
pub const HYPERTRACE_PT_MODE_RING: hypertrace_pt_mode = 1;
pub const HYPERTRACE_PT_MODE_STREAM: hypertrace_pt_mode = 2;
pub type hypertrace_pt_mode = ::core::ffi::c_uint;
pub const HYPERTRACE_PT_USER: hypertrace_pt_option = 1;
pub const HYPERTRACE_PT_KERNEL: hypertrace_pt_option = 2;
pub const HYPERTRACE_PT_TSC: hypertrace_pt_option = 4;
pub const HYPERTRACE_PT_MTC: hypertrace_pt_option = 8;
pub const HYPERTRACE_PT_CYC: hypertrace_pt_option = 16;
pub const HYPERTRACE_PT_RETURN_COMPRESSION: hypertrace_pt_option = 32;
pub const HYPERTRACE_PT_PTWRITE: hypertrace_pt_option = 64;
pub const HYPERTRACE_PT_PTWRITE_ADDRESS: hypertrace_pt_option = 128;
pub const HYPERTRACE_PT_NO_BRANCHES: hypertrace_pt_option = 256;
pub type hypertrace_pt_option = ::core::ffi::c_uint;
pub const HYPERTRACE_PT_RANGE_FILTER: hypertrace_pt_range_kind = 0;
pub const HYPERTRACE_PT_RANGE_STOP: hypertrace_pt_range_kind = 1;
pub type hypertrace_pt_range_kind = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_pt_range {
    pub first: __u64,
    pub last: __u64,
    pub kind: __u32,
    pub reserved: __u32,
}
pub const HYPERTRACE_PT_FILTER_KEEP: hypertrace_pt_filter_flags = 1;
pub type hypertrace_pt_filter_flags = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_pt_filter {
    pub header: hypertrace_header,
    pub buffer_size: __u64,
    pub mode: __u32,
    pub options: __u32,
    pub cr3: __u64,
    pub pid: __u32,
    pub mtc_period: __u8,
    pub cyc_threshold: __u8,
    pub psb_period: __u8,
    pub range_count: __u8,
    pub ranges: [hypertrace_pt_range; 4usize],
    pub control: __u64,
    pub matched_cr3: __u64,
}
pub const HYPERTRACE_PT_ENABLE_PAUSED: hypertrace_pt_enable_flags = 1;
pub type hypertrace_pt_enable_flags = ::core::ffi::c_uint;
pub const HYPERTRACE_PT_STATE_OFF: hypertrace_pt_state = 0;
pub const HYPERTRACE_PT_STATE_TRACING: hypertrace_pt_state = 1;
pub const HYPERTRACE_PT_STATE_PAUSED: hypertrace_pt_state = 2;
pub const HYPERTRACE_PT_STATE_STOPPED: hypertrace_pt_state = 3;
pub const HYPERTRACE_PT_STATE_ERROR: hypertrace_pt_state = 4;
pub const HYPERTRACE_PT_STATE_OFFLINE: hypertrace_pt_state = 5;
pub type hypertrace_pt_state = ::core::ffi::c_uint;
pub const HYPERTRACE_PT_FULL: hypertrace_pt_condition = 1;
pub const HYPERTRACE_PT_WRAPPED: hypertrace_pt_condition = 2;
pub const HYPERTRACE_PT_STOPPED: hypertrace_pt_condition = 4;
pub const HYPERTRACE_PT_ERROR: hypertrace_pt_condition = 8;
pub const HYPERTRACE_PT_CRASHED: hypertrace_pt_condition = 16;
pub type hypertrace_pt_condition = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_pt_status {
    pub sequence: __u64,
    pub generation: __u64,
    pub state: __u32,
    pub conditions: __u32,
    pub buffer_size: __u64,
    pub head: __u64,
    pub tail: __u64,
    pub losses: __u64,
    pub reserved: __u64,
}
pub const HYPERTRACE_PT_RESUME_RESET: hypertrace_pt_resume_flags = 1;
pub type hypertrace_pt_resume_flags = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_pt_size {
    pub header: hypertrace_header,
    pub bytes: __u64,
    pub conditions: __u32,
    pub reserved: __u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_pt_mmap {
    pub header: hypertrace_header,
    pub cpu: __u32,
    pub regions: __u32,
    pub generation: __u64,
    pub buffer_offset: __u64,
    pub buffer_size: __u64,
    pub status_offset: __u64,
    pub status_size: __u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_pt_advance {
    pub header: hypertrace_header,
    pub cpu: __u32,
    pub reserved: __u32,
    pub tail: __u64,
}
pub const HYPERTRACE_LBR_INTEL_LEGACY: hypertrace_lbr_kind = 1;
pub const HYPERTRACE_LBR_INTEL_ARCH: hypertrace_lbr_kind = 2;
pub const HYPERTRACE_LBR_AMD_V2: hypertrace_lbr_kind = 3;
pub type hypertrace_lbr_kind = ::core::ffi::c_uint;
pub const HYPERTRACE_LBR_HIDE_KERNEL: hypertrace_lbr_filter_bit = 1;
pub const HYPERTRACE_LBR_HIDE_USER: hypertrace_lbr_filter_bit = 2;
pub const HYPERTRACE_LBR_HIDE_CONDITIONAL: hypertrace_lbr_filter_bit = 4;
pub const HYPERTRACE_LBR_HIDE_DIRECT_CALL: hypertrace_lbr_filter_bit = 8;
pub const HYPERTRACE_LBR_HIDE_INDIRECT_CALL: hypertrace_lbr_filter_bit = 16;
pub const HYPERTRACE_LBR_HIDE_RETURN: hypertrace_lbr_filter_bit = 32;
pub const HYPERTRACE_LBR_HIDE_INDIRECT_JUMP: hypertrace_lbr_filter_bit = 64;
pub const HYPERTRACE_LBR_HIDE_DIRECT_JUMP: hypertrace_lbr_filter_bit = 128;
pub const HYPERTRACE_LBR_HIDE_FAR: hypertrace_lbr_filter_bit = 256;
pub const HYPERTRACE_LBR_CALL_STACK: hypertrace_lbr_filter_bit = 512;
pub type hypertrace_lbr_filter_bit = ::core::ffi::c_uint;
pub const HYPERTRACE_LBR_HAS_PREDICTION: hypertrace_lbr_record_flags = 1;
pub const HYPERTRACE_LBR_MISPREDICTED: hypertrace_lbr_record_flags = 2;
pub const HYPERTRACE_LBR_HAS_CYCLES: hypertrace_lbr_record_flags = 4;
pub const HYPERTRACE_LBR_HAS_TYPE: hypertrace_lbr_record_flags = 8;
pub type hypertrace_lbr_record_flags = ::core::ffi::c_uint;
pub const HYPERTRACE_BRANCH_CONDITIONAL: hypertrace_branch_type = 0;
pub const HYPERTRACE_BRANCH_INDIRECT_JUMP: hypertrace_branch_type = 1;
pub const HYPERTRACE_BRANCH_DIRECT_JUMP: hypertrace_branch_type = 2;
pub const HYPERTRACE_BRANCH_INDIRECT_CALL: hypertrace_branch_type = 3;
pub const HYPERTRACE_BRANCH_DIRECT_CALL: hypertrace_branch_type = 4;
pub const HYPERTRACE_BRANCH_RETURN: hypertrace_branch_type = 5;
pub const HYPERTRACE_BRANCH_OTHER: hypertrace_branch_type = 8;
pub type hypertrace_branch_type = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_lbr_record {
    pub from: __u64,
    pub to: __u64,
    pub flags: __u32,
    pub cycles: __u16,
    pub type_: __u16,
}
pub const HYPERTRACE_LBR_CAUSE_NONE: hypertrace_lbr_cause = 0;
pub const HYPERTRACE_LBR_CAUSE_REQUEST: hypertrace_lbr_cause = 1;
pub const HYPERTRACE_LBR_CAUSE_SWITCH: hypertrace_lbr_cause = 2;
pub const HYPERTRACE_LBR_CAUSE_SIGNAL: hypertrace_lbr_cause = 3;
pub const HYPERTRACE_LBR_CAUSE_EXIT: hypertrace_lbr_cause = 4;
pub const HYPERTRACE_LBR_CAUSE_TRIGGER: hypertrace_lbr_cause = 5;
pub const HYPERTRACE_LBR_CAUSE_CRASH: hypertrace_lbr_cause = 6;
pub type hypertrace_lbr_cause = ::core::ffi::c_uint;
pub const HYPERTRACE_LBR_STOPPED: hypertrace_lbr_condition = 1;
pub const HYPERTRACE_LBR_DISTURBED: hypertrace_lbr_condition = 2;
pub const HYPERTRACE_LBR_WIPED: hypertrace_lbr_condition = 4;
pub type hypertrace_lbr_condition = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_origin {
    pub time: __u64,
    pub tsc: __u64,
    pub cpu: __u32,
    pub pid: __u32,
    pub tid: __u32,
    pub reserved: __u32,
    pub comm: [__u8; 16usize],
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_lbr_snapshot {
    pub origin: hypertrace_origin,
    pub cause: __u32,
    pub signal: __u32,
    pub filter: __u32,
    pub conditions: __u32,
    pub count: __u32,
    pub reserved: __u32,
    pub records: [hypertrace_lbr_record; 32usize],
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_lbr_support {
    pub header: hypertrace_header,
    pub cpu: __u32,
    pub kind: __u32,
    pub depth: __u32,
    pub filters: __u32,
    pub record_flags: __u32,
    pub reserved: __u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_lbr_filter {
    pub header: hypertrace_header,
    pub filter: __u32,
    pub reserved: __u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_lbr_cpu {
    pub header: hypertrace_header,
    pub cpu: __u32,
    pub value: __u32,
}
pub const HYPERTRACE_LBR_DUMP_FATAL: hypertrace_lbr_dump_flags = 1;
pub type hypertrace_lbr_dump_flags = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_lbr_dump {
    pub header: hypertrace_header,
    pub cpu: __u32,
    pub reserved: __u32,
    pub snapshot: hypertrace_lbr_snapshot,
}
pub const HYPERTRACE_ON_USER_ADDRESS: hypertrace_trigger_kind = 0;
pub const HYPERTRACE_ON_KERNEL_ADDRESS: hypertrace_trigger_kind = 1;
pub const HYPERTRACE_ON_SIGNAL: hypertrace_trigger_kind = 2;
pub const HYPERTRACE_ON_FATAL_SIGNAL: hypertrace_trigger_kind = 3;
pub const HYPERTRACE_ON_EXIT: hypertrace_trigger_kind = 4;
pub const HYPERTRACE_ON_EXEC: hypertrace_trigger_kind = 5;
pub const HYPERTRACE_ON_CODE: hypertrace_trigger_kind = 7;
pub const HYPERTRACE_ON_FAULT: hypertrace_trigger_kind = 8;
pub type hypertrace_trigger_kind = ::core::ffi::c_uint;
pub const HYPERTRACE_DO_NOTHING: hypertrace_trigger_action = 0;
pub const HYPERTRACE_DO_START: hypertrace_trigger_action = 1;
pub const HYPERTRACE_DO_PAUSE: hypertrace_trigger_action = 2;
pub const HYPERTRACE_DO_SNAPSHOT: hypertrace_trigger_action = 3;
pub const HYPERTRACE_DO_SAVE_LBR: hypertrace_trigger_action = 4;
pub type hypertrace_trigger_action = ::core::ffi::c_uint;
pub const HYPERTRACE_TRIGGER_HOLD: hypertrace_trigger_flags = 1;
pub const HYPERTRACE_TRIGGER_RESULT: hypertrace_trigger_flags = 2;
pub type hypertrace_trigger_flags = ::core::ffi::c_uint;
pub const HYPERTRACE_REGISTER_NONE: hypertrace_register = 0;
pub const HYPERTRACE_REGISTER_RAX: hypertrace_register = 1;
pub const HYPERTRACE_REGISTER_R15: hypertrace_register = 16;
pub type hypertrace_register = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_trigger_add {
    pub header: hypertrace_header,
    pub kind: __u32,
    pub action: __u32,
    pub argument: __u64,
    pub slower_than: __u64,
    pub limit: __u32,
    pub id: __u32,
    pub first_result: __u64,
    pub last_result: __u64,
    pub switch_address: __u64,
    pub reg: __u32,
    pub reserved: __u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_trigger_remove {
    pub header: hypertrace_header,
    pub id: __u32,
    pub reserved: __u32,
    pub fired: __u64,
    pub missed: __u64,
}
pub const HYPERTRACE_EVENT_TRIGGER: hypertrace_event_type = 0;
pub const HYPERTRACE_EVENT_HOLD: hypertrace_event_type = 1;
pub const HYPERTRACE_EVENT_UNFOLLOWED: hypertrace_event_type = 2;
pub type hypertrace_event_type = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct hypertrace_event {
    pub header: hypertrace_header,
    pub type_: __u32,
    pub trigger: __u32,
    pub origin: hypertrace_origin,
    pub argument: __u64,
    pub duration: __u64,
    pub dropped: __u64,
    pub lbr: hypertrace_lbr_snapshot,
    pub value: __u64,
    pub ip: __u64,
    pub signal_code: __s32,
    pub is_fatal: __u32,
}
