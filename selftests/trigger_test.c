// SPDX-License-Identifier: GPL-2.0
/* Triggers: each kind, each action, limits, holds and the event queue. */
#include "client/client.h"
#include "harness.h"
#include "lib/trace.h"
#include "triggers.h"

SESSION_FIXTURE(any, NEEDS_NOTHING)
CORE_FIXTURE(pt, NEEDS_PT)
CORE_FIXTURE(lbr, NEEDS_LBR)
SESSION_FIXTURE(kernel, NEEDS_PT | NEEDS_CLIENT)

#define SLOW_MS		120
#define THRESHOLD_NS	(100 * 1000000ull)

static void three_rounds(void)
{
	for (int i = 0; i < 3; i++) {
		work_a(10);
		work_b(20);
		work_c(30);
	}
}

static void rounds_in_a_thread(void)
{
	run_in_thread(three_rounds);
}

TEST_F(any, a_user_address)
{
	struct target target = followed(self->fd, rounds_in_a_thread, 0);
	__u32 id = trigger_add(self->fd, AT(work_b, NOTHING));
	__u32 limited = trigger_add(self->fd, AT(work_c, NOTHING, .limit = 2));
	const __u32 order[] = { id, limited, id, limited, id };
	__u64 time = now();

	EXPECT_EQ(0, poll_for(self->fd, 0));
	EXPECT_REFUSED(EBADFD, NOT_IDLE, set_two_cpus(self->fd, home, away));
	three_rounds();
	ASSERT_EQ(0, target_run(target));
	for (size_t i = 0; i < ARRAY_SIZE(order); i++) {
		struct hypertrace_event event = next_hit(self->fd);

		EXPECT_EQ(order[i], event.trigger);
		EXPECT_EQ(i % 2 ? ADDRESS(work_c) : ADDRESS(work_b), event.argument);
		EXPECT_EQ(target.pid, event.origin.pid);
		EXPECT_NE(target.pid, event.origin.tid);
		EXPECT_GT(event.origin.time, time);
		EXPECT_TRUE(is_zero(&event.lbr, sizeof(event.lbr)));
		time = event.origin.time;
	}
	EXPECT_REFUSED(EAGAIN, NO_EVENT, DO(self->fd, NEXT_EVENT));
	EXPECT_EQ(3, trigger_remove(self->fd, id).fired);
	EXPECT_EQ(2, trigger_remove(self->fd, limited).fired);
	EXPECT_OK(set_two_cpus(self->fd, home, away));
}

TEST_F(pt, start_and_pause)
{
	struct target target = followed(self->fd, three_rounds, 0);

	ASSERT_OK(pt_filter(self->fd, user_filter(STOP, 0)));
	ASSERT_OK(DO_WITH(self->fd, PT_ENABLE, PAUSED));
	trigger_add(self->fd, AT(work_b, START));
	trigger_add(self->fd, AT(work_c, PAUSE));
	ASSERT_EQ(0, target_run(target));
	EXPECT_TRUE(session_info(self->fd).state & HYPERTRACE_SESSION_PT_PAUSED);
	expect_steps(self->fd, home, 0, 60, 0);
}

#define HISTORY_STEPS	5000

static void long_history(void)
{
	work_a(HISTORY_STEPS);
	work_b(20);
	work_c(30);
	work_b(20);
}

TEST_F(pt, a_snapshot_ends_at_the_trigger)
{
	struct target target = followed(self->fd, long_history, 0);
	struct hypertrace_trigger_remove counts;
	struct trace trace;
	__u32 id, conditions;

	pt_start(self->fd, user_filter(RING, 16 * KiB));
	id = trigger_add(self->fd, AT(work_b, SNAPSHOT));
	trigger_add(self->fd, AT(work_c, START));
	ASSERT_EQ(0, target_run(target));
	conditions = pt_size(self->fd).conditions;
	trace = pt_trace(self->fd, home);
	/* Overflows may leave too little to wrap. */
	if (conditions || !trace.overflows)
		EXPECT_EQ(HYPERTRACE_PT_WRAPPED, conditions);
	EXPECT_ORDER(trace, "a");
	EXPECT_LAST_STEP(trace, A, HISTORY_STEPS);
	counts = trigger_remove(self->fd, id);
	EXPECT_EQ(1, counts.fired);
	EXPECT_EQ(1, counts.missed);
}

TEST_F(pt, held_snapshots_miss_nothing)
{
	struct target target = followed(self->fd, three_rounds, HYPERTRACE_FOLLOW_HOLD);

	pt_start(self->fd, user_filter(RING, 0));
	trigger_add(self->fd, AT(work_b, SNAPSHOT, .header.flags = HYPERTRACE_TRIGGER_HOLD));
	target_start(target);
	for (int round = 0; round < 3; round++) {
		next_hit(self->fd);
		ASSERT_TRUE(target_await_hold(target));
		expect_steps(self->fd, home, 10, round ? 20 : 0, round ? 30 : 0);
		ASSERT_OK(DO_WITH(self->fd, PT_RESUME, RESET));
		ASSERT_OK(DO(self->fd, RELEASE));
	}
	EXPECT_EQ(0, target_wait(target));
}

/* The debug exception switches LBR off, so later hits show that it is armed again. */
TEST_F(lbr, saved_at_each_hit)
{
	struct target target = followed(self->fd, three_rounds, 0);

	lbr_start(self->fd, HYPERTRACE_LBR_HIDE_KERNEL);
	trigger_add(self->fd, AT(work_a, SAVE_LBR));
	trigger_add(self->fd, AT(work_c, SAVE_LBR));
	ASSERT_EQ(0, target_run(target));
	for (int hit = 0; hit < 6; hit++) {
		struct hypertrace_lbr_snapshot snapshot = next_hit(self->fd).lbr;

		EXPECT_EQ(HYPERTRACE_LBR_CAUSE_TRIGGER, snapshot.cause);
		EXPECT_EQ(hit % 2 ? ADDRESS(work_c) : ADDRESS(work_a), snapshot.records[0].to);
		EXPECT_EQ(0, snapshot.conditions);
	}
}

static __attribute__((noipa)) void serve(int depth, unsigned int milliseconds)
{
	if (depth)
		serve(depth - 1, milliseconds);
	else if (milliseconds)
		sleep_ms(milliseconds);
	work_a(1);
}

/* A stalled machine may make any call slow, so the caller counts those that were. */
static unsigned int *slow_calls;

static void one_slow_call(void)
{
	for (int i = 0; i < 200; i++) {
		__u64 start = now();

		serve(2, i == 120 ? SLOW_MS : 0);
		*slow_calls += now() - start >= THRESHOLD_NS;
	}
}

static void expect_slow_call(struct __test_metadata *_metadata, int fd, __u32 id)
{
	struct hypertrace_event event = {};
	__u64 longest = 0;

	while (!CALL(fd, NEXT_EVENT, &event)) {
		EXPECT_GE(event.duration, THRESHOLD_NS);
		longest = event.duration > longest ? event.duration : longest;
	}
	EXPECT_GE(longest, SLOW_MS * 1000000ull);
	EXPECT_LE(trigger_remove(fd, id).fired, *slow_calls);
}

TEST_F(any, a_slow_call)
{
	struct target target;
	__u32 id;

	slow_calls = shared_memory(sizeof(*slow_calls));
	target = followed(self->fd, one_slow_call, 0);
	id = trigger_add(self->fd, AT(serve, NOTHING, .slower_than = THRESHOLD_NS));
	ASSERT_EQ(0, target_run(target));
	expect_slow_call(_metadata, self->fd, id);
}

TEST_F(kernel, a_slow_call)
{
	__u32 id = trigger_add(self->fd, TRIGGER(KERNEL_ADDRESS, NOTHING,
						 kernel_symbol("client_landmark"), THRESHOLD_NS));

	slow_calls = shared_memory(sizeof(*slow_calls));
	for (int i = 0; i < 50; i++) {
		__u64 start = now();

		client(CLIENT_LANDMARK, i == 30 ? SLOW_MS : 0);
		*slow_calls += now() - start >= THRESHOLD_NS;
	}
	expect_slow_call(_metadata, self->fd, id);
}

static void reach_the_landmark(void)
{
	client(CLIENT_LANDMARK, 0);
}

TEST_F(kernel, a_kernel_address)
{
	__u64 address = kernel_symbol("client_landmark");
	__u32 id;

	ASSERT_OK(follow(self->fd, HYPERTRACE_SCOPE_THREAD, gettid(), 0));
	pt_start(self->fd, user_filter(STOP, 0));
	id = trigger_add(self->fd, TRIGGER(KERNEL_ADDRESS, PAUSE, address));
	/* Neither a stranger nor another CPU counts. */
	ASSERT_EQ(0, run_in_child(reach_the_landmark));
	pin(away);
	reach_the_landmark();
	pin(home);
	work_a(10);
	reach_the_landmark();
	work_b(10);
	EXPECT_EQ(address, next_hit(self->fd).argument);
	expect_steps(self->fd, home, 10, 0, 0);

	/* The probed module may go first. */
	ASSERT_OK(module_unload("hypertrace_client"));
	EXPECT_EQ(1, trigger_remove(self->fd, id).fired);
}

static void on_signal(int signal)
{
}

static void signals_and_exit(void)
{
	signal(SIGUSR1, on_signal);
	signal(SIGUSR2, on_signal);
	raise(SIGUSR2);
	raise(SIGUSR1);
	must_equal(SIGSEGV, WTERMSIG(run_in_child(smash_stack)));
	_exit(7);
}

TEST_F(any, signals_and_exits)
{
	struct target target = followed(self->fd, signals_and_exit, HYPERTRACE_FOLLOW_CHILDREN);
	__u32 on_usr1 = trigger_add(self->fd, TRIGGER(SIGNAL, NOTHING, SIGUSR1));
	__u32 on_fatal = trigger_add(self->fd, TRIGGER(FATAL_SIGNAL, NOTHING));
	__u32 on_exit = trigger_add(self->fd, TRIGGER(EXIT, NOTHING));
	const __u32 expected[][2] = {
		{ on_usr1, SIGUSR1 }, { on_fatal, SIGSEGV },
		{ on_exit, SIGSEGV }, { on_exit, 7 << 8 },
	};

	ASSERT_EQ(7 << 8, target_run(target));
	for (size_t i = 0; i < ARRAY_SIZE(expected); i++) {
		struct hypertrace_event event = next_hit(self->fd);

		EXPECT_EQ(expected[i][0], event.trigger);
		EXPECT_EQ(expected[i][1], event.argument & ~0x80);
	}
	EXPECT_REFUSED(EAGAIN, NO_EVENT, DO(self->fd, NEXT_EVENT));
}

TEST_F(pt, held_at_exec)
{
	struct target target = followed(self->fd, exec_worker, HYPERTRACE_FOLLOW_HOLD);

	trigger_add(self->fd, TRIGGER(EXEC, NOTHING, .header.flags = HYPERTRACE_TRIGGER_HOLD));
	target_start(target);
	/* A release counts only once the event has been read. */
	ASSERT_EQ(POLLIN, poll_for(self->fd, PATIENCE_MS));
	ASSERT_OK(DO(self->fd, RELEASE));
	ASSERT_TRUE(target_await_hold(target));
	EXPECT_EQ(0, memcmp("worker", next_hit(self->fd).origin.comm, sizeof("worker")));
	pt_start(self->fd, user_filter(STOP, 0));
	ASSERT_OK(DO(self->fd, RELEASE));
	EXPECT_EQ(0, target_wait(target));
	expect_steps(self->fd, home, 0, 0, WORKER_STEPS);
}

#define MANY_HITS	(HYPERTRACE_MAX_EVENTS + 44)

static void many_hits(void)
{
	for (int i = 0; i < MANY_HITS; i++)
		work_a(1);
}

TEST_F(any, a_full_queue_counts_what_it_drops)
{
	struct target target = followed(self->fd, many_hits, 0);

	trigger_add(self->fd, AT(work_a, NOTHING));
	ASSERT_EQ(0, target_run(target));
	for (int i = 1; i < HYPERTRACE_MAX_EVENTS; i++)
		next_hit(self->fd);
	EXPECT_EQ(44, next_hit(self->fd).dropped);
	EXPECT_EQ(0, poll_for(self->fd, 0));
}

TEST_F(any, a_full_queue_holds_the_task)
{
	struct target target = followed(self->fd, many_hits, HYPERTRACE_FOLLOW_HOLD);

	trigger_add(self->fd, AT(work_a, NOTHING));
	target_start(target);
	ASSERT_TRUE(target_await_hold(target));
	for (int i = 0; i < MANY_HITS; i++)
		EXPECT_EQ(0, next_hit(self->fd).dropped);
	EXPECT_EQ(0, target_wait(target));
}

TEST_F(any, bad_triggers)
{
	struct hypertrace_trigger_remove unknown = { .id = 77 };
	int fd = self->fd;

	EXPECT_REFUSED(EBADFD, NO_TARGET, try_trigger(fd, AT(work_a, NOTHING)));
	EXPECT_REFUSED(EBADFD, NO_TARGET, try_trigger(fd, TRIGGER(EXIT, NOTHING)));
	followed(fd, three_rounds, 0);
	EXPECT_REFUSED(EBADFD, NO_TARGET, try_trigger(fd, AT(work_a, NOTHING, .header.flags = 1)));
	EXPECT_REFUSED(EINVAL, FIELD,
		       try_trigger(fd, (struct hypertrace_trigger_add){ .kind = 6 }));
	EXPECT_REFUSED(EINVAL, FIELD, try_trigger(fd, TRIGGER(EXIT, SAVE_LBR + 1)));
	EXPECT_REFUSED(EINVAL, FIELD, try_trigger(fd, TRIGGER(EXIT, NOTHING, 1)));
	EXPECT_REFUSED(EINVAL, FIELD, try_trigger(fd, TRIGGER(EXIT, NOTHING, .slower_than = 1)));
	EXPECT_REFUSED(EINVAL, FIELD, try_trigger(fd, TRIGGER(SIGNAL, NOTHING, 0)));
	EXPECT_REFUSED(EINVAL, FIELD, try_trigger(fd, TRIGGER(SIGNAL, NOTHING, 65)));
	EXPECT_REFUSED(EINVAL, ADDRESS, try_trigger(fd, TRIGGER(USER_ADDRESS, NOTHING, -4096ull)));
	EXPECT_REFUSED(EINVAL, ADDRESS, try_trigger(fd, TRIGGER(KERNEL_ADDRESS, NOTHING, 4096)));
	EXPECT_REFUSED(EINVAL, ADDRESS, try_trigger(fd, TRIGGER(KERNEL_ADDRESS, NOTHING,
								kernel_symbol("asm_exc_nmi"))));
	EXPECT_REFUSED(ENOENT, NOT_FOUND, CALL(fd, TRIGGER_REMOVE, &unknown));

	for (int i = 0; i < 3; i++)
		trigger_add(fd, AT(work_a + i, NOTHING));
	EXPECT_REFUSED(ENOSPC, DEBUG_REGISTERS,
		       try_trigger(fd, AT(serve, NOTHING, .slower_than = 1)));
	trigger_add(fd, AT(work_b, NOTHING));
	EXPECT_REFUSED(ENOSPC, DEBUG_REGISTERS, try_trigger(fd, AT(work_c, NOTHING)));
	for (int i = 4; i < HYPERTRACE_MAX_TRIGGERS; i++)
		trigger_add(fd, TRIGGER(EXIT, NOTHING));
	EXPECT_REFUSED(ENOSPC, TRIGGER_COUNT, try_trigger(fd, TRIGGER(EXIT, NOTHING)));
}

TEST_HARNESS_MAIN
