// SPDX-License-Identifier: MIT OR Apache-2.0
/* An interpreter whose eight handlers jump to one another, 803 times in all. */
#define HANDLER(n) static void op_##n(int left) { count[n]++; next(left); }

static void (*_Atomic table[8])(int);
static _Atomic int count[8];

static inline void next(int left)
{
	if (left)
		table[left % 8](left - 1);
}

HANDLER(0) HANDLER(1) HANDLER(2) HANDLER(3) HANDLER(4) HANDLER(5) HANDLER(6) HANDLER(7)

int main(void)
{
	void (*handlers[])(int) = { op_0, op_1, op_2, op_3, op_4, op_5, op_6, op_7 };

	for (int i = 0; i < 8; i++)
		table[i] = handlers[i];
	table[0](803);
	return 0;
}
