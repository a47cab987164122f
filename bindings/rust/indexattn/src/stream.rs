use std::ffi::c_void;
use std::marker::PhantomData;
use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use crate::error::{check, check_record};
use crate::layout::compact_strides;
use crate::{sys, Buffer, Context, Element, Error, Operator, OwnedBuffer, RawLaunch, Result};
use crate::{Tensor, TensorMut};

/// A queue of work on a context's device, with its own workspace and fault record.
///
/// A CPU context has streams too, so one program serves both devices. A stream keeps its context
/// alive. `'raw` bounds only one that was adopted.
#[derive(Debug)]
pub struct Stream<'raw> {
    context: Context,
    raw: *mut c_void,
    owned: bool,
    workspace: Mutex<OwnedBuffer<u8>>,
    faults: OwnedBuffer<i64>,
    _raw: PhantomData<&'raw ()>,
}

/// A stream that borrows nothing, so a struct can hold it beside its context.
pub type OwnedStream = Stream<'static>;

// SAFETY: a CUDA stream belongs to no thread.
unsafe impl Send for Stream<'_> {}
// SAFETY: as above, and only a scope, which has the stream by `&mut`, touches the fault record.
unsafe impl Sync for Stream<'_> {}

/// Marks a view that only the [`Scope`] which made it can use.
#[derive(Debug)]
pub struct Scoped<'scope>(PhantomData<&'scope mut &'scope ()>);

/// Lends buffers to a stream, and enqueues operators on it. See [`Stream::scope`].
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope, 'raw: 'env> {
    stream: &'env Stream<'raw>,
    // Invariant, as in `std::thread::Scope`, so that no other lifetime can stand in for either.
    _lifetimes: PhantomData<(Scoped<'scope>, &'env mut &'env ())>,
    _one_thread: PhantomData<*mut ()>,
}

impl<'raw> Stream<'raw> {
    /// A new stream on the context's device.
    pub fn new(context: &Context) -> Result<Self> {
        // SAFETY: every device has the default stream.
        let mut stream = unsafe { Self::adopt(context, null_mut()) }?;
        // SAFETY: the context is alive, and the other pointer is to a local.
        check(unsafe { sys::ixa_stream_create(context.raw(), &mut stream.raw) })?;
        stream.owned = true;
        Ok(stream)
    }

    /// Runs on a `cudaStream_t` that something else owns, after the work that it already holds.
    ///
    /// # Safety
    /// `raw` is null, or a stream of the context's GPU that lasts for `'raw`. It captures no graph
    /// during a scope; [`Context::enqueue`] serves that.
    pub unsafe fn adopt(context: &Context, raw: *mut c_void) -> Result<Self> {
        let workspace = Mutex::new(Buffer::uninitialized(context, 0)?);
        let (faults, context) = (Buffer::zeros(context, 2)?, context.clone());
        Ok(Self { context, raw, owned: false, workspace, faults, _raw: PhantomData })
    }

    /// The `cudaStream_t`, for other libraries to enqueue on. It is null on the CPU.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw
    }

    /// The context that the stream runs on.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Blocks until all the stream's work has finished, other libraries' too.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.context.wait(self.raw) }
    }

    /// Waits, then reports and forgets the faults of this GPU's [`Context::enqueue`] calls that
    /// were given no record.
    pub fn check_faults(&self) -> Result<()> {
        // SAFETY: the context and the stream are alive.
        check(unsafe { sys::ixa_faults_check(self.context.raw(), self.raw) })
    }

    /// Calls `body`, then waits for all that it enqueued, even if it fails or panics. Faults that
    /// the operators met become an error.
    ///
    /// ```
    /// # use indexattn::{operators::Topk, Buffer, Context, Stream};
    /// # let context = Context::cpu()?;
    /// let scores = Buffer::from_slice(&context, &[0.5f32, 3.0, -1.0, 2.0])?;
    /// let mut best = Buffer::<i32>::zeros(&context, 2)?;
    /// Stream::new(&context)?.scope(|scope| {
    ///     let scores = scope.read(&scores, &[1, 4])?;
    ///     scope.run(Topk::new(&scores, 2).indices(&mut scope.write(&mut best, &[1, 2])?))
    /// })?;
    /// assert_eq!(best.to_vec()?, [1, 3]);
    /// # Ok::<(), indexattn::Error>(())
    /// ```
    ///
    /// Work outlives the call that enqueued it, so a buffer stays lent until the scope ends. It
    /// cannot be freed before then:
    ///
    /// ```compile_fail,E0597
    /// # use indexattn::{Buffer, Context, Stream};
    /// # let context = Context::cpu()?;
    /// Stream::new(&context)?.scope(|scope| {
    ///     let short_lived = Buffer::<f32>::zeros(&context, 4)?;
    ///     scope.read(&short_lived, &[4]).map(drop)
    /// })?;
    /// # Ok::<(), indexattn::Error>(())
    /// ```
    ///
    /// Nor can the host read it while the stream may be writing it:
    ///
    /// ```compile_fail,E0502
    /// # use indexattn::{Buffer, Context, Stream};
    /// # let context = Context::cpu()?;
    /// let mut buffer = Buffer::<f32>::zeros(&context, 4)?;
    /// Stream::new(&context)?.scope(|scope| {
    ///     drop(scope.write(&mut buffer, &[4])?);
    ///     buffer.to_vec()
    /// })?;
    /// # Ok::<(), indexattn::Error>(())
    /// ```
    ///
    /// A view cannot leave its scope:
    ///
    /// ```compile_fail
    /// # use indexattn::{Buffer, Context, Stream};
    /// # let context = Context::cpu()?;
    /// let buffer = Buffer::<f32>::zeros(&context, 4)?;
    /// let escaped = Stream::new(&context)?.scope(|scope| scope.read(&buffer, &[4]))?;
    /// # Ok::<(), indexattn::Error>(())
    /// ```
    ///
    /// Nor can another stream use it, which would race:
    ///
    /// ```compile_fail,E0521
    /// # use indexattn::{operators::Topk, Buffer, Context, Stream};
    /// # let context = Context::cpu()?;
    /// let mut buffer = Buffer::<f32>::zeros(&context, 4)?;
    /// Stream::new(&context)?.scope(|outer| {
    ///     let scores = outer.write(&mut buffer, &[1, 4])?;
    ///     Stream::new(&context)?.scope(|inner| inner.run(Topk::new(&scores, 2)))
    /// })?;
    /// # Ok::<(), indexattn::Error>(())
    /// ```
    ///
    /// And a view of a slice, whose borrow may end at once, cannot be enqueued:
    ///
    /// ```compile_fail,E0277
    /// # use indexattn::{operators::Topk, Context, Stream, Tensor};
    /// # let context = Context::cpu()?;
    /// let scores = Tensor::new(&[0.0f32; 4], &[1, 4])?;
    /// Stream::new(&context)?.scope(|scope| scope.run(Topk::new(&scores, 2)))?;
    /// # Ok::<(), indexattn::Error>(())
    /// ```
    pub fn scope<'env, F, T>(&'env mut self, body: F) -> Result<T>
    where
        F: for<'scope> FnOnce(&'scope Scope<'scope, 'env, 'raw>) -> Result<T>,
    {
        self.try_scope(body)
    }

    /// [`scope`](Self::scope), for a body with an error type of its own.
    pub fn try_scope<'env, F, T, E>(&'env mut self, body: F) -> std::result::Result<T, E>
    where
        F: for<'scope> FnOnce(&'scope Scope<'scope, 'env, 'raw>) -> std::result::Result<T, E>,
        E: From<Error>,
    {
        let scope = Scope { stream: self, _lifetimes: PhantomData, _one_thread: PhantomData };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let finished = scope.stream.finish();
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        finished?;
        Ok(value)
    }

    /// Waits for a scope's work, then reads and clears its fault record.
    fn finish(&self) -> Result<()> {
        let (mut record, on_device) = ([0; 2], self.faults.as_ptr());
        // SAFETY: the record has two words, which only this stream's work uses.
        unsafe {
            self.faults.copy(record.as_mut_ptr(), on_device, 2, self.raw)?;
            if record != [0; 2] {
                self.faults.copy(on_device, [0; 2].as_ptr(), 2, self.raw)?;
            }
        }
        check_record(record)
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: every scope has waited, and CUDA lets other libraries' work finish.
            unsafe { sys::ixa_stream_destroy(self.context.raw(), self.raw) };
        }
    }
}

impl<'scope> Scope<'scope, '_, '_> {
    /// The `cudaStream_t`. Work that another library enqueues there runs in order with the
    /// operators, and may use the scope's views: the scope waits for it too.
    pub fn raw_stream(&self) -> *mut c_void {
        self.stream.raw
    }

    /// Lends all of a buffer as a row-major input.
    pub fn read<T: Element>(
        &self,
        buffer: &'scope Buffer<T>,
        shape: &[usize],
    ) -> Result<Tensor<'scope, Scoped<'scope>>> {
        self.read_strided(buffer, 0, shape, &compact_strides(shape, buffer.len())?)
    }

    /// Lends a buffer as an input that starts at element `offset` and has the given strides.
    pub fn read_strided<T: Element>(
        &self,
        buffer: &'scope Buffer<T>,
        offset: usize,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Tensor<'scope, Scoped<'scope>>> {
        Tensor::over(buffer.memory(offset), shape, strides)
    }

    /// Lends all of a buffer as a row-major output, which later operators may also read.
    pub fn write<T: Element>(
        &self,
        buffer: &'scope mut Buffer<T>,
        shape: &[usize],
    ) -> Result<TensorMut<'scope, Scoped<'scope>>> {
        let strides = compact_strides(shape, buffer.len())?;
        self.write_strided(buffer, 0, shape, &strides)
    }

    /// Lends a buffer as an output that starts at element `offset` and has the given strides.
    pub fn write_strided<T: Element>(
        &self,
        buffer: &'scope mut Buffer<T>,
        offset: usize,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<TensorMut<'scope, Scoped<'scope>>> {
        TensorMut::over(buffer.memory(offset), shape, strides)
    }

    /// Enqueues an operator. If the stream's workspace must grow, it first waits for earlier work.
    pub fn run<O: Operator<Scoped<'scope>>>(&self, operator: O) -> Result<()> {
        let Stream { context, raw, workspace, faults, .. } = self.stream;
        let preferred = context.workspace_size(&operator)?.preferred;
        let mut workspace = workspace.lock().unwrap_or_else(PoisonError::into_inner);
        if workspace.len() < preferred {
            self.stream.wait()?;
            *workspace = Buffer::uninitialized(context, preferred)?;
        }
        let launch = RawLaunch {
            stream: *raw,
            workspace: Some(&mut TensorMut::over(workspace.memory(0), &[workspace.len()], &[1])?),
            faults: Some(&mut TensorMut::over(faults.memory(0), &[2], &[1])?),
        };
        // SAFETY: the views' buffers are lent to this stream until `Stream::scope` has waited.
        unsafe { context.enqueue(operator, launch) }
    }
}
