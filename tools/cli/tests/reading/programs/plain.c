// SPDX-License-Identifier: MIT OR Apache-2.0
// Needs no library, so that it builds for any word size, and raw streams need just one image.

#ifndef ROUNDS
#define ROUNDS 25
#endif

int sink;

static __attribute__((noipa)) void work(void)
{
	sink++;
}

void _start(void)
{
	for (int i = 0; i < ROUNDS; i++)
		work();
#ifdef __x86_64__
	asm volatile("syscall" : : "a"(60), "D"(0));
#else
	asm volatile("int $0x80" : : "a"(1), "b"(0));
#endif
}
