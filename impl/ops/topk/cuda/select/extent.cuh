// Which scores a team of blocks ranks, and how their indices become slots.
#pragma once

#include "impl/cuda/collectives/warp.cuh"
#include "impl/ops/topk/cuda/select/plan.h"

namespace ixa::cuda::topk {

// The span of a row, or one segment of it.
struct alignas(16) Extent {
  int column = 0;  // Of its first score.
  int length = 0;
  int64_t request = 0;
  int map_start = 0;       // Its column of the table, or its offset. Negative unless it fits.
  int compact_length = 0;  // The winners of all the row's segments.
};

// By one warp. A row's length, start, request and start in the map may be read while the kernel
// that writes them still runs: a guess is safe to use whatever was read, and is checked afterwards.
class ExtentReader {
 public:
  // `team` numbers the rows, or their segments.
  __device__ __forceinline__ ExtentReader(const RankingParams& p, const Plan& plan, uint32_t team)
      : p_(p), plan_(plan), team_(team), row_(team >> plan.segment_bits) {}

  // Lanes 0 to 3 take the low words of Plan::numbers, and the next four their high words.
  __device__ __forceinline__ void aim() {
    const IntVector& vector = plan_.numbers[lane_id() % kNumbers];
    const bool low = lane_id() < kNumbers;
    const std::byte* word = vector.data + row_ * vector.stride + (low ? 0 : 4);
    word_ = (low ? vector.data != nullptr : vector.wide) ? word : nullptr;
  }

  // The lane's word, or 0 in a warp that has not aimed. It goes past L1, which must not keep what
  // is read ahead of wait_for_inputs().
  __device__ __forceinline__ int32_t fetch() const {
    int32_t word = 0;
    if (word_ == nullptr) return word;
    asm volatile("ld.relaxed.gpu.global.L1::no_allocate.b32 %0, [%1];"
                 : "=r"(word)
                 : "l"(__cvta_generic_to_global(word_))
                 : "memory");
    return word;
  }

  // RowSpans::at in 32 bits. Returns false, and an empty extent, for padding and faults.
  __device__ __forceinline__ bool guess(int32_t word, Extent& extent) const {
    const RowSpans& spans = p_.spans;
    const auto number = [&](int lane) -> uint32_t { return __shfl_sync(kAllLanes, word, lane); };
    const uint32_t length = number(0) + (spans.lens ? 0 : static_cast<uint32_t>(spans.max_length));
    const uint32_t start = number(1);
    const uint32_t request =
        number(2) + (spans.requests ? 0 : static_cast<uint32_t>(spans.first_request) + row_);
    const uint32_t map_start = number(3);
    // With no table, request_count is above every request.
    const bool sound =
        __all_sync(kAllLanes, (lane_id() < kNumbers ? word >= 0 : word == 0) &
                                  (length <= static_cast<uint32_t>(spans.max_length)) &
                                  (start + length <= static_cast<uint64_t>(spans.extent)) &
                                  (request < static_cast<uint64_t>(spans.request_count)));
    extent = extent_of({start, request, sound ? static_cast<int>(length) : 0},
                       static_cast<int>(map_start));
    return sound;
  }

  // After wait_for_inputs().
  __device__ __forceinline__ Extent read(const Faults& faults) const {
    const int64_t map_start = plan_.numbers[3].get(row_, 0);
    return extent_of(p_.spans.at(row_, faults),
                     map_start >= 0 && map_start <= INT32_MAX ? static_cast<int>(map_start) : -1);
  }

 private:
  static constexpr int kNumbers = 4;

  __device__ __forceinline__ Extent extent_of(const RowSpan& span, int map_start) const {
    const int column = p_.starts_are_columns ? static_cast<int>(span.start) : 0;
    if (plan_.segment_bits == 0) [[likely]] {
      return {column, span.length, span.request, map_start};
    }
    const int each = plan_.segment_length(span.length, p_.k);
    const int first = static_cast<int>(team_ - (row_ << plan_.segment_bits)) * each;
    return {column + first, max(min(span.length - first, each), 0), 0, first,
            span.length / each * p_.k + min(span.length % each, p_.k)};
  }

  const RankingParams& p_;
  const Plan& plan_;
  uint32_t team_;
  uint32_t row_;
  const std::byte* word_ = nullptr;
};

}  // namespace ixa::cuda::topk
