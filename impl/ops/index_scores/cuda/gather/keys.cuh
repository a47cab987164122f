// The key source: each warp copies its own 32 keys of a tile into its own stages, from any place
// and at any alignment, so warps never wait for each other's keys.
#pragma once

#include "impl/core/jitter.h"
#include "impl/cuda/tiles/realign.cuh"
#include "impl/ops/index_scores/cuda/gather/plan.cuh"
#include "impl/ops/index_scores/cuda/schedule.cuh"

namespace ixa::cuda::index_scores::gather {

// Up to four bytes at any alignment, followed by zeros.
__device__ __forceinline__ uint32_t load_bytes(const std::byte* from, int count) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= i < count ? uint32_t{load<uint8_t>(from + i)} << 8 * i : 0;
  return word;
}

// Starts copying up to `count` bytes of an aligned word, followed by zeros.
__device__ __forceinline__ void copy_word_start(uint32_t to, const std::byte* from, int count) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(min(max(count, 0), 4))
               : "memory");
}

// Calls copy(to, from, bytes left in the row) for each kUnit bytes of each panel. As many adjacent
// lanes as cover a line take turns to lend the others their row.
template <int kLine, int kUnit, int kUnrolled, typename Copy>
__device__ __forceinline__ void for_each_unit(Panels to, int panels, const std::byte* own_row,
                                              int row_bytes, Copy copy) {
  constexpr int kLanes = kLine / kUnit;
  const int first_lane = lane_id() / kLanes * kLanes;
  const int offset = lane_id() % kLanes * kUnit;
  const uint32_t present = __ballot_sync(kAllLanes, own_row != nullptr) >> first_lane;
  const int own_place = panel_offset<kLine>(row_of_lane(first_lane), offset / 16) + offset % 16;
#pragma unroll 1
  for (int at = offset; panels > 0; --panels, at += kLine, to.address += to.stride) {
    const uint32_t wanted = at < row_bytes ? present : 0;
    const uint32_t first = unsplittable(to.address + own_place);
#pragma unroll kUnrolled
    for (int i = 0; i < kLanes; ++i) {
      const auto row = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), i, kLanes);
      const int swizzle = kLine == kPanelLine ? i / 4 * 16 : 0;
      copy((first ^ swizzle) + row_of_lane(i) * kLine, reinterpret_cast<const std::byte*>(row + at),
           (wanted >> i & 1) != 0, row_bytes - at);
    }
  }
}

template <int kLine>
__device__ __forceinline__ uint32_t chunk_address(Panels panels, int row, unsigned chunk) {
  constexpr int kLineChunks = kLine / kChunkBytes;
  return panels.address + chunk / kLineChunks * panels.stride +
         panel_offset<kLine>(row, chunk % kLineChunks);
}

// A lane's row between the two steps below.
struct StartedRow {
  const std::byte* source = nullptr;
  RowHead head;
};

// The two steps of copy_rows() at any alignment; see realign.cuh. Lane r restores row r, which
// spreads adjacent lanes over the banks.
template <int kLine>
__device__ __forceinline__ StartedRow start_misaligned_rows(Panels to, int panels,
                                                            const std::byte* own_row, int bytes) {
  constexpr int kLineChunks = kLine / kChunkBytes;
  const int row = lane_id();
  const auto* source = reinterpret_cast<const std::byte*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), row % 8 * 4 + row / 8));
  if constexpr (kLine < kPanelLine) {
    // Rows this short gain nothing from being shared among lanes.
    const RowBody body = RowBody::of(source, bytes);
#pragma unroll 1
    for (int first = 0; first < panels * kLineChunks; first += kLineChunks) {
#pragma unroll
      for (int i = 0; i < kLineChunks; ++i) {
        body.copy_chunk(chunk_address<kLine>(to, row, first) + i * kChunkBytes,
                        (first + i) * kChunkBytes);
      }
    }
  } else {
    for_each_unit<kLine, kChunkBytes, 2>(
        to, panels, own_row, bytes, [](uint32_t at, const std::byte* from, bool wanted, int left) {
          RowBody::of(wanted ? from : nullptr, left).copy_chunk(at, 0);
        });
  }
  RowTail::prefetch(source, bytes);
  return {source, {source, bytes}};
}

template <int kLine>
__device__ __forceinline__ void finish_misaligned_rows(Panels to, const StartedRow& row,
                                                       int bytes) {
  const RowTail tail(row.source, bytes);
  wait_for_all_copies();
  row.head.restore<true>(tail, 0, ceil_div(bytes, kChunkBytes),
                         [&](int i) { return chunk_address<kLine>(to, lane_id(), i); });
}

// Starts to copy each lane's `own_row` into row_of_lane() of the panels. A null row arrives as
// zeros, and so does the rest of the last slab. For a unit of 1 it waits for the rows, unless it
// can leave finish_misaligned_rows() to the caller, with `row`.
template <Code kCode>
__device__ __forceinline__ void copy_rows(Panels to, int slabs, const std::byte* own_row,
                                          RowShape shape, L2Policy policy,
                                          StartedRow* row = nullptr) {
  constexpr int kLine = line_bytes(kCode);
  const int panels = slabs * slab_panels(kCode);
  if (shape.unit == 16) {
    for_each_unit<kLine, 16, 8>(to, panels, own_row, shape.bytes,
                                [=](uint32_t at, const std::byte* from, bool wanted, int) {
                                  copy16_async(at, from, wanted, policy);
                                });
  } else if (shape.unit == 4) {
    for_each_unit<kLine, 4, 8>(to, panels, own_row, shape.bytes,
                               [](uint32_t at, const std::byte* from, bool wanted, int) {
                                 copy4_async(at, from, wanted);
                               });
  } else {
    const StartedRow started = start_misaligned_rows<kLine>(to, panels, own_row, shape.bytes);
    if (row == nullptr) return finish_misaligned_rows<kLine>(to, started, shape.bytes);
    *row = started;
  }
}

// A warp's way through its keys of a task. While one tile is scored, the next are on their way to
// its stages, the pages of the one after are being read, and so are the candidates of the next.
template <Code kCode, bool kOneSlab>
class KeySource {
 public:
  // `first_column` is the lane's in the warp's first tile.
  __device__ __forceinline__ KeySource(const IndexScoresParams& p, const Layout& layout,
                                       const Task& task, uint32_t stages, int first_column)
      : p_(p),
        layout_(layout),
        task_(task),
        stages_(stages),
        end_(smaller(task.longest(), task.tile(task.tiles) * Layout::kTileKeys)),
        column_(first_column),
        table_(p.cache ? p.page_table.row(task.origin).data : nullptr) {
    look_up_block();
    look_up_page();
  }

  __device__ __forceinline__ void fill_stages() {
#pragma unroll 1
    for (int i = 0; i < layout_.stages; ++i) refill();
  }

  // Waits for the oldest stage.
  __device__ __forceinline__ void wait() const {
    if (kOneSlab && layout_.key.unit == 1) {
      finish_misaligned_rows<line_bytes(kCode)>(panels(0), started_, layout_.key.bytes);
    } else if (layout_.stages == 1) {
      wait_for_copies<0>();
    } else {
      wait_for_copies<1>();
    }
    __syncwarp();
  }

  // These three are of the oldest stage, and the last two of the lane's own key.
  __device__ __forceinline__ Panels panels(int slab) const {
    return {stage_address() + slab * kWarp * slab_bytes(kCode), kWarp * line_bytes(kCode)};
  }
  __device__ __forceinline__ KeyState state() const {
    return static_cast<KeyState>(notes_ >> 4 * stage_ & 3);
  }
  // The slab's four e8m0 scales, or the key's one fp32 scale.
  __device__ __forceinline__ uint32_t scales(int slab) const {
    if (p_.key_format.scale == Scale::kNone) return kUnitScales;
    const auto* words = shared_pointer<uint32_t>(scales_address(p_.has_score_scales() ? 0 : slab));
    return __funnelshift_r(words[0], words[kWarp], (notes_ >> 4 * stage_ & 12) * 2);
  }

  // Gives up the oldest stage, and starts to copy the next tile into it.
  __device__ __forceinline__ void refill() {
    __syncwarp();
    const KeyPages& pages = layout_.pages;
    const bool present = page_.y == 0 && page_.x < pages.count;
    const bool is_negative = static_cast<int>(p_.page_table.wide ? page_.y : page_.x) < 0;
    const KeyState state = present       ? KeyState::kPresent
                           : is_negative ? KeyState::kPadding
                                         : KeyState::kPastCache;
    const std::byte* codes = pages.codes + page_.x * pages.code_stride +
                             uint64_t{offset_} * static_cast<uint32_t>(layout_.key.bytes);
    const std::byte* scales =
        pages.scales + page_.x * pages.scale_stride + uint64_t{offset_} * pages.scale_bytes;
    const bool is_loose = page_.x < pages.loose_count;
    const int lead = is_loose ? reinterpret_cast<uintptr_t>(scales) % 4 : 0;
    notes_ = (notes_ & ~(15 << 4 * stage_)) | (static_cast<int>(state) + 4 * lead) << 4 * stage_;
    look_up_page();
    if (present && pages.scale_bytes != 0) copy_scales(scales, is_loose, lead);
    copy_rows<kCode>(panels(0), slabs(), present ? codes : nullptr, layout_.key, policy(),
                     kOneSlab ? &started_ : nullptr);
    commit_copies();
    stage_ ^= layout_.stages - 1;
  }

 private:
  __device__ __forceinline__ int slabs() const { return kOneSlab ? 1 : layout_.slabs; }
  __device__ __forceinline__ uint32_t stage_address() const {
    return stages_ + stage_ * layout_.stage_bytes;
  }
  __device__ __forceinline__ uint32_t scales_address(int slab) const {
    return panels(slabs()).address + (slab * kWarp + lane_id()) * 4;
  }

  // Keys that few rows share are read once, and should not push the scores out of L2.
  __device__ __forceinline__ L2Policy policy() const {
    const bool is_shared = task_.is_listed || task_.rows > layout_.cheap_rows;
    return is_shared ? L2Policy::normal() : L2Policy::evict_first();
  }

  __device__ __forceinline__ void look_up_block() {
    if (!task_.is_listed || column_ >= end_) return;
    const int32_t* blocks = p_.candidates.blocks + task_.first_row * p_.candidates.columns;
    block_ = blocks[layout_.block_size.quotient(column_)];
  }

  __device__ __forceinline__ void look_up_page() {
    uint32_t position = column_;
    if (task_.is_listed) {
      position += (block_ - layout_.block_size.quotient(column_)) * layout_.block_size.divisor;
    }
    position = __funnelshift_l(position * kGoldenRatio, position, p_.sample_bits);
    const uint32_t entry = layout_.pages.size.quotient(position);
    offset_ = position - entry * layout_.pages.size.divisor;
    const bool exists = column_ < end_;
    page_ = exists ? uint2{task_.origin + position, 0} : uint2{~0U, ~0U};
    if (p_.cache) {
      const std::byte* listed = table_ + entry * p_.page_table.column_stride;
      if (exists) page_.x = load<uint32_t>(listed);
      if (exists && p_.page_table.wide) page_.y = load<uint32_t>(listed + 4);
    }
    column_ += layout_.threads();
    look_up_block();
  }

  // They arrive after `lead` other bytes, and before zeros.
  __device__ __forceinline__ void copy_scales(const std::byte* scales, bool is_loose,
                                              int lead) const {
    const int bytes = layout_.pages.scale_bytes;
    int i = 0;
#pragma unroll 1
    do {
      if (layout_.pages.scales_are_words) {
        copy4_async(scales_address(i / 4), scales + i);
      } else if (is_loose) {
        if (i == 0) copy_word_start(scales_address(0), scales - lead, bytes + lead);
        copy_word_start(scales_address(i / 4 + 1), scales - lead + i + 4, bytes + lead - i - 4);
      } else {
        *shared_pointer<uint32_t>(scales_address(i / 4)) = load_bytes(scales + i, bytes - i);
      }
    } while (!kOneSlab && (i += 4) < bytes);
  }

  const IndexScoresParams& p_;
  const Layout& layout_;
  const Task& task_;
  uint32_t stages_;
  int stage_ = 0;       // The oldest.
  int notes_ = 0;       // For each stage, two bits of KeyState and two of the scales' lead.
  int end_;             // No column from here on is the task's.
  StartedRow started_;  // Of keys whose unit is 1, which have one stage.
  // Of the lane's key in the next tile to be copied.
  uint2 page_ = {};  // The low and the high word.
  uint32_t offset_ = 0;
  // Of its key in the tile after that.
  int column_;
  int block_ = 0;
  const std::byte* table_;  // The task's row of the page table.
};

}  // namespace ixa::cuda::index_scores::gather
