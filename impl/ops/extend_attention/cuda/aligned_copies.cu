#include "impl/ops/extend_attention/cuda/aligned_copies.cuh"

#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int64_t kMostBytes = int64_t{16} << 20;

int64_t bytes_of(const ExtendAttentionParams& p, int heads, int dim) {
  return Workspace::bytes_for<std::byte>(p.tokens * heads * dim * size_of(p.query.dtype));
}

}  // namespace

int64_t AlignedCopies::preferred_bytes(const ExtendAttentionParams& p) {
  return smaller(kMostBytes, bytes_of(p, p.heads, p.dim) + bytes_of(p, p.kv_heads, p.dim) +
                                 bytes_of(p, p.kv_heads, p.value_dim));
}

AlignedCopies AlignedCopies::redirect(ExtendAttentionParams& p, Workspace& workspace,
                                      int64_t kept_bytes) {
  if (p.tokens == 0 || has_aligned_rows(p)) return {};
  AlignedCopies aligned;
  ExtendAttentionParams redirected = p;
  int64_t used = 0;
  const auto copy = [&](Rows& rows, int heads, int dim) {
    if (rows.aligned(kRunAlignment)) return true;
    used += bytes_of(p, heads, dim);
    if (used > smaller(kMostBytes, workspace.size - kept_bytes)) return false;
    std::byte* to = workspace.data + used - bytes_of(p, heads, dim);
    const int64_t row_bytes = dim * size_of(rows.dtype);
    const int64_t row_runs = row_bytes / kRunAlignment;
    aligned.copies[aligned.count++] = {rows, to, static_cast<unsigned>(heads),
                                       static_cast<unsigned>(row_runs),
                                       static_cast<unsigned>(p.tokens * heads * row_runs)};
    rows = {to, {heads * row_bytes, row_bytes}, rows.dtype};
    return true;
  };
  if (!copy(redirected.query, p.heads, p.dim) || !copy(redirected.key, p.kv_heads, p.dim) ||
      !copy(redirected.value, p.kv_heads, p.value_dim) || !has_aligned_rows(redirected)) {
    return {};
  }
  p = redirected;
  workspace.take<std::byte>(used);
  return aligned;
}

}  // namespace ixa::cuda::extend_attention
