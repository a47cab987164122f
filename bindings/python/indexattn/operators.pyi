# Generated from the C headers by `./dev generate`. Do not edit.
from collections.abc import Sequence
from typing import Any, Literal

from ._outputs import Layouts
from ._protocols import Stream, Tensor

__all__ = [
    "batch_metadata",
    "compress",
    "expand_indices",
    "extend_attention",
    "gather_rows",
    "index_key",
    "index_query",
    "index_scores",
    "index_select",
    "kv_load",
    "kv_store",
    "map_indices",
    "merge_attention",
    "norm_rope",
    "sparse_attention",
    "topk",
]

LAYOUTS: dict[str, Layouts]

def kv_store(
    latent: Tensor,
    *,
    rope_key: Tensor | None = None,
    slots: Tensor,
    scale_format: Literal["linear", "pow2"] = "linear",
    cache_format: Literal[
        "fp8_blocks", "fp8_planes", "mxfp8", "mxfp8_planes", "nvfp4", "nvfp4_planes", "fp8_plain"
    ] = "fp8_blocks",
    cache: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Writes new tokens into a KV cache, converting or quantising them. A row is latent, then
    rope_key. Faults name the token.

    Args:
        latent: [T, Dv] float. Or [T, 1, Dv].
        rope_key: Optional [T, Dr] float, as latent. Or [T, 1, Dr]. The part of the key that RoPE
            has turned.
        slots: [T] int. Where to store; negative skips it. A repeated slot is left unspecified.
        scale_format: Optional. How the scales of fp8_blocks are chosen; the other formats fix
            theirs.
        cache_format: Optional. A byte cache's layout.
        cache: [slots, width] float or bytes. Updated at slots. Or [pages, P, width] with any page
            stride, so [slots, 2, width] is pages of 2, not two heads. It may lie in pinned host
            memory.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of scale_format:
        How a group's fp32 scale s follows from m = max(max|x|, 1e-4). A code is x * (1 / s) rounded
            to the nearest even fp8, saturating. A group that holds NaN or inf gets a NaN scale.
        "linear": s = m / 448.
        "pow2": The same, rounded up to a power of two.

    Values of cache_format:
        The layout of a row of a byte cache. A number is its code times its group's scale. A row's
            scales follow its data; with _PLANES, a contiguous page holds P rows of data and then P
            rows of scales, so the cache is [pages, P, width]. fp4 is e2m1, with number 2i in the
            low half of byte i, and an e8m0 scale b means 2^(b - 127). The sizes are for 512
            numbers.
        "fp8_blocks": Dv fp8 codes, a float32 scale for each 128, then Dr bfloat16: 528 bytes, or
            656 with 64.
        "fp8_planes": fp8 codes, then the last 64 numbers as bfloat16; an e8m0 scale for each 64
            codes: 576 + 8.
        "mxfp8": fp8 codes; an e8m0 scale for each 32: 512 + 16 bytes.
        "mxfp8_planes": mxfp8 in planes.
        "nvfp4": fp4 codes; an fp8 scale for each 16: 256 + 32 bytes.
        "nvfp4_planes": nvfp4 in planes.
        "fp8_plain": fp8 codes with no scale: 512 bytes.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        bytes: uint8, int8 or float8_e4m3fn
        T: new tokens
        Dv: the numbers in a value or a latent
        Dr: the numbers of a key that RoPE has turned, where they are kept apart
        P: the tokens in a page
        slot: a token's place in a cache: page * P + offset
    """

def kv_load(
    cache: Tensor,
    *,
    slots: Tensor,
    cache_format: Literal[
        "fp8_blocks", "fp8_planes", "mxfp8", "mxfp8_planes", "nvfp4", "nvfp4_planes", "fp8_plain"
    ] = "fp8_blocks",
    latent: Tensor | None = None,
    rope_key: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Reads rows of a KV cache back as floats: the inverse of kv_store. A number is the float32
    product of its code and its scale, rounded to the outputs' dtype. Faults name the token.

    Args:
        cache: [slots, width] float or bytes. Or [pages, P, width] with any page stride. It may lie
            in pinned host memory.
        slots: [T] int. The rows to read. A negative slot gives zeros.
        cache_format: Optional. A byte cache's layout.
        latent: [T, Dv] float. Or [T, 1, Dv]. The first numbers of each row.
        rope_key: Optional [T, Dr] float, as latent. Or [T, 1, Dr]. The rest of each row.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of cache_format:
        The layout of a row of a byte cache. A number is its code times its group's scale. A row's
            scales follow its data; with _PLANES, a contiguous page holds P rows of data and then P
            rows of scales, so the cache is [pages, P, width]. fp4 is e2m1, with number 2i in the
            low half of byte i, and an e8m0 scale b means 2^(b - 127). The sizes are for 512
            numbers.
        "fp8_blocks": Dv fp8 codes, a float32 scale for each 128, then Dr bfloat16: 528 bytes, or
            656 with 64.
        "fp8_planes": fp8 codes, then the last 64 numbers as bfloat16; an e8m0 scale for each 64
            codes: 576 + 8.
        "mxfp8": fp8 codes; an e8m0 scale for each 32: 512 + 16 bytes.
        "mxfp8_planes": mxfp8 in planes.
        "nvfp4": fp4 codes; an fp8 scale for each 16: 256 + 32 bytes.
        "nvfp4_planes": nvfp4 in planes.
        "fp8_plain": fp8 codes with no scale: 512 bytes.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        bytes: uint8, int8 or float8_e4m3fn
        T: new tokens
        Dv: the numbers in a value or a latent
        Dr: the numbers of a key that RoPE has turned, where they are kept apart
        P: the tokens in a page
        slot: a token's place in a cache: page * P + offset
    """

def sparse_attention(
    query: Tensor,
    *,
    query_rope: Tensor | None = None,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    value_dim: int,
    selected_lens: Tensor | None = None,
    sinks: Tensor | None = None,
    cache_format: Literal[
        "fp8_blocks", "fp8_planes", "mxfp8", "mxfp8_planes", "nvfp4", "nvfp4_planes", "fp8_plain"
    ] = "fp8_blocks",
    pad_out_of_range: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    max_logits: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_lens: Tensor | None = None,
    value_cache: Tensor | None = None,
    extra_cache_format: Literal[
        "fp8_blocks", "fp8_planes", "mxfp8", "mxfp8_planes", "nvfp4", "nvfp4_planes", "fp8_plain"
    ] = "fp8_blocks",
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Attends, with every head, to the cache rows that `slots` lists. A cache row is the key,
    and its first value_dim numbers are the value, unless value_cache holds the values. With
    extra_cache, one softmax covers the keys of both caches. Faults name the row.

    Args:
        query: [R, H, D] float. The query, or its first part if query_rope holds the rest.
        query_rope: Optional [R, H, Dr] float, as query.
        cache: [slots, width] float as query, or bytes with Dv = value_dim. Or [pages, P, width]
            with any page stride, so [slots, 2, width] is pages of 2, not two heads.
        slots: [R, k] int. Negative is padding, anywhere in a row; a repeated slot counts twice.
            With value_cache it may be [R, Hkv, k], a list for each KV head.
        scale: The factor on query . key.
        value_dim: The numbers in a value.
        selected_lens: Optional [R] int. The entries of slots to use, by default k; negative counts
            as 0.
        sinks: Optional [H] float.
        cache_format: Optional. A byte cache's layout.
        pad_out_of_range: Optional. A slot past the cache is padding rather than a fault.
        batch_invariant: Optional. A row's bytes do not depend on the rest of the batch, at some
            cost in speed.
        out: [R, H, value_dim] float, as query. It may be left out if lse is passed.
        lse: Optional [R, H] float32.
        max_logits: Optional [R, H] float32. The largest scaled logit, or -inf with no key.
        extra_cache: Optional [slots, width] float as query, or bytes. A second cache, shaped as
            cache may be.
        extra_slots: Optional [R, k'] int. The slots of extra_cache, which needs them.
        extra_lens: Optional [R] int. The entries of extra_slots to use, by default k'; negative
            counts as 0.
        value_cache: Optional [pages, P, Hkv, value_dim] float, as query. Separate values. cache is
            then floats [pages, P, Hkv, D], and head h uses KV head h / (H / Hkv). Both may have
            [slots] in place of [pages, P]. Excludes extra_cache.
        extra_cache_format: Optional. The layout of extra_cache, if it is bytes.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of cache_format:
        The layout of a row of a byte cache. A number is its code times its group's scale. A row's
            scales follow its data; with _PLANES, a contiguous page holds P rows of data and then P
            rows of scales, so the cache is [pages, P, width]. fp4 is e2m1, with number 2i in the
            low half of byte i, and an e8m0 scale b means 2^(b - 127). The sizes are for 512
            numbers.
        "fp8_blocks": Dv fp8 codes, a float32 scale for each 128, then Dr bfloat16: 528 bytes, or
            656 with 64.
        "fp8_planes": fp8 codes, then the last 64 numbers as bfloat16; an e8m0 scale for each 64
            codes: 576 + 8.
        "mxfp8": fp8 codes; an e8m0 scale for each 32: 512 + 16 bytes.
        "mxfp8_planes": mxfp8 in planes.
        "nvfp4": fp4 codes; an fp8 scale for each 16: 256 + 32 bytes.
        "nvfp4_planes": nvfp4 in planes.
        "fp8_plain": fp8 codes with no scale: 512 bytes.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        bytes: uint8, int8 or float8_e4m3fn
        R: query rows
        H: attention heads
        Hkv: key and value heads
        D: the numbers in a query or a key
        Dr: the numbers of a key that RoPE has turned, where they are kept apart
        k: the keys that a row selects
        P: the tokens in a page
        slot: a token's place in a cache: page * P + offset
    """

def extend_attention(
    query: Tensor,
    *,
    key: Tensor | None = None,
    value: Tensor | None = None,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
    req_to_token: Tensor | None = None,
    request_ids: Tensor | None = None,
    seq_lens: Tensor,
    extend_lens: Tensor,
    extend_starts: Tensor | None = None,
    scale: float,
    logit_cap: float = 0.0,
    window: int = 0,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    encoder_lens: Tensor | None = None,
    cross: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    selected: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Dense attention for new tokens after a cached prefix; decode is one new token.

    Request b has e = extend_lens[b] new tokens after a prefix of seq_lens[b] - e. New token i
    sees the prefix, read from the caches through req_to_token, and new tokens 0..i, read from
    `key` and `value`. Head h uses KV head h / (H / Hkv).

    A request with seq_lens[b] < e is padding: its rows have no key. Rows that belong to no
    request are left untouched. A prefix that runs past req_to_token is cut to it, with a
    fault. Faults name the request.

    Args:
        query: [T, H, D] float.
        key: Optional [T, Hkv, D] float, as query. Needed unless cross is set.
        value: Optional [T, Hkv, Dv] float, as query. Goes with key.
        key_cache: Optional [slots, Hkv, D] float, as query. May be left out if no request has a
            prefix.
        value_cache: Optional [slots, Hkv, Dv] float, as query. Goes with key_cache.
        req_to_token: Optional [N, C] int. The slot of each position; negative masks it. Goes with
            key_cache.
        request_ids: Optional [B] int. Each request's row of req_to_token, by default b; negative is
            padding.
        seq_lens: [B] int. The tokens of each request, new ones included.
        extend_lens: [B] int. The new tokens of each request; negative counts as 0.
        extend_starts: Optional [B] int. Each request's first row, by default packed; negative drops
            the request.
        scale: The factor on query . key.
        logit_cap: Optional. With c > 0, a scaled logit z becomes c * tanh(z / c).
        window: Optional. With W > 0, a token sees the last W positions, itself included.
        sinks: Optional [H] float.
        tree_mask: Optional [B, n, n] bool or uint8, or the same flat. Replaces the causal rule
            among new tokens; true is visible. A request with e other than n has no key, with a
            fault. For window, a new token's position is the prefix's length plus the new tokens
            that it sees, less one. Excludes cross.
        encoder_lens: Optional [B] int. The column of req_to_token where the prefix starts; negative
            counts as 0.
        cross: Optional. Every token sees exactly the columns before encoder_lens. Excludes window.
        batch_invariant: Optional. A row's bytes do not depend on the rest of the batch, at some
            cost in speed.
        out: [T, H, Dv] float, as query.
        lse: Optional [T, H] float32.
        selected: Optional [T, k] int. Positions within the token's request, as topk's indices gives
            them, in any order. A token sees those of them that the other rules let it see. Negative
            is padding, a repeated one counts once, and one at or past seq_lens is a fault. Excludes
            tree_mask and cross.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        bytes: uint8, int8 or float8_e4m3fn
        B: requests
        T: new tokens
        H: attention heads
        Hkv: key and value heads
        D: the numbers in a query or a key
        Dv: the numbers in a value or a latent
        k: the keys that a row selects
        n: the draft tokens of a request
        N: the rows of a pool: of req_to_token, of flat keys, or of a source
        C: the positions that a row of req_to_token has room for
        position: a token's number within its request, from 0
        slot: a token's place in a cache: page * P + offset
    """

def merge_attention(
    outs: Tensor,
    *,
    lses: Tensor,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Joins attention over S disjoint sets of keys into attention over their union.

    Args:
        outs: [S, R, H, Dv] float. Computed without sinks. A part whose lse is -inf or +inf is not
            used.
        lses: [S, R, H] float32.
        sinks: Optional [H] float.
        out: [R, H, Dv] float, as outs.
        lse: Optional [R, H] float32.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Terms:
        float: bfloat16, float16 or float32
        R: query rows
        H: attention heads
        Dv: the numbers in a value or a latent
        S: the parts that are merged
    """

def index_key(
    key: Tensor,
    *,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-6,
    cos_sin: Tensor | None = None,
    positions: Tensor | None = None,
    slots: Tensor | None = None,
    rope: Literal["half", "interleaved"] | None = None,
    hadamard: bool = False,
    scale_format: Literal["linear", "pow2"] = "linear",
    out: Tensor | None = None,
    cache: Tensor | None = None,
    rms: bool = False,
    rope_last: bool = False,
    index_format: Literal["fp8", "mxfp8", "mxfp4"] = "fp8",
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Prepares index keys: a norm, RoPE and Hadamard as asked, then rounding to the key's dtype.
    The result goes to `out`, or is stored in `cache`, or both. Faults name the token.

    Args:
        key: [T, D] float.
        gamma: Optional [D] float. The norm's weight; without it or rms there is no norm.
        beta: Optional [D] float. LayerNorm's bias.
        eps: Optional. Added to LayerNorm's biased variance. Set it whenever gamma is: the models
            use 1e-6, which is the default in Python and Rust. C's is 0, with which a constant key
            gives NaN.
        cos_sin: Optional [max_position, 2r] float. r cosines, then r sines; without it there is no
            RoPE.
        positions: Optional [T] int. Rows of cos_sin; a negative one skips the store and gives zeros
            in out.
        slots: Optional [T] int. Where to store; negative skips it. A repeated slot is left
            unspecified.
        rope: Optional. The pairing, which cos_sin needs.
        hadamard: Optional. Multiply by the Hadamard matrix over sqrt(D), for D a power of two.
        scale_format: Optional. How the scales of an fp8 cache are chosen; the mx formats fix
            theirs.
        out: Optional [T, D] float, as key.
        cache: Optional [pages, page_bytes] bytes. The index cache, updated at slots. Or [pages, P,
            D] of any float dtype.
        rms: Optional. In place of LayerNorm, divide by sqrt(mean(x^2) + eps). Excludes beta.
        rope_last: Optional. RoPE turns the last 2r dims rather than the first.
        index_format: Optional. A byte cache's layout.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of rope:
        The dims that RoPE pairs. It turns (a, b) into (a cos - b sin, a sin + b cos) on the first
            2r dims, or with rope_last on the last. Models differ, so there is no default.
        "half": (i, i + r), as in DeepSeek-V3.2.
        "interleaved": (2i, 2i + 1), as in GLM-5.

    Values of scale_format:
        How a group's fp32 scale s follows from m = max(max|x|, 1e-4). A code is x * (1 / s) rounded
            to the nearest even fp8, saturating. A group that holds NaN or inf gets a NaN scale.
        "linear": s = m / 448.
        "pow2": The same, rounded up to a power of two.

    Values of index_format:
        The layout of index keys. A page holds P rows of codes, then P rows of scales.
        "fp8": D fp8 codes; one float32 scale.
        "mxfp8": D fp8 codes; an e8m0 scale for each 32.
        "mxfp4": D fp4 codes, two to a byte; an e8m0 scale for each 32.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        fp8: float8_e4m3fn, or uint8 holding its bits
        bytes: uint8, int8 or float8_e4m3fn
        T: new tokens
        D: the numbers in a query or a key
        r: the pairs of numbers that RoPE turns
        P: the tokens in a page
        slot: a token's place in a cache: page * P + offset
    """

def index_query(
    query: Tensor,
    *,
    head_weights: Tensor,
    weight_scale: float,
    cos_sin: Tensor | None = None,
    positions: Tensor | None = None,
    rope: Literal["half", "interleaved"] | None = None,
    hadamard: bool = False,
    scale_format: Literal["linear", "pow2"] = "linear",
    codes: Tensor | None = None,
    out: Tensor | None = None,
    weights: Tensor | None = None,
    rope_last: bool = False,
    index_format: Literal["fp8", "mxfp8", "mxfp4"] = "fp8",
    query_scales: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Prepares index queries: RoPE and Hadamard as asked, then quantisation with one scale s per
    head, which is folded into the weights. Pass `codes`, or `out` to stay unquantised with s
    = 1.

    In an mx format a head is rounded to the query's dtype and then quantised. Its scales go
    to query_scales, and s = 1. Faults name the row.

    Args:
        query: [R, Hi, D] float.
        head_weights: [R, Hi] float.
        weight_scale: A factor on every weight. The models use 1 / sqrt(Hi * D).
        cos_sin: Optional [max_position, 2r] float. r cosines, then r sines; without it there is no
            RoPE.
        positions: Optional [R] int. Rows of cos_sin; a negative one gives zeros in every output.
        rope: Optional. The pairing, which cos_sin needs.
        hadamard: Optional. As in index_key; queries and keys must agree on it.
        scale_format: Optional. How s is chosen.
        codes: Optional [R, Hi, D] fp8. In mxfp4, [R, Hi, D / 2] uint8.
        out: Optional [R, Hi, D] float, as query.
        weights: Optional [R, Hi] float32. head_weights * weight_scale * s.
        rope_last: Optional. RoPE turns the last 2r dims rather than the first.
        index_format: Optional. The format of codes.
        query_scales: Optional [R, Hi, D / 32] uint8. The e8m0 scales, which an mx format needs.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of rope:
        The dims that RoPE pairs. It turns (a, b) into (a cos - b sin, a sin + b cos) on the first
            2r dims, or with rope_last on the last. Models differ, so there is no default.
        "half": (i, i + r), as in DeepSeek-V3.2.
        "interleaved": (2i, 2i + 1), as in GLM-5.

    Values of scale_format:
        How a group's fp32 scale s follows from m = max(max|x|, 1e-4). A code is x * (1 / s) rounded
            to the nearest even fp8, saturating. A group that holds NaN or inf gets a NaN scale.
        "linear": s = m / 448.
        "pow2": The same, rounded up to a power of two.

    Values of index_format:
        The layout of index keys. A page holds P rows of codes, then P rows of scales.
        "fp8": D fp8 codes; one float32 scale.
        "mxfp8": D fp8 codes; an e8m0 scale for each 32.
        "mxfp4": D fp4 codes, two to a byte; an e8m0 scale for each 32.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        fp8: float8_e4m3fn, or uint8 holding its bits
        R: query rows
        Hi: index heads
        D: the numbers in a query or a key
        r: the pairs of numbers that RoPE turns
    """

def index_scores(
    query: Tensor,
    *,
    weights: Tensor,
    row_lens: Tensor,
    cache: Tensor | None = None,
    page_table: Tensor | None = None,
    row_requests: Tensor | None = None,
    keys: Tensor | None = None,
    key_scales: Tensor | None = None,
    row_starts: Tensor | None = None,
    fill: bool = False,
    absolute_columns: bool = False,
    scores: Tensor | None = None,
    query_scales: Tensor | None = None,
    index_format: Literal["fp8", "mxfp8", "mxfp4"] = "fp8",
    no_relu: bool = False,
    full_precision: bool = False,
    outputs: str | Sequence[str] | None = None,
    width: int | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Scores each row's keys: scores[r, j] = key_scale[j] * sum over h of weights[r, h] * max(0,
    query[r, h] . key[j]), for j < row_lens[r]. In an mx format, queries and keys are their
    codes times their groups' scales, and key_scale is 1.

    Adjacent rows of one request share their reads of the keys. A score does not depend on the
    rest of the batch. Faults name the row.

    Args:
        query: [R, Hi, D] fp8 or float. In mxfp4 it is [R, Hi, D / 2] uint8.
        weights: [R, Hi] float. The weights from index_query.
        row_lens: [R] int. The positions that each row scores; negative counts as 0.
        cache: Optional [pages, (D + 4) * P] bytes. Paged keys: the index cache, whose width follows
            index_format. It may also be floats [pages, P, D], as query.
        page_table: Optional [B, Wp] int. The pages of cache; the keys of a negative one score -inf.
        row_requests: Optional [R] int. Each row's row of page_table, by default r; negative empties
            the row.
        keys: Optional [N, D] fp8 or float, as query. Flat keys, in place of cache.
        key_scales: Optional [N] float32. The scales of flat keys, by default 1. In an mx format it
            is [N, D / 32] uint8.
        row_starts: Optional [R] int. Each row's first flat key, by default 0; negative empties the
            row.
        fill: Optional. Set the columns that are not scored to -inf, rather than leave them
            untouched.
        absolute_columns: Optional. With flat keys, write position j to column row_starts[r] + j:
            its key's number.
        scores: [R, W] float32. It may also be bfloat16, which gets the float32 score, rounded.
        query_scales: Optional [R, Hi, D / 32] uint8. The query's scales in an mx format, by default
            1.
        index_format: Optional. The format of quantised keys. The query has an mx format too.
        no_relu: Optional. Leave out the max(0, .).
        full_precision: Optional. Sum the products as exactly as float32 does. By default, Hopper's
            fp8 tensor cores keep about 14 bits below the largest product, and are twice as fast.
        outputs: The outputs to allocate and return.
        width: W of allocated scores, by default every key.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of index_format:
        The layout of index keys. A page holds P rows of codes, then P rows of scales.
        "fp8": D fp8 codes; one float32 scale.
        "mxfp8": D fp8 codes; an e8m0 scale for each 32.
        "mxfp4": D fp4 codes, two to a byte; an e8m0 scale for each 32.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        fp8: float8_e4m3fn, or uint8 holding its bits
        bytes: uint8, int8 or float8_e4m3fn
        B: requests
        R: query rows
        Hi: index heads
        D: the numbers in a query or a key
        P: the tokens in a page
        N: the rows of a pool: of req_to_token, of flat keys, or of a source
        W: the columns of scores or of a token table, one for each position
        Wp: the columns of a page table, one for each page
        position: a token's number within its request, from 0
    """

def index_select(
    query: Tensor,
    *,
    weights: Tensor,
    row_lens: Tensor,
    cache: Tensor | None = None,
    page_table: Tensor | None = None,
    row_requests: Tensor | None = None,
    keys: Tensor | None = None,
    key_scales: Tensor | None = None,
    row_starts: Tensor | None = None,
    k: int,
    max_row_len: int = 0,
    offsets: Tensor | None = None,
    tie_break: Literal["small", "large"] = "small",
    drop_neg_inf: bool = False,
    indices: Tensor | None = None,
    slots: Tensor | None = None,
    values: Tensor | None = None,
    query_scales: Tensor | None = None,
    index_format: Literal["fp8", "mxfp8", "mxfp4"] = "fp8",
    no_relu: bool = False,
    full_precision: bool = False,
    block_size: int = 0,
    keep_blocks: int = 0,
    candidates: Tensor | None = None,
    blocks: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    width: int | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """index_scores and topk in one call, with the same result and no R x W matrix. It prefers at
    most 256 MiB of workspace, unless one row needs more. Faults name the row.

    Args:
        query: [R, Hi, D] fp8 or float. In mxfp4 it is [R, Hi, D / 2] uint8.
        weights: [R, Hi] float. The weights from index_query.
        row_lens: [R] int. The positions that each row scores; negative counts as 0.
        cache: Optional [pages, (D + 4) * P] bytes. Paged keys: the index cache, whose width follows
            index_format. It may also be floats [pages, P, D], as query.
        page_table: Optional [B, Wp] int. The pages of cache; the keys of a negative one score -inf.
        row_requests: Optional [R] int. Each row's row of page_table, by default r; negative empties
            the row.
        keys: Optional [N, D] fp8 or float, as query. Flat keys, in place of cache.
        key_scales: Optional [N] float32. The scales of flat keys, by default 1. In an mx format it
            is [N, D / 32] uint8.
        row_starts: Optional [R] int. Each row's first flat key, by default 0; negative empties the
            row.
        k: The number to select; it may exceed a row's length.
        max_row_len: Optional. A bound on row_lens, which saves scratch. A longer row is cut, with a
            fault.
        offsets: Optional [R] int. In place of the table: slot = index + offset; negative gives
            slots of -1.
        tie_break: Optional. Which of two equal scores wins.
        drop_neg_inf: Optional. Never select -inf or NaN.
        indices: Optional [R, k] int32. The winners in ascending order, then -1.
        slots: Optional [R, k] int32. The winners mapped through page_table or offsets, then -1.
        values: Optional [R, k] float32. The winners' scores, then -inf.
        query_scales: Optional [R, Hi, D / 32] uint8. The query's scales in an mx format, by default
            1.
        index_format: Optional. The format of quantised keys. The query has an mx format too.
        no_relu: Optional. Leave out the max(0, .).
        full_precision: Optional. Sum the products as exactly as float32 does. By default, Hopper's
            fp8 tensor cores keep about 14 bits below the largest product, and are twice as fast.
        block_size: Optional. The scores in a block, for blocks and candidates; a row's last may be
            short.
        keep_blocks: Optional. A row's last blocks, up to this many, outrank all others and are
            never dropped.
        candidates: Optional [R, c] int. The only blocks to select from, in any order; negative is
            padding.
        blocks: Optional [R, c] int32. The blocks whose best scores are highest, ascending, then -1.
        outputs: The outputs to allocate and return.
        width: c of allocated blocks.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of tie_break:
        Which of two equal scores wins.
        "small": The smaller index.
        "large": The larger index.

    Values of index_format:
        The layout of index keys. A page holds P rows of codes, then P rows of scales.
        "fp8": D fp8 codes; one float32 scale.
        "mxfp8": D fp8 codes; an e8m0 scale for each 32.
        "mxfp4": D fp4 codes, two to a byte; an e8m0 scale for each 32.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        fp8: float8_e4m3fn, or uint8 holding its bits
        bytes: uint8, int8 or float8_e4m3fn
        B: requests
        R: query rows
        Hi: index heads
        D: the numbers in a query or a key
        k: the keys that a row selects
        c: the blocks of scores that a row selects, or selects among
        P: the tokens in a page
        N: the rows of a pool: of req_to_token, of flat keys, or of a source
        Wp: the columns of a page table, one for each page
        position: a token's number within its request, from 0
        slot: a token's place in a cache: page * P + offset
    """

def batch_metadata(
    seq_lens: Tensor,
    *,
    request_ids: Tensor | None = None,
    req_to_token: Tensor | None = None,
    extend_lens: Tensor | None = None,
    k: int = 0,
    page_size: int = 0,
    draft_tokens: int = 0,
    tables_per_row: bool = False,
    trim_tables: bool = False,
    cache_lens: Tensor | None = None,
    row_lens: Tensor | None = None,
    selected_lens: Tensor | None = None,
    cu_cache_lens: Tensor | None = None,
    cu_selected_lens: Tensor | None = None,
    row_requests: Tensor | None = None,
    row_starts: Tensor | None = None,
    draft_context_lens: Tensor | None = None,
    token_table: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_extend_lens: Tensor | None = None,
    ratio: int = 0,
    positions: Tensor | None = None,
    slots: Tensor | None = None,
    entry_lens: Tensor | None = None,
    entry_ids: Tensor | None = None,
    entry_positions: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    rows: int | None = None,
    width: int | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Derives a step's lengths, prefix sums and tables, once for all layers.

      mode    chosen by         rows of request b  cache_lens[b]  row_lens of its row j
      decode  neither           1                  seq            seq
      verify  draft_tokens = n  n                  seq + n        seq + j + 1
      extend  extend_lens = e   e[b]               seq            max(0, seq - e[b] + j + 1)

    R, W and Wp come from the outputs. Spare rows get length 0, request -1, start 0 and table
    rows of -1. A request with a bad id keeps its rows, with every length 0 and table rows of
    -1. One whose length passes int32 has every length 0 too.

    An entry stands for a group of m = ratio adjacent tokens: entry i for the positions from i
    * m. A row sees an entry once its group is whole, and closes it if that happens at its own
    position.

    Faults name the request. Too few rows and a sum past int32, which saturates, name row 0.

    Args:
        seq_lens: [B] int. The tokens of each request; negative counts as 0.
        request_ids: Optional [B] int. Each request's row of req_to_token, by default b; negative is
            padding.
        req_to_token: Optional [N, C] int. The slot of each position; negative is none. For slots
            and tables.
        extend_lens: Optional [B] int. The new tokens of each request; negative counts as 0.
        k: Optional. The keys that a row selects. selected_lens and its sum need it.
        page_size: Optional. P, which page_table needs.
        draft_tokens: Optional. The rows that each request verifies.
        tables_per_row: Optional. The tables have R rows, each its request's, rather than B.
        trim_tables: Optional. Table columns past a request's cache_lens are left untouched.
        cache_lens: Optional [B] int32. The tokens in each request's cache after this step's stores.
        row_lens: Optional [R] int32. The keys that each row sees.
        selected_lens: Optional [R] int32. min(row_lens, k).
        cu_cache_lens: Optional [B + 1] int32. Prefix sums of cache_lens, from 0.
        cu_selected_lens: Optional [R + 1] int32. Prefix sums of selected_lens, from 0.
        row_requests: Optional [R] int32. Each row's b.
        row_starts: Optional [R] int32. cu_cache_lens of each row's request.
        draft_context_lens: Optional [B, n] int32. cache_lens in every column; verify only.
        token_table: Optional [B or R, W] int32. req_to_token[id, c]; -1 where that is negative or
            absent.
        page_table: Optional [B or R, Wp] int32. req_to_token[id, c * P] / P; -1 likewise.
        cu_extend_lens: Optional [B + 1] int. In place of extend_lens, its prefix sums; only their
            steps matter.
        ratio: Optional. m, the tokens of an entry; 0 means 1.
        positions: Optional [R] int32. row_lens - 1: each row's own position, or -1 for padding.
        slots: Optional [R] int32. req_to_token[id, position], or -1. A position past C is a fault.
        entry_lens: Optional [R] int32. row_lens / m: the entries that each row sees.
        entry_ids: Optional [R] int32. The entry that each row closes, or -1.
        entry_positions: Optional [R] int32. The first position of the entry that each row closes,
            or -1.
        outputs: The outputs to allocate and return.
        rows: R of allocated outputs, which extend_lens needs.
        width: The positions that allocated tables cover, by default C.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Terms:
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        B: requests
        R: query rows
        n: the draft tokens of a request
        P: the tokens in a page
        N: the rows of a pool: of req_to_token, of flat keys, or of a source
        C: the positions that a row of req_to_token has room for
        W: the columns of scores or of a token table, one for each position
        Wp: the columns of a page table, one for each page
        position: a token's number within its request, from 0
        slot: a token's place in a cache: page * P + offset
    """

def gather_rows(
    indices: Tensor,
    *,
    sources: Sequence[Tensor],
    outputs: Sequence[Tensor] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Gathers rows of several tensors in one launch: outputs[i][m] = sources[i][indices[m]].

    Args:
        indices: [M] int. A negative index gives zeros. So does one past a source, with a fault at
            m.
        sources: [N, ...] any. 1 to 8 tensors, each with its own N, dtype and trailing shape. They
            may lie in pinned host memory.
        outputs: [M, ...] any. One for each source, with its dtype and trailing shape.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Terms:
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        N: the rows of a pool: of req_to_token, of flat keys, or of a source
        M: gathered rows
    """

def norm_rope(
    input: Tensor,
    *,
    gamma: Tensor | None = None,
    eps: float = 1e-6,
    cos_sin: Tensor | None = None,
    positions: Tensor | None = None,
    rms: bool = False,
    rope: Literal["half", "interleaved"] | None = None,
    rope_last: bool = False,
    inverse: bool = False,
    out: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """An RMS norm and then RoPE on each head, as asked, with one rounding. Faults name the row.

    Args:
        input: [R, H, D] float. Or [R, D].
        gamma: Optional [D] float. The norm's weight, which needs rms.
        eps: Optional. Added to the mean square. Set it whenever rms is: 1e-6 is the default in
            Python and Rust. C's is 0, with which a head of zeros gives NaN.
        cos_sin: Optional [max_position, 2r] float. r cosines, then r sines; without it there is no
            RoPE.
        positions: Optional [R] int. Rows of cos_sin; a negative one gives zeros.
        rms: Optional. Divide each head by sqrt(mean(x^2) + eps), and multiply it by gamma.
        rope: Optional. The pairing, which cos_sin needs.
        rope_last: Optional. RoPE turns the last 2r dims rather than the first.
        inverse: Optional. Negate the sines, which undoes RoPE.
        out: [R, H, D] float. Of input's shape and any float dtype. It may be input itself.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of rope:
        The dims that RoPE pairs. It turns (a, b) into (a cos - b sin, a sin + b cos) on the first
            2r dims, or with rope_last on the last. Models differ, so there is no default.
        "half": (i, i + r), as in DeepSeek-V3.2.
        "interleaved": (2i, 2i + 1), as in GLM-5.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        R: query rows
        H: attention heads
        D: the numbers in a query or a key
        r: the pairs of numbers that RoPE turns
    """

def compress(
    value: Tensor,
    *,
    gate: Tensor | None = None,
    bias: Tensor | None = None,
    ratio: int,
    positions: Tensor,
    row_requests: Tensor,
    state_table: Tensor,
    state_span: int = 0,
    overlap: bool = False,
    out: Tensor | None = None,
    value_state: Tensor | None = None,
    gate_state: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Pools each group of m = ratio adjacent tokens into one entry.

    A row whose position p closes a group, so that m divides p + 1, gets the group's entry.
    Any other row gets zeros. In each dim on its own, an entry is the sum over the group's
    tokens t of softmax_t(gate[t] + bias[position of t mod m]) * value[t]. A missing gate or
    bias counts as 0.

    A request's rows are adjacent, at consecutive positions. Its earlier tokens come from the
    states, which need no clearing. Position p of request b lies in row p mod state_rows of
    the page state_table[b, p div state_span]. Every read of a state comes before every write,
    and the last state_rows of each column's new tokens are saved.

    To take tokens back, call again from an earlier position. For d of them, a ring needs
    state_rows >= m - 1 + d, and m more with overlap. An entry's bytes do not depend on how
    its tokens were split among calls. Faults name the row.

    Args:
        value: [T, width] float. width is D, or 2D with overlap.
        gate: Optional [T, width] float.
        bias: Optional [ratio, width] float.
        ratio: m, the tokens in a group.
        positions: [T] int. Each row's position, below 2^30; negative is padding.
        row_requests: [T] int. Each row's row of state_table; negative is padding.
        state_table: [B, columns] int. Pages of the states, different in each of a request's
            columns. A negative one saves nothing, and its tokens are left out of the softmax.
        state_span: Optional. The positions that a column covers. 0 means column 0 always: one ring
            for each request. state_rows makes the states paged, and more than that gives a ring for
            each KV page.
        overlap: Optional. The softmax has 2m terms: the last D dims of this group's tokens, and the
            first D of the group before, if there is one.
        out: [T, D] float. Of any float dtype.
        value_state: [pages, state_rows, width] float, as value. Updated in place.
        gate_state: Optional [pages, state_rows, width] float, as gate. Updated in place. Goes with
            gate.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        B: requests
        T: new tokens
        D: the numbers in a query or a key
        position: a token's number within its request, from 0
    """

def topk(
    scores: Tensor,
    *,
    k: int,
    row_lens: Tensor | None = None,
    row_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 0,
    row_requests: Tensor | None = None,
    table_starts: Tensor | None = None,
    offsets: Tensor | None = None,
    tie_break: Literal["small", "large"] = "small",
    drop_neg_inf: bool = False,
    indices: Tensor | None = None,
    slots: Tensor | None = None,
    values: Tensor | None = None,
    block_size: int = 0,
    keep_blocks: int = 0,
    candidates: Tensor | None = None,
    blocks: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    width: int | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Selects the k highest scores of each row, exactly, with the same bytes on every device.

    -0 equals +0, +inf is an ordinary score, and every NaN ranks below -inf. The winners are
    written in ascending index, followed by padding. Faults name the row.

    Block j is the indices i with i / block_size = j. A call may rank the blocks as well, and
    then k may be 0, or else select among candidate blocks alone. A candidate past the row's
    end is empty.

    Args:
        scores: [R, W] float.
        k: The number to select; it may exceed a row's length.
        row_lens: Optional [R] int. The columns to rank, by default all from the start; negative
            counts as 0.
        row_starts: Optional [R] int. The first column, from which indices count; negative empties
            the row.
        page_table: Optional [B, Wp] int. The page of each P positions; a negative one gives slot
            -1.
        page_size: Optional. P, which page_table needs; 1 makes it a token table.
        row_requests: Optional [R] int. Each row's row of page_table, by default r; negative empties
            the row.
        table_starts: Optional [R] int. The column of page_table for index 0; negative gives slots
            of -1.
        offsets: Optional [R] int. In place of a table: slot = index + offset; negative gives slots
            of -1.
        tie_break: Optional. Which of two equal scores wins.
        drop_neg_inf: Optional. Never select -inf or NaN.
        indices: Optional [R, k] int32. The winners, then -1.
        slots: Optional [R, k] int32. The winners mapped through page_table or offsets, then -1.
        values: Optional [R, k] float, as scores. The winners' scores, then -inf.
        block_size: Optional. The scores in a block, for blocks and candidates; a row's last may be
            short.
        keep_blocks: Optional. A row's last blocks, up to this many, outrank all others and are
            never dropped.
        candidates: Optional [R, c] int. The only blocks to select from, in any order; negative is
            padding.
        blocks: Optional [R, c] int32. The blocks whose best scores are highest, ascending, then -1.
        outputs: The outputs to allocate and return.
        width: c of allocated blocks.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Values of tie_break:
        Which of two equal scores wins.
        "small": The smaller index.
        "large": The larger index.

    Terms:
        float: bfloat16, float16 or float32
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        B: requests
        R: query rows
        k: the keys that a row selects
        c: the blocks of scores that a row selects, or selects among
        P: the tokens in a page
        W: the columns of scores or of a token table, one for each position
        Wp: the columns of a page table, one for each page
        position: a token's number within its request, from 0
        slot: a token's place in a cache: page * P + offset
    """

def map_indices(
    indices: Tensor,
    *,
    page_table: Tensor,
    page_size: int,
    row_requests: Tensor | None = None,
    slots: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Maps positions to slots as topk does, so that several layers can share one selection.

    Args:
        indices: [R, k] int. Positions; a negative one gives -1.
        page_table: [B, Wp] int. The page of each P positions; a negative one gives -1.
        page_size: P; 1 makes page_table a token table.
        row_requests: Optional [R] int. Each row's row of page_table, by default r; negative gives
            -1.
        slots: [R, k] int32. page_table[request, i / P] * P + i % P for each index i.
        outputs: The outputs to allocate and return.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Terms:
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        B: requests
        R: query rows
        k: the keys that a row selects
        P: the tokens in a page
        Wp: the columns of a page table, one for each page
        position: a token's number within its request, from 0
    """

def expand_indices(
    row_lens: Tensor,
    *,
    window: int = 0,
    blocks: Tensor | None = None,
    block_size: int = 0,
    page_table: Tensor | None = None,
    page_size: int = 0,
    row_requests: Tensor | None = None,
    tail: bool = False,
    indices: Tensor | None = None,
    slots: Tensor | None = None,
    selected_lens: Tensor | None = None,
    outputs: str | Sequence[str] | None = None,
    width: int | None = None,
    workspace: Tensor | None = None,
    faults: Tensor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Lists the positions of a window, or of selected blocks, for sparse_attention.

    A row's list holds positions below L = row_lens[r], with no gaps, and then -1. With window
    = W it is the last W of them, ascending. With blocks it is the positions of each block, in
    the order of blocks, and then with tail the last L mod block_size. A list longer than k is
    cut, with a fault. Faults name the row.

    Args:
        row_lens: [R] int. The positions that each row sees; negative counts as 0.
        window: Optional. The last positions to list. Either it or blocks is needed.
        blocks: Optional [R, c] int. Block j starts at position j * block_size; negative is padding.
        block_size: Optional. The positions in a block, which blocks needs.
        page_table: Optional [B, Wp] int. The page of each P positions; a negative one gives slot
            -1.
        page_size: Optional. P, which page_table needs; 1 makes it a token table.
        row_requests: Optional [R] int. Each row's row of page_table, by default r; negative gives
            slots of -1.
        tail: Optional. Also list the block that is not yet whole, which blocks should then leave
            out.
        indices: Optional [R, k] int32. The list, then -1.
        slots: Optional [R, k] int32. The list mapped as by map_indices, then -1.
        selected_lens: Optional [R] int32. The length of the list.
        outputs: The outputs to allocate and return.
        width: k of allocated outputs, by default enough.
        workspace: Flat bytes. Scratch, by default allocated for this call.
        faults: [2] int64. The fault record; see check_faults.
        stream: The CUDA stream, by default the framework's current one.

    Returns:
        The outputs that were passed or allocated: one, or a tuple of several.

    Terms:
        int: int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
        B: requests
        R: query rows
        k: the keys that a row selects
        c: the blocks of scores that a row selects, or selects among
        P: the tokens in a page
        Wp: the columns of a page table, one for each page
        position: a token's number within its request, from 0
        slot: a token's place in a cache: page * P + offset
    """

def kv_row_bytes(
    cache_format: Literal[
        "fp8_blocks", "fp8_planes", "mxfp8", "mxfp8_planes", "nvfp4", "nvfp4_planes", "fp8_plain"
    ],
    latent_dim: int,
    rope_dim: int,
) -> int:
    """The width of a byte cache whose rows hold latent_dim + rope_dim numbers.

    Values of cache_format:
        The layout of a row of a byte cache. A number is its code times its group's scale. A row's
            scales follow its data; with _PLANES, a contiguous page holds P rows of data and then P
            rows of scales, so the cache is [pages, P, width]. fp4 is e2m1, with number 2i in the
            low half of byte i, and an e8m0 scale b means 2^(b - 127). The sizes are for 512
            numbers.
        "fp8_blocks": Dv fp8 codes, a float32 scale for each 128, then Dr bfloat16: 528 bytes, or
            656 with 64.
        "fp8_planes": fp8 codes, then the last 64 numbers as bfloat16; an e8m0 scale for each 64
            codes: 576 + 8.
        "mxfp8": fp8 codes; an e8m0 scale for each 32: 512 + 16 bytes.
        "mxfp8_planes": mxfp8 in planes.
        "nvfp4": fp4 codes; an fp8 scale for each 16: 256 + 32 bytes.
        "nvfp4_planes": nvfp4 in planes.
        "fp8_plain": fp8 codes with no scale: 512 bytes.
    """

def index_page_bytes(
    index_format: Literal["fp8", "mxfp8", "mxfp4"],
    dim: int,
    page_size: int,
) -> int:
    """The bytes of a page of page_size index keys of dim numbers.

    Values of index_format:
        The layout of index keys. A page holds P rows of codes, then P rows of scales.
        "fp8": D fp8 codes; one float32 scale.
        "mxfp8": D fp8 codes; an e8m0 scale for each 32.
        "mxfp4": D fp4 codes, two to a byte; an e8m0 scale for each 32.
    """
