// SPDX-License-Identifier: GPL-2.0
/* The ABI's numbers and its rules for every ioctl. Built for 64-bit and for 32-bit callers. */
#include "abi_pins.h"
#include "harness.h"

SESSION_FIXTURE(abi, NEEDS_NOTHING)
SESSION_FIXTURE(pt, NEEDS_PT)

#define for_each_command(command) \
	for (const struct command *command = commands; command < commands + command_count; \
	     command++)

static union {
	struct hypertrace_header header;
	__u8 bytes[2 * HYPERTRACE_MAX_STRUCT_SIZE];
} big;

TEST(numbers_sizes_and_offsets)
{
	for (size_t i = 0; i < ARRAY_SIZE(pins); i++) {
		EXPECT_EQ(pins[i].pinned, pins[i].value)
			TH_LOG("%s", pins[i].name);
	}
}

TEST_F(abi, unknown_ioctls)
{
	for (unsigned long number = 0; number < 256; number++) {
		bool known = false;

		for_each_command(command)
			known |= command->number == _IO(HYPERTRACE_TYPE, number);
		if (!known)
			EXPECT_REFUSED(ENOTTY, NONE,
				       request(self->fd, _IO(HYPERTRACE_TYPE, number), &big, 24));
	}
	EXPECT_REFUSED(ENOTTY, NONE, request(self->fd, _IO(HYPERTRACE_TYPE + 1, 0), &big, 64));
	EXPECT_REFUSED(ENOTTY, NONE, request(self->fd, _IOR(HYPERTRACE_TYPE, 0, int), &big, 64));
}

/* The size of a structure's first version. */
static size_t first_size(const struct command *command)
{
	if (command->number == HYPERTRACE_TRIGGER_ADD)
		return offsetof(struct hypertrace_trigger_add, first_result);
	if (command->number == HYPERTRACE_NEXT_EVENT)
		return offsetof(struct hypertrace_event, value);
	return command->size;
}

static void expect_malformed_requests_refused(struct __test_metadata *_metadata, int fd)
{
	__u8 *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	munmap(pages + 4096, 4096);
	for_each_command(command) {
		const size_t bad_sizes[] = { first_size(command) - 1, 4097, 0xffffffff };
		struct hypertrace_header *cut = (void *)(pages + 4096 - sizeof(*cut));
		unsigned long number = command->number;

		/* Nothing is written beyond the size, not even a reason. */
		EXPECT_REFUSED(EINVAL, NONE, request(fd, number, &big, 0));
		EXPECT_REFUSED(EINVAL, NONE, request(fd, number, &big, sizeof(*cut) - 1));
		for (size_t i = bad_sizes[0] < sizeof(*cut); i < ARRAY_SIZE(bad_sizes); i++) {
			memset(&big, 0, sizeof(big));
			EXPECT_REFUSED(EINVAL, STRUCT_SIZE, request(fd, number, &big, bad_sizes[i]))
				TH_LOG("%s, size %zu", command->name, bad_sizes[i]);
			EXPECT_EQ(command->size, refusal.detail);
			EXPECT_EQ(HYPERTRACE_CPU_NONE, refusal.cpu);
		}

		big.bytes[4095] = 1;
		EXPECT_REFUSED(E2BIG, STRUCT_TAIL, request(fd, number, &big, 4096))
			TH_LOG("%s", command->name);
		EXPECT_EQ(command->size, refusal.detail);

		for (__u32 flag = 1; flag; flag <<= 1) {
			if (flag & command->flags)
				continue;
			EXPECT_REFUSED(EINVAL, FLAGS, request_plain(fd, number, flag))
				TH_LOG("%s, flag %#x", command->name, flag);
			EXPECT_EQ(flag, refusal.detail);
		}

		EXPECT_TRUE(ioctl(fd, number, NULL) == -1 && errno == EFAULT);
		EXPECT_TRUE(ioctl(fd, number, -4096L) == -1 && errno == EFAULT);
		EXPECT_REFUSED(EFAULT, NONE, request(fd, number, cut, command->size + 8))
			TH_LOG("%s", command->name);
	}
}

TEST_F(abi, malformed_requests)
{
	expect_malformed_requests_refused(_metadata, self->fd);
	EXPECT_EQ(0, session_info(self->fd).state);
}

TEST_F(pt, malformed_requests_leave_a_trace_alone)
{
	const __u8 *buffer;
	__u8 before[512];
	__u64 size;

	pt_start(self->fd, own_filter(STOP, 0));
	buffer = pt_map(self->fd, 0);
	size = pt_size(self->fd).bytes;
	size = size < sizeof(before) ? size : sizeof(before);
	memcpy(before, buffer, size);
	expect_malformed_requests_refused(_metadata, self->fd);
	EXPECT_EQ(HYPERTRACE_SESSION_PT, session_info(self->fd).state);
	EXPECT_GT(pt_pause(self->fd).bytes, size);
	EXPECT_EQ(0, memcmp(before, buffer, size));
	EXPECT_TRUE(opens_with_psb(buffer, size));
}

/* Otherwise the caller would see a failure, though the request had been carried out. */
TEST_F(abi, a_read_only_request_changes_nothing)
{
	struct hypertrace_session_id *id;

	id = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	id->header.size = sizeof(*id);
	mprotect(id, 4096, PROT_READ);
	EXPECT_TRUE(ioctl(self->fd, HYPERTRACE_PERSIST, id) == -1 && errno == EFAULT);
	EXPECT_EQ(0, session_info(self->fd).state);
}

TEST_F(abi, a_longer_structure)
{
	struct hypertrace_info *info = (void *)&big;

	big.bytes[4096] = 0xff;
	info->abi_version = 99;
	EXPECT_OK(request(self->fd, HYPERTRACE_INFO, &big, 4096));
	EXPECT_EQ(HYPERTRACE_ABI_VERSION, info->abi_version);
	EXPECT_EQ(0xff, big.bytes[4096]);
}

#define RESERVED(name, type) { HYPERTRACE_##name, sizeof(struct hypertrace_##type), \
			       offsetof(struct hypertrace_##type, reserved) }

TEST_F(abi, reserved_fields)
{
	const struct {
		unsigned long number;
		size_t size, offset;
	} table[] = {
		RESERVED(SET_CPUS, set_cpus), RESERVED(PERSIST, session_id),
		RESERVED(ATTACH, session_id), RESERVED(RECORD_CRASH, record_crash),
		RESERVED(TRIGGER_REMOVE, trigger_remove), RESERVED(PT_PAUSE, pt_size),
		RESERVED(PT_RESUME, pt_size), RESERVED(PT_SIZE, pt_size),
		RESERVED(PT_ADVANCE, pt_advance), RESERVED(LBR_IS_SUPPORTED, lbr_support),
		RESERVED(LBR_FILTER, lbr_filter), RESERVED(LBR_DUMP, lbr_dump),
	};

	for (size_t i = 0; i < ARRAY_SIZE(table); i++) {
		memset(&big, 0, sizeof(big));
		if (table[i].number == HYPERTRACE_SET_CPUS)
			((struct hypertrace_set_cpus *)&big)->cpus_size = 1;
		big.bytes[table[i].offset + 3] = 0x80;
		EXPECT_REFUSED(EINVAL, FIELD,
			       request(self->fd, table[i].number, &big, table[i].size))
			TH_LOG("row %zu", i);
		EXPECT_EQ(table[i].offset, refusal.detail);
	}
}

TEST_F(abi, pointers)
{
	__u8 cpus[1024];
	struct hypertrace_session_info info = { .cpus = (size_t)cpus, .cpus_size = sizeof(cpus) };
	struct hypertrace_set_cpus set = { .cpus = 1, .cpus_size = 8 };

	memset(cpus, 0xff, sizeof(cpus));
	ASSERT_OK(set_cpus(self->fd, 2));
	EXPECT_REFUSED(EFAULT, NONE, CALL(self->fd, SET_CPUS, &set));
	ASSERT_OK(CALL(self->fd, SESSION_INFO, &info));
	EXPECT_EQ(2, cpus[0]);
	EXPECT_TRUE(is_zero(cpus + 1, sizeof(cpus) - 1));
	info.cpus = 1;
	EXPECT_REFUSED(EFAULT, NONE, CALL(self->fd, SESSION_INFO, &info));
}

TEST_HARNESS_MAIN
