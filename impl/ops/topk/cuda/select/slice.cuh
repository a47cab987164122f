// A block's slice of one row of scores.
#pragma once

#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/ptx/copy.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/topk/params.h"

namespace ixa::cuda::topk {

// Two blocks share an SM, so that one's loads hide the other's barriers. Larger blocks would spend
// more issue slots on the steps that every warp repeats.
inline constexpr int kThreads = 512;
inline constexpr int kWarps = kThreads / kWarp;
inline constexpr int kQuadBits = 2;
inline constexpr int kQuad = 1 << kQuadBits;  // The scores of one vector load.

__device__ __forceinline__ int thread_id() { return static_cast<int>(threadIdx.x); }

// RowSpans::at, with all that it can do before the inputs are ready, and in 32 bits for a sound
// row.
class SpanReader {
 public:
  __device__ __forceinline__ SpanReader(const RowSpans& spans, int64_t row)
      : spans_(spans.from(row)) {
    settle(spans_.lens.data);
    settle(spans_.starts.data);
    settle(spans_.requests.data);
  }

  __device__ __forceinline__ RowSpan read(const Faults& faults, int64_t row) const {
    const FetchedInt length = spans_.lens.fetch(0, static_cast<int32_t>(spans_.max_length));
    const FetchedInt start = spans_.starts.fetch(0);
    const FetchedInt request = spans_.requests.fetch(0, static_cast<int32_t>(spans_.first_request));
    const auto first = static_cast<uint32_t>(start.low);
    const auto count = static_cast<uint32_t>(length.low);
    const auto table_row = static_cast<uint32_t>(request.low);
    // With no table, request_count is above every request.
    const bool sound = (length.high | start.high | request.high) == 0 &&
                       (length.low | start.low | request.low) >= 0 &&
                       count <= static_cast<uint32_t>(spans_.max_length) &&
                       first + count <= static_cast<uint64_t>(spans_.extent) &&
                       table_row < static_cast<uint64_t>(spans_.request_count);
    if (sound) [[likely]] {
      return {first, table_row, length.low};
    }
    return spans_.at(0, faults.from(row));
  }

 private:
  RowSpans spans_;
};

// A place is an index plus `head`, so that places divisible by kQuad are aligned for vector loads.
template <DType kType>
struct Slice {
  static constexpr int kSize = size_of(kType);
  static constexpr int kGranule = 32;  // Slices meet at multiples of this.

  const std::byte* origin;  // Of place 0.
  int head;
  int length;  // Of the whole row.
  int begin;   // The block's places. Those below `head` hold no score.
  int end;

  __device__ __forceinline__ Slice(const std::byte* first, int row_length, int rank, int part_bits)
      : head(static_cast<int>(reinterpret_cast<uintptr_t>(first) / kSize % kQuad)),
        length(row_length) {
    origin = first - reinterpret_cast<uintptr_t>(first) % (kSize * kQuad);
    const int places = head + length;
    const int share = (((places - 1) >> part_bits) + kGranule) & -kGranule;
    begin = rank * share;
    end = min(begin + share, places);
  }

  __device__ __forceinline__ float at(uint32_t place) const {
    return load_float(origin, kType, place);
  }
  // The whole lines of a slice of fp32 scratch.
  __device__ __forceinline__ void discard() const {
    if constexpr (kGranule * kSize == kLineBytes) {
#pragma unroll 1
      for (int place = begin + thread_id() * kGranule; place + kGranule <= end;
           place += kThreads * kGranule) {
        discard_line(origin + static_cast<uint32_t>(place) * kSize);
      }
    }
  }
  __device__ __forceinline__ int first_index() const { return max(begin - head, 0); }
  __device__ __forceinline__ int end_index() const { return end - head; }
};

}  // namespace ixa::cuda::topk
