/* SPDX-License-Identifier: GPL-2.0 */
#ifndef HYPERTRACE_STRESS_H
#define HYPERTRACE_STRESS_H

#include <pthread.h>

#include "lib/device.h"
#include "lib/target.h"

/* The CPU that comes and goes. */
#define RESTLESS	1

/* The reference: all that a session's outcomes depend on. */
struct session {
	int fd;
	__u32 id, state, mode, trigger;
	__u64 size;
	int cpu;
	bool destroyed;
	struct target target;
	const __u8 *mapping;
	size_t mapping_size;
};

struct thread {
	pthread_t handle;
	unsigned short seed[3];
	unsigned long operations, enables;
	const char *operation;
	struct session own;
};

extern int shared, cpu_count;
/* A long run makes the slowest operations rarer by this factor, and still has more of them. */
extern unsigned int dilution;

void begin_operations(struct thread *thread);
/* Makes one random request of the calling thread, and exits if the outcome is wrong. */
void do_operation(void);
void end_operations(void);

#endif
