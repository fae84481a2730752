// SPDX-License-Identifier: GPL-2.0

//! Work that a task does before it returns to user mode.

use kernel::{
    bindings,
    error::to_result,
    num::casts::u32_as_usize,
    prelude::*,
    sync::{
        atomic::{
            Acquire,
            Atomic,
            Relaxed,
            Release, //
        },
        Arc, //
    }, //
    types::Opaque,
};

use crate::sys::{
    cpu::Local,
    shim,
    task::{
        current_tid,
        is_dying, //
    }, //
};

shim::wrap! {
    /// Makes the current task call the scheduler before it next returns to user mode.
    pub(crate) fn reschedule_before_user_mode() = hypertrace_set_need_resched;
    /// Tells whether [`TaskWork::queue`] ever fails with `EAGAIN` on this kernel.
    pub(crate) fn may_postpone_work() -> bool = hypertrace_task_work_may_postpone;
}

/// The kernel's node, and what [`TaskWork::run`] needs.
///
/// # Invariants
///
/// While `tid` is not zero, the node belongs to that thread and `owner` holds a reference.
#[repr(C)]
struct Node {
    head: Opaque<bindings::callback_head>,
    owner: Atomic<*const TaskWork>,
    tid: Atomic<u32>,
}

/// A closure that a task runs before it next returns to user mode. It pins the module meanwhile.
pub(crate) struct TaskWork {
    /// An NMI cannot allocate. A node is in use only from queueing until the closure begins.
    nodes: KVVec<Node>,
    closure: KBox<dyn Fn() + Send + Sync>,
}

// SAFETY: By `Node`'s invariant, only the thread that has claimed a node touches its head.
unsafe impl Sync for TaskWork {}
// SAFETY: The nodes' pointers lead back to this object, which is `Sync`.
unsafe impl Send for TaskWork {}

impl TaskWork {
    const NODES: usize = 4096;
    /// How many nodes, from the one that its id selects, a thread may use.
    const CHOICES: usize = 16;

    /// The closure may sleep. It is skipped in a task that is dying.
    pub(crate) fn new(closure: impl Fn() + Send + Sync + 'static) -> Result<Arc<Self>> {
        let nodes = crate::sys::table_of(Self::NODES + Self::CHOICES, || Node {
            head: Opaque::zeroed(),
            owner: Atomic::new(core::ptr::null()),
            tid: Atomic::new(0),
        })?;
        let closure = KBox::new(closure, GFP_KERNEL)?;
        Ok(Arc::new(Self { nodes, closure }, GFP_KERNEL)?)
    }

    /// Queues the closure for the current task, unless it is queued already. Fails for a task that
    /// never returns to user mode, and if no node is free. `EAGAIN` means that it cannot be done
    /// from here, but from the task's next pass through the scheduler.
    pub(crate) fn queue(self: &Arc<Self>, _: &Local) -> Result {
        let tid = current_tid();
        if tid == 0 {
            return Err(ESRCH);
        }
        let first = u32_as_usize(tid) % Self::NODES;
        let choices = || self.nodes.iter().skip(first).take(Self::CHOICES);
        if choices().any(|node| node.tid.load(Relaxed) == tid) {
            return Ok(());
        }
        let node = choices().find(|node| node.tid.cmpxchg(0, tid, Acquire).is_ok());
        let node = node.ok_or(ENOSPC)?;

        // INVARIANT: The node is this thread's, and gets its reference.
        node.owner.store(self.clone().into_raw(), Relaxed);
        // SAFETY: The reference keeps the node until `run`, and interrupts are off.
        let status = unsafe { shim::hypertrace_task_work_add(node.head.get(), Some(Self::run)) };
        if let Err(error) = to_result(status) {
            // SAFETY: The node was claimed above and is not queued. `self` is another reference,
            // so nothing is freed here.
            drop(unsafe { Self::release(node) });
            return Err(error);
        }
        // SAFETY: The module is running. Interrupts are off, so the work cannot have run yet.
        unsafe { shim::hypertrace_module_get() };
        Ok(())
    }

    /// # Safety
    ///
    /// The current thread must have claimed `node`, and it must not be queued.
    unsafe fn release(node: &Node) -> Arc<Self> {
        // SAFETY: By `Node`'s invariant, `owner` holds a reference.
        let owner = unsafe { Arc::from_raw(node.owner.load(Relaxed)) };
        node.tid.store(0, Release);
        owner
    }

    /// # Safety
    ///
    /// `node` must be a node that was queued for the current thread and has been taken off.
    unsafe extern "C" fn run(node: *mut bindings::callback_head) {
        // SAFETY: By this function's requirement.
        let this = unsafe { Self::release(&*node.cast()) };
        if !is_dying() {
            (this.closure)();
        }
        drop(this);
        // SAFETY: `queue` took the reference. For the return, see `TaskWorkSupport`.
        unsafe { shim::hypertrace_module_put() };
    }
}

/// What [`TaskWork`] needs of the kernel, for the life of the module.
pub(crate) struct TaskWorkSupport {
    is_available: bool,
}

impl TaskWorkSupport {
    pub(crate) fn new() -> Self {
        // SAFETY: The function requires nothing.
        let is_available = unsafe { shim::hypertrace_task_work_init() };
        Self { is_available }
    }

    pub(crate) fn is_available(&self) -> bool {
        self.is_available
    }
}

impl Drop for TaskWorkSupport {
    /// Also waits for tasks that have let go of the module but are still in its code.
    fn drop(&mut self) {
        // SAFETY: The functions require nothing.
        unsafe {
            shim::hypertrace_task_work_exit();
            shim::hypertrace_synchronize_rcu_tasks();
        }
    }
}
