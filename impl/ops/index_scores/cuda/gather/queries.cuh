// Brings a task's queries to shared memory as the products' second operand, with their weights.
// Each warp takes blocks of 32 columns: it copies their codes into their own panels, and decodes
// them in place.
#pragma once

#include <type_traits>

#include "impl/ops/index_scores/cuda/decoders.cuh"
#include "impl/ops/index_scores/cuda/gather/keys.cuh"

namespace ixa::cuda::index_scores::gather {

template <typename Decoder>
class QueryLoader {
 public:
  __device__ __forceinline__ QueryLoader(const IndexScoresParams& p, const Layout& layout,
                                         const Task& task, uint32_t shared)
      : p_(p), layout_(layout), task_(task), shared_(shared) {}

  __device__ __forceinline__ void start() const {
    for_each_block([&](int first, int row, int head) {
      constexpr int kSpread = slab_panels(kOperand) / slab_panels(Decoder::kCode);
      copy_rows<Decoder::kCode>({panels(first, 0).address, kSpread * layout_.panel_bytes},
                                layout_.slabs, head >= 0 ? p_.query.row(row, head) : nullptr,
                                layout_.query, L2Policy::normal());
    });
    commit_copies();
  }

  // Every weight is multiplied by `gain`. Returns whether the lane found a head that is lost.
  __device__ __forceinline__ bool finish(float gain) const {
    bool is_lost = false;
    for_each_block([&](int first, int row, int head) {
      const float weight = head >= 0 ? p_.weights.row(row)[head] : 0;
      RowFactor factor;
      if constexpr (!std::is_base_of_v<Plain<kOperand>, Decoder>) {
#pragma unroll 1
        for (int slab = 0; slab < layout_.slabs; ++slab) {
          factor = decode(panels(first, slab), scales(row, head, slab));
        }
      }
      is_lost |= factor.is_lost;
      shared_pointer<float>(shared_ + layout_.weights_offset)[weight_index(own_column(first))] =
          weight * (gain * factor.value);
    });
    wait_for_all_copies();
    return is_lost;
  }

 private:
  static constexpr Code kOperand = Decoder::kOperand;

  static __device__ __forceinline__ int own_column(int first) {
    return first + row_of_lane(lane_id());
  }

  // Calls visit(first column, row, head) with the lane's own row and head; -1 for a column of
  // padding.
  template <typename Visit>
  __device__ __forceinline__ void for_each_block(Visit visit) const {
    const uint32_t row_columns = layout_.row_octets * kOctet;
    const int columns = round_up(task_.rows * row_columns, kPartColumns);
#pragma unroll 1
    for (int first = warp_id() * kWarp; first < columns; first += layout_.threads()) {
      const int row = own_column(first) / row_columns;
      const int head = own_column(first) - row * row_columns;
      visit(first, task_.first_row + row, row < task_.rows && head < p_.heads ? head : -1);
    }
  }

  __device__ __forceinline__ Panels panels(int first, int slab) const {
    return {shared_ + first * kPanelLine + slab * slab_panels(kOperand) * layout_.panel_bytes,
            layout_.panel_bytes};
  }

  __device__ __forceinline__ uint32_t scales(int row, int head, int slab) const {
    if (head < 0 || !p_.query_scales) return kUnitScales;
    return load_bytes(p_.query_scales.row(row, head) + 4 * slab, p_.dim / kMxGroup - 4 * slab);
  }

  __device__ __forceinline__ RowFactor decode(Panels slab, uint32_t own_scales) const {
    wait_for_all_copies();
    __syncwarp();
    return decode_in_place<Decoder, 2>(slab, own_scales, layout_.has_fp8_conversion);
  }

  const IndexScoresParams& p_;
  const Layout& layout_;
  const Task& task_;
  uint32_t shared_;
};

}  // namespace ixa::cuda::index_scores::gather
