// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A fuzzer's cycle on nothing but the kernel's interface: trace a call for each of
 * a few inputs, and write the last raw trace to standard output.
 *
 *	cc -I uapi raw.c && ./a.out >trace.pt
 *	hypertrace decode --raw trace.pt --show packets
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <hypertrace.h>

/* Every request begins with a header: its size and flags, and why it was refused. */
static void request(int device, unsigned long command, void *body, size_t size)
{
	struct hypertrace_header *header = body;

	header->size = size;
	if (ioctl(device, command, body))
		err(1, "ioctl %#lx, reason %u", command, header->reason);
}

static unsigned int collatz(unsigned int n)
{
	unsigned int steps = 0;

	for (; n != 1; steps++)
		n = n % 2 ? 3 * n + 1 : n / 2;
	return steps;
}

int main(void)
{
	static const unsigned int inputs[] = { 1, 27, 77031 };
	cpu_set_t cpu;
	struct hypertrace_set_cpus cpus = { .cpus = (uintptr_t)&cpu, .cpus_size = sizeof(cpu) };
	struct hypertrace_follow follow = { .scope = HYPERTRACE_SCOPE_THREAD, .pid = gettid() };
	struct hypertrace_pt_filter filter = { .options = HYPERTRACE_PT_USER };
	struct hypertrace_header enable = { .flags = HYPERTRACE_PT_ENABLE_PAUSED };
	struct hypertrace_pt_mmap place = { .cpu = sched_getcpu() };
	struct hypertrace_pt_size restart = { .header.flags = HYPERTRACE_PT_RESUME_RESET };
	struct hypertrace_pt_size result = {};
	int device = open("/dev/hypertrace", O_RDWR | O_CLOEXEC);
	const void *trace;

	if (device < 0)
		err(1, "/dev/hypertrace");
	CPU_ZERO(&cpu);
	CPU_SET(place.cpu, &cpu);
	if (sched_setaffinity(0, sizeof(cpu), &cpu))
		err(1, "sched_setaffinity");

	request(device, HYPERTRACE_SET_CPUS, &cpus, sizeof(cpus));
	request(device, HYPERTRACE_FOLLOW, &follow, sizeof(follow));
	request(device, HYPERTRACE_PT_FILTER, &filter, sizeof(filter));
	request(device, HYPERTRACE_PT_ENABLE, &enable, sizeof(enable));
	request(device, HYPERTRACE_PT_MMAP, &place, sizeof(place));
	trace = mmap(NULL, place.buffer_size, PROT_READ, MAP_SHARED, device, place.buffer_offset);
	if (trace == MAP_FAILED)
		err(1, "mmap");

	for (size_t i = 0; i < sizeof(inputs) / sizeof(*inputs); i++) {
		unsigned int steps;

		request(device, HYPERTRACE_PT_RESUME, &restart, sizeof(restart));
		steps = collatz(inputs[i]);
		request(device, HYPERTRACE_PT_PAUSE, &result, sizeof(result));
		fprintf(stderr, "%u: %u steps, %llu bytes of trace%s\n", inputs[i], steps,
			result.bytes, result.conditions ? ", cut short" : "");
	}
	return fwrite(trace, result.bytes, 1, stdout) != 1;
}
