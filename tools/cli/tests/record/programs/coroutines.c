// SPDX-License-Identifier: MIT OR Apache-2.0
/* Three coroutines wait at one place, and are resumed out of turn and by two threads. */
#include <pthread.h>
#include <stdlib.h>
#include <ucontext.h>
#include <unistd.h>

#define SEPARATE __attribute__((noipa))
#define TASK(n)							\
	SEPARATE void work_##n(void) { sink++; }		\
	SEPARATE void task_##n(void)				\
	{							\
		for (int lap = 0; lap < 100; lap++) {		\
			wait_here(n);				\
			work_##n();				\
		}						\
	}

static ucontext_t scheduler, tasks[3];
static _Atomic int sink;

SEPARATE void wait_here(int task)
{
	swapcontext(&tasks[task], &scheduler);
	sink++;
}

TASK(0)
TASK(1)
TASK(2)

static void *schedule(void *unused)
{
	static const int order[] = { 2, 2, 0, 1, 1, 0 };

	for (int i = 0; i < 6; i++)
		swapcontext(&scheduler, &tasks[order[i]]);
	return NULL;
}

int main(void)
{
	void (*entries[])(void) = { task_0, task_1, task_2 };
	pthread_t thread;

	for (int i = 0; i < 3; i++) {
		getcontext(&tasks[i]);
		tasks[i].uc_stack = (stack_t){ .ss_sp = malloc(65536), .ss_size = 65536 };
		makecontext(&tasks[i], entries[i], 0);
		swapcontext(&scheduler, &tasks[i]);
	}
	schedule(NULL);
	pthread_create(&thread, NULL, schedule, NULL);
	return pthread_join(thread, NULL);
}
