// SPDX-License-Identifier: GPL-2.0
/* Who may do what. */
#include <linux/capability.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#include "harness.h"
#include "lib/trace.h"

SESSION_FIXTURE(any, NEEDS_NOTHING)
SESSION_FIXTURE(pt, NEEDS_PT)

#define PERFMON		(1ull << CAP_PERFMON)
#define SYS_ADMIN	(1ull << CAP_SYS_ADMIN)
#define SCRATCH		"/dev/shm"

/* Gives this test a scratch folder of its own, and a device node that anyone may open. */
static void open_up(void)
{
	struct stat node;

	must(!stat(DEVICE, &node));
	must(!unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	must(!mount("tmpfs", SCRATCH, "tmpfs", 0, NULL));
	must(!mknod(SCRATCH "/node", S_IFCHR, node.st_rdev) && !chmod(SCRATCH "/node", 0666));
	must(!mount(SCRATCH "/node", DEVICE, NULL, MS_BIND, NULL));
}

static int open_error(void)
{
	return open(DEVICE, O_RDWR) < 0 ? errno : 0;
}

static void drop_everything(void)
{
	become(NOBODY, 0);
	_exit(open_error());
}

static void drop_but_stay_root(void)
{
	become(0, 0);
	_exit(open_error());
}

static void enter_a_user_namespace(void)
{
	must(!unshare(CLONE_NEWUSER));
	_exit(open_error());
}

static void keep_sys_admin(void)
{
	become(NOBODY, SYS_ADMIN);
	_exit(open_error());
}

TEST_F(any, opening_takes_a_capability)
{
	open_up();
	EXPECT_EQ(EPERM << 8, run_in_child(drop_everything));
	EXPECT_EQ(EPERM << 8, run_in_child(drop_but_stay_root));
	EXPECT_EQ(EPERM << 8, run_in_child(enter_a_user_namespace));
	EXPECT_EQ(0, run_in_child(keep_sys_admin));
}

static void work_in_b(void)
{
	work_b(20);
}

static void trace_with_perfmon_alone(void)
{
	struct target roots = target_create(work_in_b);
	int fd;

	become(NOBODY, PERFMON);
	fd = session_open_on(0);
	must_equal(NOBODY, session_info(fd).uid);
	must_equal(REFUSED(EPERM, MAY_NOT_SIGNAL),
		   follow(fd, HYPERTRACE_SCOPE_PROCESS, roots.pid, HYPERTRACE_FOLLOW_HOLD));
	must_equal(0, follow(fd, HYPERTRACE_SCOPE_PROCESS, target_create(work_in_b).pid,
			     HYPERTRACE_FOLLOW_HOLD));
	must_equal(0, follow(fd, HYPERTRACE_SCOPE_PROCESS, roots.pid, 0));
	pt_start(fd, (struct hypertrace_pt_filter){ .buffer_size = 8 * MiB });
	must_equal(0, target_run(roots));
	must(expect_steps(fd, 0, 0, 20, 0).kernel_targets);
}

TEST_F(pt, perfmon_alone)
{
	open_up();
	EXPECT_EQ(0, run_in_child(trace_with_perfmon_alone));
}

static __u32 their_id;
static int attaching_uid;
static __u64 attaching_capabilities;

static void try_attaching(void)
{
	become(attaching_uid, attaching_capabilities);
	_exit(attach(session_open(), their_id) % 1000);
}

static int reason_for(int uid, __u64 capabilities)
{
	attaching_uid = uid;
	attaching_capabilities = capabilities;
	return WEXITSTATUS(run_in_child(try_attaching));
}

TEST_F(any, another_users_session)
{
	open_up();
	their_id = persist(self->fd);
	EXPECT_EQ(HYPERTRACE_REASON_NOT_OWNER, reason_for(NOBODY, PERFMON));
	EXPECT_EQ(0, reason_for(0, PERFMON));
	EXPECT_EQ(0, reason_for(NOBODY, SYS_ADMIN));
}

TEST_F(pt, offsets_lead_only_to_ones_own_buffers)
{
	int other = session_open_on(1);
	struct hypertrace_pt_mmap theirs;
	const struct hypertrace_pt_status *status;

	pt_start(other, own_filter(STOP, 0));
	theirs = pt_layout(other, 1);
	pt_start(self->fd, own_filter(STOP, 0));
	EXPECT_EQ(MAP_FAILED,
		  mmap(NULL, 4096, PROT_READ, MAP_SHARED, self->fd, theirs.buffer_offset));
	status = pt_map_status(self->fd, 0);
	EXPECT_TRUE(is_zero(&status[1], sizeof(*status)));
}

static void exec_the_copy(void)
{
	become(NOBODY, 0);
	work_a(10);
	must(!execl(SCRATCH "/worker", "worker", NULL));
}

/* Runs a copy of the worker as nobody, and returns whether it became root. */
static bool run_copy(int fd, mode_t mode)
{
	int from = open(beside_us("worker"), O_RDONLY), to = creat(SCRATCH "/worker", 0700);
	struct target target;

	must(sendfile(to, from, NULL, 1 << 30) > 0 && !fchmod(to, mode) && !close(to));
	target = target_create(exec_the_copy);
	must_equal(0, follow(fd, HYPERTRACE_SCOPE_PROCESS, target.pid, HYPERTRACE_FOLLOW_CHILDREN));
	pt_start(fd, user_filter(STOP, 0));
	return !target_run(target);
}

TEST_F(pt, following_ends_at_a_setuid_exec)
{
	open_up();
	ASSERT_FALSE(run_copy(self->fd, 0755));
	expect_steps(self->fd, 0, 10, 0, WORKER_STEPS);
	EXPECT_REFUSED(EAGAIN, NO_EVENT, DO(self->fd, NEXT_EVENT));
	ASSERT_OK(DO(self->fd, PT_DISABLE));

	ASSERT_TRUE(run_copy(self->fd, 04755));
	expect_steps(self->fd, 0, 10, 0, 0);
	EXPECT_EQ(session_info(self->fd).follow_pid,
		  await_event(self->fd, HYPERTRACE_EVENT_UNFOLLOWED).origin.pid);
}

static void trace_as_pid_1(void)
{
	int fd = session_open_on(0);

	must_equal(1, session_info(fd).pid);
	must_equal(REFUSED(ESRCH, TASK), follow(fd, HYPERTRACE_SCOPE_PROCESS, 2, 0));
	must_equal(0, follow(fd, HYPERTRACE_SCOPE_PROCESS, 1, 0));
	pt_start(fd, user_filter(STOP, 0));
	work_a(10);
	expect_steps(fd, 0, 10, 0, 0);
}

static void enter_a_pid_namespace(void)
{
	must(!unshare(CLONE_NEWPID));
	must_equal(0, run_in_child(trace_as_pid_1));
}

TEST_F(pt, ids_are_the_callers)
{
	EXPECT_EQ(0, run_in_child(enter_a_pid_namespace));
}

TEST_HARNESS_MAIN
