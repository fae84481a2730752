/* SPDX-License-Identifier: GPL-2.0 */
/* How the tests drive hypertrace_client.ko, a module that uses the driver from the kernel. */
#ifndef HYPERTRACE_SELFTESTS_CLIENT_H
#define HYPERTRACE_SELFTESTS_CLIENT_H

#include <linux/hypertrace.h>

enum client_function {
	/* The functions of hypertrace_kernel.h that work in any context. */
	CLIENT_LBR_CHECK,
	CLIENT_LBR_SAVE,
	CLIENT_LBR_PRINT,
	CLIENT_LBR_RESTORE,
	CLIENT_LBR_RESTORE_BY_FILTER,
	CLIENT_PT_PAUSE,
	CLIENT_PT_RESUME,
	CLIENT_USES_VM_CONTROLS,

	/* Takes a set of enum client_hypervisor. */
	CLIENT_REGISTER,
	CLIENT_UNREGISTER,
	/* How many CPUs have their VM controls on, and how often a guest register was written. */
	CLIENT_VM_CONTROLS,
	CLIENT_GUEST_WRITES,
	/* The end of a watch returns how many pages were freed while PT led to them. */
	CLIENT_WATCH,
	CLIENT_END_WATCH,
	/* Calls client_landmark(), which sleeps for so many milliseconds. */
	CLIENT_LANDMARK,
	CLIENT_OOPS,
	CLIENT_PANIC,
};

enum client_context {
	CLIENT_IN_TASK,
	CLIENT_IN_IRQ,
	CLIENT_IN_NMI,
	/* An NMI on the other of CPUs 0 and 1, whatever that is doing. */
	CLIENT_IN_REMOTE_NMI,
};

enum client_hypervisor {
	CLIENT_IS_GUEST = 1 << 0,
	CLIENT_LACKS_CONTROLS = 1 << 1,
	/* Shifted left by the index of the callback to leave out. */
	CLIENT_OMIT_CALLBACK = 1 << 4,
};

struct client_call {
	__u32 function;
	__u32 context;
	__u32 argument;
	__s32 result;
	/* Of the jump that CLIENT_LBR_SAVE takes just before it saves. */
	__aligned_u64 jump_address;
	struct hypertrace_lbr_snapshot snapshot;
};

#define CLIENT_CALL	_IOWR(HYPERTRACE_TYPE, 0xff, struct client_call)

#ifdef __KERNEL__
int client_register(u32 options);
void client_unregister(void);
int client_vm_controls(void);
int client_guest_writes(void);
int client_watch(void);
int client_end_watch(void);
void client_landmark(unsigned int milliseconds);
#else
#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "../lib/check.h"

static inline struct client_call client_in(__u32 context, __u32 function, __u32 argument)
{
	struct client_call call = { function, context, argument };
	int fd = open("/dev/hypertrace_client", O_RDWR);

	must(fd >= 0 && !ioctl(fd, CLIENT_CALL, &call));
	close(fd);
	return call;
}

static inline int client(__u32 function, __u32 argument)
{
	return client_in(CLIENT_IN_TASK, function, argument).result;
}
#endif

#endif
