/** The indexer, which decides the keys that a query attends to. core.h has the conventions. */
#ifndef INDEXATTN_INDEXER_H_
#define INDEXATTN_INDEXER_H_

#include <indexattn/topk.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The index cache is bytes [pages, (D + 4) * P]. A page holds P rows of D fp8 codes, then P
 * float32 scales. The same bytes may be shaped [pages, P, D + 4] or [pages, P, 1, D + 4], and pages
 * may lie further apart than their size. */

/** The layout of index keys. A page holds P rows of codes, then P rows of scales. */
typedef int32_t ixa_index_format;
enum {
  IXA_INDEX_FORMAT_FP8 = 0,   /**< D fp8 codes; one float32 scale. */
  IXA_INDEX_FORMAT_MXFP8 = 1, /**< D fp8 codes; an e8m0 scale for each 32. */
  IXA_INDEX_FORMAT_MXFP4 = 2  /**< D fp4 codes, two to a byte; an e8m0 scale for each 32. */
};

/** The bytes of a page of page_size index keys of dim numbers. */
IXA_API ixa_status ixa_index_page_bytes(ixa_index_format format, int64_t dim, int64_t page_size,
                                        int64_t* bytes);

/**
 * The dims that RoPE pairs. It turns (a, b) into (a cos - b sin, a sin + b cos) on the first 2r
 * dims, or with rope_last on the last. Models differ, so there is no default.
 */
typedef int32_t ixa_rope;
enum {
  IXA_ROPE_UNSET = 0,
  IXA_ROPE_HALF = 1,       /**< (i, i + r), as in DeepSeek-V3.2. */
  IXA_ROPE_INTERLEAVED = 2 /**< (2i, 2i + 1), as in GLM-5. */
};

/**
 * Prepares index keys: a norm, RoPE and Hadamard as asked, then rounding to the key's dtype. The
 * result goes to `out`, or is stored in `cache`, or both. Faults name the token.
 */
typedef struct ixa_index_key_args {
  int64_t struct_size;
  /** [T, D] float. */
  const DLTensor* key;
  /** Optional [D] float. The norm's weight; without it or rms there is no norm. */
  const DLTensor* gamma;
  /** Optional [D] float. LayerNorm's bias. */
  const DLTensor* beta;
  /**
   * Optional. Added to LayerNorm's biased variance. Set it whenever gamma is: the models use 1e-6,
   * which is the default in Python and Rust. C's is 0, with which a constant key gives NaN.
   */
  double eps;
  /** Optional [max_position, 2r] float. r cosines, then r sines; without it there is no RoPE. */
  const DLTensor* cos_sin;
  /** Optional [T] int. Rows of cos_sin; a negative one skips the store and gives zeros in out. */
  const DLTensor* positions;
  /** Optional [T] int. Where to store; negative skips it. A repeated slot is left unspecified. */
  const DLTensor* slots;
  /** Optional. The pairing, which cos_sin needs. */
  ixa_rope rope;
  /** Optional. Multiply by the Hadamard matrix over sqrt(D), for D a power of two. */
  ixa_bool hadamard;
  /** Optional. How the scales of an fp8 cache are chosen; the mx formats fix theirs. */
  ixa_scale_format scale_format;
  int32_t reserved;
  /** Optional [T, D] float, as key. */
  DLTensor* out;
  /**
   * Optional [pages, page_bytes] bytes. The index cache, updated at slots. Or [pages, P, D] of any
   * float dtype.
   */
  DLTensor* cache;
  /** Optional. In place of LayerNorm, divide by sqrt(mean(x^2) + eps). Excludes beta. */
  ixa_bool rms;
  /** Optional. RoPE turns the last 2r dims rather than the first. */
  ixa_bool rope_last;
  /** Optional. A byte cache's layout. */
  ixa_index_format index_format;
  int32_t reserved2;
} ixa_index_key_args;

IXA_API ixa_status ixa_index_key(const ixa_context* context, const ixa_index_key_args* args,
                                 const ixa_launch* launch);
IXA_API ixa_status ixa_index_key_workspace(const ixa_context* context,
                                           const ixa_index_key_args* args, int64_t* minimum,
                                           int64_t* preferred);
IXA_API ixa_status ixa_index_key_kernel(const ixa_context* context, const ixa_index_key_args* args,
                                        const char** name);

/**
 * Prepares index queries: RoPE and Hadamard as asked, then quantisation with one scale s per head,
 * which is folded into the weights. Pass `codes`, or `out` to stay unquantised with s = 1.
 *
 * In an mx format a head is rounded to the query's dtype and then quantised. Its scales go to
 * query_scales, and s = 1. Faults name the row.
 */
typedef struct ixa_index_query_args {
  int64_t struct_size;
  /** [R, Hi, D] float. */
  const DLTensor* query;
  /** [R, Hi] float. */
  const DLTensor* head_weights;
  /** A factor on every weight. The models use 1 / sqrt(Hi * D). */
  double weight_scale;
  /** Optional [max_position, 2r] float. r cosines, then r sines; without it there is no RoPE. */
  const DLTensor* cos_sin;
  /** Optional [R] int. Rows of cos_sin; a negative one gives zeros in every output. */
  const DLTensor* positions;
  /** Optional. The pairing, which cos_sin needs. */
  ixa_rope rope;
  /** Optional. As in index_key; queries and keys must agree on it. */
  ixa_bool hadamard;
  /** Optional. How s is chosen. */
  ixa_scale_format scale_format;
  int32_t reserved;
  /** Optional [R, Hi, D] fp8. In mxfp4, [R, Hi, D / 2] uint8. */
  DLTensor* codes;
  /** Optional [R, Hi, D] float, as query. */
  DLTensor* out;
  /** Optional [R, Hi] float32. head_weights * weight_scale * s. */
  DLTensor* weights;
  /** Optional. RoPE turns the last 2r dims rather than the first. */
  ixa_bool rope_last;
  /** Optional. The format of codes. */
  ixa_index_format index_format;
  /** Optional [R, Hi, D / 32] uint8. The e8m0 scales, which an mx format needs. */
  DLTensor* query_scales;
} ixa_index_query_args;

IXA_API ixa_status ixa_index_query(const ixa_context* context, const ixa_index_query_args* args,
                                   const ixa_launch* launch);
IXA_API ixa_status ixa_index_query_workspace(const ixa_context* context,
                                             const ixa_index_query_args* args, int64_t* minimum,
                                             int64_t* preferred);
IXA_API ixa_status ixa_index_query_kernel(const ixa_context* context,
                                          const ixa_index_query_args* args, const char** name);

/**
 * Scores each row's keys: scores[r, j] = key_scale[j] * sum over h of
 * weights[r, h] * max(0, query[r, h] . key[j]), for j < row_lens[r]. In an mx format, queries and
 * keys are their codes times their groups' scales, and key_scale is 1.
 *
 * Adjacent rows of one request share their reads of the keys. A score does not depend on the rest
 * of the batch. Faults name the row.
 */
typedef struct ixa_index_scores_args {
  int64_t struct_size;
  /** [R, Hi, D] fp8 or float. In mxfp4 it is [R, Hi, D / 2] uint8. */
  const DLTensor* query;
  /** [R, Hi] float. The weights from index_query. */
  const DLTensor* weights;
  /** [R] int. The positions that each row scores; negative counts as 0. */
  const DLTensor* row_lens;
  /**
   * Optional [pages, (D + 4) * P] bytes. Paged keys: the index cache, whose width follows
   * index_format. It may also be floats [pages, P, D], as query.
   */
  const DLTensor* cache;
  /** Optional [B, Wp] int. The pages of cache; the keys of a negative one score -inf. */
  const DLTensor* page_table;
  /** Optional [R] int. Each row's row of page_table, by default r; negative empties the row. */
  const DLTensor* row_requests;
  /** Optional [N, D] fp8 or float, as query. Flat keys, in place of cache. */
  const DLTensor* keys;
  /**
   * Optional [N] float32. The scales of flat keys, by default 1. In an mx format it is
   * [N, D / 32] uint8.
   */
  const DLTensor* key_scales;
  /** Optional [R] int. Each row's first flat key, by default 0; negative empties the row. */
  const DLTensor* row_starts;
  /** Optional. Set the columns that are not scored to -inf, rather than leave them untouched. */
  ixa_bool fill;
  /** Optional. With flat keys, write position j to column row_starts[r] + j: its key's number. */
  ixa_bool absolute_columns;
  /** [R, W] float32. It may also be bfloat16, which gets the float32 score, rounded. */
  DLTensor* scores;
  /** Optional [R, Hi, D / 32] uint8. The query's scales in an mx format, by default 1. */
  const DLTensor* query_scales;
  /** Optional. The format of quantised keys. The query has an mx format too. */
  ixa_index_format index_format;
  /** Optional. Leave out the max(0, .). */
  ixa_bool no_relu;
  /**
   * Optional. Sum the products as exactly as float32 does. By default, Hopper's fp8 tensor cores
   * keep about 14 bits below the largest product, and are twice as fast.
   */
  ixa_bool full_precision;
  int32_t reserved;
} ixa_index_scores_args;

IXA_API ixa_status ixa_index_scores(const ixa_context* context, const ixa_index_scores_args* args,
                                    const ixa_launch* launch);
IXA_API ixa_status ixa_index_scores_workspace(const ixa_context* context,
                                              const ixa_index_scores_args* args, int64_t* minimum,
                                              int64_t* preferred);
IXA_API ixa_status ixa_index_scores_kernel(const ixa_context* context,
                                           const ixa_index_scores_args* args, const char** name);

/**
 * index_scores and topk in one call, with the same result and no R x W matrix. It prefers at most
 * 256 MiB of workspace, unless one row needs more. Faults name the row.
 */
typedef struct ixa_index_select_args {
  int64_t struct_size;
  /** [R, Hi, D] fp8 or float. In mxfp4 it is [R, Hi, D / 2] uint8. */
  const DLTensor* query;
  /** [R, Hi] float. The weights from index_query. */
  const DLTensor* weights;
  /** [R] int. The positions that each row scores; negative counts as 0. */
  const DLTensor* row_lens;
  /**
   * Optional [pages, (D + 4) * P] bytes. Paged keys: the index cache, whose width follows
   * index_format. It may also be floats [pages, P, D], as query.
   */
  const DLTensor* cache;
  /** Optional [B, Wp] int. The pages of cache; the keys of a negative one score -inf. */
  const DLTensor* page_table;
  /** Optional [R] int. Each row's row of page_table, by default r; negative empties the row. */
  const DLTensor* row_requests;
  /** Optional [N, D] fp8 or float, as query. Flat keys, in place of cache. */
  const DLTensor* keys;
  /**
   * Optional [N] float32. The scales of flat keys, by default 1. In an mx format it is
   * [N, D / 32] uint8.
   */
  const DLTensor* key_scales;
  /** Optional [R] int. Each row's first flat key, by default 0; negative empties the row. */
  const DLTensor* row_starts;
  /** The number to select; it may exceed a row's length. */
  int64_t k;
  /** Optional. A bound on row_lens, which saves scratch. A longer row is cut, with a fault. */
  int64_t max_row_len;
  /** Optional [R] int. In place of the table: slot = index + offset; negative gives slots of -1. */
  const DLTensor* offsets;
  /** Optional. Which of two equal scores wins. */
  ixa_tie_break tie_break;
  /** Optional. Never select -inf or NaN. */
  ixa_bool drop_neg_inf;
  /** Optional [R, k] int32. The winners in ascending order, then -1. */
  DLTensor* indices;
  /** Optional [R, k] int32. The winners mapped through page_table or offsets, then -1. */
  DLTensor* slots;
  /** Optional [R, k] float32. The winners' scores, then -inf. */
  DLTensor* values;
  /** Optional [R, Hi, D / 32] uint8. The query's scales in an mx format, by default 1. */
  const DLTensor* query_scales;
  /** Optional. The format of quantised keys. The query has an mx format too. */
  ixa_index_format index_format;
  /** Optional. Leave out the max(0, .). */
  ixa_bool no_relu;
  /**
   * Optional. Sum the products as exactly as float32 does. By default, Hopper's fp8 tensor cores
   * keep about 14 bits below the largest product, and are twice as fast.
   */
  ixa_bool full_precision;
  int32_t reserved;
  /** Optional. The scores in a block, for blocks and candidates; a row's last may be short. */
  int64_t block_size;
  /** Optional. A row's last blocks, up to this many, outrank all others and are never dropped. */
  int64_t keep_blocks;
  /** Optional [R, c] int. The only blocks to select from, in any order; negative is padding. */
  const DLTensor* candidates;
  /** Optional [R, c] int32. The blocks whose best scores are highest, ascending, then -1. */
  DLTensor* blocks;
} ixa_index_select_args;

IXA_API ixa_status ixa_index_select(const ixa_context* context, const ixa_index_select_args* args,
                                    const ixa_launch* launch);
IXA_API ixa_status ixa_index_select_workspace(const ixa_context* context,
                                              const ixa_index_select_args* args, int64_t* minimum,
                                              int64_t* preferred);
IXA_API ixa_status ixa_index_select_kernel(const ixa_context* context,
                                           const ixa_index_select_args* args, const char** name);

#ifdef __cplusplus
}
#endif

#endif
