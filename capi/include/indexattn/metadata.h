/** Per-step bookkeeping: lengths, tables and row gathers. core.h has the conventions. */
#ifndef INDEXATTN_METADATA_H_
#define INDEXATTN_METADATA_H_

#include <indexattn/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * Derives a step's lengths, prefix sums and tables, once for all layers.
 *
 *   mode    chosen by         rows of request b  cache_lens[b]  row_lens of its row j
 *   decode  neither           1                  seq            seq
 *   verify  draft_tokens = n  n                  seq + n        seq + j + 1
 *   extend  extend_lens = e   e[b]               seq            max(0, seq - e[b] + j + 1)
 *
 * R, W and Wp come from the outputs. Spare rows get length 0, request -1, start 0 and table rows
 * of -1. A request with a bad id keeps its rows, with every length 0 and table rows of -1. One
 * whose length passes int32 has every length 0 too.
 *
 * An entry stands for a group of m = ratio adjacent tokens: entry i for the positions from i * m. A
 * row sees an entry once its group is whole, and closes it if that happens at its own position.
 *
 * Faults name the request. Too few rows and a sum past int32, which saturates, name row 0.
 */
typedef struct ixa_batch_metadata_args {
  int64_t struct_size;
  /** [B] int. The tokens of each request; negative counts as 0. */
  const DLTensor* seq_lens;
  /** Optional [B] int. Each request's row of req_to_token, by default b; negative is padding. */
  const DLTensor* request_ids;
  /** Optional [N, C] int. The slot of each position; negative is none. For slots and tables. */
  const DLTensor* req_to_token;
  /** Optional [B] int. The new tokens of each request; negative counts as 0. */
  const DLTensor* extend_lens;
  /** Optional. The keys that a row selects. selected_lens and its sum need it. */
  int64_t k;
  /** Optional. P, which page_table needs. */
  int64_t page_size;
  /** Optional. The rows that each request verifies. */
  int64_t draft_tokens;
  /** Optional. The tables have R rows, each its request's, rather than B. */
  ixa_bool tables_per_row;
  /** Optional. Table columns past a request's cache_lens are left untouched. */
  ixa_bool trim_tables;
  /** Optional [B] int32. The tokens in each request's cache after this step's stores. */
  DLTensor* cache_lens;
  /** Optional [R] int32. The keys that each row sees. */
  DLTensor* row_lens;
  /** Optional [R] int32. min(row_lens, k). */
  DLTensor* selected_lens;
  /** Optional [B + 1] int32. Prefix sums of cache_lens, from 0. */
  DLTensor* cu_cache_lens;
  /** Optional [R + 1] int32. Prefix sums of selected_lens, from 0. */
  DLTensor* cu_selected_lens;
  /** Optional [R] int32. Each row's b. */
  DLTensor* row_requests;
  /** Optional [R] int32. cu_cache_lens of each row's request. */
  DLTensor* row_starts;
  /** Optional [B, n] int32. cache_lens in every column; verify only. */
  DLTensor* draft_context_lens;
  /** Optional [B or R, W] int32. req_to_token[id, c]; -1 where that is negative or absent. */
  DLTensor* token_table;
  /** Optional [B or R, Wp] int32. req_to_token[id, c * P] / P; -1 likewise. */
  DLTensor* page_table;
  /** Optional [B + 1] int. In place of extend_lens, its prefix sums; only their steps matter. */
  const DLTensor* cu_extend_lens;
  /** Optional. m, the tokens of an entry; 0 means 1. */
  int64_t ratio;
  /** Optional [R] int32. row_lens - 1: each row's own position, or -1 for padding. */
  DLTensor* positions;
  /** Optional [R] int32. req_to_token[id, position], or -1. A position past C is a fault. */
  DLTensor* slots;
  /** Optional [R] int32. row_lens / m: the entries that each row sees. */
  DLTensor* entry_lens;
  /** Optional [R] int32. The entry that each row closes, or -1. */
  DLTensor* entry_ids;
  /** Optional [R] int32. The first position of the entry that each row closes, or -1. */
  DLTensor* entry_positions;
} ixa_batch_metadata_args;

IXA_API ixa_status ixa_batch_metadata(const ixa_context* context,
                                      const ixa_batch_metadata_args* args,
                                      const ixa_launch* launch);
IXA_API ixa_status ixa_batch_metadata_workspace(const ixa_context* context,
                                                const ixa_batch_metadata_args* args,
                                                int64_t* minimum, int64_t* preferred);
IXA_API ixa_status ixa_batch_metadata_kernel(const ixa_context* context,
                                             const ixa_batch_metadata_args* args,
                                             const char** name);

/** Gathers rows of several tensors in one launch: outputs[i][m] = sources[i][indices[m]]. */
typedef struct ixa_gather_rows_args {
  int64_t struct_size;
  /** [M] int. A negative index gives zeros. So does one past a source, with a fault at m. */
  const DLTensor* indices;
  /**
   * [N, ...] any. 1 to 8 tensors, each with its own N, dtype and trailing shape. They may lie in
   * pinned host memory.
   */
  const DLTensor* const* sources;
  int64_t sources_count;
  /** [M, ...] any. One for each source, with its dtype and trailing shape. */
  DLTensor* const* outputs;
  int64_t outputs_count;
} ixa_gather_rows_args;

IXA_API ixa_status ixa_gather_rows(const ixa_context* context, const ixa_gather_rows_args* args,
                                   const ixa_launch* launch);
IXA_API ixa_status ixa_gather_rows_workspace(const ixa_context* context,
                                             const ixa_gather_rows_args* args, int64_t* minimum,
                                             int64_t* preferred);
IXA_API ixa_status ixa_gather_rows_kernel(const ixa_context* context,
                                          const ixa_gather_rows_args* args, const char** name);

#ifdef __cplusplus
}
#endif

#endif
