// SPDX-License-Identifier: MIT OR Apache-2.0
/* Crashes, fails and compares. Tests find lines by the marks in the comments. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEPARATE __attribute__((noipa))

static int *_Atomic nowhere = (int *)24;
static _Atomic int sink;

static inline int peek(const int *place)
{
	return *place; /* FAULT */
}

SEPARATE void prepare(int round)
{
	sink += round; /* PREPARE */
}

SEPARATE int descend(int depth)
{
	int result = depth ? descend(depth - 1) : peek(nowhere);

	sink = result;
	return result;
}

static void *victim(void *unused)
{
	for (int round = 0; round < 3; round++)
		prepare(round);
	sink = descend(300);
	return NULL;
}

static void *bystander(void *unused)
{
	while (1)
		getppid();
}

static void raise_again(int number)
{
	signal(number, SIG_DFL);
	raise(number);
}

SEPARATE int check_size(int size)
{
	if (size > 6)
		return -22; /* REFUSE */
	prepare(size);
	return 0;
}

SEPARATE int store(int size)
{
	int error = check_size(size);

	prepare(-22);
	return error;
}

SEPARATE void reward(void)
{
	sink = 1;
}

SEPARATE void compare(const char *word)
{
	for (int i = 0; word[i]; i++) {
		if (word[i] == 'x') /* PART */
			reward();
	}
}

int main(int argc, char **argv)
{
	pthread_t thread;

	if (!strcmp(argv[1], "store")) {
		for (int size = 0; size < 9; size++)
			store(size);
		return rmdir("/proc/1") == 0;
	}
	if (!strcmp(argv[1], "compare")) {
		compare(argv[2]);
		return 0;
	}
	if (!strcmp(argv[1], "handler"))
		signal(SIGSEGV, raise_again);
	pthread_create(&thread, NULL, bystander, NULL);
	pthread_create(&thread, NULL, victim, NULL);
	return pthread_join(thread, NULL);
}
