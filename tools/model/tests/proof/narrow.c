// SPDX-License-Identifier: GPL-2.0-or-later
/* A 32-bit program that needs no library. */

int fib(int n)
{
	return n < 2 ? n : fib(n - 1) + fib(n - 2);
}

void _start(void)
{
	fib(15);
	asm volatile("int $0x80" : : "a"(1), "b"(0));
}
