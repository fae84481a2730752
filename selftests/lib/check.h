/* SPDX-License-Identifier: GPL-2.0 */
#ifndef HYPERTRACE_SELFTESTS_CHECK_H
#define HYPERTRACE_SELFTESTS_CHECK_H

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define KiB	1024ull
#define MiB	(1024 * KiB)

static inline void check_equal(long long expected, long long seen, const char *text,
			       const char *file, int line)
{
	if (expected == seen)
		return;
	fprintf(stderr, "# %s:%d: %s is %lld, not %lld (errno %d)\n",
		file, line, text, seen, expected, errno);
	abort();
}

/* Assertions for helpers, threads and children. The harness reports the abort as a failure. */
#define must_equal(expected, seen)	check_equal(expected, seen, #seen, __FILE__, __LINE__)
#define must(condition)		check_equal(1, !!(condition), #condition, __FILE__, __LINE__)

#endif
