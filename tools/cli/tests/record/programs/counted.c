// SPDX-License-Identifier: MIT OR Apache-2.0
/* outer() runs 7 times, and in all calls inner() 77 times by a pointer and getppid() 7 times. */
#include <unistd.h>

static _Atomic int sink;

void inner(void)
{
	sink++;
}

static void (*_Atomic pointer)(void) = inner;

void outer(void)
{
	for (_Atomic int i = 0; i < 11; i++)
		pointer();
	sink += getppid();
}

int main(void)
{
	for (_Atomic int i = 0; i < 7; i++)
		outer();
	return 0;
}
