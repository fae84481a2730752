// SPDX-License-Identifier: MIT OR Apache-2.0
/* entry(n) calls the function LEAF n times. */
static _Atomic long sink;

static __attribute__((noipa)) void LEAF(void)
{
	sink++;
}

void entry(long n)
{
	while (n--)
		LEAF();
}
