// SPDX-License-Identifier: MIT OR Apache-2.0
// Two threads on two CPUs make calls of known length. For each timed call, it prints the
// nanoseconds that its own clock showed inside the call and around it.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

#define FUNCTION __attribute__((noipa))

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

FUNCTION void tick(void)
{
}

FUNCTION long spin(long length)
{
	long start = now(), end;

	while ((end = now()) - start < length)
		;
	return end - start;
}

FUNCTION long nap(long length)
{
	struct timespec time = { 0, length };
	long start = now();

	nanosleep(&time, NULL);
	return now() - start;
}

static void measure(const char *name, long (*function)(long), long length)
{
	long start = now(), inside = function(length), around = now() - start;

	printf("%s %ld %ld\n", name, inside, around);
}

static void move_to(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	sched_setaffinity(0, sizeof(set), &set);
}

FUNCTION void *wanderer(void *unused)
{
	pthread_setname_np(pthread_self(), "wanderer");
	for (int i = 0; i < 20; i++) {
		move_to(i % 2);
		tick();
	}
	return unused;
}

int main(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, wanderer, NULL);
	for (int i = 0; i < 7; i++)
		tick();
	measure("spin", spin, 5000000);
	measure("nap", nap, 1000000);
	measure("nap", nap, 300000000);
	measure("nap", nap, 1000000);
	return pthread_join(thread, NULL);
}
