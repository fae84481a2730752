// SPDX-License-Identifier: GPL-2.0
/* Triggers that look at values: mappings, results, registers and faults. */
#include <limits.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include "lib/trace.h"
#include "triggers.h"

SESSION_FIXTURE(any, NEEDS_NOTHING)
SESSION_FIXTURE(pt, NEEDS_PT)

#define RESULTS(first, last) \
	.header.flags = HYPERTRACE_TRIGGER_RESULT, .first_result = first, .last_result = last

#define REGISTER_RDI	(HYPERTRACE_REGISTER_RAX + 7)
#define REGISTER_R14	(HYPERTRACE_REGISTER_R15 - 1)
#define REPEATS		20

static int file;

static void map_file(int protection)
{
	if (!file)
		file = memfd_create("code", 0);
	munmap(mmap(NULL, 4096, protection, MAP_PRIVATE, file, 0), 4096);
}

static void map_file_repeatedly(void)
{
	for (int i = 0; i < REPEATS; i++)
		map_file(PROT_READ | PROT_EXEC);
}

static void map_many_things(void)
{
	void *memory = mmap(NULL, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	map_file(PROT_READ);
	must_equal(1, write(file, "x", 1));
	/* Each of these fires once. */
	map_file_repeatedly();
	map_file(PROT_READ | PROT_WRITE | PROT_EXEC);
	mprotect(memory, 4096, PROT_EXEC);
	mprotect(memory, 4096, PROT_WRITE | PROT_EXEC);
	/* So does the file, once it has changed. */
	must_equal(1, write(file, "x", 1));
	map_file_repeatedly();
}

TEST_F(any, new_code)
{
	struct target target;
	__u32 id;

	target = followed(self->fd, map_many_things, 0);
	EXPECT_REFUSED(EINVAL, FIELD, try_trigger(self->fd, TRIGGER(CODE, PAUSE)));
	id = trigger_add(self->fd, TRIGGER(CODE, NOTHING));
	map_many_things();
	ASSERT_EQ(0, target_run(target));
	EXPECT_EQ(target.pid, next_hit(self->fd).origin.pid);
	EXPECT_EQ(5, trigger_remove(self->fd, id).fired);
}

TEST_F(pt, new_code_holds_once_and_is_always_stamped)
{
	struct target target;

	target = followed(self->fd, map_file_repeatedly, HYPERTRACE_FOLLOW_HOLD);
	trigger_add(self->fd, TRIGGER(CODE, NOTHING, .header.flags = HYPERTRACE_TRIGGER_HOLD));
	pt_start(self->fd, user_filter(STOP, 0));
	target_start(target);
	ASSERT_TRUE(target_await_hold(target));
	next_hit(self->fd);
	ASSERT_OK(DO(self->fd, RELEASE));
	EXPECT_EQ(0, target_wait(target));
	pt_pause(self->fd);
	EXPECT_GE(pt_trace(self->fd, home).packets[ppt_psb], 2 * REPEATS);
}

static __attribute__((noipa)) long echo(long value)
{
	return value;
}

static void echo_results(void)
{
	const long results[] = { 0, -4096, -4095, 5, -1, 0xffffffea, 0x1ffffffea };

	for (size_t i = 0; i < ARRAY_SIZE(results); i++)
		echo(results[i]);
}

TEST_F(any, results_and_registers_in_user_code)
{
	struct target target = followed(self->fd, echo_results, 0);
	__u32 errors = trigger_add(self->fd, AT(echo, NOTHING, RESULTS(-4095, -1)));

	trigger_add(self->fd, AT(echo, NOTHING, .reg = REGISTER_RDI, .limit = 2));
	ASSERT_EQ(0, target_run(target));
	EXPECT_EQ(0, next_hit(self->fd).value);
	EXPECT_EQ(-4096, next_hit(self->fd).value);
	EXPECT_EQ(-4095, next_hit(self->fd).value);
	EXPECT_EQ(-1, next_hit(self->fd).value);
	EXPECT_EQ(0xffffffea, next_hit(self->fd).value);
	EXPECT_EQ(3, trigger_remove(self->fd, errors).fired);
}

static void one_failing_call(void)
{
	syscall(SYS_getpgid, 0);
	syscall(SYS_getpgid, INT_MAX);
	syscall(SYS_getpgid, 0);
}

TEST_F(any, a_result_in_the_kernel)
{
	struct target target = followed(self->fd, one_failing_call, 0);
	__u64 address = kernel_symbol("__x64_sys_getpgid");

	trigger_add(self->fd, TRIGGER(KERNEL_ADDRESS, NOTHING, address, RESULTS(-4095, -1)));
	ASSERT_EQ(0, target_run(target));
	EXPECT_EQ(-ESRCH, next_hit(self->fd).value);
	EXPECT_REFUSED(EAGAIN, NO_EVENT, DO(self->fd, NEXT_EVENT));
}

/* Two coroutines, each with its own R14, are in the same function at once. */
register long coroutine asm("r14");
static ucontext_t contexts[3];

static __attribute__((noipa)) void on_resume(void)
{
	asm volatile("");
}

static __attribute__((noipa)) long yield_within(void)
{
	swapcontext(&contexts[coroutine], &contexts[0]);
	on_resume();
	return coroutine;
}

static __attribute__((noipa)) void first_coroutine(void)
{
	coroutine = 1;
	echo(yield_within());
}

static __attribute__((noipa)) void second_coroutine(void)
{
	coroutine = 2;
	echo(yield_within());
}

static void interleave(void)
{
	static char stacks[3][64 * KiB];

	for (int i = 1; i <= 2; i++) {
		getcontext(&contexts[i]);
		contexts[i].uc_stack = (stack_t){ .ss_sp = stacks[i], .ss_size = 64 * KiB };
		contexts[i].uc_link = &contexts[0];
		makecontext(&contexts[i], i == 1 ? first_coroutine : second_coroutine, 0);
	}
	for (int i = 0; i < 4; i++)
		swapcontext(&contexts[0], &contexts[1 + i % 2]);
}

TEST_F(any, overlapping_calls_of_coroutines)
{
	struct target target = followed(self->fd, interleave, 0);

	trigger_add(self->fd, AT(yield_within, NOTHING, RESULTS(1, 2), .reg = REGISTER_R14,
				 .switch_address = ADDRESS(on_resume)));
	ASSERT_EQ(0, target_run(target));
	EXPECT_EQ(1, next_hit(self->fd).value);
	EXPECT_EQ(2, next_hit(self->fd).value);
}

extern const char faulting_instruction[];

static void raise_again(int number)
{
	signal(number, SIG_DFL);
	raise(number);
}

static __attribute__((noipa)) void fault_into_handler(void)
{
	signal(SIGSEGV, raise_again);
	asm volatile("faulting_instruction: movb $0, 24");
}

TEST_F(any, faults_with_and_without_a_handler)
{
	struct target target = followed(self->fd, fault_into_handler, 0);
	struct hypertrace_event event;

	trigger_add(self->fd, TRIGGER(FAULT, NOTHING));
	ASSERT_EQ(SIGSEGV, WTERMSIG(target_run(target)));
	event = next_hit(self->fd);
	EXPECT_EQ(SIGSEGV, event.argument);
	EXPECT_EQ(SEGV_MAPERR, event.signal_code);
	EXPECT_EQ(24, event.value);
	EXPECT_EQ(ADDRESS(faulting_instruction), event.ip);
	EXPECT_EQ(0, event.is_fatal);
	event = next_hit(self->fd);
	EXPECT_EQ(SI_TKILL, event.signal_code);
	EXPECT_EQ(0, event.value);
	EXPECT_EQ(1, event.is_fatal);
}

TEST_F(any, bad_values)
{
	const struct hypertrace_trigger_add bad[] = {
		AT(echo, NOTHING, .first_result = -1),
		AT(echo, NOTHING, .last_result = 1),
		AT(echo, NOTHING, RESULTS(1, -1)),
		AT(echo, NOTHING, .reg = HYPERTRACE_REGISTER_R15 + 1),
		AT(echo, NOTHING, .reg = REGISTER_R14, .switch_address = 4096),
		AT(echo, NOTHING, .slower_than = 1, .switch_address = 4096),
		AT(echo, NOTHING, .reserved = 1),
		TRIGGER(EXIT, NOTHING, .reg = REGISTER_R14),
	};

	followed(self->fd, echo_results, 0);
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		EXPECT_REFUSED(EINVAL, FIELD, try_trigger(self->fd, bad[i]));
	EXPECT_REFUSED(EINVAL, FLAGS, try_trigger(self->fd, TRIGGER(EXIT, NOTHING, RESULTS(0, 0))));
}

TEST_HARNESS_MAIN
