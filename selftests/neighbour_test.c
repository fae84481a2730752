// SPDX-License-Identifier: GPL-2.0
/* Living beside perf, debuggers and CPU hotplug. */
#include <linux/perf_event.h>

#include "harness.h"
#include "lib/trace.h"

SESSION_FIXTURE(pt, NEEDS_PT)
SESSION_FIXTURE(lbr, NEEDS_LBR)
SESSION_FIXTURE(both, NEEDS_PT | NEEDS_LBR)

#define AUX_SIZE	(64 * KiB)

struct perf_trace {
	int fd;
	struct perf_event_mmap_page *page;
	__u8 *aux;
};

static struct perf_trace perf_create(void)
{
	struct perf_trace perf = { .fd = perf_open_pt(0, -1) };

	must(perf.fd >= 0);
	perf.page = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, perf.fd, 0);
	must(perf.page != MAP_FAILED);
	perf.page->aux_offset = 8192;
	perf.page->aux_size = AUX_SIZE;
	perf.aux = mmap(NULL, AUX_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, perf.fd, 8192);
	must(perf.aux != MAP_FAILED);
	return perf;
}

/* Has perf trace 500 steps, and returns how many its trace holds or overflows have taken. */
static long steps_through_perf(void)
{
	struct perf_trace perf = perf_create();
	struct trace trace;

	must(!ioctl(perf.fd, PERF_EVENT_IOC_ENABLE, 0));
	work_b(500);
	must(!ioctl(perf.fd, PERF_EVENT_IOC_DISABLE, 0));
	trace = trace_of((struct bytes){ perf.aux, perf.page->aux_head });
	munmap(perf.aux, AUX_SIZE);
	munmap(perf.page, 8192);
	close(perf.fd);
	return allow_for(trace.overflows, 500, trace.steps[B]);
}

static bool perf_is_busy(int pid, int cpu)
{
	int fd = perf_open_pt(pid, cpu);

	must(fd >= 0 || errno == EBUSY);
	close(fd);
	return fd < 0;
}

TEST_F(pt, taking_turns_with_perf)
{
	for (int turn = 0; turn < 3; turn++) {
		EXPECT_EQ(500, steps_through_perf());
		pt_start(self->fd, own_filter(STOP, 64 * KiB));
		work_a(100);
		EXPECT_TRUE(perf_is_busy(0, -1));
		EXPECT_TRUE(perf_is_busy(-1, 0));
		EXPECT_FALSE(perf_is_busy(-1, 1));
		expect_steps(self->fd, 0, 100, 0, 0);
		EXPECT_TRUE(perf_is_busy(-1, 0));
		ASSERT_OK(DO(self->fd, PT_DISABLE));
	}
	EXPECT_EQ(500, steps_through_perf());
}

TEST_F(pt, perf_came_first)
{
	int perf = perf_open_pt(0, -1);

	ASSERT_OK(set_cpus(self->fd, 3));
	EXPECT_REFUSED(EBUSY, FOREIGN, DO(self->fd, PT_ENABLE));
	close(perf);
	perf = perf_open_pt(-1, 1);
	EXPECT_REFUSED(EBUSY, FOREIGN, DO(self->fd, PT_ENABLE));
	EXPECT_EQ(1, refusal.cpu);
	EXPECT_FALSE(perf_is_busy(-1, 0));
	close(perf);
	EXPECT_OK(DO(self->fd, PT_ENABLE));
}

TEST_F(lbr, perf_came_first)
{
	int perf = perf_open_lbr(-1, 0);

	ASSERT_GE(perf, 0);
	EXPECT_REFUSED(EBUSY, FOREIGN, DO(self->fd, LBR_ENABLE));
	close(perf);
	lbr_start(self->fd, 0);
	EXPECT_EQ(0, lbr_save(self->fd, 0).conditions);
}

/* The kernel has no lock for LBR, so all that the driver can do is to say so. */
TEST_F(lbr, perf_comes_later)
{
	int perf;

	lbr_start(self->fd, 0);
	perf = perf_open_lbr(-1, 0);
	ASSERT_GE(perf, 0);
	work_a(100);
	EXPECT_TRUE(lbr_save(self->fd, 0).conditions & HYPERTRACE_LBR_DISTURBED);
	close(perf);
	EXPECT_FALSE(lbr_check(self->fd, 0));
	EXPECT_TRUE(lbr_save(self->fd, 0).conditions & HYPERTRACE_LBR_STOPPED);

	ASSERT_OK(DO(self->fd, LBR_ENABLE));
	work_a(100);
	EXPECT_EQ(0, lbr_save(self->fd, 0).conditions);
}

TEST_F(both, lbr_beside_perfs_pt)
{
	bool together = cpu_info(self->fd, 0).pt_capabilities & HYPERTRACE_PT_CAP_WITH_LBR;
	struct perf_trace perf = perf_create();

	must(!ioctl(perf.fd, PERF_EVENT_IOC_ENABLE, 0));
	EXPECT_OK(DO(self->fd, LBR_IS_SUPPORTED));
	EXPECT_EQ(together ? 0 : REFUSED(EBUSY, EXCLUSIVE), DO(self->fd, LBR_ENABLE));
}

TEST_F(both, pt_beside_perfs_lbr)
{
	bool together = cpu_info(self->fd, 0).pt_capabilities & HYPERTRACE_PT_CAP_WITH_LBR;

	ASSERT_GE(perf_open_lbr(-1, 0), 0);
	EXPECT_EQ(together ? 0 : EBUSY, DO(self->fd, PT_ENABLE) / 1000);
}

static void on_trap(int signal)
{
}

TEST_F(lbr, a_debug_exception_is_noticed)
{
	signal(SIGTRAP, on_trap);
	lbr_start(self->fd, HYPERTRACE_LBR_HIDE_KERNEL);
	/* One single step. */
	asm volatile("lea -128(%rsp), %rsp; pushf; pushf; orl $0x100, (%rsp)\n"
		     "popf; popf; lea 128(%rsp), %rsp");
	/* AMD's LBR goes on. Whichever happens, the check and the snapshot must agree. */
	if (lbr_check(self->fd, 0)) {
		work_a(100);
		EXPECT_EQ(HYPERTRACE_LBR_AMD_V2, lbr_support(self->fd, 0).kind);
		EXPECT_EQ(0, lbr_save(self->fd, 0).conditions);
	} else {
		EXPECT_EQ(HYPERTRACE_LBR_STOPPED, lbr_save(self->fd, 0).conditions);
	}
	ASSERT_OK(lbr_request(self->fd, HYPERTRACE_LBR_RESTORE, 0, 0));
	EXPECT_TRUE(lbr_check(self->fd, 0));
}

static void work_on_cpu_1(void (*work)(unsigned long))
{
	pin(1);
	work(100);
	pin(0);
}

TEST_F(pt, hotplug)
{
	struct hypertrace_cpu_info offline = { .cpu = 1 };
	struct trace trace;

	ASSERT_OK(set_cpus(self->fd, 3));
	pt_start(self->fd, own_filter(STOP, 0));
	work_on_cpu_1(work_a);
	set_online(1, false);
	EXPECT_EQ(HYPERTRACE_PT_STATE_OFFLINE, pt_status(self->fd, 1).state);
	trace = pt_trace(self->fd, 1);
	EXPECT_COUNT(trace, 100, trace.steps[A]);
	EXPECT_REFUSED(ENXIO, CPU, CALL(self->fd, CPU_INFO, &offline));
	EXPECT_REFUSED(ENXIO, CPU, set_cpus(session_open(), 2));
	pt_pause(self->fd);
	ASSERT_OK(DO(self->fd, PT_RESUME));

	set_online(1, true);
	EXPECT_EQ(HYPERTRACE_PT_STATE_TRACING, pt_status(self->fd, 1).state);
	EXPECT_TRUE(perf_is_busy(-1, 1));
	work_on_cpu_1(work_b);
	expect_steps(self->fd, 1, 100, 100, 0);

	/* A pause and a reset also reach a CPU that is away. */
	ASSERT_OK(DO(self->fd, PT_RESUME));
	set_online(1, false);
	ASSERT_OK(DO_WITH(self->fd, PT_RESUME, RESET));
	pt_pause(self->fd);
	set_online(1, true);
	work_on_cpu_1(work_c);
	expect_steps(self->fd, 1, 0, 0, 0);
	ASSERT_OK(DO(self->fd, PT_DISABLE));
	pin(1);
	EXPECT_EQ(500, steps_through_perf());
}

TEST_F(pt, enabling_with_a_cpu_offline)
{
	ASSERT_OK(set_cpus(self->fd, 3));
	set_online(1, false);
	pt_start(self->fd, own_filter(STOP, 0));
	EXPECT_EQ(HYPERTRACE_PT_STATE_OFFLINE, pt_status(self->fd, 1).state);
	set_online(1, true);
	work_on_cpu_1(work_a);
	expect_steps(self->fd, 1, 100, 0, 0);
	EXPECT_TRUE(perf_is_busy(-1, 1));
}

TEST_F(pt, choosing_a_cpu_that_is_offline)
{
	__u8 both = 3;
	struct hypertrace_set_cpus set = { .cpus = (size_t)&both, .cpus_size = 1 };

	set_online(1, false);
	EXPECT_REFUSED(ENXIO, CPU, CALL(self->fd, SET_CPUS, &set));
	set.header.flags = HYPERTRACE_SET_CPUS_OFFLINE;
	EXPECT_OK(CALL(self->fd, SET_CPUS, &set));
	pt_start(self->fd, own_filter(STOP, 0));
	set_online(1, true);
	work_on_cpu_1(work_a);
	expect_steps(self->fd, 1, 100, 0, 0);
}

TEST_F(lbr, hotplug)
{
	ASSERT_OK(set_cpus(self->fd, 3));
	lbr_start(self->fd, HYPERTRACE_LBR_HIDE_KERNEL);
	set_online(1, false);
	EXPECT_REFUSED(ENXIO, CPU, lbr_request(self->fd, HYPERTRACE_LBR_SAVE, 1, 0));
	EXPECT_OK(lbr_request(self->fd, HYPERTRACE_LBR_SAVE, ALL_CPUS, 0));
	ASSERT_OK(lbr_filter(self->fd, HYPERTRACE_LBR_HIDE_KERNEL | HYPERTRACE_LBR_HIDE_FAR));
	set_online(1, true);
	EXPECT_TRUE(lbr_check(self->fd, 1));
	work_on_cpu_1(work_a);
	EXPECT_GT(lbr_save(self->fd, 1).count, 0);
	EXPECT_EQ(session_info(self->fd).lbr_filter, lbr_dump(self->fd, 1, 0).filter);
}

TEST_HARNESS_MAIN
