/* SPDX-License-Identifier: GPL-2.0 */
/* Code whose every branch is known. It has the same addresses in all of the programs. */
#ifndef HYPERTRACE_SELFTESTS_WORKLOAD_H
#define HYPERTRACE_SELFTESTS_WORKLOAD_H

/*
 * There are three copies of one loop, the lanes. Step n of it calls slot n % SLOTS of the lane,
 * indirectly. So a trace tells who ran, for how many steps, and whether any is missing.
 */
#define LANES		3
#define LANE_SIZE	0x200
#define LANE_SLOTS_AT	0x100
#define SLOTS		251
#define STEP_INSTRUCTIONS 8
/* What the program "worker" runs, in lane C. */
#define WORKER_STEPS	70

#ifndef __ASSEMBLER__
#include <linux/hypertrace.h>
#include <stddef.h>

#define ADDRESS(symbol)	((__u64)(size_t)(symbol))

enum lane { A, B, C };

void work_a(unsigned long steps);
void work_b(unsigned long steps);
void work_c(unsigned long steps);
void write_to_trace(__u64 value);

struct known_branch {
	__u64 from, to;
	/* An enum hypertrace_branch_type, and the filter bit that hides it. */
	__u32 type, hidden_by;
};

/* What every_branch() does, oldest first. */
extern const struct known_branch known_branches[];
#define KNOWN_BRANCHES	9

/* Issues ioctl @before, takes known_branches and issues ioctl @after, with no other branch. */
void every_branch(int fd, unsigned long before, void *before_argument,
		  unsigned long after, void *after_argument);

/* Issues the ioctl two calls deep, after a third call that has returned. */
void nested_calls(int fd, unsigned long number, void *argument);
extern const char outer_call[], inner_call[];

/* Calls a function that returns to WILD_ADDRESS with a ruined stack. */
void smash_stack(void);
extern const char smashing_call[], smashed_return[];
#endif

#define WILD_ADDRESS	0x41414141

#endif
