/* The first release's declarations, which every later library must still serve. */
#pragma once

#include <dlpack/dlpack.h>
#include <stdint.h>

typedef int32_t ixa_bool;
typedef int32_t ixa_status;
enum {
  IXA_OK = 0,
  IXA_INVALID_ARGUMENT = 1,
  IXA_INVALID_DTYPE = 2,
  IXA_UNSUPPORTED = 3,
  IXA_FAULT = 4,
  IXA_OUT_OF_MEMORY = 5,
  IXA_DEVICE_UNAVAILABLE = 6,
  IXA_DEVICE_ERROR = 7,
  IXA_INTERNAL_ERROR = 8
};
const char* ixa_last_error(void);
const char* ixa_version(void);
typedef int32_t ixa_tier;
enum {
  IXA_TIER_BEST = 0,
  IXA_TIER_PORTABLE = 1,
  IXA_TIER_AVX2 = 2,
  IXA_TIER_AVX512 = 3,
  IXA_TIER_AMX = 4,
  IXA_TIER_SM_80 = 80,
  IXA_TIER_SM_90A = 90
};
const char* ixa_tier_name(ixa_tier tier);
typedef struct ixa_context ixa_context;
typedef struct ixa_context_options {
  int64_t struct_size;
  int32_t device_type;
  int32_t device_id;
  ixa_tier max_tier;
  int32_t num_threads;
} ixa_context_options;
typedef struct ixa_context_info {
  int64_t struct_size;
  int32_t device_type;
  int32_t device_id;
  ixa_tier tier;
  int32_t processors;
  const char* name;
} ixa_context_info;
ixa_status ixa_context_create(const ixa_context_options* options, ixa_context** context);
void ixa_context_destroy(ixa_context* context);
ixa_status ixa_context_describe(const ixa_context* context, ixa_context_info* info);
typedef struct ixa_launch {
  int64_t struct_size;
  void* stream;
  DLTensor* workspace;
  DLTensor* faults;
} ixa_launch;
typedef int32_t ixa_fault_kind;
enum {
  IXA_FAULT_KIND_LENGTH = 1,
  IXA_FAULT_KIND_REQUEST = 2,
  IXA_FAULT_KIND_POSITION = 3,
  IXA_FAULT_KIND_PAGE = 4,
  IXA_FAULT_KIND_SLOT = 5,
  IXA_FAULT_KIND_OVERFLOW = 6,
  IXA_FAULT_KIND_ROWS = 7
};
typedef int32_t ixa_operator;
enum {
  IXA_OPERATOR_BATCH_METADATA = 1,
  IXA_OPERATOR_GATHER_ROWS = 2,
  IXA_OPERATOR_INDEX_KEY = 3,
  IXA_OPERATOR_INDEX_QUERY = 4,
  IXA_OPERATOR_INDEX_SCORES = 5,
  IXA_OPERATOR_INDEX_SELECT = 6,
  IXA_OPERATOR_TOPK = 7,
  IXA_OPERATOR_MAP_INDICES = 8,
  IXA_OPERATOR_KV_STORE = 9,
  IXA_OPERATOR_SPARSE_ATTENTION = 10,
  IXA_OPERATOR_EXTEND_ATTENTION = 11,
  IXA_OPERATOR_MERGE_ATTENTION = 12
};
const char* ixa_faults_describe(const int64_t* record);
ixa_status ixa_faults_check(const ixa_context* context, void* stream);
ixa_status ixa_device_allocate(const ixa_context* context, int64_t bytes, void** data);
ixa_status ixa_device_free(const ixa_context* context, void* data);
ixa_status ixa_device_copy(const ixa_context* context, void* to, const void* from, int64_t bytes,
                           void* stream);
ixa_status ixa_stream_create(const ixa_context* context, void** stream);
ixa_status ixa_stream_wait(const ixa_context* context, void* stream);
ixa_status ixa_stream_destroy(const ixa_context* context, void* stream);
typedef int32_t ixa_scale_format;
enum { IXA_SCALE_FORMAT_LINEAR = 0, IXA_SCALE_FORMAT_POW2 = 1 };
typedef int32_t ixa_cache_format;
enum { IXA_CACHE_FORMAT_FP8_BLOCKS = 0 };
typedef struct ixa_kv_store_args {
  int64_t struct_size;
  const DLTensor* latent;
  const DLTensor* rope_key;
  const DLTensor* slots;
  ixa_scale_format scale_format;
  ixa_cache_format cache_format;
  DLTensor* cache;
} ixa_kv_store_args;
ixa_status ixa_kv_store(const ixa_context* context, const ixa_kv_store_args* args,
                        const ixa_launch* launch);
ixa_status ixa_kv_store_workspace(const ixa_context* context, const ixa_kv_store_args* args,
                                  int64_t* minimum, int64_t* preferred);
typedef struct ixa_sparse_attention_args {
  int64_t struct_size;
  const DLTensor* query;
  const DLTensor* query_rope;
  const DLTensor* cache;
  const DLTensor* slots;
  double scale;
  int64_t value_dim;
  const DLTensor* selected_lens;
  const DLTensor* sinks;
  ixa_cache_format cache_format;
  ixa_bool pad_out_of_range;
  ixa_bool batch_invariant;
  int32_t reserved;
  DLTensor* out;
  DLTensor* lse;
  DLTensor* max_logits;
} ixa_sparse_attention_args;
ixa_status ixa_sparse_attention(const ixa_context* context, const ixa_sparse_attention_args* args,
                                const ixa_launch* launch);
ixa_status ixa_sparse_attention_workspace(const ixa_context* context,
                                          const ixa_sparse_attention_args* args, int64_t* minimum,
                                          int64_t* preferred);
typedef struct ixa_extend_attention_args {
  int64_t struct_size;
  const DLTensor* query;
  const DLTensor* key;
  const DLTensor* value;
  const DLTensor* key_cache;
  const DLTensor* value_cache;
  const DLTensor* req_to_token;
  const DLTensor* request_ids;
  const DLTensor* seq_lens;
  const DLTensor* extend_lens;
  const DLTensor* extend_starts;
  double scale;
  double logit_cap;
  int64_t window;
  const DLTensor* sinks;
  const DLTensor* tree_mask;
  const DLTensor* encoder_lens;
  ixa_bool cross;
  ixa_bool batch_invariant;
  DLTensor* out;
  DLTensor* lse;
} ixa_extend_attention_args;
ixa_status ixa_extend_attention(const ixa_context* context, const ixa_extend_attention_args* args,
                                const ixa_launch* launch);
ixa_status ixa_extend_attention_workspace(const ixa_context* context,
                                          const ixa_extend_attention_args* args, int64_t* minimum,
                                          int64_t* preferred);
typedef struct ixa_merge_attention_args {
  int64_t struct_size;
  const DLTensor* outs;
  const DLTensor* lses;
  const DLTensor* sinks;
  DLTensor* out;
  DLTensor* lse;
} ixa_merge_attention_args;
ixa_status ixa_merge_attention(const ixa_context* context, const ixa_merge_attention_args* args,
                               const ixa_launch* launch);
ixa_status ixa_merge_attention_workspace(const ixa_context* context,
                                         const ixa_merge_attention_args* args, int64_t* minimum,
                                         int64_t* preferred);
typedef int32_t ixa_tie_break;
enum { IXA_TIE_BREAK_SMALL = 0, IXA_TIE_BREAK_LARGE = 1 };
typedef struct ixa_topk_args {
  int64_t struct_size;
  const DLTensor* scores;
  int64_t k;
  const DLTensor* row_lens;
  const DLTensor* row_starts;
  const DLTensor* page_table;
  int64_t page_size;
  const DLTensor* row_requests;
  const DLTensor* table_starts;
  const DLTensor* offsets;
  ixa_tie_break tie_break;
  ixa_bool drop_neg_inf;
  DLTensor* indices;
  DLTensor* slots;
  DLTensor* values;
} ixa_topk_args;
ixa_status ixa_topk(const ixa_context* context, const ixa_topk_args* args,
                    const ixa_launch* launch);
ixa_status ixa_topk_workspace(const ixa_context* context, const ixa_topk_args* args,
                              int64_t* minimum, int64_t* preferred);
typedef struct ixa_map_indices_args {
  int64_t struct_size;
  const DLTensor* indices;
  const DLTensor* page_table;
  int64_t page_size;
  const DLTensor* row_requests;
  DLTensor* slots;
} ixa_map_indices_args;
ixa_status ixa_map_indices(const ixa_context* context, const ixa_map_indices_args* args,
                           const ixa_launch* launch);
ixa_status ixa_map_indices_workspace(const ixa_context* context, const ixa_map_indices_args* args,
                                     int64_t* minimum, int64_t* preferred);
typedef int32_t ixa_rope;
enum { IXA_ROPE_UNSET = 0, IXA_ROPE_HALF = 1, IXA_ROPE_INTERLEAVED = 2 };
typedef struct ixa_index_key_args {
  int64_t struct_size;
  const DLTensor* key;
  const DLTensor* gamma;
  const DLTensor* beta;
  double eps;
  const DLTensor* cos_sin;
  const DLTensor* positions;
  const DLTensor* slots;
  ixa_rope rope;
  ixa_bool hadamard;
  ixa_scale_format scale_format;
  int32_t reserved;
  DLTensor* out;
  DLTensor* cache;
} ixa_index_key_args;
ixa_status ixa_index_key(const ixa_context* context, const ixa_index_key_args* args,
                         const ixa_launch* launch);
ixa_status ixa_index_key_workspace(const ixa_context* context, const ixa_index_key_args* args,
                                   int64_t* minimum, int64_t* preferred);
typedef struct ixa_index_query_args {
  int64_t struct_size;
  const DLTensor* query;
  const DLTensor* head_weights;
  double weight_scale;
  const DLTensor* cos_sin;
  const DLTensor* positions;
  ixa_rope rope;
  ixa_bool hadamard;
  ixa_scale_format scale_format;
  int32_t reserved;
  DLTensor* codes;
  DLTensor* out;
  DLTensor* weights;
} ixa_index_query_args;
ixa_status ixa_index_query(const ixa_context* context, const ixa_index_query_args* args,
                           const ixa_launch* launch);
ixa_status ixa_index_query_workspace(const ixa_context* context, const ixa_index_query_args* args,
                                     int64_t* minimum, int64_t* preferred);
typedef struct ixa_index_scores_args {
  int64_t struct_size;
  const DLTensor* query;
  const DLTensor* weights;
  const DLTensor* row_lens;
  const DLTensor* cache;
  const DLTensor* page_table;
  const DLTensor* row_requests;
  const DLTensor* keys;
  const DLTensor* key_scales;
  const DLTensor* row_starts;
  ixa_bool fill;
  ixa_bool absolute_columns;
  DLTensor* scores;
} ixa_index_scores_args;
ixa_status ixa_index_scores(const ixa_context* context, const ixa_index_scores_args* args,
                            const ixa_launch* launch);
ixa_status ixa_index_scores_workspace(const ixa_context* context, const ixa_index_scores_args* args,
                                      int64_t* minimum, int64_t* preferred);
typedef struct ixa_index_select_args {
  int64_t struct_size;
  const DLTensor* query;
  const DLTensor* weights;
  const DLTensor* row_lens;
  const DLTensor* cache;
  const DLTensor* page_table;
  const DLTensor* row_requests;
  const DLTensor* keys;
  const DLTensor* key_scales;
  const DLTensor* row_starts;
  int64_t k;
  int64_t max_row_len;
  const DLTensor* offsets;
  ixa_tie_break tie_break;
  ixa_bool drop_neg_inf;
  DLTensor* indices;
  DLTensor* slots;
  DLTensor* values;
} ixa_index_select_args;
ixa_status ixa_index_select(const ixa_context* context, const ixa_index_select_args* args,
                            const ixa_launch* launch);
ixa_status ixa_index_select_workspace(const ixa_context* context, const ixa_index_select_args* args,
                                      int64_t* minimum, int64_t* preferred);
typedef struct ixa_batch_metadata_args {
  int64_t struct_size;
  const DLTensor* seq_lens;
  const DLTensor* request_ids;
  const DLTensor* req_to_token;
  const DLTensor* extend_lens;
  int64_t k;
  int64_t page_size;
  int64_t draft_tokens;
  ixa_bool tables_per_row;
  ixa_bool trim_tables;
  DLTensor* cache_lens;
  DLTensor* row_lens;
  DLTensor* selected_lens;
  DLTensor* cu_cache_lens;
  DLTensor* cu_selected_lens;
  DLTensor* row_requests;
  DLTensor* row_starts;
  DLTensor* draft_context_lens;
  DLTensor* token_table;
  DLTensor* page_table;
} ixa_batch_metadata_args;
ixa_status ixa_batch_metadata(const ixa_context* context, const ixa_batch_metadata_args* args,
                              const ixa_launch* launch);
ixa_status ixa_batch_metadata_workspace(const ixa_context* context,
                                        const ixa_batch_metadata_args* args, int64_t* minimum,
                                        int64_t* preferred);
typedef struct ixa_gather_rows_args {
  int64_t struct_size;
  const DLTensor* indices;
  const DLTensor* const* sources;
  int64_t sources_count;
  DLTensor* const* outputs;
  int64_t outputs_count;
} ixa_gather_rows_args;
ixa_status ixa_gather_rows(const ixa_context* context, const ixa_gather_rows_args* args,
                           const ixa_launch* launch);
ixa_status ixa_gather_rows_workspace(const ixa_context* context, const ixa_gather_rows_args* args,
                                     int64_t* minimum, int64_t* preferred);
