// The sink: ReLU, the weighted sum over each row's heads, and the store.
#pragma once

#include "impl/ops/index_scores/cuda/decoders.cuh"
#include "impl/ops/index_scores/cuda/gather/keys.cuh"

namespace ixa::cuda::index_scores::gather {

// A warp's 32 keys by a part's 64 columns, as two tiles of 16 keys laid out as in wgmma.cuh.
using PartProducts = float[2][kPartColumns / 2];

// Scores one tile of keys for a task's rows, whose products come a part at a time. With kFinite no
// product is infinite, and the weights are halved for ReLU: beside wgmma, x + |x| issues faster
// than a maximum. The order of the sums is that of the bulk kernel.
template <bool kFinite>
class ScoreSink {
 public:
  static __device__ __forceinline__ float weight_gain(const IndexScoresParams& p) {
    return kFinite && p.relu ? 0.5F : 1;
  }

  // `column` and `state` are of the lane's own key.
  __device__ __forceinline__ ScoreSink(const IndexScoresParams& p, const Layout& layout,
                                       const Task& task, int column, KeyState state)
      : p_(p),
        layout_(layout),
        task_(task),
        column_(column),
        is_present_(state == KeyState::kPresent),
        score_(score_address(p, task, 0, column)),
        octets_left_(layout.row_octets) {}

  __device__ __forceinline__ void prepare(uint32_t part_weights) {
    load_weights(weights_, part_weights);
  }

  // `factor` multiplies the scores of the lane's own key.
  __device__ __forceinline__ void add(const PartProducts& products, float factor) {
    if (layout_.row_octets % 4 == 0) return add_in_runs<4>(products, factor);
    add_in_runs<1>(products, factor);
  }

 private:
  // A row ends only where a run of kOctets does. As a loop, this keeps the products in local memory
  // on sm_100.
  template <int kOctets, int kFirst = 0>
  __device__ __forceinline__ void add_in_runs(const PartProducts& products, float factor) {
    const float rectifier = layout_.rectifier;
    const float floor = layout_.floor;
    const auto rectify = [=](float x) {
      return kFinite ? fmaf(fabsf(x), rectifier, x) : at_least(x, floor);
    };
    add_heads<kOctets * kOctet>(sums_[0], products[0] + 4 * kFirst, weights_ + 2 * kFirst, rectify);
    add_heads<kOctets * kOctet>(sums_[1], products[1] + 4 * kFirst, weights_ + 2 * kFirst, rectify);
    octets_left_ -= kOctets;
    if (octets_left_ == 0) {
      store_row(factor);
      if (row_ == task_.rows) return;
    }
    if constexpr (kFirst + kOctets < kPartOctets) {
      add_in_runs<kOctets, kFirst + kOctets>(products, factor);
    }
  }

  __device__ __forceinline__ void store_row(float factor) {
    const float sum = sum_and_deal(sum_and_deal(sums_[0].x, sums_[0].y, 1),
                                   sum_and_deal(sums_[1].x, sums_[1].y, 1), 2);
    const float score = is_present_ ? sum * factor : -kInfinity;
    const bool is_needed = column_ < task_.length(row_);
    const bool is_f32 = p_.scores.dtype == DType::kF32;
    if (is_needed && is_f32) store(score_, score);
    if (is_needed && !is_f32) store(score_, to_bf16(score));
    score_ += p_.scores.stride[0];
    ++row_;
    octets_left_ = layout_.row_octets;
    sums_[0] = sums_[1] = {0, 0};
  }

  const IndexScoresParams& p_;
  const Layout& layout_;
  const Task& task_;
  int column_;
  bool is_present_;
  std::byte* score_;
  int row_ = 0;
  int octets_left_;  // In the row.
  float2 sums_[2] = {};
  float weights_[2 * kPartOctets];
};

}  // namespace ixa::cuda::index_scores::gather
