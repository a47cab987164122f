use std::panic::{catch_unwind, AssertUnwindSafe};
use std::ptr::null_mut;

use indexattn::operators::{GatherRows, IndexKey, TieBreak, Tier, Topk};
use indexattn::{Bf16, Buffer, Context, Device, ErrorKind, Options, RawLaunch, Result, Stream};
use indexattn::{Tensor, TensorMut};

/// The CPU, and the GPU where there is one.
fn contexts() -> Vec<Context> {
    [Ok(Context::cpu().unwrap()), Context::cuda(0)].into_iter().flatten().collect()
}

fn refusal<T>(result: Result<T>) -> String {
    result.err().expect("should be refused").to_string()
}

#[test]
fn views_must_stay_inside_their_slices() {
    let data = [0f32; 6];
    assert!(refusal(Tensor::new(&data, &[2, 4])).contains("does not have 6 elements"));
    assert!(refusal(Tensor::new(&data, &[usize::MAX, 2])).contains("does not have 6 elements"));
    assert!(refusal(Tensor::strided(&data, &[2, 3], &[4, 1])).contains("reaches past"));
    assert!(refusal(Tensor::strided(&data, &[5, 1], &[1 << 62, 1])).contains("reaches past"));
    assert!(refusal(Tensor::strided(&data, &[1], &[usize::MAX])).contains("64-bit"));
    assert!(refusal(Tensor::strided(&data, &[2, 3], &[1])).contains("one stride"));
    assert!(refusal(Tensor::strided(&data[..0], &[], &[])).contains("reaches past"));
    assert!(Tensor::strided(&data, &[100, 6], &[0, 1]).is_ok());
    assert!(Tensor::new(&data[..0], &[0, 7]).is_ok());
}

#[test]
fn an_output_may_not_overlap_itself() {
    let mut data = [0i32; 6];
    assert!(refusal(TensorMut::strided(&mut data, &[2, 3], &[0, 1])).contains("twice"));
    assert!(refusal(TensorMut::strided(&mut data, &[2, 3], &[2, 1])).contains("twice"));
    assert!(TensorMut::strided(&mut data, &[2, 3], &[1, 2]).is_ok());
}

#[test]
fn eps_is_the_models_unless_it_is_set() -> Result<()> {
    let normalise = |eps: Option<f64>| -> Result<f32> {
        let (key, gamma) = (Tensor::new(&[-1e-3f32, 1e-3], &[1, 2])?, [1f32; 2]);
        let (gamma, mut numbers) = (Tensor::new(&gamma, &[2])?, [0f32; 2]);
        let mut out = TensorMut::new(&mut numbers, &[1, 2])?;
        let call = IndexKey::new(&key).gamma(&gamma).out(&mut out);
        Context::cpu()?.run(if let Some(eps) = eps { call.eps(eps) } else { call })?;
        Ok(numbers[1])
    };
    assert!((normalise(None)? - 0.5f32.sqrt()).abs() < 1e-5);
    assert!((normalise(Some(0.0))? - 1.0).abs() < 1e-5);
    Ok(())
}

#[test]
fn options_and_strides_reach_the_library() -> Result<()> {
    let scores = [1f32, 1.0, 1.0, 9.0, 5.0, 0.0, 5.0, 9.0];
    let mut best = [0i32; 2];
    Context::cpu()?.run(
        Topk::new(&Tensor::strided(&scores, &[2, 3], &[4, 1])?, 1)
            .tie_break(TieBreak::Large)
            .indices(&mut TensorMut::new(&mut best, &[2, 1])?),
    )?;
    assert_eq!(best, [2, 2]);
    Ok(())
}

#[test]
fn lists_take_tensors_of_different_types() -> Result<()> {
    let (mut floats, mut bytes) = ([0f32; 2], [0u8; 1]);
    Context::cpu()?.run(GatherRows::new(
        &Tensor::new(&[1i64], &[1])?,
        &[&Tensor::new(&[0f32, 1.0, 2.0, 3.0], &[2, 2])?, &Tensor::new(&[7u8, 8], &[2])?],
        &mut [&mut TensorMut::new(&mut floats, &[1, 2])?, &mut TensorMut::new(&mut bytes, &[1])?],
    ))?;
    assert_eq!((floats, bytes), ([2.0, 3.0], [8]));
    Ok(())
}

#[test]
fn errors_have_a_kind_and_name_the_argument() -> Result<()> {
    let (scores, mut best) = (Tensor::new(&[1f32], &[1, 1])?, [0f32]);
    let mut indices = TensorMut::new(&mut best, &[1, 1])?;
    let error = Context::cpu()?.run(Topk::new(&scores, 1).indices(&mut indices)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidDtype);
    assert!(error.to_string().contains("indices"), "{error}");
    assert_eq!(Context::cuda(999).unwrap_err().kind(), ErrorKind::DeviceUnavailable);
    Ok(())
}

#[test]
fn a_context_can_cap_its_tier() -> Result<()> {
    let mut options = Options::default();
    options.max_tier = Tier::Portable;
    assert_eq!(Context::new(options)?.info()?.tier, "portable");
    Ok(())
}

#[test]
fn a_scope_reports_a_fault_once_and_keeps_the_sound_rows() -> Result<()> {
    for context in contexts() {
        let scores = Buffer::from_slice(&context, &[9f32, 1.0, 2.0, 4.0, 3.0])?;
        let lengths = Buffer::from_slice(&context, &[2i32, 3])?;
        let mut best = Buffer::<i32>::zeros(&context, 2)?;
        let mut stream = Stream::new(&context)?;
        let outcome = stream.scope(|scope| {
            scope.run(
                Topk::new(&scope.read_strided(&scores, 1, &[2, 2], &[2, 1])?, 1)
                    .row_lens(&scope.read(&lengths, &[2])?)
                    .indices(&mut scope.write(&mut best, &[2, 1])?),
            )
        });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Fault);
        assert_eq!(best.to_vec()?, [1, 0]);
        stream.scope(|_| Ok(()))?;
    }
    Ok(())
}

#[test]
fn a_scope_finishes_its_work_when_the_body_panics() -> Result<()> {
    const WIDTH: usize = 1 << 20;
    for context in contexts() {
        let rising: Vec<f32> = (0..WIDTH).map(|i| i as f32).collect();
        let scores = Buffer::from_slice(&context, &rising)?;
        let mut best = Buffer::<i32>::zeros(&context, 1)?;
        let mut stream = Stream::new(&context)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            stream.scope(|scope| -> Result<()> {
                let mut best = scope.write(&mut best, &[1, 1])?;
                scope.run(Topk::new(&scope.read(&scores, &[1, WIDTH])?, 1).indices(&mut best))?;
                panic!("in the scope");
            })
        }));
        assert!(outcome.is_err());
        assert_eq!(best.to_vec()?, [WIDTH as i32 - 1]);
    }
    Ok(())
}

#[test]
fn a_buffer_checks_lengths_and_offsets() -> Result<()> {
    let context = Context::cpu()?;
    let mut buffer = Buffer::<i32>::zeros(&context, 2)?;
    assert!(refusal(buffer.copy_from(&[1, 2, 3])).contains("cannot take 3"));
    let past_the_end = Stream::new(&context)?
        .scope(|scope| scope.read_strided(&buffer, usize::MAX, &[1], &[1]).map(drop));
    assert!(refusal(past_the_end).contains("reaches past"));
    assert!(Buffer::<i64>::zeros(&context, usize::MAX).is_err());
    Ok(())
}

#[test]
fn raw_pointers_run_through_enqueue() -> Result<()> {
    let (scores, mut best) = ([1f32, 3.0, 2.0], [0i32]);
    let input = Tensor::from_ptr(scores.as_ptr(), Device::Cpu, &[1, 3], &[3, 1])?;
    let mut output = TensorMut::from_ptr(best.as_mut_ptr(), Device::Cpu, &[1, 1], &[1, 1])?;
    let launch = RawLaunch { stream: null_mut(), workspace: None, faults: None };
    // SAFETY: both arrays outlive the call, which on the CPU has finished when it returns.
    unsafe { Context::cpu()?.enqueue(Topk::new(&input, 1).indices(&mut output), launch) }?;
    assert_eq!(best, [1]);
    Ok(())
}

#[test]
fn bf16_rounds_ties_to_even_and_keeps_nan() {
    assert_eq!(Bf16::from_f32(257.0).to_f32(), 256.0);
    assert_eq!(Bf16::from_f32(259.0).to_f32(), 260.0);
    assert!(Bf16::from_f32(f32::from_bits(0xffff_ffff)).to_f32().is_nan());
}
