// SPDX-License-Identifier: GPL-2.0
/*
 * Stands in for shim/task_work.c where task_work_add() is not exported.
 *
 * The last fput() of a file queues task work, from which the kernel calls the file's release
 * method. So the work rides on a spare file, which no descriptor ever leads to. fput() does that
 * only in task context. From an interrupt, the caller must try again in the scheduler.
 */
#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/fs.h>
#include <linux/irq_work.h>
#include <linux/percpu.h>
#include <linux/sched.h>
#include <linux/task_work.h>
#include <linux/workqueue.h>

#include "../shim.h"

/* No lock guards these, since a kprobe's handler may interrupt its holder. */
static struct file *spares[64];
static bool is_out_of_files;

static bool add_spare(void);

static int run_work(struct inode *inode, struct file *file)
{
	struct callback_head *work = file->private_data;

	if (work) {
		add_spare();
		work->func(work);
	}
	return 0;
}

/* No owner, or the spares would pin the module. Queued work has a reference of its own. */
static const struct file_operations spare_operations = { .release = run_work };

static bool add_spare(void)
{
	struct file *file = anon_inode_getfile("[hypertrace]", &spare_operations, NULL, O_RDONLY);

	WRITE_ONCE(is_out_of_files, IS_ERR(file));
	if (IS_ERR(file))
		return false;
	for (int i = 0; i < ARRAY_SIZE(spares); i++)
		if (!READ_ONCE(spares[i]) && !cmpxchg(&spares[i], NULL, file))
			return true;
	__fput_sync(file);
	return false;
}

static struct file *take_spare(void)
{
	struct file *file = NULL;

	for (int i = 0; i < ARRAY_SIZE(spares) && !file; i++)
		if (READ_ONCE(spares[i]))
			file = xchg(&spares[i], NULL);
	return file;
}

/* Tasks that block in the kernel with their work queued give no file back meanwhile. */
static void refill(struct work_struct *unused)
{
	while (add_spare())
		;
}

static DECLARE_WORK(refill_work, refill);

static void request_refill(struct irq_work *unused)
{
	queue_work(system_dfl_wq, &refill_work);
}

static DEFINE_IRQ_WORK(refill_request, request_refill);

static void do_nothing(struct irq_work *unused)
{
}

static DEFINE_PER_CPU(struct irq_work, self_interrupt) = IRQ_WORK_INIT(do_nothing);

bool hypertrace_task_work_init(void)
{
	refill(NULL);
	return true;
}

void hypertrace_task_work_exit(void)
{
	struct file *file;
	int cpu;

	for_each_possible_cpu(cpu)
		irq_work_sync(per_cpu_ptr(&self_interrupt, cpu));
	irq_work_sync(&refill_request);
	cancel_work_sync(&refill_work);
	while ((file = take_spare()))
		__fput_sync(file);
}

bool hypertrace_task_work_may_postpone(void)
{
	return true;
}

int hypertrace_task_work_add(struct callback_head *work, void (*run)(struct callback_head *work))
{
	struct file *file;

	/* For these, fput() would hand the file to a worker thread. */
	if (current->flags & (PF_KTHREAD | PF_EXITING))
		return -ESRCH;
	if (in_interrupt()) {
		/* An NMI returns to user mode without a look at the task's flags. */
		irq_work_queue(this_cpu_ptr(&self_interrupt));
		return -EAGAIN;
	}
	file = take_spare();
	if (!file) {
		irq_work_queue(&refill_request);
		return READ_ONCE(is_out_of_files) ? -ENFILE : -EAGAIN;
	}
	init_task_work(work, run);
	file->private_data = work;
	fput(file);
	return 0;
}
