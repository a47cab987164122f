#include "impl/ops/index_scores/cuda/gather/plan.cuh"

namespace ixa::cuda::index_scores::gather {
namespace {

// With this many bytes of keys on their way, a multiprocessor gets its share of the memory's speed.
constexpr int kBytesInFlight = 48 << 10;
// Copies of single words pass through L1, which has what shared memory leaves.
constexpr int kL1Bytes = 64 << 10;
// A key is multiplied by this many bytes of queries in the time that it takes to read.
constexpr int kCheapSlabBytes = 32 << 10;
// A row's sum and store cost as much as this many of its columns.
constexpr int kLeastRowColumns = 32;
// Finding, copying and decoding a tile takes as long as this many parts do on tensor cores.
constexpr int kCopyParts = 3;
constexpr int kSectionCostBytes = kWarp * sizeof(uint32_t);

KeyPages pages_of(const IndexScoresParams& p) {
  const IndexCache& cache = p.cache;
  KeyPages pages = {p.keys.data, p.key_scales.data, p.keys.stride[0], p.key_scales.stride[0],
                    static_cast<uint32_t>(p.key_count)};
  if (cache) {
    pages = {cache.data,
             cache.scale(0),
             cache.page_stride,
             cache.page_stride,
             static_cast<uint32_t>(cache.pages),
             Reciprocal::of(cache.page_size.value)};
  }
  pages.scale_bytes = p.key_format.scale_bytes();
  pages.scales_are_words = all_aligned(4, pages.scales, pages.scale_stride, pages.scale_bytes);
  if (cache && cache.code_bytes >= 4 && cache.page_stride >= 4 && pages.count > 0) {
    pages.loose_count = pages.count - 1;
  }
  pages.scale_selector = 0x3210 & ((1U << 4 * smaller(pages.scale_bytes, 4U)) - 1);
  return pages;
}

void describe_rows(const IndexScoresParams& p, Layout& layout) {
  layout.query = RowShape::of(p.query_format, [&](int unit) { return p.query.aligned(unit); });
  layout.key = RowShape::of(
      p.key_format, [&](int unit) { return p.cache.aligned(unit) && p.keys.aligned(unit); });
  layout.pages = pages_of(p);
  layout.block_size = Reciprocal::of(p.candidates.block_size.value);
  layout.slabs = ceil_div(p.dim, kSlabDims);
  layout.row_octets = ceil_div(p.heads, kOctet);
  layout.stage_bytes = kWarp * (layout.slabs * (slab_bytes(p.key_format.code) + 4) + 4);
  layout.floor = floor_of(p);
  layout.rectifier = p.relu ? 1 : 0;
}

}  // namespace

Layout Layout::of(const Device& device, const IndexScoresParams& p, Code operand,
                  int most_warpgroups) {
  Layout layout = {.has_fp8_conversion = device.has_fp8_conversion()};
  describe_rows(p, layout);
  const int row_columns = layout.row_octets * kOctet;
  const int column_bytes = layout.slabs * slab_bytes(operand) + static_cast<int>(sizeof(float));
  const auto query_bytes = [&](int rows) {
    return round_up(rows * row_columns, kPartColumns) * column_bytes;
  };
  const int warpgroup_bytes = kTileWarps * layout.stage_bytes;
  const int room = device.shared_bytes - kSectionCostBytes;

  // One row comes first, then warpgroups, then a second stage, and more rows take what is left.
  layout.warpgroups = smaller(most_warpgroups, (room - query_bytes(1)) / warpgroup_bytes);
  if (layout.warpgroups < 1) return layout;
  const int one_stage = layout.warpgroups * warpgroup_bytes;
  const bool rows_are_alone = p.cache && !p.spans.requests;
  const int wanted_rows = rows_are_alone ? 1 : smaller<int64_t>(p.rows, kWarp);
  const int needed = query_bytes(smaller(wanted_rows, ceil_div(4 * kPartColumns, row_columns)));
  layout.stages =
      layout.key.unit > 1 && one_stage < kBytesInFlight && 2 * one_stage + needed <= room ? 2 : 1;
  const int spared = layout.key.unit < 16 && room > 2 * kL1Bytes ? kL1Bytes : 0;
  const int parts = (room - spared - layout.stages * one_stage) / (kPartColumns * column_bytes);
  const int fitting = larger(1, parts * kPartColumns / row_columns);
  // Groups of a power of two fill a window of rows.
  layout.most_rows = smaller(wanted_rows, static_cast<int>(std::bit_floor<unsigned>(fitting)));
  layout.cheap_rows =
      larger(1, kCheapSlabBytes / slab_bytes(operand) / larger(row_columns, kLeastRowColumns));
  layout.copy_cost = operand == Code::kF32 ? 0 : kCopyParts;

  const int columns = round_up(layout.most_rows * row_columns, kPartColumns);
  layout.panel_bytes = columns * kPanelLine;
  layout.weights_offset = columns * layout.slabs * slab_bytes(operand);
  layout.stages_offset = columns * column_bytes;
  layout.section_costs_offset = layout.stages_offset + layout.stages * one_stage;
  layout.bytes = layout.section_costs_offset + kSectionCostBytes;
  return layout;
}

}  // namespace ixa::cuda::index_scores::gather
