// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Turns any dynamically linked program into a fork server, with AFL's classic
 * protocol. Each child reads the file that is standard input from its start.
 *
 *	cc -shared -fPIC -o forkserver.so forkserver.c
 *	LD_PRELOAD=./forkserver.so LD_BIND_NOW=1 PROGRAM
 */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CONTROL_FD 198
#define STATUS_FD 199

static void tell(int word)
{
	if (write(STATUS_FD, &word, sizeof(word)) != sizeof(word))
		_exit(1);
}

static void __attribute__((constructor)) serve(void)
{
	int word;

	unsetenv("LD_PRELOAD");
	tell(0);
	while (read(CONTROL_FD, &word, sizeof(word)) == sizeof(word)) {
		pid_t child = fork();

		if (!child) {
			close(CONTROL_FD);
			close(STATUS_FD);
			lseek(STDIN_FILENO, 0, SEEK_SET);
			return;
		}
		tell(child);
		if (child < 0 || waitpid(child, &word, 0) < 0)
			_exit(1);
		tell(word);
	}
	_exit(0);
}
