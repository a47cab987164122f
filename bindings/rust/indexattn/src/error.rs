use std::ffi::{c_char, CStr};
use std::fmt;

use crate::{sys, Faults};

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value, shape, stride or device is wrong. Nothing was written.
    InvalidArgument,
    /// A tensor has the wrong element type. Nothing was written.
    InvalidDtype,
    /// The call is past a limit. Nothing was written.
    Unsupported,
    /// Tensor contents were out of range. The sound rows are right.
    Fault,
    /// An allocation failed.
    OutOfMemory,
    /// There is no such GPU, no driver, or no CUDA in this build of the library.
    DeviceUnavailable,
    /// The CUDA runtime reported an error.
    DeviceError,
    /// A bug in the library.
    Internal,
}

/// A failed call. Its message names the operator and the argument.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    faults: Option<Faults>,
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The record behind an [`ErrorKind::Fault`] from a scope or from `Context::run`.
    pub fn faults(&self) -> Option<Faults> {
        self.faults
    }

    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, faults: None }
    }

    pub(crate) fn invalid(message: String) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns a host copy of a fault record into a result.
pub(crate) fn check_record(record: [i64; 2]) -> Result<()> {
    Faults::from_record(record).map_or(Ok(()), |faults| {
        Err(Error { kind: ErrorKind::Fault, message: faults.to_string(), faults: Some(faults) })
    })
}

/// # Safety
/// `text` is a C string.
pub(crate) unsafe fn copy_text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Turns the status that this thread's last call returned into a result.
pub(crate) fn check(status: sys::ixa_status) -> Result<()> {
    let kind = match status as u32 {
        sys::IXA_OK => return Ok(()),
        sys::IXA_INVALID_ARGUMENT => ErrorKind::InvalidArgument,
        sys::IXA_INVALID_DTYPE => ErrorKind::InvalidDtype,
        sys::IXA_UNSUPPORTED => ErrorKind::Unsupported,
        sys::IXA_FAULT => ErrorKind::Fault,
        sys::IXA_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        sys::IXA_DEVICE_UNAVAILABLE => ErrorKind::DeviceUnavailable,
        sys::IXA_DEVICE_ERROR => ErrorKind::DeviceError,
        _ => ErrorKind::Internal,
    };
    // SAFETY: the message lasts until this thread's next failure.
    Err(Error::new(kind, unsafe { copy_text(sys::ixa_last_error()) }))
}
