#include "impl/cpu/attention/merging.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/merge_attention/params.h"

namespace ixa::cpu::IXA_TIER::merge_attention {

void run(const Call& call, const MergeAttentionParams& p) {
  const int64_t queries = p.rows * p.heads;
  const double cycles = queries * (p.parts + 1.0) * (50 + p.value_dim / 2.0);
  parallel_for(call.device, queries, cycles, [&](int64_t query) {
    const int64_t row = query / p.heads;
    const int64_t head = query % p.heads;
    const FloatVector first_lses = p.lses.row(0, row);
    const AttentionParts parts = {
        p.parts,
        p.value_dim,
        {p.outs.row(0, row, head), {p.outs.stride[0]}, p.outs.dtype},
        {first_lses.data + head * first_lses.stride, p.lses.outer_stride[0], p.lses.dtype}};
    const float sink = p.sinks.get(head, -kInfinity);
    p.lse.row(row).set(head, merge_parts(parts, sink, p.out.row(row, head), p.out.dtype));
  });
}

}  // namespace ixa::cpu::IXA_TIER::merge_attention
