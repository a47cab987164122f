common_sources += files(
  'index_select/chunks.cpp',
  'topk/blocks.cpp',
)

# A CPU source stands under its Params::kTopCpuTier, and is built for every tier up to that.
portable_sources = files(
  'batch_metadata/cpu.cpp',
  'expand_indices/cpu.cpp',
  'gather_rows/cpu.cpp',
  'map_indices/cpu.cpp',
  'topk/cpu_blocks.cpp',
)

avx512_sources = files(
  'compress/cpu.cpp',
  'index_key/cpu.cpp',
  'index_query/cpu.cpp',
  'kv_load/cpu.cpp',
  'kv_store/cpu.cpp',
  'merge_attention/cpu.cpp',
  'norm_rope/cpu.cpp',
  'topk/cpu.cpp',
  'topk/cpu_ranking.cpp',
)

amx_sources = files(
  'extend_attention/cpu.cpp',
  'extend_attention/cpu_plan.cpp',
  'index_scores/cpu.cpp',
  'sparse_attention/cpu.cpp',
)

# For every GPU from sm_80 on.
cuda_sources = files(
  'batch_metadata/cuda.cu',
  'compress/cuda.cu',
  'expand_indices/cuda.cu',
  'gather_rows/cuda.cu',
  'index_key/cuda.cu',
  'index_query/cuda.cu',
  'kv_load/cuda.cu',
  'kv_store/cuda.cu',
  'map_indices/cuda.cu',
  'norm_rope/cuda.cu',
  'topk/cuda.cu',
  'topk/cuda/blocks.cu',
  'topk/cuda/select/narrow.cu',
  'topk/cuda/select/wide.cu',
  'extend_attention/cuda.cu',
  'extend_attention/cuda/bit_mask.cu',
  'extend_attention/cuda/finish.cu',
  'extend_attention/cuda/general.cu',
  'extend_attention/cuda/mma.cu',
  'extend_attention/cuda/plan.cu',
  'extend_attention/cuda/aligned_copies.cu',
  'merge_attention/cuda.cu',
  'index_scores/cuda.cu',
  'index_scores/cuda/gather/fma.cu',
  'index_scores/cuda/gather/mma.cu',
  'index_scores/cuda/gather/plan.cu',
  'index_scores/cuda/general.cu',
  'index_select/cuda/shortlists.cu',
  'sparse_attention/cuda.cu',
  'sparse_attention/cuda/general.cu',
  'sparse_attention/cuda/grouped/kernel.cu',
  'sparse_attention/cuda/merge.cu',
  'sparse_attention/cuda/mma16/compact.cu',
  'sparse_attention/cuda/mma16/usual.cu',
  'sparse_attention/cuda/mma64/kernel.cu',
  'sparse_attention/cuda/plan.cu',
)

# For sm_90a alone.
sm90_sources = files(
  'index_scores/cuda/bulk/kernel.cu',
  'extend_attention/cuda/wgmma/kernel.cu',
  'index_scores/cuda/gather/wgmma.cu',
  'index_select/cuda/cutoffs.cu',
  'index_select/cuda/ranking.cu',
  'sparse_attention/cuda/wgmma16/kernel.cu',
  'sparse_attention/cuda/wgmma64/kernel.cu',
  'sparse_attention/cuda/mma16/bulk.cu',
)
