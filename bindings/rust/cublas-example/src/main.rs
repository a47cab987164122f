//! A host that owns its stream and its weights puts cuBLAS's products between our operators.
//!
//!     LIBRARY_PATH=/usr/local/cuda/lib64 cargo run -p cublas-example
//!
//! Everything runs in order on the one stream. The result must be that of the same layer on the CPU.

mod cuda;

use indexattn::operators::{KvStore, SparseAttention, Topk};
use indexattn::{Buffer, Context, Scoped, Stream, Tensor, TensorMut};

type Failure = Box<dyn std::error::Error>;

const TOKENS: usize = 128;
const K: usize = 32;
const HIDDEN: usize = 32;
const HEADS: usize = 4;
const KEY_DIM: usize = 576;
const VALUE_DIM: usize = 512;
/// The columns of the first product: each token's KV row, then its query.
const PROJECTED: usize = (1 + HEADS) * KEY_DIM;

/// The hidden states, the weights before and after attention, and scores that stand in for an
/// indexer's.
const INPUT_SHAPES: [[usize; 2]; 4] =
    [[TOKENS, HIDDEN], [HIDDEN, PROJECTED], [HEADS * VALUE_DIM, HIDDEN], [TOKENS, TOKENS]];

/// Enqueues c = a × b on the scope's stream, for row-major matrices of `f32`.
type Multiply<'a> = &'a dyn for<'s> Fn(
    &Tensor<Scoped<'s>>,
    &Tensor<Scoped<'s>>,
    &mut TensorMut<Scoped<'s>>,
) -> Result<(), Failure>;

/// A causal layer over one prompt, whose token i has slot i.
fn layer(
    stream: &mut Stream,
    inputs: &[Buffer<f32>],
    multiply: Multiply,
) -> Result<Vec<f32>, Failure> {
    let context = stream.context().clone();
    let slots = Buffer::from_slice(&context, &Vec::from_iter(0..TOKENS as i32))?;
    let row_lens = Buffer::from_slice(&context, &Vec::from_iter(1..=TOKENS as i32))?;
    let mut projected = Buffer::<f32>::zeros(&context, TOKENS * PROJECTED)?;
    let mut cache = Buffer::<f32>::zeros(&context, TOKENS * KEY_DIM)?;
    let mut selected = Buffer::<i32>::zeros(&context, TOKENS * K)?;
    let mut attended = Buffer::<f32>::zeros(&context, TOKENS * HEADS * VALUE_DIM)?;
    let mut out = Buffer::<f32>::zeros(&context, TOKENS * HIDDEN)?;

    stream.try_scope(|scope| {
        let input = |i: usize| scope.read(&inputs[i], &INPUT_SHAPES[i]);
        let (hidden, before, after, scores) = (input(0)?, input(1)?, input(2)?, input(3)?);

        let mut projected = scope.write(&mut projected, &[TOKENS, PROJECTED])?;
        multiply(&hidden, &before, &mut projected)?;
        let key = projected.view().narrow(1, 0..KEY_DIM)?;
        let query = projected.view().narrow(1, KEY_DIM..PROJECTED)?;
        let query = query.reshape(&[TOKENS, HEADS, KEY_DIM])?;

        let mut cache = scope.write(&mut cache, &[TOKENS, KEY_DIM])?;
        let mut selected = scope.write(&mut selected, &[TOKENS, K])?;
        let mut attended = scope.write(&mut attended, &[TOKENS, HEADS, VALUE_DIM])?;
        let row_lens = scope.read(&row_lens, &[TOKENS])?;
        scope.run(KvStore::new(&key, &scope.read(&slots, &[TOKENS])?, &mut cache))?;
        scope.run(Topk::new(&scores, K).row_lens(&row_lens).indices(&mut selected))?;
        scope.run(SparseAttention::new(
            &query,
            &cache,
            &selected,
            0.125,
            VALUE_DIM,
            &mut attended,
        ))?;

        let attended = attended.reshape(&[TOKENS, HEADS * VALUE_DIM])?;
        multiply(&attended, &after, &mut scope.write(&mut out, &[TOKENS, HIDDEN])?)
    })?;
    Ok(out.to_vec()?)
}

fn on_gpu(inputs: &[Vec<f32>]) -> Result<Vec<f32>, Failure> {
    let (context, mut gpu) = (Context::cuda(0)?, cuda::Gpu::new()?);
    let mut views = Vec::new();
    for values in inputs {
        let data = gpu.upload(values)?;
        // SAFETY: `gpu` outlives the view, and the upload is ordered on the stream that reads it.
        views.push(unsafe { Buffer::from_raw_parts(&context, data, values.len()) });
    }
    // SAFETY: `gpu` outlives the adopted stream, and captures no graph.
    let mut stream = unsafe { Stream::adopt(&context, gpu.stream) }?;
    layer(&mut stream, &views, &|a, b, c| {
        let sizes = [a.shape()[0], a.shape()[1], b.shape()[1]];
        // SAFETY: the sizes are the views' own, and their scope waits for cuBLAS's stream.
        unsafe { gpu.multiply(sizes, a.as_ptr(), b.as_ptr(), c.as_mut_ptr()) }
    })
}

fn on_cpu(inputs: &[Vec<f32>]) -> Result<Vec<f32>, Failure> {
    let context = Context::cpu()?;
    let buffers = inputs.iter().map(|values| Buffer::from_slice(&context, values));
    layer(&mut Stream::new(&context)?, &buffers.collect::<Result<Vec<_>, _>>()?, &|a, b, c| {
        let (m, k, n) = (a.shape()[0], a.shape()[1], b.shape()[1]);
        let (a, b) = (a.as_ptr().cast::<f32>(), b.as_ptr().cast::<f32>());
        for (row, column) in (0..m * n).map(|i| (i / n, i % n)) {
            // SAFETY: the sizes are the views' own, and a CPU's stream has no work pending.
            unsafe {
                let terms = (0..k).map(|i| *a.add(row * k + i) * *b.add(i * n + column));
                *c.as_mut_ptr().cast::<f32>().add(row * n + column) = terms.sum();
            }
        }
        Ok(())
    })
}

fn main() -> Result<(), Failure> {
    let mut state = 1u32;
    let mut random = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / (1 << 24) as f32 - 0.5
    };
    let inputs = INPUT_SHAPES.map(|[m, n]| Vec::from_iter((0..m * n).map(|_| random())));
    let (expected, actual) = (on_cpu(&inputs)?, on_gpu(&inputs)?);

    let squares = |numbers: &mut dyn Iterator<Item = f32>| numbers.map(|x| x * x).sum::<f32>();
    let error = squares(&mut actual.iter().zip(&expected).map(|(a, b)| a - b));
    let error = (error / squares(&mut expected.iter().copied())).sqrt();
    assert!(error < 1e-4, "the GPU's output differs from the CPU's by {error:.1e}");
    println!("the GPU's output is within {error:.1e} of the CPU's, as expected");
    Ok(())
}
