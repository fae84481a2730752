// SPDX-License-Identifier: MIT OR Apache-2.0
#include "model.h"

int main(void)
{
	asm volatile("ptwriteq %0" : : "r"(0x2aul));
	model_overflow(MODEL_THIS_CPU, 1, 10);
	for (int i = 0; i < 1000; i++)
		;
	return 0;
}
