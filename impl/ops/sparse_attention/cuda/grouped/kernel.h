// sparse_attention with separate values, on tensor cores.
#pragma once

#include "impl/ops/sparse_attention/params.h"

namespace ixa::cuda::sparse_attention {

bool suits_grouped(const Device& device, const SparseAttentionParams& p);
void attend_grouped(const Call& call, const SparseAttentionParams& p);

}  // namespace ixa::cuda::sparse_attention
