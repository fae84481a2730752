// SPDX-License-Identifier: GPL-2.0
/*
 * What the Rust side cannot reach: inline functions, macros and unbound headers.
 *
 * Only integers and opaque pointers cross. Each function is declared, and its contract stated, by
 * its wrapper in sys/.
 */
#include <linux/kernel.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/smp.h>

/* The head of a Rust closure: Callback in callback.rs. */
struct callback {
	bool (*call)(const struct callback *self, u32 cpu, u32 what, u64 a, u64 b);
};

static bool call(const struct callback *callback, u32 what, u64 a, u64 b)
{
	guard(irqsave)();
	return callback->call(callback, smp_processor_id(), what, a, b);
}

#include "shim/cpu.h"
#include "shim/freeze.h"
#include "shim/exports.h"
#include "shim/machine.h"
#include "shim/memory.h"
#include "shim/perf.h"
#include "shim/probe.h"
#include "shim/task.h"
#include "shim/wait.h"
