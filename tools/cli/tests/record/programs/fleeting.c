// SPDX-License-Identifier: MIT OR Apache-2.0
/* Runs code that does not last. The first argument names the way. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE	4096
#define RX	(PROT_READ | PROT_EXEC)
#define RW	(PROT_READ | PROT_WRITE)

static _Atomic int sink;

__attribute__((noipa)) void one(void)
{
	sink++;
}

__attribute__((noipa)) void two(void)
{
	sink--;
}

static void await(void)
{
	close(open("ready", O_WRONLY));
	close(open("go", O_RDONLY));
}

static void use_library(const char *path, long calls)
{
	void *library = dlopen(path, RTLD_NOW);

	((void (*)(long))dlsym(library, "entry"))(calls);
	dlclose(library);
}

static void from_memfd(char **command)
{
	int file = memfd_create("program", MFD_CLOEXEC);

	sendfile(file, open(command[0], O_RDONLY), NULL, 1 << 24);
	fexecve(file, command, environ);
}

static void *survivor(void *unused)
{
	usleep(200000);
	await();
	for (int i = 0; i < 30; i++)
		one();
	return NULL;
}

/* Writes a jump to @target. */
static void write_jump(unsigned char *code, void (*target)(void))
{
	int distance = (unsigned char *)target - (code + 5);

	code[0] = 0xe9;
	memcpy(code + 1, &distance, sizeof(distance));
}

/* In each of 20 rounds, new code at one address runs 5 times, and leads to one() or two() in turn. */
static void compile(int protection, int pause)
{
	void *near = (void *)(((long)one & -PAGE) - 256 * PAGE);
	unsigned char *code = mmap(near, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char name[64];
	FILE *map;

	snprintf(name, sizeof(name), "/tmp/perf-%d.map", getpid());
	map = fopen(name, "w");
	for (int round = 0; round < 20; round++) {
		if (protection == RW)
			mprotect(code, PAGE, RW);
		/* No two versions are alike, so a recorder that misses some can tell. */
		code[0] = 0xb0;	/* mov al, round */
		code[1] = round;
		write_jump(code + 2, round & 1 ? two : one);
		if (protection == RW)
			mprotect(code, PAGE, RX);
		fprintf(map, "%lx 7 %s\n", (long)code, round & 1 ? "to_two" : "to_one");
		fflush(map);
		for (int i = 0; i < 5; i++)
			((void (*)(void))code)();
		usleep(pause);
	}
}

void alone(void);
asm(".pushsection .text\n.balign 4096\n.globl alone\n.type alone, @function\n"
	"alone: {disp32} jmp one\n.size alone, .-alone\n.balign 4096\n.popsection");

static void call_alone(void)
{
	for (int i = 0; i < 100; i++)
		alone();
}

/* As loaders do that put the text on huge pages. */
static void move_text(void)
{
	static char copy[PAGE];

	memcpy(copy, alone, PAGE);
	mmap(alone, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	memcpy(alone, copy, PAGE);
	mprotect(alone, PAGE, RX);
}

static void patch_text(void)
{
	mprotect(alone, PAGE, RW);
	write_jump((unsigned char *)alone, two);
	mprotect(alone, PAGE, RX);
}

/* Loads a loop of @laps as a BPF program, runs that 25 times, and frees it. */
static void run_filter(const char *name, int laps)
{
	struct bpf_insn loop[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = laps },
		{ .code = BPF_ALU64 | BPF_SUB | BPF_K, .imm = 1 },
		{ .code = BPF_JMP | BPF_JNE | BPF_K, .off = -2 },
		{ .code = BPF_JMP | BPF_EXIT },
	};
	union bpf_attr load = {
		.prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
		.insn_cnt = 4,
		.insns = (long)loop,
		.license = (long)"GPL",
	};
	static union bpf_attr run;
	static char packet[64];

	strcpy(load.prog_name, name);
	run.test.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
	run.test.data_in = (long)packet;
	run.test.data_size_in = sizeof(packet);
	run.test.repeat = 25;
	if (syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)))
		abort();
	close(run.test.prog_fd);
	usleep(300000);
}

int main(int argc, char **argv)
{
	const char *way = argv[1];
	pthread_t thread;

	if (!strcmp(way, "memfd")) {
		from_memfd(argv + 2);
	} else if (!strcmp(way, "truncated")) {
		use_library(argv[2], 40);
		return truncate(argv[2], 0);
	} else if (!strcmp(way, "libraries")) {
		for (int i = 0; i < 100; i++)
			use_library(i & 1 ? "./libb.so" : "./liba.so", 50);
	} else if (!strcmp(way, "leaderless")) {
		pthread_create(&thread, NULL, survivor, NULL);
		pthread_exit(NULL);
	} else if (!strcmp(way, "flipping")) {
		compile(RW, 0);
	} else if (!strcmp(way, "writable")) {
		compile(RW | PROT_EXEC, 150000);
	} else if (!strcmp(way, "bpf")) {
		run_filter("early", 3);
		run_filter("late", 5);
	} else {
		call_alone();
		(strcmp(way, "patched") ? move_text : patch_text)();
		if (argc > 2)
			await();
		call_alone();
	}
	return 0;
}
