use crate::error::check;
use crate::operator::size;
use crate::operators::{CacheFormat, IndexFormat};
use crate::{sys, Result};

/// The width of a byte cache whose rows hold `latent_dim + rope_dim` numbers.
pub fn kv_row_bytes(format: CacheFormat, latent_dim: usize, rope_dim: usize) -> Result<usize> {
    let (format, mut bytes) = (format as i32, 0);
    // SAFETY: the pointer is to a local.
    check(unsafe { sys::ixa_kv_row_bytes(format, size(latent_dim), size(rope_dim), &mut bytes) })?;
    Ok(bytes as usize)
}

/// The bytes of a page of `page_size` index keys of `dim` numbers.
pub fn index_page_bytes(format: IndexFormat, dim: usize, page_size: usize) -> Result<usize> {
    let (format, mut bytes) = (format as i32, 0);
    // SAFETY: the pointer is to a local.
    check(unsafe { sys::ixa_index_page_bytes(format, size(dim), size(page_size), &mut bytes) })?;
    Ok(bytes as usize)
}
