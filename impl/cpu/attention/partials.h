// The results of tasks that each attend to a share of a query's keys, until they are merged.
#pragma once

#include "impl/cpu/attention/attention.h"
#include "impl/cpu/attention/merging.h"
#include "impl/cpu/simd/vector.h"

namespace ixa::cpu::IXA_TIER {

// A query's parts are neighbours.
class Partials {
 public:
  Partials(int64_t count, int value_dim)
      : value_dim_(value_dim),
        stride_(round_up(value_dim + 2, kLineWords)),
        data_(count * stride_) {}

  void save(int64_t part, const Attention& attention, int group, int row) const {
    float* out = at(part);
    const RowSummary summary = attention.finish(group, row, -kInfinity, bytes_of(out), DType::kF32);
    out[value_dim_] = summary.lse;
    out[value_dim_ + 1] = summary.max_logit;
  }

  RowSummary merge(int64_t first, int count, float sink, std::byte* out, DType dtype) const {
    const int64_t bytes = stride_ * sizeof(float);
    const AttentionParts parts = {count,
                                  value_dim_,
                                  {bytes_of(at(first)), {bytes}},
                                  {bytes_of(at(first) + value_dim_), bytes}};
    RowSummary summary = {merge_parts(parts, sink, out, dtype)};
    for (int64_t part = first; part < first + count; ++part) {
      summary.max_logit = larger(summary.max_logit, at(part)[value_dim_ + 1]);
    }
    return summary;
  }

  // A rough cost of merging `count` parts.
  double merge_cycles(int64_t count) const { return static_cast<double>(count * (50 + stride_)); }

 private:
  // A part is its out in fp32, its lse and its largest logit.
  float* at(int64_t part) const { return data_.data() + part * stride_; }

  int value_dim_;
  int64_t stride_;
  Scratch<float> data_;
};

}  // namespace ixa::cpu::IXA_TIER
