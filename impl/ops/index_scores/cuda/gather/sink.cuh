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
    const bool is_half_full = 2 * (task_.rows - row_) * layout_.row_octets >= kPartOctets;
    if (layout_.row_octets == 1 && is_half_full) return add_short_rows<1>(products, factor);
    if (layout_.row_octets == 2 && is_half_full) return add_short_rows<2>(products, factor);
    add_in_runs<1>(products, factor);
  }

 private:
  // Adds kOctets of the part, from `first`, to the sums of the lane's four keys.
  template <int kOctets>
  __device__ __forceinline__ void add_octets(float2 (&sums)[2], const PartProducts& products,
                                             int first) const {
    const float rectifier = layout_.rectifier;
    const float floor = layout_.floor;
    const auto rectify = [=](float x) {
      return kFinite ? fmaf(fabsf(x), rectifier, x) : at_least(x, floor);
    };
    add_heads<kOctets * kOctet>(sums[0], products[0] + 4 * first, weights_ + 2 * first, rectify);
    add_heads<kOctets * kOctet>(sums[1], products[1] + 4 * first, weights_ + 2 * first, rectify);
  }

  // A row ends only where a run of kOctets does. As a loop, this keeps the products in local memory
  // on sm_100.
  template <int kOctets, int kFirst = 0>
  __device__ __forceinline__ void add_in_runs(const PartProducts& products, float factor) {
    add_octets<kOctets>(sums_, products, kFirst);
    octets_left_ -= kOctets;
    if (octets_left_ == 0) {
      store_row(own_score(sums_, factor));
      octets_left_ = layout_.row_octets;
      sums_[0] = sums_[1] = {0, 0};
      if (row_ == task_.rows) return;
    }
    if constexpr (kFirst + kOctets < kPartOctets) {
      add_in_runs<kOctets, kFirst + kOctets>(products, factor);
    }
  }

  // For rows of kOctets. With no branch between them, their shuffles overlap. Rows past the task's
  // have no length, so nothing of them is stored.
  template <int kOctets>
  __device__ __forceinline__ void add_short_rows(const PartProducts& products, float factor) {
    float scores[kPartOctets / kOctets];
#pragma unroll
    for (int i = 0; i < kPartOctets / kOctets; ++i) {
      float2 sums[2] = {};
      add_octets<kOctets>(sums, products, i * kOctets);
      scores[i] = own_score(sums, factor);
    }
    const bool is_among = static_cast<unsigned>(lane_id() - row_) < kPartOctets / kOctets;
    const bool is_cut = is_among && task_.lane_length <= (column_ | (kWarp - 1));
    if (p_.scores.dtype != DType::kF32 || __any_sync(kAllLanes, is_cut)) {
#pragma unroll
      for (const float score : scores) store_row(score);
      return;
    }
#pragma unroll
    for (const float score : scores) {
      store(score_, score);
      score_ += p_.scores.stride[0];
    }
    row_ += kPartOctets / kOctets;
  }

  __device__ __forceinline__ float own_score(const float2 (&sums)[2], float factor) const {
    const float sum = sum_and_deal(sum_and_deal(sums[0].x, sums[0].y, 1),
                                   sum_and_deal(sums[1].x, sums[1].y, 1), 2);
    return is_present_ ? sum * factor : -kInfinity;
  }

  __device__ __forceinline__ void store_row(float score) {
    const bool is_needed = column_ < task_.length(row_);
    const bool is_f32 = p_.scores.dtype == DType::kF32;
    if (is_needed && is_f32) store(score_, score);
    if (is_needed && !is_f32) store(score_, to_bf16(score));
    score_ += p_.scores.stride[0];
    ++row_;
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
