// SPDX-License-Identifier: GPL-2.0

//! Waking tasks, and making the current one wait, from contexts that can do neither directly.

use core::cell::UnsafeCell;
use kernel::{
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
};

use super::{
    callback::Callback,
    cpu::Local,
    file::Poll,
    task::{
        current_tid,
        is_dying, //
    },
    Handle, //
};

extern "C" {
    fn hypertrace_doorbell_new() -> *mut c_void;
    fn hypertrace_doorbell_free(doorbell: *mut c_void);
    fn hypertrace_doorbell_ring(doorbell: *mut c_void);
    fn hypertrace_doorbell_wake(doorbell: *mut c_void);
    fn hypertrace_doorbell_poll(doorbell: *mut c_void, file: *mut c_void, table: *mut c_void);
    fn hypertrace_doorbell_wait(doorbell: *mut c_void, blocked: *const c_void) -> c_int;
    fn hypertrace_task_work_queue(work: *mut c_void) -> bool;
}

unsafe extern "C" {
    /// Looks `task_work_add()` up, and tells whether [`TaskWork`] can be used.
    #[link_name = "hypertrace_task_work_init"]
    pub(crate) safe fn init_task_work() -> bool;
}

/// A wait queue that any context can wake. It must outlive the files that poll it.
pub(crate) struct Doorbell(Handle);

impl Doorbell {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: `drop` frees it.
        Handle::new(unsafe { hypertrace_doorbell_new() }).map(Self)
    }

    /// Wakes all waiters once interrupts are on again.
    pub(crate) fn ring(&self, _: &Local) {
        // SAFETY: The doorbell is valid.
        unsafe { hypertrace_doorbell_ring(self.0.as_ptr()) }
    }

    /// Wakes all waiters now. Task context only.
    pub(crate) fn wake(&self) {
        // SAFETY: The doorbell is valid.
        unsafe { hypertrace_doorbell_wake(self.0.as_ptr()) }
    }

    pub(crate) fn register(&self, poll: &Poll) {
        // SAFETY: The doorbell is valid, and so are the file and the table of a `Poll`.
        unsafe { hypertrace_doorbell_poll(self.0.as_ptr(), poll.file, poll.table) }
    }

    /// Sleeps while `blocked` holds. Returns `false` if the task is being killed.
    pub(crate) fn wait_while(&self, blocked: impl Fn() -> bool) -> bool {
        let callback = Callback::new(|_, _| blocked());
        // SAFETY: The doorbell is valid, and the callback is used only during the call.
        unsafe { hypertrace_doorbell_wait(self.0.as_ptr(), callback.as_ptr()) == 0 }
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        // SAFETY: The doorbell is ours, and freeing waits for a ring in flight.
        unsafe { hypertrace_doorbell_free(self.0.as_ptr()) }
    }
}

/// The shim's `struct task_work`, and what [`TaskWork::run`] needs.
///
/// # Invariants
///
/// While `tid` is not zero, the node belongs to that thread and `owner` holds a reference.
#[repr(C)]
struct Node {
    head: UnsafeCell<[usize; 2]>,
    run: unsafe extern "C" fn(*mut c_void),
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
    const NODES: usize = 1024;
    /// How many nodes, from the one that its id selects, a thread may use.
    const CHOICES: usize = 8;

    /// The closure may sleep. It is skipped in a task that is dying.
    pub(crate) fn new(closure: impl Fn() + Send + Sync + 'static) -> Result<Arc<Self>> {
        let nodes = super::table_of(Self::NODES + Self::CHOICES, || Node {
            head: UnsafeCell::new([0; 2]),
            run: Self::run,
            owner: Atomic::new(core::ptr::null()),
            tid: Atomic::new(0),
        })?;
        let closure = KBox::new(closure, GFP_KERNEL)?;
        Ok(Arc::new(Self { nodes, closure }, GFP_KERNEL)?)
    }

    /// Queues the closure for the current task, unless it is queued already or no node is free.
    pub(crate) fn queue(self: &Arc<Self>, _: &Local) {
        let tid = current_tid();
        let first = u32_as_usize(tid) % Self::NODES;
        let choices = || self.nodes.iter().skip(first).take(Self::CHOICES);
        if choices().any(|node| node.tid.load(Relaxed) == tid) || tid == 0 {
            return;
        }
        let Some(node) = choices().find(|node| node.tid.cmpxchg(0, tid, Acquire).is_ok()) else {
            return;
        };

        // INVARIANT: The node is this thread's, and gets its reference.
        node.owner.store(self.clone().into_raw(), Relaxed);
        // SAFETY: The reference keeps the node until `run`, and interrupts are off.
        if !unsafe { hypertrace_task_work_queue(core::ptr::from_ref(node).cast_mut().cast()) } {
            // SAFETY: The node was claimed above and is not queued. `self` is another reference,
            // so nothing is freed here.
            drop(unsafe { Self::release(node) });
        }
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
    unsafe extern "C" fn run(node: *mut c_void) {
        // SAFETY: By this function's requirement.
        let this = unsafe { Self::release(&*node.cast()) };
        if !is_dying() {
            (this.closure)();
        }
    }
}
