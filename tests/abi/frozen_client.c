/* A program compiled against the first release must go on working with today's library. */
#include <stdio.h>

#include "baselines/1.h"

static DLTensor tensor(void* data, uint8_t code, int32_t ndim, int64_t* shape) {
  DLTensor result = {data, {kDLCPU, 0}, ndim, {code, 32, 1}, NULL, NULL, 0};
  result.shape = shape;
  return result;
}

int main(void) {
  /* Selects slots 1 and 3 of four, then averages their values with equal weights. */
  float scores[] = {0, 5, 1, 7};
  float cache[] = {10, 20, 30, 40};
  float query = 0;
  float out = 0;
  int32_t picks[] = {-1, -1};
  DLTensor scores_tensor = tensor(scores, kDLFloat, 2, (int64_t[]){1, 4});
  DLTensor picks_tensor = tensor(picks, kDLInt, 2, (int64_t[]){1, 2});
  DLTensor cache_tensor = tensor(cache, kDLFloat, 2, (int64_t[]){4, 1});
  DLTensor query_tensor = tensor(&query, kDLFloat, 3, (int64_t[]){1, 1, 1});
  DLTensor out_tensor = tensor(&out, kDLFloat, 3, (int64_t[]){1, 1, 1});
  const ixa_context_options options = {.struct_size = sizeof options, .device_type = kDLCPU};
  const ixa_launch launch = {.struct_size = sizeof launch};
  const ixa_topk_args select = {
      .struct_size = sizeof select, .scores = &scores_tensor, .k = 2, .indices = &picks_tensor};
  const ixa_sparse_attention_args attend = {.struct_size = sizeof attend,
                                            .query = &query_tensor,
                                            .cache = &cache_tensor,
                                            .slots = &picks_tensor,
                                            .scale = 1,
                                            .value_dim = 1,
                                            .out = &out_tensor};
  ixa_context* context = NULL;
  const int ran = ixa_context_create(&options, &context) == IXA_OK &&
                  ixa_topk(context, &select, &launch) == IXA_OK &&
                  ixa_sparse_attention(context, &attend, &launch) == IXA_OK;
  ixa_context_destroy(context);
  printf("picks %d and %d give %g %s\n", picks[0], picks[1], out, ran ? "" : ixa_last_error());
  return ran && out == 30 ? 0 : 1;
}
