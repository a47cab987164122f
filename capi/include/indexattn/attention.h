/** The KV cache, and sparse and dense attention over it. core.h has the conventions. */
#ifndef INDEXATTN_ATTENTION_H_
#define INDEXATTN_ATTENTION_H_

#include <indexattn/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A KV cache is [slots, width] or [pages, P, width], and may carry a head dimension of 1. Its rows
 * are Dv + Dr floats, or bytes in an ixa_cache_format.
 *
 * In attention, lse is the natural logarithm of the softmax's sum, without the sink. A sink adds
 * exp(sink), unscaled, to the denominator. A row with no key gives out = 0 and lse = -inf. What is
 * masked never reaches a result, even when it holds NaN. A NaN that a head does see, in its query,
 * a key or a value, makes the numbers of out that depend on it NaN. */

/**
 * The layout of a row of a byte cache. A number is its code times its group's scale. A row's scales
 * follow its data; with _PLANES, a contiguous page holds P rows of data and then P rows of scales,
 * so the cache is [pages, P, width]. fp4 is e2m1, with number 2i in the low half of byte i, and an
 * e8m0 scale b means 2^(b - 127). The sizes are for 512 numbers.
 */
typedef int32_t ixa_cache_format;
enum {
  /** Dv fp8 codes, a float32 scale for each 128, then Dr bfloat16: 528 bytes, or 656 with 64. */
  IXA_CACHE_FORMAT_FP8_BLOCKS = 0,
  /** fp8 codes, then the last 64 numbers as bfloat16; an e8m0 scale for each 64 codes: 576 + 8. */
  IXA_CACHE_FORMAT_FP8_PLANES = 1,
  /** fp8 codes; an e8m0 scale for each 32: 512 + 16 bytes. */
  IXA_CACHE_FORMAT_MXFP8 = 2,
  /** mxfp8 in planes. */
  IXA_CACHE_FORMAT_MXFP8_PLANES = 3,
  /** fp4 codes; an fp8 scale for each 16: 256 + 32 bytes. */
  IXA_CACHE_FORMAT_NVFP4 = 4,
  /** nvfp4 in planes. */
  IXA_CACHE_FORMAT_NVFP4_PLANES = 5,
  /** fp8 codes with no scale: 512 bytes. */
  IXA_CACHE_FORMAT_FP8_PLAIN = 6
};

/** The width of a byte cache whose rows hold latent_dim + rope_dim numbers. */
IXA_API ixa_status ixa_kv_row_bytes(ixa_cache_format cache_format, int64_t latent_dim,
                                    int64_t rope_dim, int64_t* bytes);

/**
 * Writes new tokens into a KV cache, converting or quantising them. A row is latent, then rope_key.
 * Faults name the token.
 */
typedef struct ixa_kv_store_args {
  int64_t struct_size;
  /** [T, Dv] float. Or [T, 1, Dv]. */
  const DLTensor* latent;
  /** Optional [T, Dr] float, as latent. Or [T, 1, Dr]. The part of the key that RoPE has turned. */
  const DLTensor* rope_key;
  /** [T] int. Where to store; negative skips it. A repeated slot is left unspecified. */
  const DLTensor* slots;
  /** Optional. How the scales of fp8_blocks are chosen; the other formats fix theirs. */
  ixa_scale_format scale_format;
  /** Optional. A byte cache's layout. */
  ixa_cache_format cache_format;
  /**
   * [slots, width] float or bytes. Updated at slots. Or [pages, P, width] with any page stride, so
   * [slots, 2, width] is pages of 2, not two heads. It may lie in pinned host memory.
   */
  DLTensor* cache;
} ixa_kv_store_args;

IXA_API ixa_status ixa_kv_store(const ixa_context* context, const ixa_kv_store_args* args,
                                const ixa_launch* launch);
IXA_API ixa_status ixa_kv_store_workspace(const ixa_context* context, const ixa_kv_store_args* args,
                                          int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_kv_store_kernel(const ixa_context* context, const ixa_kv_store_args* args,
                                       const char** name);

/**
 * Reads rows of a KV cache back as floats: the inverse of kv_store. A number is the float32 product
 * of its code and its scale, rounded to the outputs' dtype. Faults name the token.
 */
typedef struct ixa_kv_load_args {
  int64_t struct_size;
  /**
   * [slots, width] float or bytes. Or [pages, P, width] with any page stride. It may lie in pinned
   * host memory.
   */
  const DLTensor* cache;
  /** [T] int. The rows to read. A negative slot gives zeros. */
  const DLTensor* slots;
  /** Optional. A byte cache's layout. */
  ixa_cache_format cache_format;
  int32_t reserved;
  /** [T, Dv] float. Or [T, 1, Dv]. The first numbers of each row. */
  DLTensor* latent;
  /** Optional [T, Dr] float, as latent. Or [T, 1, Dr]. The rest of each row. */
  DLTensor* rope_key;
} ixa_kv_load_args;

IXA_API ixa_status ixa_kv_load(const ixa_context* context, const ixa_kv_load_args* args,
                               const ixa_launch* launch);
IXA_API ixa_status ixa_kv_load_workspace(const ixa_context* context, const ixa_kv_load_args* args,
                                         int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_kv_load_kernel(const ixa_context* context, const ixa_kv_load_args* args,
                                      const char** name);

/**
 * Attends, with every head, to the cache rows that `slots` lists. A cache row is the key, and its
 * first value_dim numbers are the value, unless value_cache holds the values. With extra_cache, one
 * softmax covers the keys of both caches. Faults name the row.
 */
typedef struct ixa_sparse_attention_args {
  int64_t struct_size;
  /** [R, H, D] float. The query, or its first part if query_rope holds the rest. */
  const DLTensor* query;
  /** Optional [R, H, Dr] float, as query. */
  const DLTensor* query_rope;
  /**
   * [slots, width] float as query, or bytes with Dv = value_dim. Or [pages, P, width] with any page
   * stride, so [slots, 2, width] is pages of 2, not two heads.
   */
  const DLTensor* cache;
  /**
   * [R, k] int. Negative is padding, anywhere in a row; a repeated slot counts twice. With
   * value_cache it may be [R, Hkv, k], a list for each KV head.
   */
  const DLTensor* slots;
  /** The factor on query . key. */
  double scale;
  /** The numbers in a value. */
  int64_t value_dim;
  /** Optional [R] int. The entries of slots to use, by default k; negative counts as 0. */
  const DLTensor* selected_lens;
  /** Optional [H] float. */
  const DLTensor* sinks;
  /** Optional. A byte cache's layout. */
  ixa_cache_format cache_format;
  /** Optional. A slot past the cache is padding rather than a fault. */
  ixa_bool pad_out_of_range;
  /** Optional. A row's bytes do not depend on the rest of the batch, at some cost in speed. */
  ixa_bool batch_invariant;
  int32_t reserved;
  /** [R, H, value_dim] float, as query. It may be left out if lse is passed. */
  DLTensor* out;
  /** Optional [R, H] float32. */
  DLTensor* lse;
  /** Optional [R, H] float32. The largest scaled logit, or -inf with no key. */
  DLTensor* max_logits;
  /** Optional [slots, width] float as query, or bytes. A second cache, shaped as cache may be. */
  const DLTensor* extra_cache;
  /** Optional [R, k'] int. The slots of extra_cache, which needs them. */
  const DLTensor* extra_slots;
  /** Optional [R] int. The entries of extra_slots to use, by default k'; negative counts as 0. */
  const DLTensor* extra_lens;
  /**
   * Optional [pages, P, Hkv, value_dim] float, as query. Separate values. cache is then floats
   * [pages, P, Hkv, D], and head h uses KV head h / (H / Hkv). Both may have [slots] in place of
   * [pages, P]. Excludes extra_cache.
   */
  const DLTensor* value_cache;
  /** Optional. The layout of extra_cache, if it is bytes. */
  ixa_cache_format extra_cache_format;
  int32_t reserved2;
} ixa_sparse_attention_args;

IXA_API ixa_status ixa_sparse_attention(const ixa_context* context,
                                        const ixa_sparse_attention_args* args,
                                        const ixa_launch* launch);
IXA_API ixa_status ixa_sparse_attention_workspace(const ixa_context* context,
                                                  const ixa_sparse_attention_args* args,
                                                  int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_sparse_attention_kernel(const ixa_context* context,
                                               const ixa_sparse_attention_args* args,
                                               const char** name);

/**
 * Dense attention for new tokens after a cached prefix; decode is one new token.
 *
 * Request b has e = extend_lens[b] new tokens after a prefix of seq_lens[b] - e. New token i sees
 * the prefix, read from the caches through req_to_token, and new tokens 0..i, read from `key` and
 * `value`. Head h uses KV head h / (H / Hkv).
 *
 * A request with seq_lens[b] < e is padding: its rows have no key. Rows that belong to no request
 * are left untouched. A prefix that runs past req_to_token is cut to it, with a fault. Faults name
 * the request.
 */
typedef struct ixa_extend_attention_args {
  int64_t struct_size;
  /** [T, H, D] float. */
  const DLTensor* query;
  /** Optional [T, Hkv, D] float, as query. Needed unless cross is set. */
  const DLTensor* key;
  /** Optional [T, Hkv, Dv] float, as query. Goes with key. */
  const DLTensor* value;
  /** Optional [slots, Hkv, D] float, as query. May be left out if no request has a prefix. */
  const DLTensor* key_cache;
  /** Optional [slots, Hkv, Dv] float, as query. Goes with key_cache. */
  const DLTensor* value_cache;
  /** Optional [N, C] int. The slot of each position; negative masks it. Goes with key_cache. */
  const DLTensor* req_to_token;
  /** Optional [B] int. Each request's row of req_to_token, by default b; negative is padding. */
  const DLTensor* request_ids;
  /** [B] int. The tokens of each request, new ones included. */
  const DLTensor* seq_lens;
  /** [B] int. The new tokens of each request; negative counts as 0. */
  const DLTensor* extend_lens;
  /** Optional [B] int. Each request's first row, by default packed; negative drops the request. */
  const DLTensor* extend_starts;
  /** The factor on query . key. */
  double scale;
  /** Optional. With c > 0, a scaled logit z becomes c * tanh(z / c). */
  double logit_cap;
  /** Optional. With W > 0, a token sees the last W positions, itself included. */
  int64_t window;
  /** Optional [H] float. */
  const DLTensor* sinks;
  /**
   * Optional [B, n, n] bool or uint8, or the same flat. Replaces the causal rule among new tokens;
   * true is visible. A request with e other than n has no key, with a fault. For window, a new
   * token's position is the prefix's length plus the new tokens that it sees, less one. Excludes
   * cross.
   */
  const DLTensor* tree_mask;
  /** Optional [B] int. The column of req_to_token where the prefix starts; negative counts as 0. */
  const DLTensor* encoder_lens;
  /** Optional. Every token sees exactly the columns before encoder_lens. Excludes window. */
  ixa_bool cross;
  /** Optional. A row's bytes do not depend on the rest of the batch, at some cost in speed. */
  ixa_bool batch_invariant;
  /** [T, H, Dv] float, as query. */
  DLTensor* out;
  /** Optional [T, H] float32. */
  DLTensor* lse;
  /**
   * Optional [T, k] int. Positions within the token's request, as topk's indices gives them, in any
   * order. A token sees those of them that the other rules let it see. Negative is padding, a
   * repeated one counts once, and one at or past seq_lens is a fault. Excludes tree_mask and cross.
   */
  const DLTensor* selected;
} ixa_extend_attention_args;

IXA_API ixa_status ixa_extend_attention(const ixa_context* context,
                                        const ixa_extend_attention_args* args,
                                        const ixa_launch* launch);
IXA_API ixa_status ixa_extend_attention_workspace(const ixa_context* context,
                                                  const ixa_extend_attention_args* args,
                                                  int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_extend_attention_kernel(const ixa_context* context,
                                               const ixa_extend_attention_args* args,
                                               const char** name);

/** Joins attention over S disjoint sets of keys into attention over their union. */
typedef struct ixa_merge_attention_args {
  int64_t struct_size;
  /** [S, R, H, Dv] float. Computed without sinks. A part whose lse is -inf or +inf is not used. */
  const DLTensor* outs;
  /** [S, R, H] float32. */
  const DLTensor* lses;
  /** Optional [H] float. */
  const DLTensor* sinks;
  /** [R, H, Dv] float, as outs. */
  DLTensor* out;
  /** Optional [R, H] float32. */
  DLTensor* lse;
} ixa_merge_attention_args;

IXA_API ixa_status ixa_merge_attention(const ixa_context* context,
                                       const ixa_merge_attention_args* args,
                                       const ixa_launch* launch);
IXA_API ixa_status ixa_merge_attention_workspace(const ixa_context* context,
                                                 const ixa_merge_attention_args* args,
                                                 int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_merge_attention_kernel(const ixa_context* context,
                                              const ixa_merge_attention_args* args,
                                              const char** name);

#ifdef __cplusplus
}
#endif

#endif
