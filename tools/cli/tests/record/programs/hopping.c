// SPDX-License-Identifier: MIT OR Apache-2.0
/* Moves between CPUs, and calls leaf() a known number of times. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Atomic long sink;
static pthread_barrier_t barrier;

__attribute__((noipa)) void leaf(void)
{
	sink++;
}

__attribute__((noipa)) void mark(void)
{
	sink--;
}

static void (*_Atomic pointer)(void) = leaf;

__attribute__((noipa)) void stay(int cpu, long calls)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		abort();
	while (calls--)
		pointer();
}

static void plug(const char *state)
{
	int file = open("/sys/devices/system/cpu/cpu1/online", O_WRONLY);

	if (write(file, state, 1) != 1)
		abort();
	close(file);
}

/* Prints how many calls it has made. */
static void roam(int seed)
{
	long total = 0;

	srand(seed);
	for (int i = 0; i < 8; i++) {
		long calls = rand() % (1 << (6 + rand() % 9));
		int cpu = rand() % 2;

		if (cpu)
			plug("1");
		stay(cpu, calls);
		if (!cpu && rand() % 4 == 0)
			plug("0");
		total += calls;
	}
	plug("1");
	printf("%ld\n", total);
}

static void *marking_thread(void *unused)
{
	pthread_barrier_wait(&barrier);
	mark();
	return NULL;
}

/* It has no conditional branch, and ends when the stack does. */
__attribute__((noipa)) long bottomless(void)
{
	return bottomless() + sink;
}

int main(int argc, char **argv)
{
	pthread_t threads[8];

	if (!strcmp(argv[1], "late")) {
		stay(0, 100);
		plug("1");
		stay(1, 1000);
		stay(0, 100);
	} else if (!strcmp(argv[1], "wrap")) {
		for (int i = 0; i < 6; i++)
			stay(i & 1, i < 5 ? 10 : 100000);
		mark();
	} else if (!strcmp(argv[1], "crowd")) {
		pthread_barrier_init(&barrier, NULL, 8);
		for (int i = 0; i < 8; i++)
			pthread_create(threads + i, NULL, marking_thread, NULL);
		for (int i = 0; i < 8; i++)
			pthread_join(threads[i], NULL);
	} else if (strcmp(argv[1], "bottomless")) {
		roam(atoi(argv[1]));
	} else {
		return bottomless();
	}
	return 0;
}
