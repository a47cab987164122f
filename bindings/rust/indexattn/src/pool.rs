use std::ffi::c_void;
use std::fmt;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::process::abort;

use crate::sys;

type Run = dyn Fn(usize, &(dyn Fn() + Sync)) + Send + Sync;

/// A host's closure, in the form of `ixa_run_on_pool`. A panic in it never unwinds, but aborts.
pub(crate) struct Pool(AssertUnwindSafe<Box<Run>>);

struct Work(*mut c_void);

// SAFETY: the library lets any number of threads take part in its work.
unsafe impl Sync for Work {}

impl Pool {
    pub(crate) fn new(run: Box<Run>) -> Self {
        Self(AssertUnwindSafe(run))
    }

    /// # Safety
    /// `pool` points to a live `Pool`, and the rest are the library's arguments.
    pub(crate) unsafe extern "C" fn run(
        pool: *mut c_void,
        threads: i32,
        task: sys::ixa_task,
        work: *mut c_void,
    ) {
        // SAFETY: the caller's promise.
        let (Self(run), task) = unsafe { (&*pool.cast::<Self>(), task.unwrap_unchecked()) };
        let work = &Work(work);
        let take_part = || {
            let Work(work) = work;
            // SAFETY: the closure is borrowed only until `run` returns, and the work lasts longer.
            unsafe { task(*work) }
        };
        catch_unwind(|| run(threads as usize, &take_part)).unwrap_or_else(|_| abort());
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Pool")
    }
}
