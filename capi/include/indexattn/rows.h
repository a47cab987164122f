/** What rows go through before a cache or a kernel reads them. core.h has the conventions. */
#ifndef INDEXATTN_ROWS_H_
#define INDEXATTN_ROWS_H_

#include <indexattn/indexer.h>

#ifdef __cplusplus
extern "C" {
#endif

/** An RMS norm and then RoPE on each head, as asked, with one rounding. Faults name the row. */
typedef struct ixa_norm_rope_args {
  int64_t struct_size;
  /** [R, H, D] float. Or [R, D]. */
  const DLTensor* input;
  /** Optional [D] float. The norm's weight, which needs rms. */
  const DLTensor* gamma;
  /**
   * Optional. Added to the mean square. Set it whenever rms is: 1e-6 is the default in Python and
   * Rust. C's is 0, with which a head of zeros gives NaN.
   */
  double eps;
  /** Optional [max_position, 2r] float. r cosines, then r sines; without it there is no RoPE. */
  const DLTensor* cos_sin;
  /** Optional [R] int. Rows of cos_sin; a negative one gives zeros. */
  const DLTensor* positions;
  /** Optional. Divide each head by sqrt(mean(x^2) + eps), and multiply it by gamma. */
  ixa_bool rms;
  /** Optional. The pairing, which cos_sin needs. */
  ixa_rope rope;
  /** Optional. RoPE turns the last 2r dims rather than the first. */
  ixa_bool rope_last;
  /** Optional. Negate the sines, which undoes RoPE. */
  ixa_bool inverse;
  /** [R, H, D] float. Of input's shape and any float dtype. It may be input itself. */
  DLTensor* out;
} ixa_norm_rope_args;

IXA_API ixa_status ixa_norm_rope(const ixa_context* context, const ixa_norm_rope_args* args,
                                 const ixa_launch* launch);
IXA_API ixa_status ixa_norm_rope_workspace(const ixa_context* context,
                                           const ixa_norm_rope_args* args, int64_t* minimum,
                                           int64_t* preferred);
IXA_API ixa_status ixa_norm_rope_kernel(const ixa_context* context, const ixa_norm_rope_args* args,
                                        const char** name);

/**
 * Pools each group of m = ratio adjacent tokens into one entry.
 *
 * A row whose position p closes a group, so that m divides p + 1, gets the group's entry. Any other
 * row gets zeros. In each dim on its own, an entry is the sum over the group's tokens t of
 * softmax_t(gate[t] + bias[position of t mod m]) * value[t]. A missing gate or bias counts as 0.
 *
 * A request's rows are adjacent, at consecutive positions. Its earlier tokens come from the states,
 * which need no clearing. Position p of request b lies in row p mod state_rows of the page
 * state_table[b, p div state_span]. Every read of a state comes before every write, and the last
 * state_rows of each column's new tokens are saved.
 *
 * To take tokens back, call again from an earlier position. For d of them, a ring needs
 * state_rows >= m - 1 + d, and m more with overlap. An entry's bytes do not depend on how its
 * tokens were split among calls. Faults name the row.
 */
typedef struct ixa_compress_args {
  int64_t struct_size;
  /** [T, width] float. width is D, or 2D with overlap. */
  const DLTensor* value;
  /** Optional [T, width] float. */
  const DLTensor* gate;
  /** Optional [ratio, width] float. */
  const DLTensor* bias;
  /** m, the tokens in a group. */
  int64_t ratio;
  /** [T] int. Each row's position, below 2^30; negative is padding. */
  const DLTensor* positions;
  /** [T] int. Each row's row of state_table; negative is padding. */
  const DLTensor* row_requests;
  /**
   * [B, columns] int. Pages of the states, different in each of a request's columns. A negative one
   * saves nothing, and its tokens are left out of the softmax.
   */
  const DLTensor* state_table;
  /**
   * Optional. The positions that a column covers. 0 means column 0 always: one ring for each
   * request. state_rows makes the states paged, and more than that gives a ring for each KV page.
   */
  int64_t state_span;
  /**
   * Optional. The softmax has 2m terms: the last D dims of this group's tokens, and the first D of
   * the group before, if there is one.
   */
  ixa_bool overlap;
  int32_t reserved;
  /** [T, D] float. Of any float dtype. */
  DLTensor* out;
  /** [pages, state_rows, width] float, as value. Updated in place. */
  DLTensor* value_state;
  /** Optional [pages, state_rows, width] float, as gate. Updated in place. Goes with gate. */
  DLTensor* gate_state;
} ixa_compress_args;

IXA_API ixa_status ixa_compress(const ixa_context* context, const ixa_compress_args* args,
                                const ixa_launch* launch);
IXA_API ixa_status ixa_compress_workspace(const ixa_context* context, const ixa_compress_args* args,
                                          int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_compress_kernel(const ixa_context* context, const ixa_compress_args* args,
                                       const char** name);

#ifdef __cplusplus
}
#endif

#endif
