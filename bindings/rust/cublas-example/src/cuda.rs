//! What a host program already has, from a crate such as cudarc: a stream, memory and cuBLAS.

use std::ffi::{c_int, c_void};
use std::mem::size_of_val;
use std::ptr::null_mut;

use crate::Failure;

const NON_BLOCKING: u32 = 1;
const HOST_TO_DEVICE: c_int = 1;
const NO_TRANSPOSE: c_int = 0;

#[link(name = "cudart")]
extern "C" {
    fn cudaStreamCreateWithFlags(stream: *mut *mut c_void, flags: u32) -> c_int;
    fn cudaStreamDestroy(stream: *mut c_void) -> c_int;
    fn cudaMalloc(data: *mut *mut c_void, bytes: usize) -> c_int;
    fn cudaFree(data: *mut c_void) -> c_int;
    fn cudaMemcpyAsync(
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
        kind: c_int,
        stream: *mut c_void,
    ) -> c_int;
}

#[link(name = "cublas")]
extern "C" {
    fn cublasCreate_v2(handle: *mut *mut c_void) -> c_int;
    fn cublasDestroy_v2(handle: *mut c_void) -> c_int;
    fn cublasSetStream_v2(handle: *mut c_void, stream: *mut c_void) -> c_int;
    fn cublasSgemm_v2(
        handle: *mut c_void,
        transpose_a: c_int,
        transpose_b: c_int,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: *const f32,
        a: *const c_void,
        lda: c_int,
        b: *const c_void,
        ldb: c_int,
        beta: *const f32,
        c: *mut c_void,
        ldc: c_int,
    ) -> c_int;
}

fn check(function: &str, status: c_int) -> Result<(), Failure> {
    (status == 0).then_some(()).ok_or_else(|| format!("{function} returned {status}").into())
}

/// Owns a stream on GPU 0, a cuBLAS handle that runs on it, and all that was uploaded.
pub struct Gpu {
    pub stream: *mut c_void,
    cublas: *mut c_void,
    allocations: Vec<*mut c_void>,
}

impl Gpu {
    pub fn new() -> Result<Self, Failure> {
        let (mut stream, mut cublas) = (null_mut(), null_mut());
        // SAFETY: both results go to locals, and each is valid once its call has succeeded.
        unsafe {
            check("cudaStreamCreate", cudaStreamCreateWithFlags(&mut stream, NON_BLOCKING))?;
            check("cublasCreate", cublasCreate_v2(&mut cublas))?;
            check("cublasSetStream", cublasSetStream_v2(cublas, stream))?;
        }
        Ok(Self { stream, cublas, allocations: Vec::new() })
    }

    /// Enqueues a copy of `values` into new memory, which lasts as long as `self`.
    pub fn upload(&mut self, values: &[f32]) -> Result<*mut f32, Failure> {
        let (mut data, from, bytes) = (null_mut(), values.as_ptr().cast(), size_of_val(values));
        // SAFETY: both sides have `bytes`, and CUDA has read pageable memory when it returns.
        unsafe {
            check("cudaMalloc", cudaMalloc(&mut data, bytes))?;
            self.allocations.push(data);
            check("cudaMemcpy", cudaMemcpyAsync(data, from, bytes, HOST_TO_DEVICE, self.stream))?;
        }
        Ok(data.cast())
    }

    /// Enqueues c \[m, n\] = a \[m, k\] × b \[k, n\], all row-major.
    ///
    /// # Safety
    /// The addresses hold such matrices on the GPU until the stream has passed the product.
    pub unsafe fn multiply(
        &self,
        [m, k, n]: [usize; 3],
        a: *const c_void,
        b: *const c_void,
        c: *mut c_void,
    ) -> Result<(), Failure> {
        let (m, k, n, plain) = (m as c_int, k as c_int, n as c_int, NO_TRANSPOSE);
        // cuBLAS is column-major, so it computes the transpose, which has the same bytes.
        let status =
            cublasSgemm_v2(self.cublas, plain, plain, n, m, k, &1.0, b, n, a, k, &0.0, c, n);
        check("cublasSgemm", status)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: each was made by this value, and `cudaFree` waits for the GPU.
        unsafe {
            for &data in &self.allocations {
                cudaFree(data);
            }
            cublasDestroy_v2(self.cublas);
            cudaStreamDestroy(self.stream);
        }
    }
}
