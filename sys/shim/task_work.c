// SPDX-License-Identifier: GPL-2.0
#include <linux/module.h>
#include <linux/task_work.h>

#include "../shim.h"

/* The rest of the module must load in a tree that does not export task_work_add(). */
static typeof(task_work_add) *add_task_work;

bool hypertrace_task_work_init(void)
{
#ifdef MODULE
	add_task_work = symbol_get(task_work_add);
#else
	add_task_work = task_work_add;
#endif
	return add_task_work;
}

void hypertrace_task_work_exit(void)
{
}

bool hypertrace_task_work_may_postpone(void)
{
	return false;
}

int hypertrace_task_work_add(struct callback_head *work, void (*run)(struct callback_head *work))
{
	if (!add_task_work || (current->flags & PF_KTHREAD))
		return -ESRCH;
	init_task_work(work, run);
	return add_task_work(current, work, TWA_NMI_CURRENT);
}
