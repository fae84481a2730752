// SPDX-License-Identifier: MIT OR Apache-2.0
/* An ordinary program that counts its own calls, so that the trace can be checked against it. */
#include <stdio.h>
#include <stdlib.h>

#define COUNT 100

static int fibonacci_calls, compare_calls;

static int fibonacci(int n)
{
	fibonacci_calls++;
	return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

static int compare(const void *a, const void *b)
{
	compare_calls++;
	return *(const int *)a - *(const int *)b;
}

int main(void)
{
	int numbers[COUNT], step = fibonacci(20);

	for (int i = 0; i < COUNT; i++)
		numbers[i] = i * step % 101;
	qsort(numbers, COUNT, sizeof(*numbers), compare);
	printf("By its own count, the demo called fibonacci %d times and compare %d times.\n",
	       fibonacci_calls, compare_calls);
	return 0;
}
