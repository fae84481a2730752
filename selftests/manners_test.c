// SPDX-License-Identifier: GPL-2.0
/* What the driver must leave alone, and the rules of other subsystems that it must keep. */
#include <linux/bpf.h>
#include <linux/btf.h>
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "harness.h"

SESSION_FIXTURE(any, NEEDS_NOTHING)
SESSION_FIXTURE(spare, NEEDS_PT | NEEDS_SPARE_MACHINE)
SESSION_FIXTURE(lsm, NEEDS_SPARE_MACHINE)

TEST_F(any, nothing_beyond_the_size_is_touched)
{
	__u8 *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	unsigned char is_resident;

	for (const struct command *it = commands; it < commands + command_count; it++) {
		const __u32 sizes[] = { sizeof(__u32), it->size - 8, it->size };

		for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
			int fd = session_open();

			memset(pages, 0, 4096);
			memcpy(pages + 4096 - sizes[i], &sizes[i], sizeof(sizes[i]));
			ioctl(fd, it->number, pages + 4096 - sizes[i]);
			close(fd);
			must(!mincore(pages + 4096, 4096, &is_resident));
			ASSERT_EQ(0, is_resident & 1)
				TH_LOG("%s, size %u", it->name, sizes[i]);
		}
	}
}

TEST_F(any, an_epoll_from_before_attaching_wakes)
{
	struct epoll_event event = { EPOLLIN };
	int epoll = epoll_create1(0), fd = session_open();

	ASSERT_EQ(0, epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	ASSERT_OK(attach(fd, persist(self->fd)));
	EXPECT_EQ(0, epoll_wait(epoll, &event, 1, 0));
	ASSERT_OK(DO(self->fd, DESTROY));
	ASSERT_EQ(1, epoll_wait(epoll, &event, 1, PATIENCE_MS));
	EXPECT_EQ(EPOLLHUP, event.events);
}

static bool file_has(const char *path, const char *word)
{
	static char text[16384];
	FILE *file = fopen(path, "r");

	must(file);
	text[fread(text, 1, sizeof(text) - 1, file)] = 0;
	fclose(file);
	return strstr(text, word);
}

static int count_hooks(void)
{
	return file_has("/sys/kernel/debug/kprobes/list", "oops_enter") +
	       file_has("/sys/kernel/debug/kprobes/list", "vpanic") +
	       file_has("/sys/devices/system/cpu/hotplug/states", "hypertrace");
}

TEST_F(spare, hooks_come_and_go_with_sessions)
{
	int other = session_open_on(1);

	mount("none", "/sys/kernel/debug", "debugfs", 0, NULL);
	EXPECT_EQ(0, count_hooks());
	ASSERT_OK(DO(self->fd, PT_ENABLE));
	ASSERT_OK(DO(other, PT_ENABLE));
	close(self->fd);
	EXPECT_EQ(3, count_hooks());
	close(other);
	EXPECT_EQ(0, count_hooks());
}

#define GROUP	"/sys/fs/cgroup/hypertrace_full"

/* Somewhere on the way up, the buffer just fits the group and what comes after it does not. */
TEST_F(spare, a_full_cgroup_refuses_and_kills_nobody)
{
	long long kills = read_number("/proc/vmstat", "oom_kill");
	int outcome, maximum;

	ASSERT_OK(pt_filter(self->fd, user_filter(RING, MiB)));
	ASSERT_OK(DO(self->fd, PT_ENABLE));
	ASSERT_OK(DO(self->fd, PT_DISABLE));
	ASSERT_TRUE(write_file("/sys/fs/cgroup/cgroup.subtree_control", "+memory"));
	mkdir(GROUP, 0755);
	ASSERT_TRUE(write_file(GROUP "/memory.max", "384K"));
	maximum = open(GROUP "/memory.max", O_WRONLY);
	ASSERT_TRUE(write_file(GROUP "/cgroup.procs", "0"));

	/* A failed vmalloc() frees its pages later. Until then, even an open() would kill us. */
	outcome = follow(self->fd, HYPERTRACE_SCOPE_THREAD, getpid(), 0);
	ASSERT_EQ(2, write(maximum, "1M", 2));
	close(maximum);
	EXPECT_REFUSED(ENOMEM, MEMORY, outcome);
	for (int limit = MiB; outcome; limit += 4096) {
		must(limit < 2 * MiB && write_file(GROUP "/memory.max", "%d", limit));
		outcome = DO(self->fd, PT_ENABLE) ?: DO(self->fd, PT_DISABLE);
		must(!outcome || outcome == REFUSED(ENOMEM, MEMORY));
	}
	ASSERT_TRUE(write_file("/sys/fs/cgroup/cgroup.procs", "0"));
	rmdir(GROUP);
	EXPECT_EQ(kills, read_number("/proc/vmstat", "oom_kill"));
}

static size_t size_after(const struct btf_type *type)
{
	size_t count = BTF_INFO_VLEN(type->info);

	switch (BTF_INFO_KIND(type->info)) {
	case BTF_KIND_INT:
	case BTF_KIND_VAR:
	case BTF_KIND_DECL_TAG:
		return 4;
	case BTF_KIND_ARRAY:
		return 12;
	case BTF_KIND_ENUM:
	case BTF_KIND_FUNC_PROTO:
		return 8 * count;
	case BTF_KIND_STRUCT:
	case BTF_KIND_UNION:
	case BTF_KIND_DATASEC:
	case BTF_KIND_ENUM64:
		return 12 * count;
	default:
		return 0;
	}
}

/* The id that the kernel's type information has for a function, or 0. */
static int btf_id(const char *function)
{
	static _Alignas(8) char btf[32 * MiB];
	const struct btf_header *header = (void *)btf;
	FILE *file = fopen("/sys/kernel/btf/vmlinux", "r");
	const char *at, *end, *names;

	if (!file || !fread(btf, 1, sizeof(btf), file))
		return 0;
	at = btf + header->hdr_len + header->type_off;
	end = at + header->type_len;
	names = btf + header->hdr_len + header->str_off;
	for (int id = 1; at < end; id++) {
		const struct btf_type *type = (void *)at;

		if (BTF_INFO_KIND(type->info) == BTF_KIND_FUNC &&
		    !strcmp(names + type->name_off, function))
			return id;
		at += sizeof(*type) + size_after(type);
	}
	return 0;
}

/* Refuses every signal with EACCES, as SELinux and AppArmor do, until the result is closed. */
static int deny_signals(void)
{
	const struct bpf_insn code[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = -EACCES },
		{ .code = BPF_JMP | BPF_EXIT },
	};
	static union bpf_attr load, link;

	load.prog_type = BPF_PROG_TYPE_LSM;
	load.expected_attach_type = BPF_LSM_MAC;
	load.attach_btf_id = btf_id("bpf_lsm_task_kill");
	load.insns = ADDRESS(code);
	load.insn_cnt = ARRAY_SIZE(code);
	load.license = ADDRESS("GPL");
	link.raw_tracepoint.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
	return syscall(SYS_bpf, BPF_RAW_TRACEPOINT_OPEN, &link, sizeof(link));
}

static void sleep_for_ever(void)
{
	pause();
}

TEST_F(lsm, who_may_not_signal_may_not_hold)
{
	int pid = target_create(sleep_for_ever).pid, policy = deny_signals();

	if (policy < 0 || !kill(pid, 0))
		SKIP(return, "the kernel has no BPF security module");
	EXPECT_REFUSED(EPERM, MAY_NOT_SIGNAL,
		       follow(self->fd, HYPERTRACE_SCOPE_PROCESS, pid, HYPERTRACE_FOLLOW_HOLD));
	close(policy);
	EXPECT_OK(follow(self->fd, HYPERTRACE_SCOPE_PROCESS, pid, HYPERTRACE_FOLLOW_HOLD));
}

TEST_HARNESS_MAIN
