use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

use crate::layout::{self, compact_len, compact_strides};
use crate::{sys, DType, Device, Element, Error, Result};

/// Marks a view of a slice, for [`Context::run`](crate::Context::run).
#[derive(Debug)]
pub enum Host {}

/// Marks a view of unchecked memory, for [`Context::enqueue`](crate::Context::enqueue).
#[derive(Debug)]
pub enum Raw {}

/// A view that operators read. `M` says where its memory is, and so who may run on it.
pub struct Tensor<'a, M = Host> {
    raw: sys::DLTensor,
    /// The shape, then the strides. `raw` points here, and reads each as the `i64` that it fits.
    layout: Vec<usize>,
    dtype: DType,
    device: Device,
    _memory: PhantomData<(&'a (), *mut M)>,
}

const _: () = assert!(usize::BITS == i64::BITS, "the library needs a 64-bit target");

// SAFETY: a tensor is a shared borrow of plain numbers, and a `TensorMut` an exclusive one that is
// written only through `&mut`.
unsafe impl<M> Send for Tensor<'_, M> {}
// SAFETY: as above.
unsafe impl<M> Sync for Tensor<'_, M> {}

/// A view that operators write. It also serves as a [`Tensor`].
pub struct TensorMut<'a, M = Host>(Tensor<'a, M>);

/// `len` elements that a view may reach.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    data: *mut u8,
    len: usize,
    dtype: DType,
    device: Device,
}

impl Memory {
    pub(crate) fn new<T: Element>(data: *const T, len: usize, device: Device) -> Self {
        Self { data: data.cast_mut().cast(), len, dtype: T::DTYPE, device }
    }
}

impl<M> Tensor<'_, M> {
    /// The caller chooses the lifetime and `M`, and must tie them to the memory.
    pub(crate) fn over(memory: Memory, shape: &[usize], strides: &[usize]) -> Result<Self> {
        layout::check(shape, strides, memory.len, false)?;
        Ok(Self::unchecked(memory, [shape, strides].concat()))
    }

    fn unchecked(Memory { data, dtype, device, .. }: Memory, mut layout: Vec<usize>) -> Self {
        let (numbers, rank) = (layout.as_mut_ptr().cast::<i64>(), layout.len() / 2);
        let raw = sys::DLTensor {
            data: data.cast(),
            device: device.raw(),
            ndim: rank as i32,
            dtype: dtype.raw(),
            shape: numbers,
            strides: numbers.wrapping_add(rank),
            byte_offset: 0,
        };
        Self { raw, layout, dtype, device, _memory: PhantomData }
    }

    fn memory(&self, len: usize) -> Memory {
        Memory { data: self.raw.data.cast(), len, dtype: self.dtype, device: self.device }
    }

    pub(crate) fn as_raw(&self) -> *const sys::DLTensor {
        &self.raw
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.layout[..self.layout.len() / 2]
    }

    /// The step of each dimension, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.layout[self.layout.len() / 2..]
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements lie.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The first element's address on its device, for other libraries to read.
    pub fn as_ptr(&self) -> *const c_void {
        self.raw.data
    }

    /// Another view of the same elements, to reshape or narrow while this one is kept.
    pub fn view(&self) -> Tensor<'_, M> {
        Tensor::unchecked(self.memory(0), self.layout.clone())
    }

    /// The same elements in another shape. Nothing is copied, so dimensions with a gap between them
    /// cannot be joined.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let strides = layout::reshaped(self.shape(), self.strides(), shape)?;
        Self::over(self.memory(usize::MAX), shape, &strides)
    }

    /// The bytes of a row-major view, as elements of another type.
    pub fn reinterpret(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = compact_len(self.shape(), self.strides())?.saturating_mul(self.dtype.size());
        if bytes % dtype.size() != 0 {
            return Err(Error::invalid(format!("{bytes} bytes are no whole number of {dtype:?}")));
        }
        let memory = Memory { dtype, ..self.memory(bytes / dtype.size()) };
        Self::over(memory, shape, &compact_strides(shape, memory.len)?)
    }

    /// The part of the view whose index in `dimension` lies in `range`.
    pub fn narrow(self, dimension: usize, range: Range<usize>) -> Result<Self> {
        let shape = self.shape();
        if range.start > range.end || shape.get(dimension).map_or(true, |&n| range.end > n) {
            let part = format!("{range:?} in dimension {dimension}");
            return Err(Error::invalid(format!("shape {shape:?} has no {part}")));
        }
        let (mut memory, skipped) = (self.memory(0), self.strides()[dimension]);
        let mut layout = self.layout;
        layout[dimension] = range.len();
        // The strides of a view with no elements are unchecked, so its address stays.
        if !layout[..layout.len() / 2].contains(&0) {
            let bytes = (range.start * skipped).wrapping_mul(memory.dtype.size());
            memory.data = memory.data.wrapping_add(bytes);
        }
        Ok(Self::unchecked(memory, layout))
    }

    fn describe(&self, name: &str, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct(name)
            .field("dtype", &self.dtype)
            .field("shape", &self.shape())
            .field("strides", &self.strides())
            .field("device", &self.device)
            .finish()
    }
}

impl<M> TensorMut<'_, M> {
    pub(crate) fn over(memory: Memory, shape: &[usize], strides: &[usize]) -> Result<Self> {
        layout::check(shape, strides, memory.len, true)?;
        Ok(Self(Tensor::unchecked(memory, [shape, strides].concat())))
    }

    pub(crate) fn as_raw_mut(&mut self) -> *mut sys::DLTensor {
        &mut self.0.raw
    }

    /// The first element's address on its device, for other libraries to write.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.0.raw.data
    }

    /// Another view of the same elements. This one cannot be used while that lives:
    ///
    /// ```compile_fail,E0502
    /// let mut data = [0i32; 2];
    /// let mut all = indexattn::TensorMut::new(&mut data, &[2])?;
    /// let part = all.view_mut().narrow(0, 0..1)?;
    /// drop((all.view(), part));
    /// # Ok::<(), indexattn::Error>(())
    /// ```
    pub fn view_mut(&mut self) -> TensorMut<'_, M> {
        TensorMut(self.0.view())
    }

    /// As [`Tensor::reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }

    /// As [`Tensor::reinterpret`].
    pub fn reinterpret(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        self.0.reinterpret(dtype, shape).map(Self)
    }

    /// As [`Tensor::narrow`].
    pub fn narrow(self, dimension: usize, range: Range<usize>) -> Result<Self> {
        self.0.narrow(dimension, range).map(Self)
    }
}

impl<'a, M> Deref for TensorMut<'a, M> {
    type Target = Tensor<'a, M>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<M> fmt::Debug for Tensor<'_, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("Tensor", formatter)
    }
}

impl<M> fmt::Debug for TensorMut<'_, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("TensorMut", formatter)
    }
}

impl<'a> Tensor<'a> {
    /// A row-major view of all of `data`.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::strided(data, shape, &compact_strides(shape, data.len())?)
    }

    /// A view with strides in elements, which must stay inside `data`.
    pub fn strided<T: Element>(data: &'a [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        Self::over(Memory::new(data.as_ptr(), data.len(), Device::Cpu), shape, strides)
    }

    /// A row-major view of all of `bytes`, at any alignment, as elements of `dtype`.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::new(bytes, &[bytes.len()])?.reinterpret(dtype, shape)
    }
}

impl<'a> TensorMut<'a> {
    /// A row-major view of all of `data`.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let strides = compact_strides(shape, data.len())?;
        Self::strided(data, shape, &strides)
    }

    /// A view with strides in elements, which must stay inside `data` and reach no element twice.
    pub fn strided<T: Element>(
        data: &'a mut [T],
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Self::over(Memory::new(data.as_mut_ptr(), data.len(), Device::Cpu), shape, strides)
    }

    /// A row-major view of all of `bytes`, at any alignment, as elements of `dtype`.
    pub fn from_bytes(bytes: &'a mut [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        let len = bytes.len();
        Self::new(bytes, &[len])?.reinterpret(dtype, shape)
    }
}

impl Tensor<'_, Raw> {
    /// Describes memory that something else owns. Only an `unsafe` call can use it.
    pub fn from_ptr<T: Element>(
        data: *const T,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Self::over(Memory::new(data, usize::MAX, device), shape, strides)
    }
}

impl TensorMut<'_, Raw> {
    /// Describes memory that something else owns. Only an `unsafe` call can use it.
    pub fn from_ptr<T: Element>(
        data: *mut T,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Self::over(Memory::new(data, usize::MAX, device), shape, strides)
    }
}
