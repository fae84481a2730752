/* SPDX-License-Identifier: GPL-2.0 */
/* What a trace holds, in libipt's judgement. */
#ifndef HYPERTRACE_SELFTESTS_TRACE_H
#define HYPERTRACE_SELFTESTS_TRACE_H

#include <intel-pt.h>

#include "device.h"
#include "workload.h"

struct bytes {
	__u8 *data;
	size_t size;
};

struct trace {
	size_t size;
	/* Bytes before the first PSB, and after the last whole packet. */
	size_t skipped, cut;
	/* Malformed packets, and steps that do not follow the one before. */
	unsigned int errors, breaks;
	long steps[LANES];
	int last_slot[LANES];
	/* The lanes in the order in which they ran, such as "aba". */
	char order[32];
	/* Branch targets, and those of them in user mode but in no lane. */
	unsigned long kernel_targets, user_targets, stray_targets;
	unsigned long packets[64];
	__u64 last_ptwrite;
	bool ptwrite_has_address;
};

struct flow {
	unsigned long lane_instructions[LANES], other_instructions;
	unsigned int errors;
};

/* Appends positions [@tail, @head) of a mapped buffer. */
void bytes_append(struct bytes *bytes, const __u8 *buffer, __u64 size, __u64 tail, __u64 head);
/* The valid bytes of a CPU, as last published. */
struct bytes pt_bytes(int fd, int cpu);

struct trace trace_of(struct bytes bytes);
struct trace pt_trace(int fd, int cpu);
/* Follows a trace of user mode through this program's code. */
struct flow pt_flow(int fd, int cpu);

/* Pauses, and asserts that @cpu holds a whole, sound trace with just these steps. */
#define expect_steps(fd, cpu, a, b, c)	check_steps(fd, cpu, a, b, c, __FILE__, __LINE__)
struct trace check_steps(int fd, int cpu, long a, long b, long c, const char *file, int line);

#endif
