// SPDX-License-Identifier: MIT OR Apache-2.0
/* Calls rare() 1,000 times and often() 6,000 times. */
#include <stdio.h>

static _Atomic long sum;

void rare(int i)
{
	sum -= i;
}

void often(int i)
{
	sum += i;
}

int main(void)
{
	for (int i = 0; i < 7000; i++) {
		if (i % 7)
			often(i);
		else
			rare(i);
	}
	printf("%ld\n", (long)sum);
	return 0;
}
