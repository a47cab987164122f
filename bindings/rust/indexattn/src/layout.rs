//! The arithmetic of shapes and strides, which keeps a view inside its memory.

use crate::{Error, Result};

/// The strides of a row-major tensor, which must have exactly `len` elements.
pub(crate) fn compact_strides(shape: &[usize], len: usize) -> Result<Vec<usize>> {
    let mut strides = vec![0; shape.len()];
    let mut count = 1usize;
    for (stride, &extent) in strides.iter_mut().zip(shape).rev() {
        *stride = count;
        count = count.saturating_mul(extent);
    }
    if count != len {
        return Err(Error::invalid(format!("shape {shape:?} does not have {len} elements")));
    }
    Ok(strides)
}

/// The number of elements of a row-major layout with no gaps. Any other layout is refused.
pub(crate) fn compact_len(shape: &[usize], strides: &[usize]) -> Result<usize> {
    if shape.contains(&0) {
        return Ok(0);
    }
    let mut count = 1usize;
    for (&stride, &extent) in strides.iter().zip(shape).rev() {
        if extent > 1 && stride != count {
            return Err(refusal(shape, strides, "is not row-major"));
        }
        count = count.saturating_mul(extent);
    }
    Ok(count)
}

/// The strides with which `wanted` reaches the same elements in the same order.
pub(crate) fn reshaped(shape: &[usize], strides: &[usize], wanted: &[usize]) -> Result<Vec<usize>> {
    let len = shape.iter().fold(1usize, |count, &extent| count.saturating_mul(extent));
    let mut result = compact_strides(wanted, len)?;
    if len == 0 {
        return Ok(result);
    }
    // Adjacent dimensions that step evenly form a run, which may be divided in any way.
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for (&extent, &stride) in shape.iter().zip(strides).filter(|(&extent, _)| extent > 1) {
        let outer = runs.last().filter(|run| Some(run.1) == stride.checked_mul(extent)).copied();
        runs.truncate(runs.len() - usize::from(outer.is_some()));
        runs.push((outer.map_or(extent, |run| run.0.saturating_mul(extent)), stride));
    }
    let (mut left, mut step) = (1, 1);
    for (stride, &extent) in result.iter_mut().zip(wanted).rev() {
        if left == 1 && extent > 1 {
            (left, step) = runs.pop().unwrap_or((1, 1));
        }
        if left % extent != 0 {
            return Err(refusal(shape, strides, &format!("cannot be viewed as {wanted:?}")));
        }
        *stride = step;
        (left, step) = (left / extent, step.saturating_mul(extent));
    }
    Ok(result)
}

/// Refuses a layout that leaves `len` elements or, if `written`, may reach one of them twice.
pub(crate) fn check(shape: &[usize], strides: &[usize], len: usize, written: bool) -> Result<()> {
    let refuse = |why: &str| Err(refusal(shape, strides, why));
    if shape.len() != strides.len() || i32::try_from(shape.len()).is_err() {
        return refuse("needs one stride for each dimension");
    }
    if shape.iter().chain(strides).any(|&number| i64::try_from(number).is_err()) {
        return refuse("does not fit 64-bit sizes");
    }
    if shape.contains(&0) {
        return Ok(());
    }
    let mut dimensions: Vec<_> = strides.iter().zip(shape).filter(|(_, &n)| n > 1).collect();
    dimensions.sort_unstable();
    let mut last_offset = 0usize;
    for (&stride, &extent) in dimensions {
        if written && stride <= last_offset {
            return refuse("may write one element twice");
        }
        last_offset = last_offset.saturating_add(stride.saturating_mul(extent - 1));
    }
    if last_offset >= len {
        return refuse(&format!("reaches past its {len} elements"));
    }
    Ok(())
}

fn refusal(shape: &[usize], strides: &[usize], why: &str) -> Error {
    Error::invalid(format!("shape {shape:?} with strides {strides:?} {why}"))
}
