// SPDX-License-Identifier: MIT OR Apache-2.0
/* Twelve threads each make and sort 1,500 numbers, and give way to one another. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#define THREADS 12
#define COUNT	1500

static int compare(const void *a, const void *b)
{
	return **(int **)a - **(int **)b;
}

__attribute__((noipa)) int *make(unsigned int *state)
{
	int *number = malloc(sizeof(*number));

	*number = rand_r(state);
	if (*number % 100 == 0)
		sched_yield();
	return number;
}

static void *sort(void *seed)
{
	unsigned int state = (long)seed;
	int *numbers[COUNT];

	for (int i = 0; i < COUNT; i++)
		numbers[i] = make(&state);
	qsort(numbers, COUNT, sizeof(*numbers), compare);
	return NULL;
}

int main(void)
{
	pthread_t threads[THREADS];

	for (long i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, sort, (void *)i);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	return 0;
}
