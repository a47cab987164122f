//! Raw bindings to libindexattn. The C headers document them, and the `indexattn` crate is safe.
//!
//! The build finds the library through pkg-config, or in the folder `INDEXATTN_LIB_DIR`. With the
//! feature `vendored` it builds the library instead.

#![no_std]
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod bindings;

pub use bindings::*;
