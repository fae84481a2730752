/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * AFL-style edge coverage of uninstrumented programs, from Intel PT.
 * Link with -lhypertrace_fuzz.
 *
 * Open once. Then, for each input: clear the map, start, run the target, stop.
 * Use a handle from the thread that opened it, and not after a fork.
 */
#ifndef HYPERTRACE_FUZZ_H
#define HYPERTRACE_FUZZ_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * enum hypertrace_fuzz_target - Whose edges count
 * @HYPERTRACE_FUZZ_THIS_THREAD: The calling thread: an in-process target.
 * @HYPERTRACE_FUZZ_PROCESS: Every thread of a process: a persistent target.
 * @HYPERTRACE_FUZZ_CHILDREN: The children that a process forks from now on, but
 *	not the process itself: a fork server, which may be the caller.
 */
enum hypertrace_fuzz_target {
	HYPERTRACE_FUZZ_THIS_THREAD = 0,
	HYPERTRACE_FUZZ_PROCESS = 1,
	HYPERTRACE_FUZZ_CHILDREN = 2,
};

/**
 * enum hypertrace_fuzz_result - What became of a run
 * @HYPERTRACE_FUZZ_ERROR: The call failed; see hypertrace_fuzz_error().
 * @HYPERTRACE_FUZZ_COMPLETE: The map holds every edge. After the results below
 *	it holds those that are known.
 * @HYPERTRACE_FUZZ_MISMATCH: The trace does not fit the code, which may have
 *	changed since it was read.
 * @HYPERTRACE_FUZZ_UNKNOWN_CODE: Code ran that was mapped after opening.
 * @HYPERTRACE_FUZZ_CORRUPT: The trace is damaged, or the CPU reported an error.
 * @HYPERTRACE_FUZZ_OVERFLOW: The CPU's internal buffer overflowed.
 * @HYPERTRACE_FUZZ_BUFFER_FULL: The trace buffer filled up.
 */
enum hypertrace_fuzz_result {
	HYPERTRACE_FUZZ_ERROR = -1,
	HYPERTRACE_FUZZ_COMPLETE = 0,
	HYPERTRACE_FUZZ_MISMATCH = 1,
	HYPERTRACE_FUZZ_UNKNOWN_CODE = 2,
	HYPERTRACE_FUZZ_CORRUPT = 3,
	HYPERTRACE_FUZZ_OVERFLOW = 4,
	HYPERTRACE_FUZZ_BUFFER_FULL = 5,
};

#define HYPERTRACE_FUZZ_ANY_CPU (-1)

/**
 * struct hypertrace_fuzz_options - Begin with HYPERTRACE_FUZZ_DEFAULTS
 * @size: The size of this structure, which may grow.
 * @target: An &enum hypertrace_fuzz_target.
 * @pid: The process, or 0 for HYPERTRACE_FUZZ_THIS_THREAD.
 * @cpu: The CPU, or HYPERTRACE_FUZZ_ANY_CPU for the first free one.
 * @buffer_size: The most trace of one run, a power of two; 0 is 16 MiB.
 * @modules: Paths or names ("libz", "libz.so.1") of the loaded files whose edges
 *	count, or names of functions, up to a NULL. Without any, the target's
 *	executable.
 */
struct hypertrace_fuzz_options {
	uint32_t size;
	uint32_t target;
	int32_t pid;
	int32_t cpu;
	uint64_t buffer_size;
	const char *const *modules;
};

#define HYPERTRACE_FUZZ_DEFAULTS \
	{ sizeof(struct hypertrace_fuzz_options), 0, 0, HYPERTRACE_FUZZ_ANY_CPU, 0, NULL }

struct hypertrace_fuzz;

/*
 * Claims a CPU's PT, pins the caller and the target to it, and reads the target's
 * code. Returns NULL on failure.
 */
struct hypertrace_fuzz *hypertrace_fuzz_open(const struct hypertrace_fuzz_options *options);

/* Forgets the last trace and starts a new one. Returns 0, or -1 on failure. */
int hypertrace_fuzz_start(struct hypertrace_fuzz *fuzz);

/*
 * Stops tracing and adds the run's edges to the @size counters at @map, which stop
 * at 255. Returns an enum hypertrace_fuzz_result. Unless it fails it neither
 * allocates nor locks, so the handler of a crash may call it.
 */
int hypertrace_fuzz_stop(struct hypertrace_fuzz *fuzz, uint8_t *map, size_t size);

/* Gives the CPU's PT up. Accepts NULL. */
void hypertrace_fuzz_close(struct hypertrace_fuzz *fuzz);

/* The cause of this thread's last failure; valid until its next one. */
const char *hypertrace_fuzz_error(void);

#ifdef __cplusplus
}
#endif

#endif /* HYPERTRACE_FUZZ_H */
