// The kernels that cuda.cu chooses among.
#pragma once

#include "impl/ops/sparse_attention/params.h"

namespace ixa::cuda::sparse_attention {

// Any sizes, dtype and alignment.
void attend_general(const Call& call, const SparseAttentionParams& p);

}  // namespace ixa::cuda::sparse_attention
