#include "impl/ops/extend_attention/cuda/staging.cuh"

#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int64_t kMostBytes = int64_t{16} << 20;

int64_t bytes_of(const ExtendAttentionParams& p, int heads, int dim) {
  return Workspace::bytes_for<std::byte>(p.tokens * heads * dim * size_of(p.query.dtype));
}

}  // namespace

int64_t Staging::preferred_bytes(const ExtendAttentionParams& p) {
  return smaller(kMostBytes, bytes_of(p, p.heads, p.dim) + bytes_of(p, p.kv_heads, p.dim) +
                                 bytes_of(p, p.kv_heads, p.value_dim));
}

Staging Staging::redirect(ExtendAttentionParams& p, Workspace& workspace, int64_t kept_bytes) {
  if (p.tokens == 0 || has_aligned_rows(p)) return {};
  Staging staging;
  ExtendAttentionParams staged = p;
  int64_t used = 0;
  const auto stage = [&](Rows& rows, int heads, int dim) {
    if (rows.aligned(kRunAlignment)) return true;
    used += bytes_of(p, heads, dim);
    if (used > smaller(kMostBytes, workspace.size - kept_bytes)) return false;
    std::byte* to = workspace.data + used - bytes_of(p, heads, dim);
    const int64_t row_bytes = dim * size_of(rows.dtype);
    const int64_t row_runs = row_bytes / kRunAlignment;
    staging.copies[staging.count++] = {rows, to, static_cast<unsigned>(heads),
                                       static_cast<unsigned>(row_runs),
                                       static_cast<unsigned>(p.tokens * heads * row_runs)};
    rows = {to, {heads * row_bytes, row_bytes}, rows.dtype};
    return true;
  };
  if (!stage(staged.query, p.heads, p.dim) || !stage(staged.key, p.kv_heads, p.dim) ||
      !stage(staged.value, p.kv_heads, p.value_dim) || !has_aligned_rows(staged)) {
    return {};
  }
  p = staged;
  workspace.take<std::byte>(used);
  return staging;
}

}  // namespace ixa::cuda::extend_attention
