use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use crate::error::{check, check_record, copy_text};
use crate::operator::sized;
use crate::operators::Tier;
use crate::pool::Pool;
use crate::{sys, Host, Operator, Raw, Result, TensorMut};

/// Where a context runs, or a tensor lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The host.
    #[default]
    Cpu,
    /// The GPU with this CUDA ordinal.
    Cuda(u16),
}

impl Device {
    pub(crate) fn raw(self) -> sys::DLDevice {
        match self {
            Self::Cpu => sys::DLDevice { device_type: sys::kDLCPU, device_id: 0 },
            Self::Cuda(id) => sys::DLDevice { device_type: sys::kDLCUDA, device_id: id.into() },
        }
    }
}

/// How to make a [`Context`]. The default is the CPU at its best tier.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The device.
    pub device: Device,
    /// The highest tier to use. The variable `IXA_MAX_TIER` also caps it.
    pub max_tier: Tier,
    /// The most threads that a CPU call uses; 0 follows OpenMP's setting.
    pub num_threads: u16,
}

impl Options {
    /// Sets the device.
    #[must_use]
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Sets the highest tier.
    #[must_use]
    pub fn max_tier(self, max_tier: Tier) -> Self {
        Self { max_tier, ..self }
    }

    /// Sets the most threads.
    #[must_use]
    pub fn num_threads(self, num_threads: u16) -> Self {
        Self { num_threads, ..self }
    }
}

/// What a context's calls use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The processor's name.
    pub name: String,
    /// The tier's name, such as "avx2" or "sm_90a".
    pub tier: String,
    /// The threads of a CPU call, or the GPU's multiprocessors.
    pub processors: usize,
}

/// The bytes of scratch for one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkspaceSize {
    /// What the call needs.
    pub minimum: usize,
    /// What it can put to use.
    pub preferred: usize,
}

/// Where and with what [`Context::enqueue`] runs.
pub struct RawLaunch<'a, 'memory> {
    /// A `cudaStream_t`, or null.
    pub stream: *mut c_void,
    /// Bytes of scratch, which a CUDA call needs if its minimum is not 0.
    pub workspace: Option<&'a mut TensorMut<'memory, Raw>>,
    /// The fault record, two `i64`, for [`Faults::from_record`](crate::Faults::from_record).
    pub faults: Option<&'a mut TensorMut<'memory, Raw>>,
}

/// One device and tier. Threads may share it, and a clone is the same context.
#[derive(Clone, Debug)]
pub struct Context(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    raw: *mut sys::ixa_context,
    device: Device,
    /// `raw` points to it.
    _pool: Option<Arc<Pool>>,
}

// SAFETY: a C context never changes and belongs to no thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Context {
    /// The CPU, at its best tier.
    pub fn cpu() -> Result<Self> {
        Self::new(Options::default())
    }

    /// A GPU, at its best tier.
    pub fn cuda(ordinal: u16) -> Result<Self> {
        Self::new(Options { device: Device::Cuda(ordinal), ..Options::default() })
    }

    /// A context with the given options.
    pub fn new(options: Options) -> Result<Self> {
        Self::open(options, None)
    }

    /// A CPU context whose calls run on the host's threads in place of OpenMP's. The options need
    /// `num_threads`.
    ///
    /// `run(threads, task)` calls `task` on up to that many threads, best with the calling thread
    /// among them. The caller then does whatever work is left. A panic in `run` aborts the process.
    ///
    /// ```
    /// # use indexattn::{Context, Options};
    /// let context = Context::with_thread_pool(Options::default().num_threads(4), |threads, task| {
    ///     std::thread::scope(|scope| {
    ///         for _ in 1..threads {
    ///             scope.spawn(task);
    ///         }
    ///         task();
    ///     })
    /// })?;
    /// # Ok::<(), indexattn::Error>(())
    /// ```
    pub fn with_thread_pool<F>(options: Options, run: F) -> Result<Self>
    where
        F: Fn(usize, &(dyn Fn() + Sync)) + Send + Sync + 'static,
    {
        Self::open(options, Some(Arc::new(Pool::new(Box::new(run)))))
    }

    fn open(options: Options, pool: Option<Arc<Pool>>) -> Result<Self> {
        let device = options.device.raw();
        let raw_options = sys::ixa_context_options {
            device_type: device.device_type as i32,
            device_id: device.device_id,
            max_tier: options.max_tier as i32,
            num_threads: options.num_threads.into(),
            run_on_pool: pool.is_some().then_some(Pool::run),
            pool: pool.as_ref().map_or(null(), Arc::as_ptr).cast_mut().cast(),
            ..sized!(ixa_context_options)
        };
        let mut raw = null_mut();
        // SAFETY: both pointers are to locals, and the handle keeps the pool.
        check(unsafe { sys::ixa_context_create(&raw_options, &mut raw) })?;
        Ok(Self(Arc::new(Handle { raw, device: options.device, _pool: pool })))
    }

    pub(crate) fn raw(&self) -> *const sys::ixa_context {
        self.0.raw
    }

    /// The device that this context runs on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The processor and the tier in use.
    pub fn info(&self) -> Result<Info> {
        let mut info = sized!(ixa_context_info);
        // SAFETY: the context is alive, and on success both names are C strings.
        unsafe {
            check(sys::ixa_context_describe(self.raw(), &mut info))?;
            Ok(Info {
                name: copy_text(info.name),
                tier: copy_text(sys::ixa_tier_name(info.tier)),
                processors: info.processors as usize,
            })
        }
    }

    /// Runs an operator on slices, and returns when it has finished. A GPU's context refuses them.
    pub fn run<O: Operator<Host>>(&self, operator: O) -> Result<()> {
        let mut record = [0i64; 2];
        let mut faults = TensorMut::from_ptr(record.as_mut_ptr(), Device::Cpu, &[2], &[1])?;
        let faults = (self.device() == Device::Cpu).then_some(&mut faults);
        // SAFETY: the builder borrows checked views of slices, and only the CPU accepts those, so
        // the call is over before the borrows are.
        unsafe {
            self.enqueue(operator, RawLaunch { stream: null_mut(), workspace: None, faults })
        }?;
        check_record(record)
    }

    /// Checks an operator's arguments, and gives its scratch sizes.
    pub fn workspace_size<M, O: Operator<M>>(&self, operator: &O) -> Result<WorkspaceSize> {
        let (mut minimum, mut preferred) = (0, 0);
        // SAFETY: this reads the descriptions that the builder borrows, and no tensor's data.
        check(unsafe { O::MEASURE(self.raw(), operator.args(), &mut minimum, &mut preferred) })?;
        Ok(WorkspaceSize { minimum: minimum as usize, preferred: preferred as usize })
    }

    /// The kernel that a call would get. Its name starts with "general" if it is not tuned.
    pub fn kernel_name<M, O: Operator<M>>(&self, operator: &O) -> Result<String> {
        let mut name = null();
        // SAFETY: this reads only descriptions, as above, and on success the name is a C string.
        unsafe {
            check(O::NAME_KERNEL(self.raw(), operator.args(), &mut name))?;
            Ok(copy_text(name))
        }
    }

    /// Enqueues an operator on a stream of the caller's, which may be capturing a CUDA graph.
    ///
    /// # Safety
    /// The stream and all the tensors must be valid and on this device until the work has run,
    /// with every replay of a graph. Until then, other streams and the host must neither touch what
    /// it writes nor write what it reads.
    pub unsafe fn enqueue<M, O: Operator<M>>(&self, operator: O, launch: RawLaunch) -> Result<()> {
        let launch = sys::ixa_launch {
            stream: launch.stream,
            workspace: launch.workspace.map_or(null_mut(), TensorMut::as_raw_mut),
            faults: launch.faults.map_or(null_mut(), TensorMut::as_raw_mut),
            ..sized!(ixa_launch)
        };
        // SAFETY: the caller's promise.
        check(unsafe { O::LAUNCH(self.raw(), operator.args(), &launch) })
    }

    /// # Safety
    /// `stream` is null, or a live stream of this device.
    pub(crate) unsafe fn wait(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { sys::ixa_stream_wait(self.raw(), stream) })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: buffers and streams hold the context, so none is left.
        unsafe { sys::ixa_context_destroy(self.raw) }
    }
}
