/* SPDX-License-Identifier: GPL-2.0 */
#include <linux/freezer.h>
#include <linux/poll.h>
#include <linux/task_work.h>
#include <linux/wait.h>

struct doorbell {
	struct irq_work work;
	wait_queue_head_t queue;
};

static void on_ring(struct irq_work *work)
{
	wake_up_all(&container_of(work, struct doorbell, work)->queue);
}

struct doorbell *hypertrace_doorbell_new(void)
{
	struct doorbell *doorbell = kzalloc_obj(*doorbell, GFP_KERNEL_ACCOUNT);

	if (!doorbell)
		return ERR_PTR(-ENOMEM);
	init_irq_work(&doorbell->work, on_ring);
	init_waitqueue_head(&doorbell->queue);
	return doorbell;
}

void hypertrace_doorbell_free(struct doorbell *doorbell)
{
	irq_work_sync(&doorbell->work);
	kfree(doorbell);
}

void hypertrace_doorbell_ring(struct doorbell *doorbell)
{
	irq_work_queue(&doorbell->work);
}

void hypertrace_doorbell_wake(struct doorbell *doorbell)
{
	if (wq_has_sleeper(&doorbell->queue))
		wake_up_all(&doorbell->queue);
}

void hypertrace_doorbell_poll(struct doorbell *doorbell, struct file *file,
			      struct poll_table_struct *table)
{
	poll_wait(file, &doorbell->queue, table);
}

int hypertrace_doorbell_wait(struct doorbell *doorbell, const struct callback *blocked)
{
	return wait_event_state(doorbell->queue, !call(blocked, 0, 0, 0),
				(TASK_KILLABLE | TASK_FREEZABLE));
}

/* Mainline does not export task_work_add(), and the rest of the module must load without it. */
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

/* As Node in wait.rs. */
struct task_work {
	struct callback_head head;
	void (*run)(struct task_work *work);
};

static void on_task_work(struct callback_head *head)
{
	struct task_work *work = container_of(head, struct task_work, head);

	work->run(work);
	module_put(THIS_MODULE);
}

bool hypertrace_task_work_queue(struct task_work *work)
{
	if (!add_task_work || (current->flags & PF_KTHREAD))
		return false;
	init_task_work(&work->head, on_task_work);
	if (add_task_work(current, &work->head, TWA_NMI_CURRENT))
		return false;
	/* Interrupts are off, so the work cannot have run yet. */
	__module_get(THIS_MODULE);
	return true;
}
