//! Views that are made from bytes, or from other views.

use std::thread;

use indexattn::operators::Topk;
use indexattn::{Bf16, Context, DType, Result, Tensor, TensorMut};

/// The offset of each element from `base`, in row-major order.
fn offsets(tensor: &Tensor, base: &[u8]) -> Vec<usize> {
    let mut offsets = vec![tensor.as_ptr() as usize - base.as_ptr() as usize];
    for (&extent, &stride) in tensor.shape().iter().zip(tensor.strides()) {
        offsets = offsets.iter().flat_map(|o| (0..extent).map(move |i| o + i * stride)).collect();
    }
    offsets
}

fn triples(limit: usize) -> impl Iterator<Item = [usize; 3]> {
    (0..limit.pow(3)).map(move |n| [n / limit / limit, n / limit % limit, n % limit])
}

#[test]
fn a_reshaped_view_reaches_the_same_elements_in_the_same_order() -> Result<()> {
    let (data, mut gapped) = ([0u8; 64], 0);
    for (shape, strides) in triples(4).flat_map(|s| triples(7).map(move |t| (s, t))) {
        let tensor = Tensor::strided(&data, &shape, &strides)?;
        let (expected, len) = (offsets(&tensor, &data), shape.iter().product::<usize>());
        assert!(tensor.view().reshape(&shape).is_ok());
        assert!(tensor.view().reshape(&[len + 1]).is_err());
        for wanted in [&[len][..], &[1, len, 1], &[2, len / 2], &[len / 3, 3], &[len / 6, 3, 2]] {
            if let Ok(reshaped) = tensor.view().reshape(wanted) {
                assert_eq!(offsets(&reshaped, &data), expected, "{tensor:?} as {wanted:?}");
                gapped += usize::from(expected.windows(2).any(|pair| pair[1] != pair[0] + 1));
            }
        }
    }
    assert!(gapped > 0);
    Ok(())
}

#[test]
fn columns_of_a_projection_split_into_heads_but_rows_do_not_join() -> Result<()> {
    let data = [0u8; 20];
    let columns = Tensor::new(&data, &[2, 10])?.narrow(1, 4..10)?;
    let heads = columns.view().reshape(&[2, 2, 3])?;
    assert_eq!((heads.strides(), offsets(&heads, &data)[0]), (&[10, 3, 1][..], 4));
    assert!(columns.view().reshape(&[12]).unwrap_err().to_string().contains("cannot be viewed"));
    assert!(columns.reinterpret(DType::I16, &[6]).unwrap_err().to_string().contains("row-major"));
    Ok(())
}

#[test]
fn a_part_must_lie_inside_its_view() -> Result<()> {
    let tensor = Tensor::new(&[0u8; 6], &[2, 3])?;
    for (dimension, start, end) in [(0, 0, 3), (1, 2, 1), (2, 0, 0), (1, 4, 4)] {
        assert!(tensor.view().narrow(dimension, start..end).is_err());
    }
    assert_eq!(tensor.narrow(1, 3..3)?.shape(), [2, 0]);
    let empty = Tensor::strided(&[0u8; 0], &[0, 1 << 62], &[1, 1 << 62])?;
    assert!(empty.narrow(1, 5..6)?.reshape(&[1]).is_err());
    Ok(())
}

#[test]
fn a_huge_broadcast_cannot_become_a_view_of_more_memory() -> Result<()> {
    let data = [0u8; 2];
    let broadcast = Tensor::strided(&data, &[1 << 62, 1 << 62, 2], &[0, 0, 1])?;
    assert!(broadcast.view().reshape(&[1 << 62, 1 << 62, 4]).is_err());
    assert!(broadcast.reinterpret(DType::U8, &[1 << 62, 4]).is_err());
    Ok(())
}

#[test]
fn bytes_at_any_alignment_take_a_dtype() -> Result<()> {
    let mut bytes = vec![0u8];
    bytes.extend([1.0, 5.0, -2.0, 4.0].iter().flat_map(|&x| Bf16::from_f32(x).0.to_ne_bytes()));
    let mut best = [0u8; 9];
    Context::cpu()?.run(
        Topk::new(&Tensor::from_bytes(&bytes[1..], DType::Bf16, &[1, 4])?, 2)
            .indices(&mut TensorMut::from_bytes(&mut best[1..], DType::I32, &[1, 2])?),
    )?;
    assert_eq!(best[1..], [1i32.to_ne_bytes(), 3i32.to_ne_bytes()].concat());
    assert!(Tensor::from_bytes(&bytes, DType::Bf16, &[4]).is_err());
    assert!(Tensor::from_bytes(&bytes[1..], DType::F32, &[4]).is_err());
    Ok(())
}

#[test]
fn threads_share_an_input_and_each_takes_an_output() -> Result<()> {
    let (context, scores) = (Context::cpu()?, Tensor::new(&[1f32, 2.0, 4.0, 3.0], &[2, 2])?);
    let mut best = [-1i32; 2];
    thread::scope(|threads| {
        for (row, best) in best.chunks_mut(1).enumerate() {
            let (context, scores, mut best) = (&context, &scores, TensorMut::new(best, &[1, 1])?);
            threads.spawn(move || {
                let scores = scores.view().narrow(0, row..row + 1).unwrap();
                context.run(Topk::new(&scores, 1).indices(&mut best)).unwrap();
            });
        }
        Ok::<(), indexattn::Error>(())
    })?;
    assert_eq!(best, [1, 0]);
    let described = "Tensor { dtype: F32, shape: [2, 2], strides: [2, 1], device: Cpu }";
    assert_eq!(format!("{scores:?}"), described);
    Ok(())
}
