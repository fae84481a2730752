// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Counts what tracing costs the guest, and prints "name value" lines.
 *
 * Each figure is the least of many tries, which leaves out the timer's interrupts.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "hypertrace.h"
#include "model.h"

#define TRIES		500
#define CROWD		200
#define CROWD_CALLS	5000
#define AFL_REQUESTS	198
#define EXECS		100
#define PAGE		4096
#define REQUEST(type, ...) (&(struct type){ .header.size = sizeof(struct type), __VA_ARGS__ })
#define MUST(call)	must(call, #call)

static int device;
static struct perf_event_mmap_page *perf_page;

static long must(long result, const char *call)
{
	if (result < 0)
		err(1, "%s", call);
	return result;
}

static void pin(int cpu)
{
	unsigned long mask = 1ul << cpu;

	MUST(sched_setaffinity(0, sizeof(mask), (cpu_set_t *)&mask));
}

static __u64 read_number(const char *path)
{
	char text[32] = "";
	int file = must(open(path, O_RDONLY), path);

	MUST(read(file, text, sizeof(text) - 1));
	close(file);
	return atoll(text);
}

static __u64 least(enum model_counter counter, void (*work)(void))
{
	__u64 best = ~0ull;

	for (int i = 0; i < TRIES; i++) {
		__u64 cost, before = model_count(0, counter);

		work();
		cost = model_count(0, counter) - before;
		best = cost < best ? cost : best;
	}
	return best;
}

static void nothing(void) {}

static void measure(const char *name, void (*work)(void))
{
	printf("%s.instructions %llu\n", name,
	       least(MODEL_INSTRUCTIONS, work) - least(MODEL_INSTRUCTIONS, nothing));
	printf("%s.msrs %llu\n", name, least(MODEL_MSR_ACCESSES, work));
}

/* Counts the hits of a kernel tracepoint by this thread. */
static int open_tracepoint(const char *name)
{
	struct perf_event_attr attr = { .type = PERF_TYPE_TRACEPOINT, .size = sizeof(attr) };
	char path[80];

	snprintf(path, sizeof(path), "/sys/kernel/tracing/events/%s/id", name);
	attr.config = read_number(path);
	return MUST(syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0));
}

/* Interrupts that land in the work count too, so this is the least of many tries as well. */
static __u64 least_hits(const char *tracepoint, void (*work)(void))
{
	int event = open_tracepoint(tracepoint);
	__u64 before, after, best = ~0ull;

	for (int i = 0; i < 100; i++) {
		MUST(read(event, &before, sizeof(before)));
		work();
		MUST(read(event, &after, sizeof(after)));
		best = after - before < best ? after - before : best;
	}
	close(event);
	return best;
}

/* A per-thread trace of user mode, with no side-band records. */
static void open_perf(int disabled)
{
	struct perf_event_attr attr = {
		.type = read_number("/sys/bus/event_source/devices/intel_pt/type"),
		.size = sizeof(attr),
		.disabled = disabled,
		.exclude_kernel = 1,
	};

	device = MUST(syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0));
	/* Read-only mappings are rings, which need no reader. */
	perf_page = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, device, 0);
	MUST((long)perf_page);
	perf_page->aux_offset = 2 * PAGE;
	perf_page->aux_size = HYPERTRACE_PT_DEFAULT_SIZE;
	MUST((long)mmap(NULL, perf_page->aux_size, PROT_READ, MAP_SHARED, device, 2 * PAGE));
}

static void open_session(void)
{
	__u64 cpus = 1;

	device = MUST(open("/dev/hypertrace", O_RDWR));
	MUST(ioctl(device, HYPERTRACE_SET_CPUS,
		   REQUEST(hypertrace_set_cpus, .cpus = (__u64)&cpus, .cpus_size = sizeof(cpus))));
}

static void enable(__u32 request, __u32 flags)
{
	struct hypertrace_header header = { .size = sizeof(header), .flags = flags };

	MUST(ioctl(device, request, &header));
}

static void trace_user_mode(enum hypertrace_pt_mode mode, pid_t pid, __u32 flags)
{
	MUST(ioctl(device, HYPERTRACE_PT_FILTER,
		   REQUEST(hypertrace_pt_filter, .mode = mode, .pid = pid,
			   .options = HYPERTRACE_PT_USER | HYPERTRACE_PT_RETURN_COMPRESSION)));
	enable(HYPERTRACE_PT_ENABLE, flags);
}

static void empty_cycle(void)
{
	ioctl(device, 0);
	ioctl(device, 0);
}

static void perf_cycle(void)
{
	MUST(ioctl(device, PERF_EVENT_IOC_ENABLE, 0));
	MUST(ioctl(device, PERF_EVENT_IOC_DISABLE, 0));
	if (!perf_page->aux_head)
		errx(1, "perf traced nothing");
}

static void our_cycle(void)
{
	struct hypertrace_pt_size size = {
		.header = { .size = sizeof(size), .flags = HYPERTRACE_PT_RESUME_RESET },
	};

	MUST(ioctl(device, HYPERTRACE_PT_RESUME, &size));
	size.header.flags = 0;
	MUST(ioctl(device, HYPERTRACE_PT_PAUSE, &size));
	if (!size.bytes)
		errx(1, "the module traced nothing");
}

static void one_syscall(void)
{
	syscall(SYS_getppid);
}

static void round_trip(void)
{
	sched_yield();
}

/*
 * Under SCHED_FIFO a yield is exactly two switches. Sleeping instead would bring in the
 * scheduler's load averages, whose work depends on the time.
 */
static void measure_switches(const char *name, void (*start)(void))
{
	pid_t partner;

	MUST(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ .sched_priority = 1 }));
	partner = MUST(fork());
	while (!partner)
		sched_yield();
	start();
	printf("%s.instructions %llu\n", name, least(MODEL_KERNEL_INSTRUCTIONS, round_trip));
	kill(partner, SIGKILL);
	wait(NULL);
}

static void start_perf(void)
{
	open_perf(0);
}

static void start_by_cr3(void)
{
	open_session();
	trace_user_mode(HYPERTRACE_PT_MODE_RING, getpid(), 0);
}

static void start_following(void)
{
	open_session();
	MUST(ioctl(device, HYPERTRACE_FOLLOW,
		   REQUEST(hypertrace_follow, .scope = HYPERTRACE_SCOPE_THREAD, .pid = getpid())));
	trace_user_mode(HYPERTRACE_PT_MODE_RING, 0, 0);
}

static void save_lbr(void)
{
	MUST(ioctl(device, HYPERTRACE_LBR_SAVE,
		   REQUEST(hypertrace_lbr_cpu, .cpu = HYPERTRACE_CPU_CURRENT)));
}

static void measure_lbr(const char *name)
{
	struct hypertrace_lbr_dump *dump = REQUEST(hypertrace_lbr_dump);

	open_session();
	enable(HYPERTRACE_LBR_ENABLE, 0);
	measure(name, save_lbr);
	MUST(ioctl(device, HYPERTRACE_LBR_DUMP, dump));
	if (dump->snapshot.count != 32)
		errx(1, "the snapshot has %u records", dump->snapshot.count);
}

static void measure_our_cycle(const char *name)
{
	open_session();
	trace_user_mode(HYPERTRACE_PT_MODE_STOP, getpid(), HYPERTRACE_PT_ENABLE_PAUSED);
	measure(name, our_cycle);
	printf("%s.ipis %llu\n", name,
	       least_hits("ipi/ipi_send_cpu", our_cycle) +
	       least_hits("ipi/ipi_send_cpumask", our_cycle));
	printf("%s.allocations %llu\n", name,
	       least_hits("kmem/kmalloc", our_cycle) +
	       least_hits("kmem/kmem_cache_alloc", our_cycle) +
	       least_hits("kmem/mm_page_alloc", our_cycle));
}

/* The timer's work depends on how long the host takes, not on the trace. */
static __u64 kernel_work(void)
{
	return model_count(0, MODEL_KERNEL_INSTRUCTIONS) - model_count(0, MODEL_TIMER_INSTRUCTIONS);
}

/* The program to record. It makes trace with indirect calls, and prints the cost per MiB. */
static void measure_stream(const char *name)
{
	__u64 kernel, bytes;
	void (*callee)(void) = nothing;

	kernel = kernel_work();
	bytes = model_count(0, MODEL_TRACE_BYTES);
	for (long i = 0; i < 10000000; i++) {
		asm volatile("" : "+r"(callee));
		callee();
	}
	kernel = kernel_work() - kernel;
	bytes = model_count(0, MODEL_TRACE_BYTES) - bytes;
	if (bytes < 1 << 24)
		errx(1, "only %llu bytes were traced", bytes);
	printf("%s.instructions %llu\n", name, (kernel << 20) / bytes);
}

static pthread_barrier_t start_line;

static void *make_calls(void *unused)
{
	void (*callee)(void) = nothing;

	pthread_barrier_wait(&start_line);
	for (long i = 0; i < CROWD_CALLS; i++) {
		asm volatile("" : "+r"(callee));
		callee();
	}
	return NULL;
}

static __u64 context_switches(void)
{
	FILE *file = fopen("/proc/stat", "r");
	char line[4096];
	__u64 count = 0;

	while (fgets(line, sizeof(line), file) && sscanf(line, "ctxt %llu", &count) != 1)
		;
	fclose(file);
	return count;
}

static __u64 all_work(void)
{
	return model_count(0, MODEL_INSTRUCTIONS) - model_count(0, MODEL_TIMER_INSTRUCTIONS);
}

/* Another program to record. It prints what the whole machine did while its threads lived. */
static void measure_crowd(const char *name)
{
	__u64 switches = context_switches(), work = all_work();
	pthread_t threads[CROWD];

	pthread_barrier_init(&start_line, NULL, CROWD);
	for (int i = 0; i < CROWD; i++)
		MUST(-pthread_create(&threads[i], NULL, make_calls, NULL));
	for (int i = 0; i < CROWD; i++)
		pthread_join(threads[i], NULL);
	printf("%s.instructions %llu\n", name, all_work() - work);
	printf("%s.switches %llu\n", name, context_switches() - switches);
}

/* A third. It prints what the whole machine did for each run of one of @files programs. */
static void measure_execs(const char *name, int files)
{
	__u64 work = 0;
	char path[32];

	/* The first run brings the loader and the C library in, and is not counted. */
	for (int i = -1; i < EXECS; i++) {
		snprintf(path, sizeof(path), "/tmp/true.%d", i < 0 ? 0 : i % files + (files > 1));
		if (!MUST(fork()))
			exit(execl(path, path, NULL));
		wait(NULL);
		if (i < 0)
			work = all_work();
	}
	printf("%s.instructions %llu\n", name, (all_work() - work) / EXECS);
}

/* Stands in for afl-fuzz, and prints what the whole machine does for each run of @command. */
static void measure_fork_server(const char *name, char **command)
{
	int map = MUST(shmget(IPC_PRIVATE, 1 << 16, 0600)), requests[2], replies[2], word = 0;
	__u64 best = ~0ull;
	char id[16];

	MUST(pipe(requests));
	MUST(pipe(replies));
	snprintf(id, sizeof(id), "%d", map);
	setenv("__AFL_SHM_ID", id, 1);
	setenv("LD_BIND_NOW", "1", 1);
	if (!MUST(fork())) {
		dup2(requests[0], AFL_REQUESTS);
		dup2(replies[1], AFL_REQUESTS + 1);
		close(requests[1]);
		exit(execvp(command[0], command));
	}
	close(replies[1]);
	MUST(read(replies[0], &word, 4));
	for (int i = 0; i < EXECS; i++) {
		__u64 work = all_work();

		word = 0;
		MUST(write(requests[1], &word, 4));
		if (read(replies[0], &word, 4) != 4 || read(replies[0], &word, 4) != 4 || word)
			errx(1, "%s failed", name);
		work = all_work() - work;
		best = work < best ? work : best;
	}
	printf("%s.instructions %llu\n", name, best);
}

int main(int argc, char **argv)
{
	const char *work = argv[1], *name = argv[argc - 1];

	if (argc < 2 || !model_present())
		errx(2, "usage, on the CPU model: %s WORK [NAME]", argv[0]);
	pin(0);
	if (!strcmp(work, "empty-cycle")) {
		device = MUST(open("/dev/null", O_RDWR));
		measure(name, empty_cycle);
	} else if (!strcmp(work, "perf-cycle")) {
		open_perf(1);
		measure(name, perf_cycle);
	} else if (!strcmp(work, "our-cycle")) {
		measure_our_cycle(name);
	} else if (!strcmp(work, "syscall")) {
		measure(name, one_syscall);
	} else if (!strcmp(work, "switch")) {
		measure_switches(name, nothing);
	} else if (!strcmp(work, "perf-switch")) {
		measure_switches(name, start_perf);
	} else if (!strcmp(work, "cr3-switch")) {
		measure_switches(name, start_by_cr3);
	} else if (!strcmp(work, "follow-switch")) {
		measure_switches(name, start_following);
	} else if (!strcmp(work, "lbr-save")) {
		measure_lbr(name);
	} else if (!strcmp(work, "stream")) {
		measure_stream(name);
	} else if (!strcmp(work, "crowd")) {
		measure_crowd(name);
	} else if (!strcmp(work, "fork-server")) {
		measure_fork_server(argv[2], argv + 3);
	} else if (!strcmp(work, "execs")) {
		measure_execs(name, 1);
	} else if (!strcmp(work, "new-execs")) {
		measure_execs(name, EXECS);
	} else {
		errx(2, "unknown work %s", work);
	}
	return 0;
}
