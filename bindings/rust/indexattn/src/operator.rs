use std::ffi::c_char;

use crate::sys;

pub type Launch<Args> = unsafe extern "C" fn(
    *const sys::ixa_context,
    *const Args,
    *const sys::ixa_launch,
) -> sys::ixa_status;

pub type Measure<Args> = unsafe extern "C" fn(
    *const sys::ixa_context,
    *const Args,
    *mut i64,
    *mut i64,
) -> sys::ixa_status;

pub type NameKernel<Args> = unsafe extern "C" fn(
    *const sys::ixa_context,
    *const Args,
    *mut *const c_char,
) -> sys::ixa_status;

/// A C argument struct, whose pointers are valid for as long as the builder that holds it.
pub trait Sealed {
    type Args;
    const LAUNCH: Launch<Self::Args>;
    const MEASURE: Measure<Self::Args>;
    const NAME_KERNEL: NameKernel<Self::Args>;

    fn args(&self) -> &Self::Args;
}

/// A builder of [`operators`](crate::operators), over tensors in the memory `M`.
pub trait Operator<M>: Sealed {}

/// Ties a builder to its C struct and functions.
macro_rules! operator {
    ($builder:ident, $args:ident, $launch:ident, $measure:ident, $name_kernel:ident) => {
        impl<M> $crate::operator::Sealed for $builder<'_, M> {
            type Args = sys::$args;
            const LAUNCH: $crate::operator::Launch<Self::Args> = sys::$launch;
            const MEASURE: $crate::operator::Measure<Self::Args> = sys::$measure;
            const NAME_KERNEL: $crate::operator::NameKernel<Self::Args> = sys::$name_kernel;

            fn args(&self) -> &Self::Args {
                &self.args
            }
        }

        impl<M> $crate::Operator<M> for $builder<'_, M> {}
    };
}
pub(crate) use operator;

/// A C struct that holds its own size and otherwise zeros.
macro_rules! sized {
    ($name:ident) => {
        sys::$name { struct_size: ::std::mem::size_of::<sys::$name>() as i64, ..Default::default() }
    };
}
pub(crate) use sized;

/// A size past `i64` is past every limit, so the library refuses it by name.
pub(crate) fn size(value: usize) -> i64 {
    i64::try_from(value).unwrap_or(i64::MAX)
}
