/* SPDX-License-Identifier: GPL-2.0 */
#ifndef HYPERTRACE_SELFTESTS_HARNESS_H
#define HYPERTRACE_SELFTESTS_HARNESS_H

#include <fcntl.h>
#include <signal.h>
#include <sys/ioctl.h>

#include "kselftest_harness.h"
#include "lib/device.h"
#include "lib/machine.h"
#include "lib/target.h"
#include "lib/workload.h"

/* An emulated CPU with sanitizers, on a busy host, can be a thousand times slower than silicon. */
#undef TEST_TIMEOUT_DEFAULT
#define TEST_TIMEOUT_DEFAULT	300

#define STOP	HYPERTRACE_PT_MODE_STOP
#define RING	HYPERTRACE_PT_MODE_RING
#define STREAM	HYPERTRACE_PT_MODE_STREAM

#define EXPECT_OK(outcome)	EXPECT_EQ(0, outcome)
#define ASSERT_OK(outcome)	ASSERT_EQ(0, outcome)
#define EXPECT_REFUSED(error, reason, outcome) \
	EXPECT_EQ((error) * 1000 + HYPERTRACE_REASON_##reason, outcome)

static inline int set_up(struct __test_metadata *_metadata, unsigned int needs)
{
	const char *unmet = unmet_need(needs);

	if (unmet)
		SKIP(return -1, "%s", unmet);
	pin(0);
	if (needs & NEEDS_CLIENT)
		must_equal(0, module_load("hypertrace_client"));
	return session_open_on(0);
}

/* A test of such a fixture runs on CPU 0, and self->fd is an idle session on that CPU. */
#define SESSION_FIXTURE(name, needs)			\
	static const unsigned int name##_needs = needs;	\
	FIXTURE(name) {					\
		int fd;					\
	};						\
	FIXTURE_SETUP(name)				\
	{						\
		self->fd = set_up(_metadata, name##_needs); \
	}						\
	FIXTURE_TEARDOWN_PARENT(name)			\
	{						\
		machine_restore();			\
	}

static inline bool is_zero(const void *memory, size_t size)
{
	const char *bytes = memory;

	return !size || (!bytes[0] && !memcmp(bytes, bytes + 1, size - 1));
}

#endif
