// The outputs with an entry for each request or row. A block scans its requests a tile at a time,
// and then gives a thread to each of their rows.
#pragma once

#include "impl/ops/batch_metadata/cuda/one_pass/requests.cuh"

namespace ixa::cuda::batch_metadata {

// Blocks divide the requests into groups, and each group's rows into parts.
struct VectorJob {
  int requests_each;
  int row_parts;
  int blocks;

  static VectorJob of(const BatchMetadataParams& p) {
    constexpr int kMaxBlocks = 256;  // Each reads every request before its own.
    const int64_t tiles = ceil_div(p.requests + 1, kThreads);
    const int64_t tiles_each = ceil_div(tiles, kMaxBlocks);
    const int groups = ceil_div(tiles, tiles_each);
    const int64_t rows = larger(p.rows, p.draft_context_lens ? p.requests * p.draft_tokens : 0);
    const int row_parts = within(ceil_div(rows, groups * kThreads), kMaxBlocks / groups);
    return {static_cast<int>(tiles_each * kThreads), row_parts, groups * row_parts};
  }
};

// The selected_lens of a request's first `rows` rows, added up: zeros, a ramp, then a plateau.
__device__ __forceinline__ int64_t selected_sum(const MetadataRequest& request, int64_t rows,
                                                int32_t k) {
  const int64_t plateau = min(k, request.cache_len);
  const auto through = [&](int64_t len) {
    const int64_t ramp = larger<int64_t>(0, smaller(len, plateau));
    return ramp * (ramp + 1) / 2 + larger<int64_t>(0, len - plateau) * plateau;
  };
  return smaller(through(request.first_len + rows - 1) - through(request.first_len - 1),
                 kSaturated);
}

// Over some of the requests.
struct Sums {
  int64_t rows = 0;
  int64_t cached = 0;
  int64_t selected = 0;

  __device__ __forceinline__ static Sums of(const MetadataRequest& request, int32_t k) {
    return {request.rows, request.cache_len, selected_sum(request, request.rows, k)};
  }
  __device__ __forceinline__ Sums operator+(const Sums& other) const {
    return {rows + other.rows, cached + other.cached, selected + other.selected};
  }
};

__device__ __forceinline__ PrefixSum<Sums> sum_over_block(const Sums& own) {
  __shared__ Sums warp_totals[kWarps];
  const Sums through_lane = {warp_inclusive_sum(own.rows), warp_inclusive_sum(own.cached),
                             warp_inclusive_sum(own.selected)};
  __syncthreads();
  if (lane_id() == kWarp - 1) warp_totals[threadIdx.x / kWarp] = through_lane;
  __syncthreads();
  PrefixSum<Sums> sum = {through_lane + Sums{-own.rows, -own.cached, -own.selected}, {}};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / kWarp) sum.before = sum.before + warp_totals[warp];
    sum.total = sum.total + warp_totals[warp];
  }
  return sum;
}

// What a tile of kThreads requests tells the threads that write its rows.
struct Tile {
  MetadataRequest requests[kThreads];
  Sums before[kThreads];

  // The last request that starts at or before `row`.
  __device__ __forceinline__ int owner(int64_t row) const {
    const int own = static_cast<int>(threadIdx.x);  // In plain decode, it is this one.
    if (before[own].rows == row && requests[own].rows > 0) return own;
    int found = 0;
#pragma unroll
    for (int step = kThreads / 2; step > 0; step /= 2) {
      if (before[found + step].rows <= row) found += step;
    }
    return found;
  }
};

__device__ __forceinline__ void write_request(const BatchMetadataParams& p, int64_t b,
                                              const MetadataRequest& request, const Sums& before,
                                              const Faults& faults) {
  p.write_sum(p.cu_cache_lens, b, before.cached, faults);
  if (b < p.requests) return p.cache_lens.set(b, request.cache_len);
  p.cu_selected_lens.set(0, 0);
  if (p.has_rows && before.rows > p.rows) faults.report(Fault::kRows, 0);
}

__device__ __forceinline__ void write_row(const BatchMetadataParams& p, const Tile& tile,
                                          int64_t first_request, int64_t row,
                                          const Faults& faults) {
  const int owner = tile.owner(row);
  const MetadataRequest request = tile.requests[owner];
  const Sums before = tile.before[owner];
  const int64_t b = first_request + owner;
  const int64_t j = row - before.rows;
  p.write_row(row, b < p.requests ? b : -1, request, j, faults);
  p.write_sum(p.row_starts, row, b < p.requests ? before.cached : 0, faults);
  p.write_sum(p.cu_selected_lens, row + 1, before.selected + selected_sum(request, j + 1, p.k),
              faults);
}

__device__ __forceinline__ void write_vectors(const BatchMetadataParams& p, const VectorJob& job,
                                              uint32_t block, const Faults& faults) {
  __shared__ alignas(Tile) std::byte tile_bytes[sizeof(Tile)];
  Tile& tile = reinterpret_cast<Tile&>(tile_bytes);
  const int64_t first_request = int64_t{block / job.row_parts} * job.requests_each;
  const int64_t end_request = smaller(first_request + job.requests_each, p.requests + 1);
  const int row_part = block % job.row_parts;
  wait_for_inputs();

  Sums done;
  if (first_request > 0) {
    for (int64_t b = threadIdx.x; b < first_request; b += kThreads) {
      done = done + Sums::of(p.request(b, Faults{}), p.k);
    }
    done = sum_over_block(done).total;
  }
  const int64_t own = row_part * kThreads + threadIdx.x;
  const int64_t step = job.row_parts * kThreads;
#pragma unroll 1
  for (int64_t first = first_request; first < end_request; first += kThreads) {
    const int64_t b = first + threadIdx.x;
    const MetadataRequest request = request_or_spare(p, b, faults);
    const PrefixSum<Sums> sum = sum_over_block(Sums::of(request, p.k));
    tile.requests[threadIdx.x] = request;
    tile.before[threadIdx.x] = done + sum.before;
    if (row_part == 0 && b <= p.requests) {
      write_request(p, b, request, done + sum.before, faults);
    }
    __syncthreads();

    const int64_t end_row = smaller(done.rows + sum.total.rows, p.rows);
#pragma unroll 1
    for (int64_t row = done.rows + own; row < end_row; row += step) {
      write_row(p, tile, first, row, faults);
    }
    if (p.draft_context_lens) {
      const int64_t entries = smaller<int64_t>(p.requests - first, kThreads) * p.draft_tokens;
#pragma unroll 1
      for (int64_t entry = own; entry < entries; entry += step) {
        const int64_t owner = entry / p.draft_tokens;
        p.draft_context_lens.row(first + owner)
            .set(entry - owner * p.draft_tokens, tile.requests[owner].cache_len);
      }
    }
    done = done + sum.total;
  }
}

}  // namespace ixa::cuda::batch_metadata
