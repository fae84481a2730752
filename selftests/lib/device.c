// SPDX-License-Identifier: GPL-2.0
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../model.h"
#include "device.h"

__thread struct hypertrace_header refusal;

#define COMMAND(name, type, flags) \
	{ #name, HYPERTRACE_##name, sizeof(struct hypertrace_##type), flags }

const struct command commands[] = {
	COMMAND(INFO, info, 0),
	COMMAND(CPU_INFO, cpu_info, 0),
	COMMAND(SESSION_INFO, session_info, 0x1),
	COMMAND(SET_CPUS, set_cpus, 0x1),
	COMMAND(PERSIST, session_id, 0),
	COMMAND(ATTACH, session_id, 0),
	COMMAND(DESTROY, header, 0),
	COMMAND(FOLLOW, follow, 0xf),
	COMMAND(RECORD_CRASH, record_crash, 0),
	COMMAND(TRIGGER_ADD, trigger_add, 0x3),
	COMMAND(TRIGGER_REMOVE, trigger_remove, 0),
	COMMAND(NEXT_EVENT, event, 0),
	COMMAND(RELEASE, header, 0),
	COMMAND(PT_ENABLE, header, 0x1),
	COMMAND(PT_DISABLE, header, 0),
	COMMAND(PT_PAUSE, pt_size, 0),
	COMMAND(PT_RESUME, pt_size, 0x1),
	COMMAND(PT_SIZE, pt_size, 0),
	COMMAND(PT_FLUSH, header, 0),
	COMMAND(PT_DUMP, header, 0),
	COMMAND(PT_FILTER, pt_filter, 0x1),
	COMMAND(PT_GET_FILTER, pt_filter, 0),
	COMMAND(PT_MMAP, pt_mmap, 0),
	COMMAND(PT_ADVANCE, pt_advance, 0),
	COMMAND(LBR_IS_SUPPORTED, lbr_support, 0),
	COMMAND(LBR_ENABLE, header, 0),
	COMMAND(LBR_DISABLE, header, 0),
	COMMAND(LBR_FLUSH, header, 0),
	COMMAND(LBR_FILTER, lbr_filter, 0),
	COMMAND(LBR_CHECK, lbr_cpu, 0),
	COMMAND(LBR_SAVE, lbr_cpu, 0),
	COMMAND(LBR_PRINT, lbr_cpu, 0),
	COMMAND(LBR_DUMP, lbr_dump, 0x1),
	COMMAND(LBR_RESTORE, lbr_cpu, 0),
	COMMAND(LBR_RESTORE_BY_FILTER, lbr_cpu, 0),
	COMMAND(LBR_VM_CONTROLS, lbr_cpu, 0),
};

const size_t command_count = sizeof(commands) / sizeof(struct command);

int request(int fd, unsigned long number, void *argument, size_t size)
{
	struct hypertrace_header *header = argument;

	header->size = size;
	header->reason = HYPERTRACE_REASON_NONE;
	if (!ioctl(fd, number, argument))
		return 0;
	refusal = *header;
	return errno * 1000 + header->reason;
}

int request_plain(int fd, unsigned long number, __u32 flags)
{
	const struct command *command = commands;
	struct hypertrace_event largest;

	while (command->number != number)
		command++;
	memset(&largest, 0, command->size);
	largest.header.flags = flags;
	return request(fd, number, &largest, command->size);
}

int session_open(void)
{
	int fd = open(DEVICE, O_RDWR | O_CLOEXEC);

	must(fd >= 0);
	return fd;
}

int session_open_on(int cpu)
{
	int fd = session_open();

	must_equal(0, set_two_cpus(fd, cpu, cpu));
	return fd;
}

int set_cpus(int fd, __u64 cpus)
{
	struct hypertrace_set_cpus set = { .cpus = (size_t)&cpus, .cpus_size = sizeof(cpus) };

	return CALL(fd, SET_CPUS, &set);
}

int set_two_cpus(int fd, int first, int second)
{
	cpu_set_t cpus;
	struct hypertrace_set_cpus set = { .cpus = (size_t)&cpus, .cpus_size = sizeof(cpus) };

	CPU_ZERO(&cpus);
	CPU_SET(first, &cpus);
	CPU_SET(second, &cpus);
	return CALL(fd, SET_CPUS, &set);
}

int attach(int fd, __u32 id)
{
	struct hypertrace_session_id session = { .id = id };

	return CALL(fd, ATTACH, &session);
}

__u32 persist(int fd)
{
	struct hypertrace_session_id session = {};

	must_equal(0, CALL(fd, PERSIST, &session));
	return session.id;
}

int follow(int fd, __u32 scope, int pid, __u32 flags)
{
	struct hypertrace_follow target = { .header.flags = flags, .scope = scope, .pid = pid };

	return CALL(fd, FOLLOW, &target);
}

struct hypertrace_info device_info(int fd)
{
	struct hypertrace_info info = {};

	must_equal(0, CALL(fd, INFO, &info));
	return info;
}

struct hypertrace_cpu_info cpu_info(int fd, __u32 cpu)
{
	struct hypertrace_cpu_info info = { .cpu = cpu };

	must_equal(0, CALL(fd, CPU_INFO, &info));
	return info;
}

struct hypertrace_session_info session_info(int fd)
{
	struct hypertrace_session_info info = {};

	must_equal(0, CALL(fd, SESSION_INFO, &info));
	return info;
}

bool session_exists(int fd, __u32 id)
{
	struct hypertrace_session_info info = { .id = id };
	int outcome = CALL(fd, SESSION_INFO, &info);

	if (outcome)
		must_equal(REFUSED(ENOENT, NOT_FOUND), outcome);
	return !outcome;
}

short poll_for(int fd, int milliseconds)
{
	struct pollfd wanted = { .fd = fd, .events = POLLIN };

	must(poll(&wanted, 1, milliseconds) >= 0);
	return wanted.revents;
}

struct hypertrace_pt_filter user_filter(__u32 mode, __u64 size)
{
	return (struct hypertrace_pt_filter){
		.buffer_size = size,
		.mode = mode,
		.options = HYPERTRACE_PT_USER,
	};
}

struct hypertrace_pt_filter own_filter(__u32 mode, __u64 size)
{
	struct hypertrace_pt_filter filter = user_filter(mode, size);

	filter.pid = getpid();
	return filter;
}

int pt_filter(int fd, struct hypertrace_pt_filter filter)
{
	return CALL(fd, PT_FILTER, &filter);
}

struct hypertrace_pt_filter pt_get_filter(int fd)
{
	struct hypertrace_pt_filter filter = {};

	must_equal(0, CALL(fd, PT_GET_FILTER, &filter));
	return filter;
}

void pt_start(int fd, struct hypertrace_pt_filter filter)
{
	must_equal(0, pt_filter(fd, filter));
	must_equal(0, DO(fd, PT_ENABLE));
}

struct hypertrace_pt_size pt_size(int fd)
{
	struct hypertrace_pt_size size = {};

	must_equal(0, CALL(fd, PT_SIZE, &size));
	return size;
}

struct hypertrace_pt_size pt_pause(int fd)
{
	struct hypertrace_pt_size size = {};

	must_equal(0, CALL(fd, PT_PAUSE, &size));
	return size;
}

struct hypertrace_pt_mmap pt_layout(int fd, int cpu)
{
	struct hypertrace_pt_mmap layout = { .cpu = cpu };

	must_equal(0, CALL(fd, PT_MMAP, &layout));
	return layout;
}

static void *map(int fd, __u64 offset, size_t size)
{
	void *address = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, offset);

	must(address != MAP_FAILED);
	return address;
}

const __u8 *pt_map(int fd, int cpu)
{
	struct hypertrace_pt_mmap layout = pt_layout(fd, cpu);

	return map(fd, layout.buffer_offset, layout.buffer_size);
}

const struct hypertrace_pt_status *pt_map_status(int fd, int cpu)
{
	struct hypertrace_pt_mmap layout = pt_layout(fd, cpu);
	struct hypertrace_pt_status *entries = map(fd, layout.status_offset, layout.status_size);

	return entries + cpu;
}

struct hypertrace_pt_status pt_read_status(const struct hypertrace_pt_status *entry)
{
	for (;;) {
		__u64 sequence = __atomic_load_n(&entry->sequence, __ATOMIC_ACQUIRE);
		struct hypertrace_pt_status copy = *entry;

		__atomic_thread_fence(__ATOMIC_ACQUIRE);
		if (!(sequence & 1) &&
		    sequence == __atomic_load_n(&entry->sequence, __ATOMIC_RELAXED))
			return copy;
	}
}

struct hypertrace_pt_status pt_status(int fd, int cpu)
{
	struct hypertrace_pt_mmap layout = pt_layout(fd, cpu);
	struct hypertrace_pt_status *entries = map(fd, layout.status_offset, layout.status_size);
	struct hypertrace_pt_status status = pt_read_status(entries + cpu);

	munmap(entries, layout.status_size);
	return status;
}

int pt_advance(int fd, int cpu, __u64 tail)
{
	struct hypertrace_pt_advance advance = { .cpu = cpu, .tail = tail };

	return CALL(fd, PT_ADVANCE, &advance);
}

int lbr_filter(int fd, __u32 filter)
{
	struct hypertrace_lbr_filter wanted = { .filter = filter };

	return CALL(fd, LBR_FILTER, &wanted);
}

void lbr_start(int fd, __u32 filter)
{
	must_equal(0, lbr_filter(fd, filter));
	must_equal(0, DO(fd, LBR_ENABLE));
}

void lbr_start_on_calls(int fd)
{
	__u32 filter = 0x1ff & ~(HYPERTRACE_LBR_HIDE_USER | HYPERTRACE_LBR_HIDE_INDIRECT_CALL);

	if (lbr_filter(fd, filter) == REFUSED(EOPNOTSUPP, LBR_FILTER))
		filter &= ~HYPERTRACE_LBR_HIDE_INDIRECT_JUMP;
	lbr_start(fd, filter);
}

int lbr_request(int fd, unsigned long number, __u32 cpu, __u32 value)
{
	struct hypertrace_lbr_cpu wanted = { .cpu = cpu, .value = value };

	return request(fd, number, &wanted, sizeof(wanted));
}

bool lbr_check(int fd, __u32 cpu)
{
	struct hypertrace_lbr_cpu check = { .cpu = cpu };

	must_equal(0, CALL(fd, LBR_CHECK, &check));
	must(check.value <= 1);
	return check.value;
}

struct hypertrace_lbr_support lbr_support(int fd, __u32 cpu)
{
	struct hypertrace_lbr_support support = { .cpu = cpu };

	must_equal(0, CALL(fd, LBR_IS_SUPPORTED, &support));
	return support;
}

bool lbr_is_full(int fd, const struct hypertrace_lbr_snapshot *snapshot)
{
	struct hypertrace_lbr_support support = lbr_support(fd, snapshot->origin.cpu);
	__u32 least = support.depth;

	if (support.kind == HYPERTRACE_LBR_AMD_V2)
		least = model_present() ? support.depth * 3 / 4 : 1;
	return least <= snapshot->count && snapshot->count <= support.depth;
}

struct hypertrace_lbr_snapshot lbr_dump(int fd, __u32 cpu, __u32 flags)
{
	struct hypertrace_lbr_dump dump = { .header.flags = flags, .cpu = cpu };

	must_equal(0, CALL(fd, LBR_DUMP, &dump));
	return dump.snapshot;
}

struct hypertrace_lbr_snapshot lbr_save(int fd, __u32 cpu)
{
	must_equal(0, lbr_request(fd, HYPERTRACE_LBR_SAVE, cpu, 0));
	return lbr_dump(fd, cpu, 0);
}

__u32 trigger_add(int fd, struct hypertrace_trigger_add trigger)
{
	must_equal(0, CALL(fd, TRIGGER_ADD, &trigger));
	return trigger.id;
}

struct hypertrace_trigger_remove trigger_remove(int fd, __u32 id)
{
	struct hypertrace_trigger_remove trigger = { .id = id };

	must_equal(0, CALL(fd, TRIGGER_REMOVE, &trigger));
	return trigger;
}

struct hypertrace_event await_event(int fd, __u32 type)
{
	for (;;) {
		struct hypertrace_event event = {};
		int outcome;

		must(poll_for(fd, PATIENCE_MS) & POLLIN);
		outcome = CALL(fd, NEXT_EVENT, &event);
		if (outcome)
			must_equal(REFUSED(EAGAIN, NO_EVENT), outcome);
		else if (event.type == type)
			return event;
	}
}
