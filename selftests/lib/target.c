// SPDX-License-Identifier: GPL-2.0
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device.h"
#include "machine.h"
#include "target.h"

struct target target_create(void (*body)(void))
{
	struct rlimit no_core = {};
	int gate[2], ready[2], pid;
	char byte;

	must(!pipe(gate) && !pipe(ready));
	pid = fork();
	must(pid >= 0);
	if (!pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		setrlimit(RLIMIT_CORE, &no_core);
		dup2(gate[0], STDIN_FILENO);
		closefrom(STDERR_FILENO + 1);
		if (read(STDIN_FILENO, &byte, 1) == 1)
			body();
		_exit(0);
	}
	close(gate[0]);
	close(ready[1]);
	/* The pipe ends when the child has closed everything. */
	must(!read(ready[0], &byte, 1));
	close(ready[0]);
	return (struct target){ pid, gate[1] };
}

void target_start(struct target target)
{
	must(write(target.gate, "", 1) == 1);
}

int target_wait(struct target target)
{
	int status;

	must(waitpid(target.pid, &status, 0) == target.pid);
	close(target.gate);
	return status;
}

int target_run(struct target target)
{
	target_start(target);
	return target_wait(target);
}

int run_in_child(void (*body)(void))
{
	return target_run(target_create(body));
}

bool target_has_ended(struct target target)
{
	siginfo_t info = {};

	must(!waitid(P_PID, target.pid, &info, WEXITED | WNOHANG | WNOWAIT));
	return info.si_pid;
}

static bool sleeps(int pid)
{
	char path[32], line[256];
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	file = fopen(path, "r");
	must(file && fgets(line, sizeof(line), file));
	fclose(file);
	return strchr("SDI", strrchr(line, ')')[2]);
}

void target_await_sleep(struct target target)
{
	/* Twice, so that a brief wait for a page does not count. */
	for (int times = 0; times < 2; times = sleeps(target.pid) ? times + 1 : 0) {
		must(!target_has_ended(target));
		sleep_ms(20);
	}
}

static void *call(void *body)
{
	((void (*)(void))body)();
	return NULL;
}

void run_in_thread(void (*body)(void))
{
	pthread_t thread;

	must(!pthread_create(&thread, NULL, call, body));
	must(!pthread_join(thread, NULL));
}

void exec_worker(void)
{
	must(!execl(beside_us("worker"), "worker", NULL));
}
