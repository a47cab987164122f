/** Exact selection, and the mapping of positions to slots. core.h has the conventions. */
#ifndef INDEXATTN_TOPK_H_
#define INDEXATTN_TOPK_H_

#include <indexattn/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Which of two equal scores wins. */
typedef int32_t ixa_tie_break;
enum {
  IXA_TIE_BREAK_SMALL = 0, /**< The smaller index. */
  IXA_TIE_BREAK_LARGE = 1  /**< The larger index. */
};

/**
 * Selects the k highest scores of each row, exactly, with the same bytes on every device.
 *
 * -0 equals +0, +inf is an ordinary score, and every NaN ranks below -inf. The winners are written
 * in ascending index, followed by padding. Faults name the row.
 *
 * Block j is the indices i with i / block_size = j. A call may rank the blocks as well, and then k
 * may be 0, or else select among candidate blocks alone. A candidate past the row's end is empty.
 */
typedef struct ixa_topk_args {
  int64_t struct_size;
  /** [R, W] float. */
  const DLTensor* scores;
  /** The number to select; it may exceed a row's length. */
  int64_t k;
  /** Optional [R] int. The columns to rank, by default all from the start; negative counts as 0. */
  const DLTensor* row_lens;
  /** Optional [R] int. The first column, from which indices count; negative empties the row. */
  const DLTensor* row_starts;
  /** Optional [B, Wp] int. The page of each P positions; a negative one gives slot -1. */
  const DLTensor* page_table;
  /** Optional. P, which page_table needs; 1 makes it a token table. */
  int64_t page_size;
  /** Optional [R] int. Each row's row of page_table, by default r; negative empties the row. */
  const DLTensor* row_requests;
  /** Optional [R] int. The column of page_table for index 0; negative gives slots of -1. */
  const DLTensor* table_starts;
  /** Optional [R] int. In place of a table: slot = index + offset; negative gives slots of -1. */
  const DLTensor* offsets;
  /** Optional. Which of two equal scores wins. */
  ixa_tie_break tie_break;
  /** Optional. Never select -inf or NaN. */
  ixa_bool drop_neg_inf;
  /** Optional [R, k] int32. The winners, then -1. */
  DLTensor* indices;
  /** Optional [R, k] int32. The winners mapped through page_table or offsets, then -1. */
  DLTensor* slots;
  /** Optional [R, k] float, as scores. The winners' scores, then -inf. */
  DLTensor* values;
  /** Optional. The scores in a block, for blocks and candidates; a row's last may be short. */
  int64_t block_size;
  /** Optional. A row's last blocks, up to this many, outrank all others and are never dropped. */
  int64_t keep_blocks;
  /** Optional [R, c] int. The only blocks to select from, in any order; negative is padding. */
  const DLTensor* candidates;
  /** Optional [R, c] int32. The blocks whose best scores are highest, ascending, then -1. */
  DLTensor* blocks;
} ixa_topk_args;

IXA_API ixa_status ixa_topk(const ixa_context* context, const ixa_topk_args* args,
                            const ixa_launch* launch);
IXA_API ixa_status ixa_topk_workspace(const ixa_context* context, const ixa_topk_args* args,
                                      int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_topk_kernel(const ixa_context* context, const ixa_topk_args* args,
                                   const char** name);

/** Maps positions to slots as topk does, so that several layers can share one selection. */
typedef struct ixa_map_indices_args {
  int64_t struct_size;
  /** [R, k] int. Positions; a negative one gives -1. */
  const DLTensor* indices;
  /** [B, Wp] int. The page of each P positions; a negative one gives -1. */
  const DLTensor* page_table;
  /** P; 1 makes page_table a token table. */
  int64_t page_size;
  /** Optional [R] int. Each row's row of page_table, by default r; negative gives -1. */
  const DLTensor* row_requests;
  /** [R, k] int32. page_table[request, i / P] * P + i % P for each index i. */
  DLTensor* slots;
} ixa_map_indices_args;

IXA_API ixa_status ixa_map_indices(const ixa_context* context, const ixa_map_indices_args* args,
                                   const ixa_launch* launch);
IXA_API ixa_status ixa_map_indices_workspace(const ixa_context* context,
                                             const ixa_map_indices_args* args, int64_t* minimum,
                                             int64_t* preferred);
IXA_API ixa_status ixa_map_indices_kernel(const ixa_context* context,
                                          const ixa_map_indices_args* args, const char** name);

/**
 * Lists the positions of a window, or of selected blocks, for sparse_attention.
 *
 * A row's list holds positions below L = row_lens[r], with no gaps, and then -1. With window = W it
 * is the last W of them, ascending. With blocks it is the positions of each block, in the order of
 * blocks, and then with tail the last L mod block_size. A list longer than k is cut, with a fault.
 * Faults name the row.
 */
typedef struct ixa_expand_indices_args {
  int64_t struct_size;
  /** [R] int. The positions that each row sees; negative counts as 0. */
  const DLTensor* row_lens;
  /** Optional. The last positions to list. Either it or blocks is needed. */
  int64_t window;
  /** Optional [R, c] int. Block j starts at position j * block_size; negative is padding. */
  const DLTensor* blocks;
  /** Optional. The positions in a block, which blocks needs. */
  int64_t block_size;
  /** Optional [B, Wp] int. The page of each P positions; a negative one gives slot -1. */
  const DLTensor* page_table;
  /** Optional. P, which page_table needs; 1 makes it a token table. */
  int64_t page_size;
  /** Optional [R] int. Each row's row of page_table, by default r; negative gives slots of -1. */
  const DLTensor* row_requests;
  /** Optional. Also list the block that is not yet whole, which blocks should then leave out. */
  ixa_bool tail;
  int32_t reserved;
  /** Optional [R, k] int32. The list, then -1. */
  DLTensor* indices;
  /** Optional [R, k] int32. The list mapped as by map_indices, then -1. */
  DLTensor* slots;
  /** Optional [R] int32. The length of the list. */
  DLTensor* selected_lens;
} ixa_expand_indices_args;

IXA_API ixa_status ixa_expand_indices(const ixa_context* context,
                                      const ixa_expand_indices_args* args,
                                      const ixa_launch* launch);
IXA_API ixa_status ixa_expand_indices_workspace(const ixa_context* context,
                                                const ixa_expand_indices_args* args,
                                                int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_expand_indices_kernel(const ixa_context* context,
                                             const ixa_expand_indices_args* args,
                                             const char** name);

#ifdef __cplusplus
}
#endif

#endif
