// SPDX-License-Identifier: GPL-2.0
/* A program for the tests to execute. It exits with 0 if it runs as root. */
#include <unistd.h>

#include "lib/workload.h"

int main(void)
{
	work_c(WORKER_STEPS);
	return geteuid() != 0;
}
