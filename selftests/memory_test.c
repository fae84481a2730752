// SPDX-License-Identifier: GPL-2.0
/* Memory that PT can reach, and how much of it a caller can have. */
#include <sys/stat.h>

#include "client/client.h"
#include "harness.h"
#include "lib/trace.h"

SESSION_FIXTURE(reach, NEEDS_PT | NEEDS_MODEL | NEEDS_CLIENT)
SESSION_FIXTURE(limit, NEEDS_PT | NEEDS_SPARE_MACHINE)

static struct pt_registers idle[2];

static void begin_watch(void)
{
	idle[0] = pt_registers(0);
	idle[1] = pt_registers(1);
	must_equal(0, client(CLIENT_WATCH, 0));
}

/* Traces everything on both CPUs, with every register in use that can be. */
static int busy_session(void)
{
	struct hypertrace_pt_filter filter = { .buffer_size = 64 * KiB, .mode = RING };
	int fd = session_open();

	must_equal(0, set_cpus(fd, 3));
	if (cpu_info(fd, 0).pt_ranges) {
		filter.range_count = 1;
		filter.ranges[0] = (struct hypertrace_pt_range){ .first = 4096, .last = -4096ull };
	}
	pt_start(fd, filter);
	must(is_tracing(0) && is_tracing(1));
	return fd;
}

static void expect_pt_left_alone(struct __test_metadata *_metadata)
{
	for (int cpu = 0; cpu < 2; cpu++) {
		__u64 bytes = model_count(cpu, MODEL_TRACE_BYTES);

		for (size_t i = 0; i < ARRAY_SIZE(idle->value); i++) {
			EXPECT_EQ(idle[cpu].value[i], pt_registers(cpu).value[i])
				TH_LOG("CPU %d, register %zu", cpu, i);
		}
		pin(cpu);
		work_a(5000);
		EXPECT_EQ(bytes, model_count(cpu, MODEL_TRACE_BYTES));
	}
	pin(0);
}

static void end_watch(struct __test_metadata *_metadata)
{
	EXPECT_EQ(0, client(CLIENT_END_WATCH, 0));
	expect_pt_left_alone(_metadata);
	EXPECT_EQ(0, device_info(session_open()).memory_used);
}

TEST_F(reach, close_disable_and_destroy)
{
	begin_watch();
	close(busy_session());
	ASSERT_OK(DO(busy_session(), PT_DISABLE));
	ASSERT_OK(DO(busy_session(), DESTROY));
	end_watch(_metadata);
}

static void trace_until_killed(void)
{
	pt_map(busy_session(), 0);
	kill(getpid(), SIGKILL);
}

TEST_F(reach, kill_9)
{
	begin_watch();
	EXPECT_EQ(SIGKILL, run_in_child(trace_until_killed));
	end_watch(_metadata);
}

TEST_F(reach, resize_and_change_of_mode)
{
	int fd;

	begin_watch();
	fd = busy_session();
	for (int paused = 0; paused < 2; paused++) {
		ASSERT_OK(pt_filter(fd, own_filter(STOP, 8 * MiB)));
		ASSERT_OK(pt_filter(fd, user_filter(RING, 4 * KiB)));
		ASSERT_OK(pt_filter(fd, user_filter(STOP, 4 * KiB)));
		pt_pause(fd);
	}
	close(fd);
	end_watch(_metadata);
}

TEST_F(reach, closed_while_a_cpu_is_offline)
{
	int fd;

	begin_watch();
	fd = busy_session();
	set_online(1, false);
	EXPECT_FALSE(is_tracing(1));
	ASSERT_OK(pt_filter(fd, user_filter(RING, 128 * KiB)));
	close(fd);
	set_online(1, true);
	end_watch(_metadata);
}

/* The client uses the driver and so must go first: this has only the registers as witness. */
TEST_F(reach, rmmod)
{
	int fd;

	begin_watch();
	fd = busy_session();
	persist(fd);
	ASSERT_OK(module_unload("hypertrace_client"));
	EXPECT_EQ(EWOULDBLOCK, module_unload("hypertrace_rs"));
	close(fd);
	close(self->fd);
	ASSERT_OK(module_unload("hypertrace_rs"));
	EXPECT_NE(0, access(DEVICE, F_OK));
	expect_pt_left_alone(_metadata);
	EXPECT_GE(perf_open_pt(0, -1), 0);
}

TEST_F(reach, a_stale_mapping_pins_the_module)
{
	const __u8 *buffer;

	ASSERT_OK(module_unload("hypertrace_client"));
	pt_start(self->fd, own_filter(STOP, 64 * KiB));
	buffer = pt_map(self->fd, 0);
	ASSERT_OK(DO(self->fd, DESTROY));
	close(self->fd);
	EXPECT_EQ(EWOULDBLOCK, module_unload("hypertrace_rs"));
	munmap((void *)buffer, 64 * KiB);
	EXPECT_OK(module_unload("hypertrace_rs"));
}

TEST_F(limit, mappings_count_until_they_go)
{
	const __u8 *stale[2];
	int fd;

	close(self->fd);
	ASSERT_OK(module_unload("hypertrace_rs"));
	ASSERT_OK(driver_load("memory_limit_mib=8"));
	fd = session_open_on(0);
	EXPECT_EQ(8 * MiB, device_info(fd).memory_limit);

	pt_start(fd, own_filter(STOP, 4 * MiB));
	stale[0] = pt_map(fd, 0);
	ASSERT_OK(pt_filter(fd, own_filter(STOP, 2 * MiB)));
	stale[1] = pt_map(fd, 0);
	/* A piece of a mapping counts for the whole. */
	munmap((void *)stale[0] + 4096, 4 * MiB - 4096);
	work_a(10);
	EXPECT_EQ(6 * MiB, device_info(fd).memory_used);
	EXPECT_REFUSED(EDQUOT, MEMORY_LIMIT, pt_filter(fd, own_filter(STOP, 4 * MiB)));
	EXPECT_EQ(2 * MiB, refusal.detail);
	expect_steps(fd, 0, 10, 0, 0);

	munmap((void *)stale[0], 4096);
	EXPECT_OK(pt_filter(fd, own_filter(STOP, 4 * MiB)));
	munmap((void *)stale[1], 2 * MiB);
	ASSERT_OK(DO(fd, PT_DISABLE));
	EXPECT_EQ(0, device_info(fd).memory_used);
	close(fd);
	ASSERT_OK(module_unload("hypertrace_rs"));
}

static long long oom_kills(void)
{
	return read_number("/proc/vmstat", "oom_kill");
}

TEST_F(limit, a_huge_request)
{
	long long kills = oom_kills();

	if (sysconf(_SC_PHYS_PAGES) * getpagesize() > 2ll * HYPERTRACE_PT_MAX_SIZE)
		SKIP(return, "the largest buffers fit this machine");
	ASSERT_OK(set_cpus(self->fd, 3));
	EXPECT_REFUSED(EDQUOT, MEMORY_LIMIT,
		       pt_filter(self->fd, own_filter(STOP, HYPERTRACE_PT_MAX_SIZE)) ?:
		       DO(self->fd, PT_ENABLE));

	/* Within the limit, but beyond the machine. */
	close(self->fd);
	ASSERT_OK(module_unload("hypertrace_rs"));
	ASSERT_OK(driver_load("memory_limit_mib=1000000"));
	self->fd = session_open();
	EXPECT_REFUSED(ENOMEM, MEMORY,
		       pt_filter(self->fd, own_filter(STOP, HYPERTRACE_PT_MAX_SIZE)) ?:
		       DO(self->fd, PT_ENABLE));
	EXPECT_EQ(0, device_info(self->fd).memory_used);
	EXPECT_EQ(kills, oom_kills());
	close(self->fd);
	ASSERT_OK(module_unload("hypertrace_rs"));
}

#define GROUP	"/sys/fs/cgroup/hypertrace_test"

TEST_F(limit, buffers_are_charged_to_the_caller)
{
	long long kills = oom_kills();
	const __u8 *buffer;

	if (unmet_need(NEEDS_STREAM))
		SKIP(return, "a single output region of this size cannot be charged");
	ASSERT_TRUE(write_file("/sys/fs/cgroup/cgroup.subtree_control", "+memory"));
	mkdir(GROUP, 0755);
	ASSERT_TRUE(write_file(GROUP "/memory.max", "24M"));
	ASSERT_TRUE(write_file(GROUP "/cgroup.procs", "0"));

	pt_start(self->fd, own_filter(STOP, 16 * MiB));
	buffer = pt_map(self->fd, 0);
	ASSERT_OK(DO(self->fd, PT_DISABLE));
	EXPECT_GE(read_number(GROUP "/memory.current", ""), 16 * MiB);
	EXPECT_REFUSED(ENOMEM, MEMORY, DO(self->fd, PT_ENABLE));
	munmap((void *)buffer, 16 * MiB);
	EXPECT_LT(read_number(GROUP "/memory.current", ""), 8 * MiB);
	EXPECT_OK(DO(self->fd, PT_ENABLE));
	EXPECT_EQ(kills, oom_kills());

	ASSERT_TRUE(write_file("/sys/fs/cgroup/cgroup.procs", "0"));
	rmdir(GROUP);
}

TEST_HARNESS_MAIN
