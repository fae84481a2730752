// SPDX-License-Identifier: MIT OR Apache-2.0
// Overloads, and a function that gcc splits into a hot and a cold part.
static volatile int sink;

__attribute__((cold, noipa)) void rare()
{
	sink--;
}

extern "C" __attribute__((noipa)) void split(int i)
{
	if (i % 10 == 0) {
		rare();
		sink = sink * 3;
	}
	sink++;
}

namespace shop
{
__attribute__((noipa)) void handle(int amount)
{
	sink += amount;
}

__attribute__((noipa)) void handle(const char *name)
{
	sink += *name;
}
} // namespace shop

int main()
{
	for (volatile int i = 0; i < 100; i++)
		split(i);
	for (volatile int i = 0; i < 3; i++)
		shop::handle(i);
	shop::handle("x");
}
