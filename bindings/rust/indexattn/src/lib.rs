//! The operators of DeepSeek Sparse Attention, on CPU and CUDA.
//!
//! Each operator is a builder in [`operators`]: `new` takes its required arguments, and a method
//! sets each optional one. On the CPU, tensors are checked views of slices:
//!
//! ```
//! use indexattn::{operators::Topk, Context, Tensor, TensorMut};
//!
//! let scores = [0.5f32, 3.0, -1.0, 2.0];
//! let mut best = [0i32; 2];
//! Context::cpu()?.run(
//!     Topk::new(&Tensor::new(&scores, &[1, 4])?, 2).indices(&mut TensorMut::new(&mut best, &[1, 2])?),
//! )?;
//! assert_eq!(best, [1, 3]);
//! # Ok::<(), indexattn::Error>(())
//! ```
//!
//! On a GPU, tensors are views of [`Buffer`]s, and calls go inside [`Stream::scope`].

#![deny(missing_docs, unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

mod buffer;
mod context;
mod element;
mod error;
mod faults;
mod layout;
mod operator;
pub mod operators;
mod pool;
mod sizes;
mod stream;
mod tensor;

pub use buffer::{Buffer, OwnedBuffer};
pub use context::{Context, Device, Info, Options, RawLaunch, WorkspaceSize};
pub use element::{Bf16, DType, Element, Fp8, F16};
pub use error::{Error, ErrorKind, Result};
pub use faults::{FaultKind, Faults};
pub use indexattn_sys as sys;
pub use operator::Operator;
pub use sizes::{index_page_bytes, kv_row_bytes};
pub use stream::{OwnedStream, Scope, Scoped, Stream};
pub use tensor::{Host, Raw, Tensor, TensorMut};
