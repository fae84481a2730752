// SPDX-License-Identifier: GPL-2.0
/* Streaming: poll, the tail, holds and losses. */
#include "harness.h"
#include "lib/trace.h"

SESSION_FIXTURE(stream, NEEDS_STREAM)
SESSION_FIXTURE(stream_model, NEEDS_STREAM | NEEDS_MODEL)

#define SIZE	HYPERTRACE_PT_MIN_STREAM_SIZE
/* At over 6 bytes a step, more than 100 times the buffer. */
#define STEPS	280000

struct reader {
	int fd, cpu;
	const __u8 *buffer;
	const struct hypertrace_pt_status *status;
	struct bytes bytes;
};

static struct reader reader_of(int fd, int cpu)
{
	return (struct reader){ fd, cpu, pt_map(fd, cpu), pt_map_status(fd, cpu) };
}

static void drain(struct reader *reader)
{
	struct hypertrace_pt_status status = pt_read_status(reader->status);

	must_equal(reader->bytes.size, status.tail);
	bytes_append(&reader->bytes, reader->buffer, status.buffer_size, status.tail, status.head);
	must_equal(0, pt_advance(reader->fd, reader->cpu, status.head));
}

static int count_holds(int fd, int pid)
{
	struct hypertrace_event event = {};
	int holds = 0;

	while (!CALL(fd, NEXT_EVENT, &event)) {
		must_equal(HYPERTRACE_EVENT_HOLD, event.type);
		must_equal(pid, event.origin.pid);
		holds += event.duration > 0;
	}
	return holds;
}

static void long_work(void)
{
	work_a(STEPS / 2);
	pin(1);
	work_b(STEPS / 2);
}

static struct target stream_from(int fd, void (*body)(void), __u32 flags)
{
	struct target target = target_create(body);

	must_equal(0, set_cpus(fd, 3));
	must_equal(0, follow(fd, HYPERTRACE_SCOPE_PROCESS, target.pid, flags));
	pt_start(fd, user_filter(STREAM, SIZE));
	target_start(target);
	return target;
}

static void expect_no_loss(struct __test_metadata *_metadata, int fd)
{
	struct target target = stream_from(fd, long_work, HYPERTRACE_FOLLOW_HOLD);
	struct reader readers[] = { reader_of(fd, 0), reader_of(fd, 1) };
	int holds = 0;

	target_await_sleep(target);
	while (!target_has_ended(target)) {
		poll_for(fd, 100);
		sleep_ms(2);
		holds += count_holds(fd, target.pid);
		drain(&readers[0]);
		drain(&readers[1]);
	}
	EXPECT_EQ(0, target_wait(target));
	EXPECT_EQ(0, pt_pause(fd).conditions);
	EXPECT_GT(holds, 0);
	for (int cpu = 0; cpu < 2; cpu++) {
		struct trace trace;

		drain(&readers[cpu]);
		trace = trace_of(readers[cpu].bytes);
		EXPECT_EQ(0, readers[cpu].status->losses);
		EXPECT_EQ(STEPS / 2, trace.steps[cpu]);
		EXPECT_EQ(0, trace.skipped + trace.errors + trace.breaks + trace.cut);
	}
	EXPECT_GT(readers[0].bytes.size + readers[1].bytes.size, 100 * SIZE);
}

TEST_F(stream, a_slow_reader_loses_nothing)
{
	expect_no_loss(_metadata, self->fd);
}

TEST_F(stream_model, beside_the_nmi_watchdog)
{
	ASSERT_TRUE(write_file("/proc/sys/kernel/nmi_watchdog", "1"));
	expect_no_loss(_metadata, self->fd);
	ASSERT_TRUE(write_file("/proc/sys/kernel/nmi_watchdog", "0"));
}

TEST_F(stream, unread_bytes_are_never_overwritten)
{
	struct hypertrace_pt_status status;
	struct reader reader;
	struct trace trace;

	pt_start(self->fd, own_filter(STREAM, SIZE));
	reader = reader_of(self->fd, 0);
	work_a(SIZE);
	work_b(100);
	EXPECT_TRUE(poll_for(self->fd, PATIENCE_MS) & POLLIN);
	EXPECT_EQ(HYPERTRACE_PT_FULL, pt_size(self->fd).conditions);
	status = pt_read_status(reader.status);
	EXPECT_EQ(1, status.losses);
	EXPECT_GE(status.head, SIZE / 2);

	/* It goes on once it is read, with a PSB after the gap. */
	drain(&reader);
	work_c(100);
	EXPECT_EQ(0, pt_pause(self->fd).conditions);
	expect_steps(self->fd, 0, 0, 0, 100);
	EXPECT_EQ(1, reader.status->losses);
	trace = trace_of(reader.bytes);
	EXPECT_STREQ("a", trace.order);
	EXPECT_EQ(0, trace.skipped + trace.errors + trace.breaks);
}

/* The tail in the middle of a region, at many offsets. */
TEST_F(stream, output_stops_short_of_the_tail)
{
	for (__u64 tail = 1; tail < SIZE / 2; tail += 1171) {
		struct bytes before, after;

		pt_start(self->fd, own_filter(STREAM, SIZE));
		work_a(SIZE / 12);
		pt_pause(self->fd);
		ASSERT_OK(pt_advance(self->fd, 0, tail));
		before = pt_bytes(self->fd, 0);
		ASSERT_OK(DO(self->fd, PT_RESUME));
		work_b(SIZE);
		EXPECT_EQ(HYPERTRACE_PT_FULL, pt_pause(self->fd).conditions);
		after = pt_bytes(self->fd, 0);
		ASSERT_GT(after.size, before.size);
		EXPECT_EQ(0, memcmp(before.data, after.data, before.size));
		ASSERT_OK(DO(self->fd, PT_DISABLE));
	}
}

TEST_F(stream, poll_and_advance)
{
	__u64 head;

	EXPECT_REFUSED(EINVAL, BUFFER_SIZE, pt_filter(self->fd, own_filter(STREAM, SIZE / 2)));
	EXPECT_EQ(SIZE, refusal.detail);
	pt_start(self->fd, own_filter(STREAM, 256 * KiB));
	work_a(100);
	EXPECT_EQ(0, poll_for(self->fd, 0));
	while (pt_size(self->fd).bytes < 64 * KiB)
		work_a(1000);
	EXPECT_EQ(0, poll_for(self->fd, 0));
	work_a(12000);
	EXPECT_EQ(POLLIN, poll_for(self->fd, PATIENCE_MS));
	EXPECT_GE(pt_status(self->fd, 0).head, 128 * KiB);

	head = pt_pause(self->fd).bytes;
	EXPECT_REFUSED(EINVAL, FIELD, pt_advance(self->fd, 0, head + 1));
	EXPECT_REFUSED(ENXIO, CPU, pt_advance(self->fd, 1, 0));
	ASSERT_OK(pt_advance(self->fd, 0, head - 1));
	EXPECT_REFUSED(EINVAL, FIELD, pt_advance(self->fd, 0, head - 2));
	EXPECT_EQ(1, pt_size(self->fd).bytes);
	EXPECT_EQ(POLLIN, poll_for(self->fd, 0));
	ASSERT_OK(pt_advance(self->fd, 0, head));
	EXPECT_EQ(0, poll_for(self->fd, 0));
}

static struct target held_target(int fd)
{
	struct target target = stream_from(fd, long_work, HYPERTRACE_FOLLOW_HOLD);

	must(poll_for(fd, PATIENCE_MS) & POLLIN);
	target_await_sleep(target);
	return target;
}

TEST_F(stream, a_held_task_can_be_killed)
{
	struct target target = held_target(self->fd);

	kill(target.pid, SIGKILL);
	EXPECT_EQ(SIGKILL, target_wait(target));
}

TEST_F(stream, a_hold_ends_with_the_reader)
{
	struct target target = held_target(self->fd);

	close(self->fd);
	EXPECT_EQ(0, target_wait(target));
}

TEST_F(stream, a_hold_ends_with_the_trace)
{
	struct target target = held_target(self->fd);

	ASSERT_OK(DO(self->fd, PT_DISABLE));
	EXPECT_EQ(0, target_wait(target));
}

TEST_F(stream_model, a_held_task_pins_the_module)
{
	struct target target;

	persist(self->fd);
	target = held_target(self->fd);
	EXPECT_EQ(EWOULDBLOCK, module_unload("hypertrace_rs"));
	/* This releases the task, which must be out of the module's code before that goes. */
	hog_cpu();
	close(self->fd);
	while (module_unload("hypertrace_rs") == EWOULDBLOCK)
		sleep_ms(1);
	EXPECT_NE(0, access(DEVICE, F_OK));
	EXPECT_EQ(0, target_wait(target));
}

TEST_F(stream, without_holds_a_loss_is_counted)
{
	ASSERT_EQ(0, target_wait(stream_from(self->fd, long_work, 0)));
	EXPECT_EQ(HYPERTRACE_PT_FULL, pt_size(self->fd).conditions);
	EXPECT_EQ(1, pt_status(self->fd, 0).losses);
	EXPECT_EQ(1, pt_status(self->fd, 1).losses);
}

TEST_F(stream_model, an_interrupt_later_than_the_headroom)
{
	struct trace trace;

	model_set_pmi_lateness(4 * SIZE);
	held_target(self->fd);
	pt_size(self->fd);
	EXPECT_EQ(1, pt_status(self->fd, 0).losses);
	trace = pt_trace(self->fd, 0);
	EXPECT_EQ(0, trace.skipped + trace.errors + trace.breaks);
}

TEST_F(stream_model, a_hardware_overflow_stays_in_the_trace)
{
	struct trace trace;

	pt_start(self->fd, own_filter(STREAM, 256 * KiB));
	model_overflow(0, 3000, 100);
	work_a(2000);
	work_b(10);
	EXPECT_EQ(0, pt_pause(self->fd).conditions);
	trace = pt_trace(self->fd, 0);
	EXPECT_EQ(1, trace.packets[ppt_ovf]);
	EXPECT_LT(trace.steps[A], 2000);
	EXPECT_EQ(10, trace.steps[B]);
}

TEST_HARNESS_MAIN
