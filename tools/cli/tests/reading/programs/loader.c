// SPDX-License-Identifier: MIT OR Apache-2.0
// Loads each library that it is given, one after the other and thus at the same address.

#include <dlfcn.h>

typedef void (*function_t)(void);

int main(int count, char **arguments)
{
	for (int i = 1; i < count; i++) {
		void *library = dlopen(arguments[i], RTLD_NOW);
		function_t enter = dlsym(library, "enter");

		enter();
		dlclose(library);
	}
	return 0;
}
