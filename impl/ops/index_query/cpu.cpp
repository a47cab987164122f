#include "impl/cpu/rows/encode.h"
#include "impl/cpu/rows/rotator.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/index_query/params.h"

namespace ixa::cpu::IXA_TIER::index_query {
namespace {

void write_zeros(const IndexQueryParams& p, int64_t row) {
  for (int head = 0; head < p.heads; ++head) {
    memset(p.out.row(row, head), 0, p.format.code_bytes());
    if (p.scales) memset(p.scales.row(row, head), 0, p.format.scale_bytes());
    p.weights.row(row).set(head, 0);
  }
}

void prepare_query(const IndexQueryParams& p, int64_t row, const Faults& faults) {
  const int64_t position = p.rotation.position(row);
  if (!p.rotation.admits(position, row, faults)) return write_zeros(p, row);
  const Rotator rotator(p.rotation, position, p.dim);
  for (int head = 0; head < p.heads; ++head) {
    FloatRow query;
    widen_row(p.query.row(row, head), p.query.dtype, p.dim, query.numbers);
    rotator.apply(query);
    if (p.scales) round_row(query.numbers, p.dim, p.query.dtype);
    float scale = 1;
    std::byte* scales = p.scales ? p.scales.row(row, head) : reinterpret_cast<std::byte*>(&scale);
    encode_row(query, p.format, p.scale_format, {p.out.row(row, head), scales});
    p.weights.row(row).set(head, p.head_weights.row(row)[head] * p.weight_scale * scale);
  }
}

}  // namespace

void run(const Call& call, const IndexQueryParams& p) {
  parallel_for(call.device, p.rows, p.rows * p.heads * (100 + 2.0 * p.dim),
               [&](int64_t row) { prepare_query(p, row, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::index_query
