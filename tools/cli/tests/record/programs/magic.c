// SPDX-License-Identifier: MIT OR Apache-2.0
/* Aborts on the input "HT!", hangs on "zzz", and runs long on "LLL". */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static _Atomic char input[4];

void parse(const char *text)
{
	for (int i = 0; i < 3; i++)
		input[i] = text[i];
	if (input[0] == 'H' && input[1] == 'T' && input[2] == '!')
		abort();
	while (input[0] == 'z' && input[1] == 'z' && input[2] == 'z')
		pause();
	for (int i = 0; input[0] == 'L' && input[1] == 'L' && input[2] == 'L' && i < 300000; i++)
		input[3] = i;
}

#ifndef PLUGIN
int main(int argc, char **argv)
{
	char text[4] = "";

	fread(text, 1, 3, argc > 1 ? fopen(argv[1], "r") : stdin);
#ifdef HOST
	((void (*)(const char *))dlsym(dlopen("./libparser.so", RTLD_LAZY), "parse"))(text);
#else
	parse(text);
#endif
	return 0;
}
#endif
