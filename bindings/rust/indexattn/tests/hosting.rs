//! What a program that hosts a model needs: ownership, foreign streams and memory, and faults.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::Arc;
use std::thread;

use indexattn::operators::{
    CacheFormat, IndexFormat, IndexKey, NormRope, SparseAttention, Tier, Topk,
};
use indexattn::{index_page_bytes, kv_row_bytes};
use indexattn::{sys, Buffer, Context, Device, ErrorKind, FaultKind, Faults, Options, RawLaunch};
use indexattn::{Error, OwnedBuffer, OwnedStream, Result, Stream, Tensor, TensorMut};

/// The CPU, and the GPU where there is one.
fn contexts() -> Vec<Context> {
    [Ok(Context::cpu().unwrap()), Context::cuda(0)].into_iter().flatten().collect()
}

fn best_of_three(stream: &mut Stream, scores: &Buffer<f32>) -> Result<i32> {
    let mut best = Buffer::<i32>::zeros(stream.context(), 1)?;
    stream.scope(|scope| {
        let mut best = scope.write(&mut best, &[1, 1])?;
        scope.run(Topk::new(&scope.read(scores, &[1, 3])?, 1).indices(&mut best))
    })?;
    Ok(best.to_vec()?[0])
}

#[test]
fn a_struct_owns_its_context_and_buffers_and_moves_between_threads() -> Result<()> {
    struct Engine {
        context: Context,
        stream: OwnedStream,
        scores: OwnedBuffer<f32>,
    }
    fn shareable<T: Send + Sync>(value: T) -> T {
        value
    }
    for context in contexts() {
        let scores = Buffer::from_slice(&context, &[1.0, 3.0, 2.0])?;
        let engine = shareable(Engine { stream: Stream::new(&context)?, scores, context });
        let worker = thread::spawn(move || {
            let Engine { context, mut stream, scores } = engine;
            drop(context);
            best_of_three(&mut stream, &scores)
        });
        assert_eq!(worker.join().unwrap()?, 1);
    }
    Ok(())
}

#[test]
fn an_adopted_stream_and_foreign_memory_stay_their_owners() -> Result<()> {
    for context in contexts() {
        let mut owner = Stream::new(&context)?;
        let memory = Buffer::from_slice(&context, &[9f32, 1.0, 2.0])?;
        {
            // SAFETY: both owners outlive this block, and are idle in it.
            let (mut stream, mut view) = unsafe {
                let view = Buffer::from_raw_parts(&context, memory.as_ptr(), memory.len());
                (Stream::adopt(&context, owner.as_raw())?, view)
            };
            assert_eq!(stream.scope(|scope| Ok(scope.raw_stream()))?, owner.as_raw());
            assert_eq!(best_of_three(&mut stream, &view)?, 0);
            view.copy_at(2, &[10.0])?;
            assert!(view.copy_at(3, &[0.0]).is_err() && view.copy_at(usize::MAX, &[0.0]).is_err());
        }
        assert_eq!(best_of_three(&mut owner, &memory)?, 2);
    }
    Ok(())
}

#[derive(Debug)]
enum HostError {
    Cancelled,
    Library(Error),
}

impl From<Error> for HostError {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

#[test]
fn a_scope_returns_the_callers_error_type_and_a_fault_can_be_read() -> Result<()> {
    for context in contexts() {
        let scores = Buffer::<f32>::zeros(&context, 6)?;
        let lengths = Buffer::from_slice(&context, &[2i32, 2, 3])?;
        let mut best = Buffer::<i32>::zeros(&context, 3)?;
        let mut stream = Stream::new(&context)?;
        let cancelled = stream.try_scope(|_| Err::<(), _>(HostError::Cancelled));
        assert!(matches!(cancelled, Err(HostError::Cancelled)));
        let outcome = stream.try_scope(|scope| {
            Ok(scope.run(
                Topk::new(&scope.read(&scores, &[3, 2])?, 1)
                    .row_lens(&scope.read(&lengths, &[3])?)
                    .indices(&mut scope.write(&mut best, &[3, 1])?),
            )?)
        });
        let Err(HostError::Library(error)) = outcome else { panic!("{outcome:?}") };
        let faults = error.faults().unwrap();
        assert_eq!((faults.operator(), faults.row()), (sys::IXA_OPERATOR_TOPK, 2));
        assert!(faults.contains(FaultKind::Length) && !faults.contains(FaultKind::Slot));
    }
    Ok(())
}

#[test]
fn the_faults_of_raw_launches_can_be_read() -> Result<()> {
    for context in contexts() {
        let (device, stream) = (context.device(), Stream::new(&context)?);
        let scores = Buffer::<f32>::zeros(&context, 1)?;
        let (length, best) = (Buffer::from_slice(&context, &[2i32])?, Buffer::zeros(&context, 1)?);
        let record = Buffer::<i64>::zeros(&context, 2)?;
        let launch = |faults: Option<&mut TensorMut<_>>| {
            let scores = Tensor::from_ptr(scores.as_ptr(), device, &[1, 1], &[1, 1])?;
            let length = Tensor::from_ptr(length.as_ptr(), device, &[1], &[1])?;
            let mut best = TensorMut::from_ptr::<i32>(best.as_ptr(), device, &[1, 1], &[1, 1])?;
            let topk = Topk::new(&scores, 1).row_lens(&length).indices(&mut best);
            let launch = RawLaunch { stream: stream.as_raw(), workspace: None, faults };
            // SAFETY: the buffers outlive the wait, and nothing else uses them meanwhile.
            unsafe { context.enqueue(topk, launch) }.and(stream.wait())
        };
        assert_eq!(Faults::from_record([0, 0]), None);
        launch(Some(&mut TensorMut::from_ptr(record.as_ptr(), device, &[2], &[1])?))?;
        let faults = Faults::from_record(record.to_vec()?.try_into().unwrap()).unwrap();
        assert!(faults.to_string().contains("topk, row 0"), "{faults}");
        stream.check_faults()?;
        assert_eq!(launch(None).and(stream.check_faults()).unwrap_err().kind(), ErrorKind::Fault);
    }
    Ok(())
}

#[test]
fn a_fault_on_slices_names_its_row() -> Result<()> {
    let error = Context::cpu()?.run(
        Topk::new(&Tensor::new(&[0f32; 2], &[2, 1])?, 1)
            .row_lens(&Tensor::new(&[1i32, 2], &[2])?)
            .indices(&mut TensorMut::new(&mut [0i32; 2], &[2, 1])?),
    );
    assert_eq!(error.unwrap_err().faults().map(Faults::row), Some(1));
    Ok(())
}

#[test]
fn options_can_be_chained() -> Result<()> {
    let options = Options::default().device(Device::Cpu).max_tier(Tier::Portable).num_threads(3);
    let info = Context::new(options)?.info()?;
    assert_eq!((info.tier.as_str(), info.processors), ("portable", 3));
    Ok(())
}

#[test]
fn a_constant_key_is_normed_to_zeros_unless_eps_is_set_to_0() -> Result<()> {
    for eps in [None, Some(0.0)] {
        let (ones, mut normed) = (Tensor::new(&[1f32; 128], &[128])?, [7f32; 128]);
        let (key, mut out) =
            (ones.view().reshape(&[1, 128])?, TensorMut::new(&mut normed, &[1, 128])?);
        let norm = IndexKey::new(&key).gamma(&ones).out(&mut out);
        Context::cpu()?.run(if let Some(eps) = eps { norm.eps(eps) } else { norm })?;
        assert!(normed.iter().all(|x| if eps.is_none() { *x == 0.0 } else { x.is_nan() }));
    }
    Ok(())
}

#[test]
fn a_hosts_threads_do_the_work_and_its_pool_ends_with_the_context() -> Result<()> {
    const WIDTH: usize = 1 << 14;
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let context = Context::with_thread_pool(Options::default().num_threads(3), move |n, task| {
        counted.fetch_add(n, Ordering::Relaxed);
        thread::scope(|threads| (0..n).for_each(|_| drop(threads.spawn(task))));
    })?;
    let scores = Vec::from_iter((0..8 * WIDTH).map(|i| f32::from(i % WIDTH == i / WIDTH)));
    let mut best = [-1i32; 8];
    let mut indices = TensorMut::new(&mut best, &[8, 1])?;
    context.run(Topk::new(&Tensor::new(&scores, &[8, WIDTH])?, 1).indices(&mut indices))?;
    assert_eq!((best, calls.load(Ordering::Relaxed)), ([0, 1, 2, 3, 4, 5, 6, 7], 3));
    drop(context);
    assert_eq!(Arc::strong_count(&calls), 1);
    let error = Context::with_thread_pool(Options::default(), |_, task| task()).unwrap_err();
    assert!(error.to_string().contains("num_threads"), "{error}");
    Ok(())
}

#[test]
fn a_call_names_its_kernel() -> Result<()> {
    let context = Context::new(Options::default().max_tier(Tier::Portable))?;
    let (scores, mut best) = (Tensor::new(&[0f32; 4], &[1, 4])?, [0i32]);
    let mut indices = TensorMut::new(&mut best, &[1, 1])?;
    assert_eq!(context.kernel_name(&Topk::new(&scores, 1).indices(&mut indices))?, "portable");
    let error = context.kernel_name(&Topk::new(&scores, 2).indices(&mut indices)).unwrap_err();
    assert!(error.to_string().contains("indices"), "{error}");
    Ok(())
}

#[test]
fn formats_give_their_sizes() -> Result<()> {
    assert_eq!(kv_row_bytes(CacheFormat::Fp8Blocks, 512, 64)?, 656);
    assert_eq!(kv_row_bytes(CacheFormat::Nvfp4, 512, 0)?, 288);
    assert_eq!(index_page_bytes(IndexFormat::Mxfp4, 128, 64)?, 68 * 64);
    assert_eq!(
        kv_row_bytes(CacheFormat::Mxfp8, 100, 0).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    Ok(())
}

#[test]
fn attention_gives_lse_alone() -> Result<()> {
    let (query, cache) = (Tensor::new(&[0f32; 4], &[1, 1, 4])?, Tensor::new(&[1f32; 8], &[2, 4])?);
    let mut lse = [0f32];
    Context::cpu()?.run(
        SparseAttention::without_out(&query, &cache, &Tensor::new(&[0i32, 1], &[1, 2])?, 1.0, 4)
            .lse(&mut TensorMut::new(&mut lse, &[1, 1])?),
    )?;
    assert!((lse[0] - 2f32.ln()).abs() < 1e-6);
    Ok(())
}

#[test]
fn a_head_is_normed_in_place() -> Result<()> {
    let mut head = [2f32, -2.0, 2.0, 2.0];
    let mut view = TensorMut::new(&mut head, &[1, 4])?;
    Context::cpu()?.run(NormRope::in_place(&mut view).rms(true).eps(0.0))?;
    assert_eq!(head, [1.0, -1.0, 1.0, 1.0]);
    Ok(())
}
