//! One builder for each operator. Pass it to `Context::run` or `Scope::run`.
//!
//! Element kinds: *float* is `Bf16`, `F16` or `f32`; *int* is `i32` or `i64`; *fp8* is `Fp8` or
//! `u8`; *bytes* is `u8`, `i8` or `Fp8`.

// Generated from the C headers by `./dev generate`. Do not edit.

use std::marker::PhantomData;

use crate::operator::{operator, size, sized};
use crate::{sys, Tensor, TensorMut};

/// The layout of a row of a byte cache. A number is its code times its group's scale. A row's
/// scales follow its data; with _PLANES, a contiguous page holds P rows of data and then P rows
/// of scales, so the cache is \[pages, P, width\]. fp4 is e2m1, with number 2i in the low half
/// of byte i, and an e8m0 scale b means 2^(b - 127). The sizes are for 512 numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheFormat {
    /// Dv fp8 codes, a float32 scale for each 128, then Dr bfloat16: 528 bytes, or 656 with 64.
    #[default]
    Fp8Blocks = 0,
    /// fp8 codes, then the last 64 numbers as bfloat16; an e8m0 scale for each 64 codes: 576 + 8.
    Fp8Planes = 1,
    /// fp8 codes; an e8m0 scale for each 32: 512 + 16 bytes.
    Mxfp8 = 2,
    /// mxfp8 in planes.
    Mxfp8Planes = 3,
    /// fp4 codes; an fp8 scale for each 16: 256 + 32 bytes.
    Nvfp4 = 4,
    /// nvfp4 in planes.
    Nvfp4Planes = 5,
    /// fp8 codes with no scale: 512 bytes.
    Fp8Plain = 6,
}

/// The instruction set that kernels use. A device runs every tier of its kind up to its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// `best`.
    #[default]
    Best = 0,
    /// The compiler's vectors: SSE2 on x86-64, NEON on Arm.
    Portable = 1,
    /// `avx2`.
    Avx2 = 2,
    /// `avx512`.
    Avx512 = 3,
    /// `amx`.
    Amx = 4,
    /// Any NVIDIA GPU from Ampere on.
    Sm80 = 80,
    /// Hopper.
    Sm90a = 90,
}

/// How a group's fp32 scale s follows from m = max(max|x|, 1e-4). A code is x \* (1 / s)
/// rounded to the nearest even fp8, saturating. A group that holds NaN or inf gets a NaN scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleFormat {
    /// s = m / 448.
    #[default]
    Linear = 0,
    /// The same, rounded up to a power of two.
    Pow2 = 1,
}

/// The layout of index keys. A page holds P rows of codes, then P rows of scales.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IndexFormat {
    /// D fp8 codes; one float32 scale.
    #[default]
    Fp8 = 0,
    /// D fp8 codes; an e8m0 scale for each 32.
    Mxfp8 = 1,
    /// D fp4 codes, two to a byte; an e8m0 scale for each 32.
    Mxfp4 = 2,
}

/// The dims that RoPE pairs. It turns (a, b) into (a cos - b sin, a sin + b cos) on the first
/// 2r dims, or with rope_last on the last. Models differ, so there is no default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rope {
    /// (i, i + r), as in DeepSeek-V3.2.
    Half = 1,
    /// (2i, 2i + 1), as in GLM-5.
    Interleaved = 2,
}

/// Which of two equal scores wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TieBreak {
    /// The smaller index.
    #[default]
    Small = 0,
    /// The larger index.
    Large = 1,
}

/// Writes new tokens into a KV cache, converting or quantising them. A row is latent, then
/// rope_key. Faults name the token.
#[must_use]
pub struct KvStore<'a, M> {
    args: sys::ixa_kv_store_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(KvStore, ixa_kv_store_args, ixa_kv_store, ixa_kv_store_workspace, ixa_kv_store_kernel);

impl<'a, M> KvStore<'a, M> {
    /// `latent`: \[T, Dv\] float. Or \[T, 1, Dv\].
    ///
    /// `slots`: \[T\] int. Where to store; negative skips it. A repeated slot is left unspecified.
    ///
    /// `cache`: \[slots, width\] float or bytes. Updated at slots. Or \[pages, P, width\] with any
    /// page stride, so \[slots, 2, width\] is pages of 2, not two heads. It may lie in pinned host
    /// memory.
    pub fn new(latent: &'a Tensor<M>, slots: &'a Tensor<M>, cache: &'a mut TensorMut<M>) -> Self {
        let mut builder = Self { args: sized!(ixa_kv_store_args), _tensors: PhantomData };
        builder.args.latent = latent.as_raw();
        builder.args.slots = slots.as_raw();
        builder.args.cache = cache.as_raw_mut();
        builder
    }

    /// \[T, Dr\] float, as latent. Or \[T, 1, Dr\]. The part of the key that RoPE has turned.
    pub fn rope_key(mut self, rope_key: &'a Tensor<M>) -> Self {
        self.args.rope_key = rope_key.as_raw();
        self
    }

    /// How the scales of fp8_blocks are chosen; the other formats fix theirs.
    pub fn scale_format(mut self, scale_format: ScaleFormat) -> Self {
        self.args.scale_format = scale_format as i32;
        self
    }

    /// A byte cache's layout.
    pub fn cache_format(mut self, cache_format: CacheFormat) -> Self {
        self.args.cache_format = cache_format as i32;
        self
    }
}

/// Reads rows of a KV cache back as floats: the inverse of kv_store. A number is the float32
/// product of its code and its scale, rounded to the outputs' dtype. Faults name the token.
#[must_use]
pub struct KvLoad<'a, M> {
    args: sys::ixa_kv_load_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(KvLoad, ixa_kv_load_args, ixa_kv_load, ixa_kv_load_workspace, ixa_kv_load_kernel);

impl<'a, M> KvLoad<'a, M> {
    /// `cache`: \[slots, width\] float or bytes. Or \[pages, P, width\] with any page stride. It
    /// may lie in pinned host memory.
    ///
    /// `slots`: \[T\] int. The rows to read. A negative slot gives zeros.
    ///
    /// `latent`: \[T, Dv\] float. Or \[T, 1, Dv\]. The first numbers of each row.
    pub fn new(cache: &'a Tensor<M>, slots: &'a Tensor<M>, latent: &'a mut TensorMut<M>) -> Self {
        let mut builder = Self { args: sized!(ixa_kv_load_args), _tensors: PhantomData };
        builder.args.cache = cache.as_raw();
        builder.args.slots = slots.as_raw();
        builder.args.latent = latent.as_raw_mut();
        builder
    }

    /// A byte cache's layout.
    pub fn cache_format(mut self, cache_format: CacheFormat) -> Self {
        self.args.cache_format = cache_format as i32;
        self
    }

    /// \[T, Dr\] float, as latent. Or \[T, 1, Dr\]. The rest of each row.
    pub fn rope_key(mut self, rope_key: &'a mut TensorMut<M>) -> Self {
        self.args.rope_key = rope_key.as_raw_mut();
        self
    }
}

/// Attends, with every head, to the cache rows that `slots` lists. A cache row is the key, and
/// its first value_dim numbers are the value, unless value_cache holds the values. With
/// extra_cache, one softmax covers the keys of both caches. Faults name the row.
#[must_use]
pub struct SparseAttention<'a, M> {
    args: sys::ixa_sparse_attention_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    SparseAttention,
    ixa_sparse_attention_args,
    ixa_sparse_attention,
    ixa_sparse_attention_workspace,
    ixa_sparse_attention_kernel
);

impl<'a, M> SparseAttention<'a, M> {
    /// `query`: \[R, H, D\] float. The query, or its first part if query_rope holds the rest.
    ///
    /// `cache`: \[slots, width\] float as query, or bytes with Dv = value_dim. Or \[pages, P,
    /// width\] with any page stride, so \[slots, 2, width\] is pages of 2, not two heads.
    ///
    /// `slots`: \[R, k\] int. Negative is padding, anywhere in a row; a repeated slot counts twice.
    /// With value_cache it may be \[R, Hkv, k\], a list for each KV head.
    ///
    /// `scale`: The factor on query . key.
    ///
    /// `value_dim`: The numbers in a value.
    ///
    /// `out`: \[R, H, value_dim\] float, as query. It may be left out if lse is passed.
    pub fn new(
        query: &'a Tensor<M>,
        cache: &'a Tensor<M>,
        slots: &'a Tensor<M>,
        scale: f64,
        value_dim: usize,
        out: &'a mut TensorMut<M>,
    ) -> Self {
        let mut builder = Self { args: sized!(ixa_sparse_attention_args), _tensors: PhantomData };
        builder.args.query = query.as_raw();
        builder.args.cache = cache.as_raw();
        builder.args.slots = slots.as_raw();
        builder.args.scale = scale;
        builder.args.value_dim = size(value_dim);
        builder.args.out = out.as_raw_mut();
        builder
    }

    /// As `new`, with no `out`.
    pub fn without_out(
        query: &'a Tensor<M>,
        cache: &'a Tensor<M>,
        slots: &'a Tensor<M>,
        scale: f64,
        value_dim: usize,
    ) -> Self {
        let mut builder = Self { args: sized!(ixa_sparse_attention_args), _tensors: PhantomData };
        builder.args.query = query.as_raw();
        builder.args.cache = cache.as_raw();
        builder.args.slots = slots.as_raw();
        builder.args.scale = scale;
        builder.args.value_dim = size(value_dim);
        builder
    }

    /// \[R, H, Dr\] float, as query.
    pub fn query_rope(mut self, query_rope: &'a Tensor<M>) -> Self {
        self.args.query_rope = query_rope.as_raw();
        self
    }

    /// \[R\] int. The entries of slots to use, by default k; negative counts as 0.
    pub fn selected_lens(mut self, selected_lens: &'a Tensor<M>) -> Self {
        self.args.selected_lens = selected_lens.as_raw();
        self
    }

    /// \[H\] float.
    pub fn sinks(mut self, sinks: &'a Tensor<M>) -> Self {
        self.args.sinks = sinks.as_raw();
        self
    }

    /// A byte cache's layout.
    pub fn cache_format(mut self, cache_format: CacheFormat) -> Self {
        self.args.cache_format = cache_format as i32;
        self
    }

    /// A slot past the cache is padding rather than a fault.
    pub fn pad_out_of_range(mut self, pad_out_of_range: bool) -> Self {
        self.args.pad_out_of_range = pad_out_of_range.into();
        self
    }

    /// A row's bytes do not depend on the rest of the batch, at some cost in speed.
    pub fn batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.args.batch_invariant = batch_invariant.into();
        self
    }

    /// \[R, H\] float32.
    pub fn lse(mut self, lse: &'a mut TensorMut<M>) -> Self {
        self.args.lse = lse.as_raw_mut();
        self
    }

    /// \[R, H\] float32. The largest scaled logit, or -inf with no key.
    pub fn max_logits(mut self, max_logits: &'a mut TensorMut<M>) -> Self {
        self.args.max_logits = max_logits.as_raw_mut();
        self
    }

    /// \[slots, width\] float as query, or bytes. A second cache, shaped as cache may be.
    pub fn extra_cache(mut self, extra_cache: &'a Tensor<M>) -> Self {
        self.args.extra_cache = extra_cache.as_raw();
        self
    }

    /// \[R, k'\] int. The slots of extra_cache, which needs them.
    pub fn extra_slots(mut self, extra_slots: &'a Tensor<M>) -> Self {
        self.args.extra_slots = extra_slots.as_raw();
        self
    }

    /// \[R\] int. The entries of extra_slots to use, by default k'; negative counts as 0.
    pub fn extra_lens(mut self, extra_lens: &'a Tensor<M>) -> Self {
        self.args.extra_lens = extra_lens.as_raw();
        self
    }

    /// \[pages, P, Hkv, value_dim\] float, as query. Separate values. cache is then floats \[pages,
    /// P, Hkv, D\], and head h uses KV head h / (H / Hkv). Both may have \[slots\] in place of
    /// \[pages, P\]. Excludes extra_cache.
    pub fn value_cache(mut self, value_cache: &'a Tensor<M>) -> Self {
        self.args.value_cache = value_cache.as_raw();
        self
    }

    /// The layout of extra_cache, if it is bytes.
    pub fn extra_cache_format(mut self, extra_cache_format: CacheFormat) -> Self {
        self.args.extra_cache_format = extra_cache_format as i32;
        self
    }
}

/// Dense attention for new tokens after a cached prefix; decode is one new token.
///
/// Request b has e = extend_lens\[b\] new tokens after a prefix of seq_lens\[b\] - e. New token
/// i sees the prefix, read from the caches through req_to_token, and new tokens 0..i, read from
/// `key` and `value`. Head h uses KV head h / (H / Hkv).
///
/// A request with seq_lens\[b\] < e is padding: its rows have no key. Rows that belong to no
/// request are left untouched. A prefix that runs past req_to_token is cut to it, with a fault.
/// Faults name the request.
#[must_use]
pub struct ExtendAttention<'a, M> {
    args: sys::ixa_extend_attention_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    ExtendAttention,
    ixa_extend_attention_args,
    ixa_extend_attention,
    ixa_extend_attention_workspace,
    ixa_extend_attention_kernel
);

impl<'a, M> ExtendAttention<'a, M> {
    /// `query`: \[T, H, D\] float.
    ///
    /// `seq_lens`: \[B\] int. The tokens of each request, new ones included.
    ///
    /// `extend_lens`: \[B\] int. The new tokens of each request; negative counts as 0.
    ///
    /// `scale`: The factor on query . key.
    ///
    /// `out`: \[T, H, Dv\] float, as query.
    pub fn new(
        query: &'a Tensor<M>,
        seq_lens: &'a Tensor<M>,
        extend_lens: &'a Tensor<M>,
        scale: f64,
        out: &'a mut TensorMut<M>,
    ) -> Self {
        let mut builder = Self { args: sized!(ixa_extend_attention_args), _tensors: PhantomData };
        builder.args.query = query.as_raw();
        builder.args.seq_lens = seq_lens.as_raw();
        builder.args.extend_lens = extend_lens.as_raw();
        builder.args.scale = scale;
        builder.args.out = out.as_raw_mut();
        builder
    }

    /// \[T, Hkv, D\] float, as query. Needed unless cross is set.
    pub fn key(mut self, key: &'a Tensor<M>) -> Self {
        self.args.key = key.as_raw();
        self
    }

    /// \[T, Hkv, Dv\] float, as query. Goes with key.
    pub fn value(mut self, value: &'a Tensor<M>) -> Self {
        self.args.value = value.as_raw();
        self
    }

    /// \[slots, Hkv, D\] float, as query. May be left out if no request has a prefix.
    pub fn key_cache(mut self, key_cache: &'a Tensor<M>) -> Self {
        self.args.key_cache = key_cache.as_raw();
        self
    }

    /// \[slots, Hkv, Dv\] float, as query. Goes with key_cache.
    pub fn value_cache(mut self, value_cache: &'a Tensor<M>) -> Self {
        self.args.value_cache = value_cache.as_raw();
        self
    }

    /// \[N, C\] int. The slot of each position; negative masks it. Goes with key_cache.
    pub fn req_to_token(mut self, req_to_token: &'a Tensor<M>) -> Self {
        self.args.req_to_token = req_to_token.as_raw();
        self
    }

    /// \[B\] int. Each request's row of req_to_token, by default b; negative is padding.
    pub fn request_ids(mut self, request_ids: &'a Tensor<M>) -> Self {
        self.args.request_ids = request_ids.as_raw();
        self
    }

    /// \[B\] int. Each request's first row, by default packed; negative drops the request.
    pub fn extend_starts(mut self, extend_starts: &'a Tensor<M>) -> Self {
        self.args.extend_starts = extend_starts.as_raw();
        self
    }

    /// With c > 0, a scaled logit z becomes c \* tanh(z / c).
    pub fn logit_cap(mut self, logit_cap: f64) -> Self {
        self.args.logit_cap = logit_cap;
        self
    }

    /// With W > 0, a token sees the last W positions, itself included.
    pub fn window(mut self, window: usize) -> Self {
        self.args.window = size(window);
        self
    }

    /// \[H\] float.
    pub fn sinks(mut self, sinks: &'a Tensor<M>) -> Self {
        self.args.sinks = sinks.as_raw();
        self
    }

    /// \[B, n, n\] bool or uint8, or the same flat. Replaces the causal rule among new tokens; true
    /// is visible. A request with e other than n has no key, with a fault. For window, a new
    /// token's position is the prefix's length plus the new tokens that it sees, less one. Excludes
    /// cross.
    pub fn tree_mask(mut self, tree_mask: &'a Tensor<M>) -> Self {
        self.args.tree_mask = tree_mask.as_raw();
        self
    }

    /// \[B\] int. The column of req_to_token where the prefix starts; negative counts as 0.
    pub fn encoder_lens(mut self, encoder_lens: &'a Tensor<M>) -> Self {
        self.args.encoder_lens = encoder_lens.as_raw();
        self
    }

    /// Every token sees exactly the columns before encoder_lens. Excludes window.
    pub fn cross(mut self, cross: bool) -> Self {
        self.args.cross = cross.into();
        self
    }

    /// A row's bytes do not depend on the rest of the batch, at some cost in speed.
    pub fn batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.args.batch_invariant = batch_invariant.into();
        self
    }

    /// \[T, H\] float32.
    pub fn lse(mut self, lse: &'a mut TensorMut<M>) -> Self {
        self.args.lse = lse.as_raw_mut();
        self
    }

    /// \[T, k\] int. Positions within the token's request, as topk's indices gives them, in any
    /// order. A token sees those of them that the other rules let it see. Negative is padding, a
    /// repeated one counts once, and one at or past seq_lens is a fault. Excludes tree_mask and
    /// cross.
    pub fn selected(mut self, selected: &'a Tensor<M>) -> Self {
        self.args.selected = selected.as_raw();
        self
    }
}

/// Joins attention over S disjoint sets of keys into attention over their union.
#[must_use]
pub struct MergeAttention<'a, M> {
    args: sys::ixa_merge_attention_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    MergeAttention,
    ixa_merge_attention_args,
    ixa_merge_attention,
    ixa_merge_attention_workspace,
    ixa_merge_attention_kernel
);

impl<'a, M> MergeAttention<'a, M> {
    /// `outs`: \[S, R, H, Dv\] float. Computed without sinks. A part whose lse is -inf or +inf is
    /// not used.
    ///
    /// `lses`: \[S, R, H\] float32.
    ///
    /// `out`: \[R, H, Dv\] float, as outs.
    pub fn new(outs: &'a Tensor<M>, lses: &'a Tensor<M>, out: &'a mut TensorMut<M>) -> Self {
        let mut builder = Self { args: sized!(ixa_merge_attention_args), _tensors: PhantomData };
        builder.args.outs = outs.as_raw();
        builder.args.lses = lses.as_raw();
        builder.args.out = out.as_raw_mut();
        builder
    }

    /// \[H\] float.
    pub fn sinks(mut self, sinks: &'a Tensor<M>) -> Self {
        self.args.sinks = sinks.as_raw();
        self
    }

    /// \[R, H\] float32.
    pub fn lse(mut self, lse: &'a mut TensorMut<M>) -> Self {
        self.args.lse = lse.as_raw_mut();
        self
    }
}

/// Prepares index keys: a norm, RoPE and Hadamard as asked, then rounding to the key's dtype.
/// The result goes to `out`, or is stored in `cache`, or both. Faults name the token.
#[must_use]
pub struct IndexKey<'a, M> {
    args: sys::ixa_index_key_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    IndexKey,
    ixa_index_key_args,
    ixa_index_key,
    ixa_index_key_workspace,
    ixa_index_key_kernel
);

impl<'a, M> IndexKey<'a, M> {
    /// `key`: \[T, D\] float.
    pub fn new(key: &'a Tensor<M>) -> Self {
        let mut builder = Self { args: sized!(ixa_index_key_args), _tensors: PhantomData };
        builder.args.eps = 1e-6;
        builder.args.key = key.as_raw();
        builder
    }

    /// \[D\] float. The norm's weight; without it or rms there is no norm.
    pub fn gamma(mut self, gamma: &'a Tensor<M>) -> Self {
        self.args.gamma = gamma.as_raw();
        self
    }

    /// \[D\] float. LayerNorm's bias.
    pub fn beta(mut self, beta: &'a Tensor<M>) -> Self {
        self.args.beta = beta.as_raw();
        self
    }

    /// Added to LayerNorm's biased variance. Set it whenever gamma is: the models use 1e-6, which
    /// is the default in Python and Rust. C's is 0, with which a constant key gives NaN.
    pub fn eps(mut self, eps: f64) -> Self {
        self.args.eps = eps;
        self
    }

    /// \[max_position, 2r\] float. r cosines, then r sines; without it there is no RoPE.
    pub fn cos_sin(mut self, cos_sin: &'a Tensor<M>) -> Self {
        self.args.cos_sin = cos_sin.as_raw();
        self
    }

    /// \[T\] int. Rows of cos_sin; a negative one skips the store and gives zeros in out.
    pub fn positions(mut self, positions: &'a Tensor<M>) -> Self {
        self.args.positions = positions.as_raw();
        self
    }

    /// \[T\] int. Where to store; negative skips it. A repeated slot is left unspecified.
    pub fn slots(mut self, slots: &'a Tensor<M>) -> Self {
        self.args.slots = slots.as_raw();
        self
    }

    /// The pairing, which cos_sin needs.
    pub fn rope(mut self, rope: Rope) -> Self {
        self.args.rope = rope as i32;
        self
    }

    /// Multiply by the Hadamard matrix over sqrt(D), for D a power of two.
    pub fn hadamard(mut self, hadamard: bool) -> Self {
        self.args.hadamard = hadamard.into();
        self
    }

    /// How the scales of an fp8 cache are chosen; the mx formats fix theirs.
    pub fn scale_format(mut self, scale_format: ScaleFormat) -> Self {
        self.args.scale_format = scale_format as i32;
        self
    }

    /// \[T, D\] float, as key.
    pub fn out(mut self, out: &'a mut TensorMut<M>) -> Self {
        self.args.out = out.as_raw_mut();
        self
    }

    /// \[pages, page_bytes\] bytes. The index cache, updated at slots. Or \[pages, P, D\] of any
    /// float dtype.
    pub fn cache(mut self, cache: &'a mut TensorMut<M>) -> Self {
        self.args.cache = cache.as_raw_mut();
        self
    }

    /// In place of LayerNorm, divide by sqrt(mean(x^2) + eps). Excludes beta.
    pub fn rms(mut self, rms: bool) -> Self {
        self.args.rms = rms.into();
        self
    }

    /// RoPE turns the last 2r dims rather than the first.
    pub fn rope_last(mut self, rope_last: bool) -> Self {
        self.args.rope_last = rope_last.into();
        self
    }

    /// A byte cache's layout.
    pub fn index_format(mut self, index_format: IndexFormat) -> Self {
        self.args.index_format = index_format as i32;
        self
    }
}

/// Prepares index queries: RoPE and Hadamard as asked, then quantisation with one scale s per
/// head, which is folded into the weights. Pass `codes`, or `out` to stay unquantised with s =
/// 1.
///
/// In an mx format a head is rounded to the query's dtype and then quantised. Its scales go to
/// query_scales, and s = 1. Faults name the row.
#[must_use]
pub struct IndexQuery<'a, M> {
    args: sys::ixa_index_query_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    IndexQuery,
    ixa_index_query_args,
    ixa_index_query,
    ixa_index_query_workspace,
    ixa_index_query_kernel
);

impl<'a, M> IndexQuery<'a, M> {
    /// `query`: \[R, Hi, D\] float.
    ///
    /// `head_weights`: \[R, Hi\] float.
    ///
    /// `weight_scale`: A factor on every weight. The models use 1 / sqrt(Hi \* D).
    pub fn new(query: &'a Tensor<M>, head_weights: &'a Tensor<M>, weight_scale: f64) -> Self {
        let mut builder = Self { args: sized!(ixa_index_query_args), _tensors: PhantomData };
        builder.args.query = query.as_raw();
        builder.args.head_weights = head_weights.as_raw();
        builder.args.weight_scale = weight_scale;
        builder
    }

    /// \[max_position, 2r\] float. r cosines, then r sines; without it there is no RoPE.
    pub fn cos_sin(mut self, cos_sin: &'a Tensor<M>) -> Self {
        self.args.cos_sin = cos_sin.as_raw();
        self
    }

    /// \[R\] int. Rows of cos_sin; a negative one gives zeros in every output.
    pub fn positions(mut self, positions: &'a Tensor<M>) -> Self {
        self.args.positions = positions.as_raw();
        self
    }

    /// The pairing, which cos_sin needs.
    pub fn rope(mut self, rope: Rope) -> Self {
        self.args.rope = rope as i32;
        self
    }

    /// As in index_key; queries and keys must agree on it.
    pub fn hadamard(mut self, hadamard: bool) -> Self {
        self.args.hadamard = hadamard.into();
        self
    }

    /// How s is chosen.
    pub fn scale_format(mut self, scale_format: ScaleFormat) -> Self {
        self.args.scale_format = scale_format as i32;
        self
    }

    /// \[R, Hi, D\] fp8. In mxfp4, \[R, Hi, D / 2\] uint8.
    pub fn codes(mut self, codes: &'a mut TensorMut<M>) -> Self {
        self.args.codes = codes.as_raw_mut();
        self
    }

    /// \[R, Hi, D\] float, as query.
    pub fn out(mut self, out: &'a mut TensorMut<M>) -> Self {
        self.args.out = out.as_raw_mut();
        self
    }

    /// \[R, Hi\] float32. head_weights \* weight_scale \* s.
    pub fn weights(mut self, weights: &'a mut TensorMut<M>) -> Self {
        self.args.weights = weights.as_raw_mut();
        self
    }

    /// RoPE turns the last 2r dims rather than the first.
    pub fn rope_last(mut self, rope_last: bool) -> Self {
        self.args.rope_last = rope_last.into();
        self
    }

    /// The format of codes.
    pub fn index_format(mut self, index_format: IndexFormat) -> Self {
        self.args.index_format = index_format as i32;
        self
    }

    /// \[R, Hi, D / 32\] uint8. The e8m0 scales, which an mx format needs.
    pub fn query_scales(mut self, query_scales: &'a mut TensorMut<M>) -> Self {
        self.args.query_scales = query_scales.as_raw_mut();
        self
    }
}

/// Scores each row's keys: scores\[r, j\] = key_scale\[j\] \* sum over h of weights\[r, h\] \*
/// max(0, query\[r, h\] . key\[j\]), for j < row_lens\[r\]. In an mx format, queries and keys
/// are their codes times their groups' scales, and key_scale is 1.
///
/// Adjacent rows of one request share their reads of the keys. A score does not depend on the
/// rest of the batch. Faults name the row.
#[must_use]
pub struct IndexScores<'a, M> {
    args: sys::ixa_index_scores_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    IndexScores,
    ixa_index_scores_args,
    ixa_index_scores,
    ixa_index_scores_workspace,
    ixa_index_scores_kernel
);

impl<'a, M> IndexScores<'a, M> {
    /// `query`: \[R, Hi, D\] fp8 or float. In mxfp4 it is \[R, Hi, D / 2\] uint8.
    ///
    /// `weights`: \[R, Hi\] float. The weights from index_query.
    ///
    /// `row_lens`: \[R\] int. The positions that each row scores; negative counts as 0.
    ///
    /// `scores`: \[R, W\] float32. It may also be bfloat16, which gets the float32 score, rounded.
    pub fn new(
        query: &'a Tensor<M>,
        weights: &'a Tensor<M>,
        row_lens: &'a Tensor<M>,
        scores: &'a mut TensorMut<M>,
    ) -> Self {
        let mut builder = Self { args: sized!(ixa_index_scores_args), _tensors: PhantomData };
        builder.args.query = query.as_raw();
        builder.args.weights = weights.as_raw();
        builder.args.row_lens = row_lens.as_raw();
        builder.args.scores = scores.as_raw_mut();
        builder
    }

    /// \[pages, (D + 4) \* P\] bytes. Paged keys: the index cache, whose width follows
    /// index_format. It may also be floats \[pages, P, D\], as query.
    pub fn cache(mut self, cache: &'a Tensor<M>) -> Self {
        self.args.cache = cache.as_raw();
        self
    }

    /// \[B, Wp\] int. The pages of cache; the keys of a negative one score -inf.
    pub fn page_table(mut self, page_table: &'a Tensor<M>) -> Self {
        self.args.page_table = page_table.as_raw();
        self
    }

    /// \[R\] int. Each row's row of page_table, by default r; negative empties the row.
    pub fn row_requests(mut self, row_requests: &'a Tensor<M>) -> Self {
        self.args.row_requests = row_requests.as_raw();
        self
    }

    /// \[N, D\] fp8 or float, as query. Flat keys, in place of cache.
    pub fn keys(mut self, keys: &'a Tensor<M>) -> Self {
        self.args.keys = keys.as_raw();
        self
    }

    /// \[N\] float32. The scales of flat keys, by default 1. In an mx format it is \[N, D / 32\]
    /// uint8.
    pub fn key_scales(mut self, key_scales: &'a Tensor<M>) -> Self {
        self.args.key_scales = key_scales.as_raw();
        self
    }

    /// \[R\] int. Each row's first flat key, by default 0; negative empties the row.
    pub fn row_starts(mut self, row_starts: &'a Tensor<M>) -> Self {
        self.args.row_starts = row_starts.as_raw();
        self
    }

    /// Set the columns that are not scored to -inf, rather than leave them untouched.
    pub fn fill(mut self, fill: bool) -> Self {
        self.args.fill = fill.into();
        self
    }

    /// With flat keys, write position j to column row_starts\[r\] + j: its key's number.
    pub fn absolute_columns(mut self, absolute_columns: bool) -> Self {
        self.args.absolute_columns = absolute_columns.into();
        self
    }

    /// \[R, Hi, D / 32\] uint8. The query's scales in an mx format, by default 1.
    pub fn query_scales(mut self, query_scales: &'a Tensor<M>) -> Self {
        self.args.query_scales = query_scales.as_raw();
        self
    }

    /// The format of quantised keys. The query has an mx format too.
    pub fn index_format(mut self, index_format: IndexFormat) -> Self {
        self.args.index_format = index_format as i32;
        self
    }

    /// Leave out the max(0, .).
    pub fn no_relu(mut self, no_relu: bool) -> Self {
        self.args.no_relu = no_relu.into();
        self
    }

    /// Sum the products as exactly as float32 does. By default, Hopper's fp8 tensor cores keep
    /// about 14 bits below the largest product, and are twice as fast.
    pub fn full_precision(mut self, full_precision: bool) -> Self {
        self.args.full_precision = full_precision.into();
        self
    }
}

/// index_scores and topk in one call, with the same result and no R x W matrix. It prefers at
/// most 256 MiB of workspace, unless one row needs more. Faults name the row.
#[must_use]
pub struct IndexSelect<'a, M> {
    args: sys::ixa_index_select_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    IndexSelect,
    ixa_index_select_args,
    ixa_index_select,
    ixa_index_select_workspace,
    ixa_index_select_kernel
);

impl<'a, M> IndexSelect<'a, M> {
    /// `query`: \[R, Hi, D\] fp8 or float. In mxfp4 it is \[R, Hi, D / 2\] uint8.
    ///
    /// `weights`: \[R, Hi\] float. The weights from index_query.
    ///
    /// `row_lens`: \[R\] int. The positions that each row scores; negative counts as 0.
    ///
    /// `k`: The number to select; it may exceed a row's length.
    pub fn new(
        query: &'a Tensor<M>,
        weights: &'a Tensor<M>,
        row_lens: &'a Tensor<M>,
        k: usize,
    ) -> Self {
        let mut builder = Self { args: sized!(ixa_index_select_args), _tensors: PhantomData };
        builder.args.query = query.as_raw();
        builder.args.weights = weights.as_raw();
        builder.args.row_lens = row_lens.as_raw();
        builder.args.k = size(k);
        builder
    }

    /// \[pages, (D + 4) \* P\] bytes. Paged keys: the index cache, whose width follows
    /// index_format. It may also be floats \[pages, P, D\], as query.
    pub fn cache(mut self, cache: &'a Tensor<M>) -> Self {
        self.args.cache = cache.as_raw();
        self
    }

    /// \[B, Wp\] int. The pages of cache; the keys of a negative one score -inf.
    pub fn page_table(mut self, page_table: &'a Tensor<M>) -> Self {
        self.args.page_table = page_table.as_raw();
        self
    }

    /// \[R\] int. Each row's row of page_table, by default r; negative empties the row.
    pub fn row_requests(mut self, row_requests: &'a Tensor<M>) -> Self {
        self.args.row_requests = row_requests.as_raw();
        self
    }

    /// \[N, D\] fp8 or float, as query. Flat keys, in place of cache.
    pub fn keys(mut self, keys: &'a Tensor<M>) -> Self {
        self.args.keys = keys.as_raw();
        self
    }

    /// \[N\] float32. The scales of flat keys, by default 1. In an mx format it is \[N, D / 32\]
    /// uint8.
    pub fn key_scales(mut self, key_scales: &'a Tensor<M>) -> Self {
        self.args.key_scales = key_scales.as_raw();
        self
    }

    /// \[R\] int. Each row's first flat key, by default 0; negative empties the row.
    pub fn row_starts(mut self, row_starts: &'a Tensor<M>) -> Self {
        self.args.row_starts = row_starts.as_raw();
        self
    }

    /// A bound on row_lens, which saves scratch. A longer row is cut, with a fault.
    pub fn max_row_len(mut self, max_row_len: usize) -> Self {
        self.args.max_row_len = size(max_row_len);
        self
    }

    /// \[R\] int. In place of the table: slot = index + offset; negative gives slots of -1.
    pub fn offsets(mut self, offsets: &'a Tensor<M>) -> Self {
        self.args.offsets = offsets.as_raw();
        self
    }

    /// Which of two equal scores wins.
    pub fn tie_break(mut self, tie_break: TieBreak) -> Self {
        self.args.tie_break = tie_break as i32;
        self
    }

    /// Never select -inf or NaN.
    pub fn drop_neg_inf(mut self, drop_neg_inf: bool) -> Self {
        self.args.drop_neg_inf = drop_neg_inf.into();
        self
    }

    /// \[R, k\] int32. The winners in ascending order, then -1.
    pub fn indices(mut self, indices: &'a mut TensorMut<M>) -> Self {
        self.args.indices = indices.as_raw_mut();
        self
    }

    /// \[R, k\] int32. The winners mapped through page_table or offsets, then -1.
    pub fn slots(mut self, slots: &'a mut TensorMut<M>) -> Self {
        self.args.slots = slots.as_raw_mut();
        self
    }

    /// \[R, k\] float32. The winners' scores, then -inf.
    pub fn values(mut self, values: &'a mut TensorMut<M>) -> Self {
        self.args.values = values.as_raw_mut();
        self
    }

    /// \[R, Hi, D / 32\] uint8. The query's scales in an mx format, by default 1.
    pub fn query_scales(mut self, query_scales: &'a Tensor<M>) -> Self {
        self.args.query_scales = query_scales.as_raw();
        self
    }

    /// The format of quantised keys. The query has an mx format too.
    pub fn index_format(mut self, index_format: IndexFormat) -> Self {
        self.args.index_format = index_format as i32;
        self
    }

    /// Leave out the max(0, .).
    pub fn no_relu(mut self, no_relu: bool) -> Self {
        self.args.no_relu = no_relu.into();
        self
    }

    /// Sum the products as exactly as float32 does. By default, Hopper's fp8 tensor cores keep
    /// about 14 bits below the largest product, and are twice as fast.
    pub fn full_precision(mut self, full_precision: bool) -> Self {
        self.args.full_precision = full_precision.into();
        self
    }

    /// The scores in a block, for blocks and candidates; a row's last may be short.
    pub fn block_size(mut self, block_size: usize) -> Self {
        self.args.block_size = size(block_size);
        self
    }

    /// A row's last blocks, up to this many, outrank all others and are never dropped.
    pub fn keep_blocks(mut self, keep_blocks: usize) -> Self {
        self.args.keep_blocks = size(keep_blocks);
        self
    }

    /// \[R, c\] int. The only blocks to select from, in any order; negative is padding.
    pub fn candidates(mut self, candidates: &'a Tensor<M>) -> Self {
        self.args.candidates = candidates.as_raw();
        self
    }

    /// \[R, c\] int32. The blocks whose best scores are highest, ascending, then -1.
    pub fn blocks(mut self, blocks: &'a mut TensorMut<M>) -> Self {
        self.args.blocks = blocks.as_raw_mut();
        self
    }
}

/// Derives a step's lengths, prefix sums and tables, once for all layers.
///
/// ```text
///   mode    chosen by         rows of request b  cache_lens[b]  row_lens of its row j
///   decode  neither           1                  seq            seq
///   verify  draft_tokens = n  n                  seq + n        seq + j + 1
///   extend  extend_lens = e   e[b]               seq            max(0, seq - e[b] + j + 1)
/// ```
///
/// R, W and Wp come from the outputs. Spare rows get length 0, request -1, start 0 and table
/// rows of -1. A request with a bad id keeps its rows, with every length 0 and table rows of
/// -1. One whose length passes int32 has every length 0 too.
///
/// An entry stands for a group of m = ratio adjacent tokens: entry i for the positions from i
/// \* m. A row sees an entry once its group is whole, and closes it if that happens at its own
/// position.
///
/// Faults name the request. Too few rows and a sum past int32, which saturates, name row 0.
#[must_use]
pub struct BatchMetadata<'a, M> {
    args: sys::ixa_batch_metadata_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    BatchMetadata,
    ixa_batch_metadata_args,
    ixa_batch_metadata,
    ixa_batch_metadata_workspace,
    ixa_batch_metadata_kernel
);

impl<'a, M> BatchMetadata<'a, M> {
    /// `seq_lens`: \[B\] int. The tokens of each request; negative counts as 0.
    pub fn new(seq_lens: &'a Tensor<M>) -> Self {
        let mut builder = Self { args: sized!(ixa_batch_metadata_args), _tensors: PhantomData };
        builder.args.seq_lens = seq_lens.as_raw();
        builder
    }

    /// \[B\] int. Each request's row of req_to_token, by default b; negative is padding.
    pub fn request_ids(mut self, request_ids: &'a Tensor<M>) -> Self {
        self.args.request_ids = request_ids.as_raw();
        self
    }

    /// \[N, C\] int. The slot of each position; negative is none. For slots and tables.
    pub fn req_to_token(mut self, req_to_token: &'a Tensor<M>) -> Self {
        self.args.req_to_token = req_to_token.as_raw();
        self
    }

    /// \[B\] int. The new tokens of each request; negative counts as 0.
    pub fn extend_lens(mut self, extend_lens: &'a Tensor<M>) -> Self {
        self.args.extend_lens = extend_lens.as_raw();
        self
    }

    /// The keys that a row selects. selected_lens and its sum need it.
    pub fn k(mut self, k: usize) -> Self {
        self.args.k = size(k);
        self
    }

    /// P, which page_table needs.
    pub fn page_size(mut self, page_size: usize) -> Self {
        self.args.page_size = size(page_size);
        self
    }

    /// The rows that each request verifies.
    pub fn draft_tokens(mut self, draft_tokens: usize) -> Self {
        self.args.draft_tokens = size(draft_tokens);
        self
    }

    /// The tables have R rows, each its request's, rather than B.
    pub fn tables_per_row(mut self, tables_per_row: bool) -> Self {
        self.args.tables_per_row = tables_per_row.into();
        self
    }

    /// Table columns past a request's cache_lens are left untouched.
    pub fn trim_tables(mut self, trim_tables: bool) -> Self {
        self.args.trim_tables = trim_tables.into();
        self
    }

    /// \[B\] int32. The tokens in each request's cache after this step's stores.
    pub fn cache_lens(mut self, cache_lens: &'a mut TensorMut<M>) -> Self {
        self.args.cache_lens = cache_lens.as_raw_mut();
        self
    }

    /// \[R\] int32. The keys that each row sees.
    pub fn row_lens(mut self, row_lens: &'a mut TensorMut<M>) -> Self {
        self.args.row_lens = row_lens.as_raw_mut();
        self
    }

    /// \[R\] int32. min(row_lens, k).
    pub fn selected_lens(mut self, selected_lens: &'a mut TensorMut<M>) -> Self {
        self.args.selected_lens = selected_lens.as_raw_mut();
        self
    }

    /// \[B + 1\] int32. Prefix sums of cache_lens, from 0.
    pub fn cu_cache_lens(mut self, cu_cache_lens: &'a mut TensorMut<M>) -> Self {
        self.args.cu_cache_lens = cu_cache_lens.as_raw_mut();
        self
    }

    /// \[R + 1\] int32. Prefix sums of selected_lens, from 0.
    pub fn cu_selected_lens(mut self, cu_selected_lens: &'a mut TensorMut<M>) -> Self {
        self.args.cu_selected_lens = cu_selected_lens.as_raw_mut();
        self
    }

    /// \[R\] int32. Each row's b.
    pub fn row_requests(mut self, row_requests: &'a mut TensorMut<M>) -> Self {
        self.args.row_requests = row_requests.as_raw_mut();
        self
    }

    /// \[R\] int32. cu_cache_lens of each row's request.
    pub fn row_starts(mut self, row_starts: &'a mut TensorMut<M>) -> Self {
        self.args.row_starts = row_starts.as_raw_mut();
        self
    }

    /// \[B, n\] int32. cache_lens in every column; verify only.
    pub fn draft_context_lens(mut self, draft_context_lens: &'a mut TensorMut<M>) -> Self {
        self.args.draft_context_lens = draft_context_lens.as_raw_mut();
        self
    }

    /// \[B or R, W\] int32. req_to_token\[id, c\]; -1 where that is negative or absent.
    pub fn token_table(mut self, token_table: &'a mut TensorMut<M>) -> Self {
        self.args.token_table = token_table.as_raw_mut();
        self
    }

    /// \[B or R, Wp\] int32. req_to_token\[id, c \* P\] / P; -1 likewise.
    pub fn page_table(mut self, page_table: &'a mut TensorMut<M>) -> Self {
        self.args.page_table = page_table.as_raw_mut();
        self
    }

    /// \[B + 1\] int. In place of extend_lens, its prefix sums; only their steps matter.
    pub fn cu_extend_lens(mut self, cu_extend_lens: &'a Tensor<M>) -> Self {
        self.args.cu_extend_lens = cu_extend_lens.as_raw();
        self
    }

    /// m, the tokens of an entry; 0 means 1.
    pub fn ratio(mut self, ratio: usize) -> Self {
        self.args.ratio = size(ratio);
        self
    }

    /// \[R\] int32. row_lens - 1: each row's own position, or -1 for padding.
    pub fn positions(mut self, positions: &'a mut TensorMut<M>) -> Self {
        self.args.positions = positions.as_raw_mut();
        self
    }

    /// \[R\] int32. req_to_token\[id, position\], or -1. A position past C is a fault.
    pub fn slots(mut self, slots: &'a mut TensorMut<M>) -> Self {
        self.args.slots = slots.as_raw_mut();
        self
    }

    /// \[R\] int32. row_lens / m: the entries that each row sees.
    pub fn entry_lens(mut self, entry_lens: &'a mut TensorMut<M>) -> Self {
        self.args.entry_lens = entry_lens.as_raw_mut();
        self
    }

    /// \[R\] int32. The entry that each row closes, or -1.
    pub fn entry_ids(mut self, entry_ids: &'a mut TensorMut<M>) -> Self {
        self.args.entry_ids = entry_ids.as_raw_mut();
        self
    }

    /// \[R\] int32. The first position of the entry that each row closes, or -1.
    pub fn entry_positions(mut self, entry_positions: &'a mut TensorMut<M>) -> Self {
        self.args.entry_positions = entry_positions.as_raw_mut();
        self
    }
}

/// Gathers rows of several tensors in one launch: outputs\[i\]\[m\] =
/// sources\[i\]\[indices\[m\]\].
#[must_use]
pub struct GatherRows<'a, M> {
    args: sys::ixa_gather_rows_args,
    sources: Vec<*const sys::DLTensor>,
    outputs: Vec<*mut sys::DLTensor>,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    GatherRows,
    ixa_gather_rows_args,
    ixa_gather_rows,
    ixa_gather_rows_workspace,
    ixa_gather_rows_kernel
);

impl<'a, M> GatherRows<'a, M> {
    /// `indices`: \[M\] int. A negative index gives zeros. So does one past a source, with a fault
    /// at m.
    ///
    /// `sources`: \[N, ...\] any. 1 to 8 tensors, each with its own N, dtype and trailing shape.
    /// They may lie in pinned host memory.
    ///
    /// `outputs`: \[M, ...\] any. One for each source, with its dtype and trailing shape.
    pub fn new(
        indices: &'a Tensor<M>,
        sources: &[&'a Tensor<M>],
        outputs: &'a mut [&mut TensorMut<M>],
    ) -> Self {
        let mut builder = Self {
            args: sized!(ixa_gather_rows_args),
            sources: Vec::new(),
            outputs: Vec::new(),
            _tensors: PhantomData,
        };
        builder.args.indices = indices.as_raw();
        builder.sources = sources.iter().map(|tensor| tensor.as_raw()).collect();
        builder.args.sources = builder.sources.as_ptr();
        builder.args.sources_count = size(builder.sources.len());
        builder.outputs = outputs.iter_mut().map(|tensor| tensor.as_raw_mut()).collect();
        builder.args.outputs = builder.outputs.as_ptr();
        builder.args.outputs_count = size(builder.outputs.len());
        builder
    }
}

/// An RMS norm and then RoPE on each head, as asked, with one rounding. Faults name the row.
#[must_use]
pub struct NormRope<'a, M> {
    args: sys::ixa_norm_rope_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    NormRope,
    ixa_norm_rope_args,
    ixa_norm_rope,
    ixa_norm_rope_workspace,
    ixa_norm_rope_kernel
);

impl<'a, M> NormRope<'a, M> {
    /// `input`: \[R, H, D\] float. Or \[R, D\].
    ///
    /// `out`: \[R, H, D\] float. Of input's shape and any float dtype. It may be input itself.
    pub fn new(input: &'a Tensor<M>, out: &'a mut TensorMut<M>) -> Self {
        let mut builder = Self { args: sized!(ixa_norm_rope_args), _tensors: PhantomData };
        builder.args.eps = 1e-6;
        builder.args.input = input.as_raw();
        builder.args.out = out.as_raw_mut();
        builder
    }

    /// As `new`, where `out` is also `input`.
    pub fn in_place(out: &'a mut TensorMut<M>) -> Self {
        let mut builder = Self { args: sized!(ixa_norm_rope_args), _tensors: PhantomData };
        builder.args.eps = 1e-6;
        builder.args.out = out.as_raw_mut();
        builder.args.input = builder.args.out;
        builder
    }

    /// \[D\] float. The norm's weight, which needs rms.
    pub fn gamma(mut self, gamma: &'a Tensor<M>) -> Self {
        self.args.gamma = gamma.as_raw();
        self
    }

    /// Added to the mean square. Set it whenever rms is: 1e-6 is the default in Python and Rust.
    /// C's is 0, with which a head of zeros gives NaN.
    pub fn eps(mut self, eps: f64) -> Self {
        self.args.eps = eps;
        self
    }

    /// \[max_position, 2r\] float. r cosines, then r sines; without it there is no RoPE.
    pub fn cos_sin(mut self, cos_sin: &'a Tensor<M>) -> Self {
        self.args.cos_sin = cos_sin.as_raw();
        self
    }

    /// \[R\] int. Rows of cos_sin; a negative one gives zeros.
    pub fn positions(mut self, positions: &'a Tensor<M>) -> Self {
        self.args.positions = positions.as_raw();
        self
    }

    /// Divide each head by sqrt(mean(x^2) + eps), and multiply it by gamma.
    pub fn rms(mut self, rms: bool) -> Self {
        self.args.rms = rms.into();
        self
    }

    /// The pairing, which cos_sin needs.
    pub fn rope(mut self, rope: Rope) -> Self {
        self.args.rope = rope as i32;
        self
    }

    /// RoPE turns the last 2r dims rather than the first.
    pub fn rope_last(mut self, rope_last: bool) -> Self {
        self.args.rope_last = rope_last.into();
        self
    }

    /// Negate the sines, which undoes RoPE.
    pub fn inverse(mut self, inverse: bool) -> Self {
        self.args.inverse = inverse.into();
        self
    }
}

/// Pools each group of m = ratio adjacent tokens into one entry.
///
/// A row whose position p closes a group, so that m divides p + 1, gets the group's entry. Any
/// other row gets zeros. In each dim on its own, an entry is the sum over the group's tokens t
/// of softmax_t(gate\[t\] + bias\[position of t mod m\]) \* value\[t\]. A missing gate or bias
/// counts as 0.
///
/// A request's rows are adjacent, at consecutive positions. Its earlier tokens come from the
/// states, which need no clearing. Position p of request b lies in row p mod state_rows of the
/// page state_table\[b, p div state_span\]. Every read of a state comes before every write, and
/// the last state_rows of each column's new tokens are saved.
///
/// To take tokens back, call again from an earlier position. For d of them, a ring needs
/// state_rows >= m - 1 + d, and m more with overlap. An entry's bytes do not depend on how its
/// tokens were split among calls. Faults name the row.
#[must_use]
pub struct Compress<'a, M> {
    args: sys::ixa_compress_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(Compress, ixa_compress_args, ixa_compress, ixa_compress_workspace, ixa_compress_kernel);

impl<'a, M> Compress<'a, M> {
    /// `value`: \[T, width\] float. width is D, or 2D with overlap.
    ///
    /// `ratio`: m, the tokens in a group.
    ///
    /// `positions`: \[T\] int. Each row's position, below 2^30; negative is padding.
    ///
    /// `row_requests`: \[T\] int. Each row's row of state_table; negative is padding.
    ///
    /// `state_table`: \[B, columns\] int. Pages of the states, different in each of a request's
    /// columns. A negative one saves nothing, and its tokens are left out of the softmax.
    ///
    /// `out`: \[T, D\] float. Of any float dtype.
    ///
    /// `value_state`: \[pages, state_rows, width\] float, as value. Updated in place.
    pub fn new(
        value: &'a Tensor<M>,
        ratio: usize,
        positions: &'a Tensor<M>,
        row_requests: &'a Tensor<M>,
        state_table: &'a Tensor<M>,
        out: &'a mut TensorMut<M>,
        value_state: &'a mut TensorMut<M>,
    ) -> Self {
        let mut builder = Self { args: sized!(ixa_compress_args), _tensors: PhantomData };
        builder.args.value = value.as_raw();
        builder.args.ratio = size(ratio);
        builder.args.positions = positions.as_raw();
        builder.args.row_requests = row_requests.as_raw();
        builder.args.state_table = state_table.as_raw();
        builder.args.out = out.as_raw_mut();
        builder.args.value_state = value_state.as_raw_mut();
        builder
    }

    /// \[T, width\] float.
    pub fn gate(mut self, gate: &'a Tensor<M>) -> Self {
        self.args.gate = gate.as_raw();
        self
    }

    /// \[ratio, width\] float.
    pub fn bias(mut self, bias: &'a Tensor<M>) -> Self {
        self.args.bias = bias.as_raw();
        self
    }

    /// The positions that a column covers. 0 means column 0 always: one ring for each request.
    /// state_rows makes the states paged, and more than that gives a ring for each KV page.
    pub fn state_span(mut self, state_span: usize) -> Self {
        self.args.state_span = size(state_span);
        self
    }

    /// The softmax has 2m terms: the last D dims of this group's tokens, and the first D of the
    /// group before, if there is one.
    pub fn overlap(mut self, overlap: bool) -> Self {
        self.args.overlap = overlap.into();
        self
    }

    /// \[pages, state_rows, width\] float, as gate. Updated in place. Goes with gate.
    pub fn gate_state(mut self, gate_state: &'a mut TensorMut<M>) -> Self {
        self.args.gate_state = gate_state.as_raw_mut();
        self
    }
}

/// Selects the k highest scores of each row, exactly, with the same bytes on every device.
///
/// -0 equals +0, +inf is an ordinary score, and every NaN ranks below -inf. The winners are
/// written in ascending index, followed by padding. Faults name the row.
///
/// Block j is the indices i with i / block_size = j. A call may rank the blocks as well, and
/// then k may be 0, or else select among candidate blocks alone. A candidate past the row's end
/// is empty.
#[must_use]
pub struct Topk<'a, M> {
    args: sys::ixa_topk_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(Topk, ixa_topk_args, ixa_topk, ixa_topk_workspace, ixa_topk_kernel);

impl<'a, M> Topk<'a, M> {
    /// `scores`: \[R, W\] float.
    ///
    /// `k`: The number to select; it may exceed a row's length.
    pub fn new(scores: &'a Tensor<M>, k: usize) -> Self {
        let mut builder = Self { args: sized!(ixa_topk_args), _tensors: PhantomData };
        builder.args.scores = scores.as_raw();
        builder.args.k = size(k);
        builder
    }

    /// \[R\] int. The columns to rank, by default all from the start; negative counts as 0.
    pub fn row_lens(mut self, row_lens: &'a Tensor<M>) -> Self {
        self.args.row_lens = row_lens.as_raw();
        self
    }

    /// \[R\] int. The first column, from which indices count; negative empties the row.
    pub fn row_starts(mut self, row_starts: &'a Tensor<M>) -> Self {
        self.args.row_starts = row_starts.as_raw();
        self
    }

    /// \[B, Wp\] int. The page of each P positions; a negative one gives slot -1.
    pub fn page_table(mut self, page_table: &'a Tensor<M>) -> Self {
        self.args.page_table = page_table.as_raw();
        self
    }

    /// P, which page_table needs; 1 makes it a token table.
    pub fn page_size(mut self, page_size: usize) -> Self {
        self.args.page_size = size(page_size);
        self
    }

    /// \[R\] int. Each row's row of page_table, by default r; negative empties the row.
    pub fn row_requests(mut self, row_requests: &'a Tensor<M>) -> Self {
        self.args.row_requests = row_requests.as_raw();
        self
    }

    /// \[R\] int. The column of page_table for index 0; negative gives slots of -1.
    pub fn table_starts(mut self, table_starts: &'a Tensor<M>) -> Self {
        self.args.table_starts = table_starts.as_raw();
        self
    }

    /// \[R\] int. In place of a table: slot = index + offset; negative gives slots of -1.
    pub fn offsets(mut self, offsets: &'a Tensor<M>) -> Self {
        self.args.offsets = offsets.as_raw();
        self
    }

    /// Which of two equal scores wins.
    pub fn tie_break(mut self, tie_break: TieBreak) -> Self {
        self.args.tie_break = tie_break as i32;
        self
    }

    /// Never select -inf or NaN.
    pub fn drop_neg_inf(mut self, drop_neg_inf: bool) -> Self {
        self.args.drop_neg_inf = drop_neg_inf.into();
        self
    }

    /// \[R, k\] int32. The winners, then -1.
    pub fn indices(mut self, indices: &'a mut TensorMut<M>) -> Self {
        self.args.indices = indices.as_raw_mut();
        self
    }

    /// \[R, k\] int32. The winners mapped through page_table or offsets, then -1.
    pub fn slots(mut self, slots: &'a mut TensorMut<M>) -> Self {
        self.args.slots = slots.as_raw_mut();
        self
    }

    /// \[R, k\] float, as scores. The winners' scores, then -inf.
    pub fn values(mut self, values: &'a mut TensorMut<M>) -> Self {
        self.args.values = values.as_raw_mut();
        self
    }

    /// The scores in a block, for blocks and candidates; a row's last may be short.
    pub fn block_size(mut self, block_size: usize) -> Self {
        self.args.block_size = size(block_size);
        self
    }

    /// A row's last blocks, up to this many, outrank all others and are never dropped.
    pub fn keep_blocks(mut self, keep_blocks: usize) -> Self {
        self.args.keep_blocks = size(keep_blocks);
        self
    }

    /// \[R, c\] int. The only blocks to select from, in any order; negative is padding.
    pub fn candidates(mut self, candidates: &'a Tensor<M>) -> Self {
        self.args.candidates = candidates.as_raw();
        self
    }

    /// \[R, c\] int32. The blocks whose best scores are highest, ascending, then -1.
    pub fn blocks(mut self, blocks: &'a mut TensorMut<M>) -> Self {
        self.args.blocks = blocks.as_raw_mut();
        self
    }
}

/// Maps positions to slots as topk does, so that several layers can share one selection.
#[must_use]
pub struct MapIndices<'a, M> {
    args: sys::ixa_map_indices_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    MapIndices,
    ixa_map_indices_args,
    ixa_map_indices,
    ixa_map_indices_workspace,
    ixa_map_indices_kernel
);

impl<'a, M> MapIndices<'a, M> {
    /// `indices`: \[R, k\] int. Positions; a negative one gives -1.
    ///
    /// `page_table`: \[B, Wp\] int. The page of each P positions; a negative one gives -1.
    ///
    /// `page_size`: P; 1 makes page_table a token table.
    ///
    /// `slots`: \[R, k\] int32. page_table\[request, i / P\] \* P + i % P for each index i.
    pub fn new(
        indices: &'a Tensor<M>,
        page_table: &'a Tensor<M>,
        page_size: usize,
        slots: &'a mut TensorMut<M>,
    ) -> Self {
        let mut builder = Self { args: sized!(ixa_map_indices_args), _tensors: PhantomData };
        builder.args.indices = indices.as_raw();
        builder.args.page_table = page_table.as_raw();
        builder.args.page_size = size(page_size);
        builder.args.slots = slots.as_raw_mut();
        builder
    }

    /// \[R\] int. Each row's row of page_table, by default r; negative gives -1.
    pub fn row_requests(mut self, row_requests: &'a Tensor<M>) -> Self {
        self.args.row_requests = row_requests.as_raw();
        self
    }
}

/// Lists the positions of a window, or of selected blocks, for sparse_attention.
///
/// A row's list holds positions below L = row_lens\[r\], with no gaps, and then -1. With window
/// = W it is the last W of them, ascending. With blocks it is the positions of each block, in
/// the order of blocks, and then with tail the last L mod block_size. A list longer than k is
/// cut, with a fault. Faults name the row.
#[must_use]
pub struct ExpandIndices<'a, M> {
    args: sys::ixa_expand_indices_args,
    _tensors: PhantomData<(&'a (), *mut M)>,
}

operator!(
    ExpandIndices,
    ixa_expand_indices_args,
    ixa_expand_indices,
    ixa_expand_indices_workspace,
    ixa_expand_indices_kernel
);

impl<'a, M> ExpandIndices<'a, M> {
    /// `row_lens`: \[R\] int. The positions that each row sees; negative counts as 0.
    pub fn new(row_lens: &'a Tensor<M>) -> Self {
        let mut builder = Self { args: sized!(ixa_expand_indices_args), _tensors: PhantomData };
        builder.args.row_lens = row_lens.as_raw();
        builder
    }

    /// The last positions to list. Either it or blocks is needed.
    pub fn window(mut self, window: usize) -> Self {
        self.args.window = size(window);
        self
    }

    /// \[R, c\] int. Block j starts at position j \* block_size; negative is padding.
    pub fn blocks(mut self, blocks: &'a Tensor<M>) -> Self {
        self.args.blocks = blocks.as_raw();
        self
    }

    /// The positions in a block, which blocks needs.
    pub fn block_size(mut self, block_size: usize) -> Self {
        self.args.block_size = size(block_size);
        self
    }

    /// \[B, Wp\] int. The page of each P positions; a negative one gives slot -1.
    pub fn page_table(mut self, page_table: &'a Tensor<M>) -> Self {
        self.args.page_table = page_table.as_raw();
        self
    }

    /// P, which page_table needs; 1 makes it a token table.
    pub fn page_size(mut self, page_size: usize) -> Self {
        self.args.page_size = size(page_size);
        self
    }

    /// \[R\] int. Each row's row of page_table, by default r; negative gives slots of -1.
    pub fn row_requests(mut self, row_requests: &'a Tensor<M>) -> Self {
        self.args.row_requests = row_requests.as_raw();
        self
    }

    /// Also list the block that is not yet whole, which blocks should then leave out.
    pub fn tail(mut self, tail: bool) -> Self {
        self.args.tail = tail.into();
        self
    }

    /// \[R, k\] int32. The list, then -1.
    pub fn indices(mut self, indices: &'a mut TensorMut<M>) -> Self {
        self.args.indices = indices.as_raw_mut();
        self
    }

    /// \[R, k\] int32. The list mapped as by map_indices, then -1.
    pub fn slots(mut self, slots: &'a mut TensorMut<M>) -> Self {
        self.args.slots = slots.as_raw_mut();
        self
    }

    /// \[R\] int32. The length of the list.
    pub fn selected_lens(mut self, selected_lens: &'a mut TensorMut<M>) -> Self {
        self.args.selected_lens = selected_lens.as_raw_mut();
        self
    }
}
