/* SPDX-License-Identifier: GPL-2.0 */
/* What the tests of triggers share. */
#ifndef HYPERTRACE_SELFTESTS_TRIGGERS_H
#define HYPERTRACE_SELFTESTS_TRIGGERS_H

#include "harness.h"

#define TRIGGER(when, what, ...) ((struct hypertrace_trigger_add){ \
	.kind = HYPERTRACE_ON_##when, .action = HYPERTRACE_DO_##what, __VA_ARGS__ })
#define AT(function, what, ...)	TRIGGER(USER_ADDRESS, what, ADDRESS(function), __VA_ARGS__)

static inline int try_trigger(int fd, struct hypertrace_trigger_add trigger)
{
	return CALL(fd, TRIGGER_ADD, &trigger);
}

static inline struct target followed(int fd, void (*body)(void), __u32 flags)
{
	struct target target = target_create(body);

	must_equal(0, follow(fd, HYPERTRACE_SCOPE_PROCESS, target.pid, flags));
	return target;
}

static inline struct hypertrace_event next_hit(int fd)
{
	return await_event(fd, HYPERTRACE_EVENT_TRIGGER);
}

#endif
