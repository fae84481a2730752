// SPDX-License-Identifier: MIT OR Apache-2.0
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

int fib(int n)
{
	if (n < 2)
		return n;
	return fib(n - 1) + fib(n - 2);
}

int never(int n)
{
	return n + 1;
}

int classify(int n)
{
	switch (n % 6) {
	case 0:
		return 5;
	case 1:
	case 2:
		n *= 2;
		break;
	case 7:
		return never(n);
	}
	while (n > 3)
		n -= 3;
	return n;
}

/* Exactly 2 + 2 * 1000 instructions. */
void spin(void);
asm(".text; .globl spin; .type spin, @function\n"
	"spin: mov $1000, %ecx; 1: dec %ecx; jnz 1b; ret; .size spin, . - spin");

void nap(void)
{
	usleep(50000);
}

void *worker(void *unused)
{
	prctl(PR_SET_NAME, "<a;\"b\">\n 1");
	spin();
	nap();
	return unused;
}

int main(void)
{
	pthread_t thread;
	int sum = fib(10);

	for (int i = 0; i < 20; i++)
		sum += classify(i);
	pthread_create(&thread, NULL, worker, NULL);
	pthread_join(thread, NULL);
	return !sum;
}
