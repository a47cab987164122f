use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::size_of;
use std::ptr::null_mut;

use crate::error::check;
use crate::operator::size;
use crate::tensor::Memory;
use crate::{sys, Context, Element, Error, Result};

/// Elements on a context's device. Operators use them through a [`Scope`](crate::Scope).
///
/// A buffer keeps its context alive. `'memory` bounds only one that views foreign memory.
#[derive(Debug)]
pub struct Buffer<'memory, T> {
    context: Context,
    data: *mut T,
    len: usize,
    owned: bool,
    _memory: PhantomData<&'memory ()>,
}

/// A buffer that borrows nothing, so a struct can hold it beside its context.
pub type OwnedBuffer<T> = Buffer<'static, T>;

// SAFETY: a buffer is the only way to its memory, and writing it takes `&mut`.
unsafe impl<T: Element> Send for Buffer<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for Buffer<'_, T> {}

impl<T: Element> Buffer<'_, T> {
    /// A copy of `values` on the context's device.
    pub fn from_slice(context: &Context, values: &[T]) -> Result<Self> {
        let mut buffer = Self::uninitialized(context, values.len())?;
        buffer.copy_from(values)?;
        Ok(buffer)
    }

    /// `len` zeros on the context's device.
    pub fn zeros(context: &Context, len: usize) -> Result<Self> {
        const CHUNK: usize = 1 << 22;
        let mut buffer = Self::uninitialized(context, len)?;
        let zeros = vec![T::default(); len.min(CHUNK)];
        for start in (0..len).step_by(CHUNK) {
            buffer.copy_at(start, &zeros[..CHUNK.min(len - start)])?;
        }
        Ok(buffer)
    }

    /// A view of `len` elements that something else owns, and will free.
    ///
    /// # Safety
    /// `data` is the address of `len` initialised elements on the context's device, which last for
    /// `'memory`. While a method or a scope uses the buffer, nothing else writes them, nor reads
    /// them if it has the buffer by `&mut`, except work that is ordered on that scope's stream.
    /// Memory that must not be written is never used by `&mut`.
    pub unsafe fn from_raw_parts(context: &Context, data: *mut T, len: usize) -> Self {
        Self { context: context.clone(), data, len, owned: false, _memory: PhantomData }
    }

    /// The host must not read these elements before they are written.
    pub(crate) fn uninitialized(context: &Context, len: usize) -> Result<Self> {
        let bytes = size(len.max(1).saturating_mul(size_of::<T>()));
        let mut data = null_mut();
        // SAFETY: the context is alive, and `data` is a local.
        check(unsafe { sys::ixa_device_allocate(context.raw(), bytes, &mut data) })?;
        let (context, data) = (context.clone(), data.cast());
        Ok(Self { context, data, len, owned: true, _memory: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Replaces every element.
    pub fn copy_from(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len {
            let (len, given) = (self.len, values.len());
            return Err(Error::invalid(format!("a buffer of {len} cannot take {given} elements")));
        }
        self.copy_at(0, values)
    }

    /// Replaces the elements from `offset` on with `values`, and keeps the rest.
    pub fn copy_at(&mut self, offset: usize, values: &[T]) -> Result<()> {
        let (len, given) = (self.len, values.len());
        if offset.saturating_add(given) > len {
            let message = format!("a buffer of {len} cannot take {given} elements at {offset}");
            return Err(Error::invalid(message));
        }
        // SAFETY: both sides have `given` elements, and no scope holds a buffer that is `&mut`.
        unsafe { self.copy(self.data.wrapping_add(offset), values.as_ptr(), given, null_mut()) }
    }

    /// Copies the elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len];
        // SAFETY: both sides have `len` elements, and no scope is writing a shared buffer.
        unsafe { self.copy(values.as_mut_ptr(), self.data, self.len, null_mut()) }?;
        Ok(values)
    }

    /// The address on the device, for [`Tensor::from_ptr`](crate::Tensor::from_ptr) or CUDA code.
    pub fn as_ptr(&self) -> *mut T {
        self.data
    }

    pub(crate) fn memory(&self, offset: usize) -> Memory {
        let offset = offset.min(self.len);
        Memory::new(self.data.wrapping_add(offset), self.len - offset, self.context.device())
    }

    /// Copies after the work that `stream` already holds, and waits.
    ///
    /// # Safety
    /// Both addresses hold `len` elements that no other work is writing, on the host or this
    /// device. `stream` is null, or a live stream of this device.
    pub(crate) unsafe fn copy(
        &self,
        to: *mut T,
        from: *const T,
        len: usize,
        stream: *mut c_void,
    ) -> Result<()> {
        let (context, bytes) = (self.context.raw(), size(len * size_of::<T>()));
        // SAFETY: the caller's promise, which lasts until the wait is over.
        unsafe {
            let copied =
                check(sys::ixa_device_copy(context, to.cast(), from.cast(), bytes, stream));
            copied.and(self.context.wait(stream))
        }
    }
}

impl<T> Drop for Buffer<'_, T> {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: every scope that used the buffer has waited for its work.
            unsafe { sys::ixa_device_free(self.context.raw(), self.data.cast()) };
        }
    }
}
