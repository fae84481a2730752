/* SPDX-License-Identifier: GPL-2.0 */
/* The ABI as released. Only add to this list. When a structure grows, GROWN keeps its old size. */
#ifndef HYPERTRACE_SELFTESTS_ABI_PINS_H
#define HYPERTRACE_SELFTESTS_ABI_PINS_H

#include <linux/hypertrace.h>
#include <stddef.h>

#define VALUE(name, pinned)	{ #name, HYPERTRACE_##name, pinned }
#define SIZE(type, pinned)	{ #type, sizeof(struct hypertrace_##type), pinned }
#define AT(type, field, pinned)	{ #field, offsetof(struct hypertrace_##type, field), pinned }
#define GROWN(type, first_new_field, old_size)	AT(type, first_new_field, old_size)

static const struct {
	const char *name;
	__u64 value, pinned;
} pins[] = {
	VALUE(TYPE, 0xb9), VALUE(ABI_VERSION, 1), VALUE(CPU_ALL, 0xffffffff),
	VALUE(CPU_CURRENT, 0xfffffffe), VALUE(CPU_NONE, 0xfffffffd), VALUE(COMM_SIZE, 16),
	VALUE(MAX_STRUCT_SIZE, 0x1000), VALUE(MAX_TRIGGERS, 16), VALUE(MAX_EVENTS, 0x100),
	VALUE(MAX_CRASH_BYTES, 0x100000), VALUE(PT_MAX_RANGES, 4), VALUE(PT_MIN_SIZE, 0x1000),
	VALUE(PT_MIN_STREAM_SIZE, 0x4000), VALUE(PT_DEFAULT_SIZE, 0x200000),
	VALUE(PT_MAX_SIZE, 0x40000000), VALUE(LBR_MAX_RECORDS, 32), VALUE(INFO, 0xb900),
	VALUE(CPU_INFO, 0xb901), VALUE(SESSION_INFO, 0xb902), VALUE(SET_CPUS, 0xb903),
	VALUE(PERSIST, 0xb904), VALUE(ATTACH, 0xb905), VALUE(DESTROY, 0xb906),
	VALUE(FOLLOW, 0xb907), VALUE(RECORD_CRASH, 0xb908), VALUE(PT_FILTER, 0xb927),
	VALUE(PT_GET_FILTER, 0xb928), VALUE(PT_ENABLE, 0xb920), VALUE(PT_DISABLE, 0xb921),
	VALUE(PT_FLUSH, 0xb925), VALUE(PT_DUMP, 0xb926), VALUE(PT_PAUSE, 0xb922),
	VALUE(PT_RESUME, 0xb923), VALUE(PT_SIZE, 0xb924), VALUE(PT_MMAP, 0xb929),
	VALUE(PT_ADVANCE, 0xb92a), VALUE(LBR_IS_SUPPORTED, 0xb940), VALUE(LBR_FILTER, 0xb944),
	VALUE(LBR_ENABLE, 0xb941), VALUE(LBR_DISABLE, 0xb942), VALUE(LBR_FLUSH, 0xb943),
	VALUE(LBR_CHECK, 0xb945), VALUE(LBR_SAVE, 0xb946), VALUE(LBR_PRINT, 0xb947),
	VALUE(LBR_RESTORE, 0xb949), VALUE(LBR_RESTORE_BY_FILTER, 0xb94a),
	VALUE(LBR_VM_CONTROLS, 0xb94b), VALUE(LBR_DUMP, 0xb948), VALUE(TRIGGER_ADD, 0xb909),
	VALUE(RELEASE, 0xb90c), VALUE(TRIGGER_REMOVE, 0xb90a), VALUE(NEXT_EVENT, 0xb90b),

	VALUE(REASON_NONE, 0), VALUE(REASON_STRUCT_SIZE, 1), VALUE(REASON_STRUCT_TAIL, 2),
	VALUE(REASON_FLAGS, 3), VALUE(REASON_FIELD, 4), VALUE(REASON_BUFFER_SIZE, 5),
	VALUE(REASON_RANGE, 6), VALUE(REASON_ADDRESS, 7), VALUE(REASON_CPU, 8),
	VALUE(REASON_TASK, 9), VALUE(REASON_NOT_FOUND, 10), VALUE(REASON_NO_PT, 11),
	VALUE(REASON_NO_LBR, 12), VALUE(REASON_DEAD_LBR, 13), VALUE(REASON_PT_CAPABILITY, 14),
	VALUE(REASON_RANGE_COUNT, 15), VALUE(REASON_PERIOD, 16), VALUE(REASON_ISOLATION, 17),
	VALUE(REASON_LBR_FILTER, 18), VALUE(REASON_FEATURE, 19), VALUE(REASON_VM_CONTROLS, 20),
	VALUE(REASON_OWNED, 21), VALUE(REASON_FOREIGN, 22), VALUE(REASON_EXCLUSIVE, 23),
	VALUE(REASON_VMX, 24), VALUE(REASON_SHUTDOWN, 25), VALUE(REASON_PT_ON, 26),
	VALUE(REASON_PT_OFF, 27), VALUE(REASON_LBR_OFF, 28), VALUE(REASON_NOT_IDLE, 29),
	VALUE(REASON_NOT_STREAM, 30), VALUE(REASON_NO_TARGET, 31), VALUE(REASON_DESTROYED, 32),
	VALUE(REASON_LOCKDOWN, 33), VALUE(REASON_NOT_OWNER, 34),
	VALUE(REASON_MAY_NOT_SIGNAL, 35), VALUE(REASON_MEMORY, 36),
	VALUE(REASON_MEMORY_LIMIT, 37), VALUE(REASON_TRIGGER_COUNT, 38),
	VALUE(REASON_DEBUG_REGISTERS, 39), VALUE(REASON_HOLDS_ITSELF, 40),
	VALUE(REASON_NO_EVENT, 41), VALUE(REASON_REGISTER, 42),

	VALUE(FEATURE_FOLLOW, 1), VALUE(FEATURE_HOLD, 2), VALUE(FEATURE_STREAM, 4),
	VALUE(FEATURE_KERNEL_TRIGGER, 8), VALUE(FEATURE_CRASH_RECORDER, 16),

	VALUE(SYSTEM_ISOLATION, 1), VALUE(SYSTEM_LOCKDOWN, 2), VALUE(SYSTEM_HYPERVISOR, 4),

	VALUE(PT_CAP_PRESENT, 1), VALUE(PT_CAP_MULTI_REGION, 2), VALUE(PT_CAP_CR3_FILTER, 4),
	VALUE(PT_CAP_IP_FILTER, 8), VALUE(PT_CAP_CYC, 16), VALUE(PT_CAP_MTC, 32),
	VALUE(PT_CAP_PTWRITE, 0x40), VALUE(PT_CAP_NO_BRANCHES, 0x80),
	VALUE(PT_CAP_LINEAR_IP, 0x100), VALUE(PT_CAP_WITH_LBR, 0x200),
	VALUE(PT_CAP_WITH_VMX, 0x400),

	VALUE(SESSION_PERSISTENT, 1), VALUE(SESSION_PT, 2), VALUE(SESSION_PT_PAUSED, 4),
	VALUE(SESSION_LBR, 8), VALUE(SESSION_CRASH_RECORDER, 16),

	VALUE(SESSION_INFO_NEXT, 1),

	VALUE(SCOPE_NONE, 0), VALUE(SCOPE_THREAD, 1), VALUE(SCOPE_PROCESS, 2),
	VALUE(SCOPE_CR3, 3),

	VALUE(FOLLOW_CHILDREN, 1), VALUE(FOLLOW_CHILDREN_ONLY, 2), VALUE(FOLLOW_FROM_EXEC, 4),
	VALUE(FOLLOW_HOLD, 8),

	VALUE(PT_MODE_STOP, 0), VALUE(PT_MODE_RING, 1), VALUE(PT_MODE_STREAM, 2),

	VALUE(PT_USER, 1), VALUE(PT_KERNEL, 2), VALUE(PT_TSC, 4), VALUE(PT_MTC, 8),
	VALUE(PT_CYC, 16), VALUE(PT_RETURN_COMPRESSION, 32), VALUE(PT_PTWRITE, 0x40),
	VALUE(PT_PTWRITE_ADDRESS, 0x80), VALUE(PT_NO_BRANCHES, 0x100),

	VALUE(PT_RANGE_FILTER, 0), VALUE(PT_RANGE_STOP, 1),

	VALUE(PT_FILTER_KEEP, 1),

	VALUE(PT_ENABLE_PAUSED, 1),

	VALUE(PT_STATE_OFF, 0), VALUE(PT_STATE_TRACING, 1), VALUE(PT_STATE_PAUSED, 2),
	VALUE(PT_STATE_STOPPED, 3), VALUE(PT_STATE_ERROR, 4), VALUE(PT_STATE_OFFLINE, 5),

	VALUE(PT_FULL, 1), VALUE(PT_WRAPPED, 2), VALUE(PT_STOPPED, 4), VALUE(PT_ERROR, 8),
	VALUE(PT_CRASHED, 16),

	VALUE(PT_RESUME_RESET, 1),

	VALUE(LBR_INTEL_LEGACY, 1), VALUE(LBR_INTEL_ARCH, 2), VALUE(LBR_AMD_V2, 3),

	VALUE(LBR_HIDE_KERNEL, 1), VALUE(LBR_HIDE_USER, 2), VALUE(LBR_HIDE_CONDITIONAL, 4),
	VALUE(LBR_HIDE_DIRECT_CALL, 8), VALUE(LBR_HIDE_INDIRECT_CALL, 16),
	VALUE(LBR_HIDE_RETURN, 32), VALUE(LBR_HIDE_INDIRECT_JUMP, 0x40),
	VALUE(LBR_HIDE_DIRECT_JUMP, 0x80), VALUE(LBR_HIDE_FAR, 0x100),
	VALUE(LBR_CALL_STACK, 0x200),

	VALUE(LBR_HAS_PREDICTION, 1), VALUE(LBR_MISPREDICTED, 2), VALUE(LBR_HAS_CYCLES, 4),
	VALUE(LBR_HAS_TYPE, 8),

	VALUE(BRANCH_CONDITIONAL, 0), VALUE(BRANCH_INDIRECT_JUMP, 1),
	VALUE(BRANCH_DIRECT_JUMP, 2), VALUE(BRANCH_INDIRECT_CALL, 3),
	VALUE(BRANCH_DIRECT_CALL, 4), VALUE(BRANCH_RETURN, 5), VALUE(BRANCH_OTHER, 8),

	VALUE(LBR_CAUSE_NONE, 0), VALUE(LBR_CAUSE_REQUEST, 1), VALUE(LBR_CAUSE_SWITCH, 2),
	VALUE(LBR_CAUSE_SIGNAL, 3), VALUE(LBR_CAUSE_EXIT, 4), VALUE(LBR_CAUSE_TRIGGER, 5),
	VALUE(LBR_CAUSE_CRASH, 6),

	VALUE(LBR_STOPPED, 1), VALUE(LBR_DISTURBED, 2), VALUE(LBR_WIPED, 4),

	VALUE(LBR_DUMP_FATAL, 1),

	VALUE(ON_USER_ADDRESS, 0), VALUE(ON_KERNEL_ADDRESS, 1), VALUE(ON_SIGNAL, 2),
	VALUE(ON_FATAL_SIGNAL, 3), VALUE(ON_EXIT, 4), VALUE(ON_EXEC, 5),
	VALUE(ON_CODE, 7), VALUE(ON_FAULT, 8), VALUE(TRIGGER_RESULT, 2), VALUE(SET_CPUS_OFFLINE, 1),
	VALUE(REGISTER_NONE, 0), VALUE(REGISTER_RAX, 1), VALUE(REGISTER_R15, 16),

	VALUE(DO_NOTHING, 0), VALUE(DO_START, 1), VALUE(DO_PAUSE, 2), VALUE(DO_SNAPSHOT, 3),
	VALUE(DO_SAVE_LBR, 4),

	VALUE(TRIGGER_HOLD, 1),

	VALUE(EVENT_TRIGGER, 0), VALUE(EVENT_HOLD, 1), VALUE(EVENT_UNFOLLOWED, 2),

	SIZE(header, 24), AT(header, size, 0), AT(header, flags, 4), AT(header, reason, 8),
	AT(header, cpu, 12), AT(header, detail, 16),

	SIZE(info, 64), AT(info, abi_version, 24), AT(info, features, 28), AT(info, system, 32),
	AT(info, cpu_count, 36), AT(info, memory_limit, 40), AT(info, memory_used, 48),
	AT(info, tsc_khz, 56),

	SIZE(cpu_info, 72), AT(cpu_info, cpu, 24), AT(cpu_info, signature, 28),
	AT(cpu_info, pt_capabilities, 32), AT(cpu_info, pt_ranges, 36),
	AT(cpu_info, mtc_periods, 40), AT(cpu_info, cyc_thresholds, 44),
	AT(cpu_info, psb_periods, 48), AT(cpu_info, nominal_ratio, 52),
	AT(cpu_info, tsc_numerator, 56), AT(cpu_info, tsc_denominator, 60),
	AT(cpu_info, pt_owner, 64), AT(cpu_info, lbr_owner, 68),

	SIZE(session_info, 80), AT(session_info, id, 24), AT(session_info, state, 28),
	AT(session_info, uid, 32), AT(session_info, pid, 36), AT(session_info, comm, 40),
	AT(session_info, follow_scope, 56), AT(session_info, follow_pid, 60),
	AT(session_info, lbr_filter, 64), AT(session_info, cpus_size, 68),
	AT(session_info, cpus, 72),

	SIZE(set_cpus, 40), AT(set_cpus, cpus, 24), AT(set_cpus, cpus_size, 32),
	AT(set_cpus, reserved, 36),

	SIZE(session_id, 32), AT(session_id, id, 24), AT(session_id, reserved, 28),

	SIZE(follow, 40), AT(follow, scope, 24), AT(follow, pid, 28), AT(follow, cr3, 32),

	SIZE(record_crash, 32), AT(record_crash, tail_bytes, 24), AT(record_crash, reserved, 28),

	SIZE(pt_range, 24), AT(pt_range, first, 0), AT(pt_range, last, 8),
	AT(pt_range, kind, 16), AT(pt_range, reserved, 20),

	SIZE(pt_filter, 168), AT(pt_filter, buffer_size, 24), AT(pt_filter, mode, 32),
	AT(pt_filter, options, 36), AT(pt_filter, cr3, 40), AT(pt_filter, pid, 48),
	AT(pt_filter, mtc_period, 52), AT(pt_filter, cyc_threshold, 53),
	AT(pt_filter, psb_period, 54), AT(pt_filter, range_count, 55), AT(pt_filter, ranges, 56),
	AT(pt_filter, control, 152), AT(pt_filter, matched_cr3, 160),

	SIZE(pt_status, 64), AT(pt_status, sequence, 0), AT(pt_status, generation, 8),
	AT(pt_status, state, 16), AT(pt_status, conditions, 20), AT(pt_status, buffer_size, 24),
	AT(pt_status, head, 32), AT(pt_status, tail, 40), AT(pt_status, losses, 48),
	AT(pt_status, reserved, 56),

	SIZE(pt_size, 40), AT(pt_size, bytes, 24), AT(pt_size, conditions, 32),
	AT(pt_size, reserved, 36),

	SIZE(pt_mmap, 72), AT(pt_mmap, cpu, 24), AT(pt_mmap, regions, 28),
	AT(pt_mmap, generation, 32), AT(pt_mmap, buffer_offset, 40),
	AT(pt_mmap, buffer_size, 48), AT(pt_mmap, status_offset, 56),
	AT(pt_mmap, status_size, 64),

	SIZE(pt_advance, 40), AT(pt_advance, cpu, 24), AT(pt_advance, reserved, 28),
	AT(pt_advance, tail, 32),

	SIZE(lbr_record, 24), AT(lbr_record, from, 0), AT(lbr_record, to, 8),
	AT(lbr_record, flags, 16), AT(lbr_record, cycles, 20), AT(lbr_record, type, 22),

	SIZE(origin, 48), AT(origin, time, 0), AT(origin, tsc, 8), AT(origin, cpu, 16),
	AT(origin, pid, 20), AT(origin, tid, 24), AT(origin, reserved, 28), AT(origin, comm, 32),

	SIZE(lbr_snapshot, 840), AT(lbr_snapshot, origin, 0), AT(lbr_snapshot, cause, 48),
	AT(lbr_snapshot, signal, 52), AT(lbr_snapshot, filter, 56),
	AT(lbr_snapshot, conditions, 60), AT(lbr_snapshot, count, 64),
	AT(lbr_snapshot, reserved, 68), AT(lbr_snapshot, records, 72),

	SIZE(lbr_support, 48), AT(lbr_support, cpu, 24), AT(lbr_support, kind, 28),
	AT(lbr_support, depth, 32), AT(lbr_support, filters, 36),
	AT(lbr_support, record_flags, 40), AT(lbr_support, reserved, 44),

	SIZE(lbr_filter, 32), AT(lbr_filter, filter, 24), AT(lbr_filter, reserved, 28),

	SIZE(lbr_cpu, 32), AT(lbr_cpu, cpu, 24), AT(lbr_cpu, value, 28),

	SIZE(lbr_dump, 872), AT(lbr_dump, cpu, 24), AT(lbr_dump, reserved, 28),
	AT(lbr_dump, snapshot, 32),

	SIZE(trigger_add, 88), AT(trigger_add, kind, 24), AT(trigger_add, action, 28),
	AT(trigger_add, argument, 32), AT(trigger_add, slower_than, 40),
	AT(trigger_add, limit, 48), AT(trigger_add, id, 52), GROWN(trigger_add, first_result, 56),
	AT(trigger_add, last_result, 64), AT(trigger_add, switch_address, 72),
	AT(trigger_add, reg, 80), AT(trigger_add, reserved, 84),

	SIZE(trigger_remove, 48), AT(trigger_remove, id, 24), AT(trigger_remove, reserved, 28),
	AT(trigger_remove, fired, 32), AT(trigger_remove, missed, 40),

	SIZE(event, 968), AT(event, type, 24), AT(event, trigger, 28), AT(event, origin, 32),
	AT(event, argument, 80), AT(event, duration, 88), AT(event, dropped, 96),
	AT(event, lbr, 104), GROWN(event, value, 944), AT(event, ip, 952),
	AT(event, signal_code, 960), AT(event, is_fatal, 964),
};

#endif
