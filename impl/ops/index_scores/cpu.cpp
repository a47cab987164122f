// A task scores a group of adjacent rows of one request against a stretch of its keys. Each tile of
// keys is widened and transposed once for the group; then, row by row, the heads are multiplied
// with it, and ReLU and the weighted sum run down the columns.
#include "impl/cpu/products/products.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/cpu/simd/convert.h"
#include "impl/ops/index_scores/params.h"

namespace ixa::cpu::IXA_TIER::index_scores {
namespace {

// A packed tile of the models' keys stays in L1.
constexpr int kTileKeys = 64;
constexpr int kVectors = kTileKeys / kLanes;
// More rows in a group share more of the packing, while their queries must stay in L2.
constexpr int kMaxGroupRows = 32;
constexpr int kGroupQueryWords = 128 << 10;
// Tasks are as long as leaves enough of them, since each packs its own queries.
constexpr int64_t kWantedTasks = 256;
constexpr int64_t kMinTaskKeys = 1024;

struct Group {
  int64_t first_row = 0;
  int rows = 0;
  RowSpan span;  // Of the longest row.
  int64_t first_task = 0;
};

struct KeyTile {
  const std::byte* keys[kTileKeys];    // kZeroRow where there is none.
  const std::byte* scales[kTileKeys];  // Likewise.
  uint64_t masked;  // Bit j: key j lies on a page that is padding or past the cache.
  int first_fault;  // The first key on a page past the cache, or kTileKeys.
};

void find_paged_keys(const IndexScoresParams& p, int64_t request, int64_t first, int count,
                     KeyTile& tile, Prefetcher& ahead) {
  const IndexCache cache = p.cache;
  const IntVector pages = p.page_table.row(request);
  for (int j = 0, end = 0; j < count; j = end) {
    const int64_t page = pages[cache.page_size.quotient(first + j)];
    const int64_t offset = cache.page_size.remainder(first + j);
    end = static_cast<int>(smaller<int64_t>(count, j + cache.page_size.value - offset));
    if (page < 0 || page >= cache.pages) {
      tile.masked |= ~uint64_t{0} >> (kTileKeys - (end - j)) << j;
      if (page >= 0) tile.first_fault = smaller(tile.first_fault, j);
      continue;
    }
    const std::byte* codes = cache.codes(page, offset);
    const std::byte* scales = cache.scale(page, offset);
    ahead.add(codes, (end - j) * cache.code_bytes);
    if (cache.scale_bytes > 0) ahead.add(scales, (end - j) * cache.scale_bytes);
    for (int i = j; i < end; ++i, codes += cache.code_bytes, scales += cache.scale_bytes) {
      tile.keys[i] = codes;
      tile.scales[i] = scales;
    }
  }
}

void find_flat_keys(const IndexScoresParams& p, int64_t first, int count, KeyTile& tile,
                    Prefetcher& ahead) {
  for (int j = 0; j < count; ++j) {
    tile.keys[j] = p.keys.row(first + j);
    if (p.key_scales) tile.scales[j] = p.key_scales.row(first + j);
  }
  const int row_bytes = p.key_format.code_bytes();
  const int run = p.keys.stride[0] == row_bytes ? count : 1;
  for (int j = 0; j < count; j += run) ahead.add(tile.keys[j], run * row_bytes);
}

// The tile from position `first`, with no key from `end` on.
void find_keys(const IndexScoresParams& p, const RowSpan& span, int first, int end, KeyTile& tile,
               Prefetcher& ahead) {
  for (int j = 0; j < kTileKeys; ++j) tile.keys[j] = tile.scales[j] = kZeroRow;
  tile.masked = 0;
  tile.first_fault = kTileKeys;
  ahead.finish();
  const int count = smaller(kTileKeys, end - first);
  if (p.cache) return find_paged_keys(p, span.request, first, count, tile, ahead);
  find_flat_keys(p, span.start + first, count, tile, ahead);
}

// sums[j] += weights[h] * max(floor, products[h][j]) over h.
void add_heads(const Matrix products, const float* weights, int heads, Floats floor,
               Floats (&sums)[kVectors]) {
  for (int first = 0; first < kVectors; first += 4) {
    Floats held[4] = {sums[first], sums[first + 1], sums[first + 2], sums[first + 3]};
    for (int h = 0; h < heads; ++h) {
      IXA_UNROLL
      for (int v = 0; v < 4; ++v) {
        const Floats product = load_vector(products.row(h) + (first + v) * kLanes);
        held[v] = multiply_add(splat(weights[h]), maximum(floor, product), held[v]);
      }
    }
    for (int v = 0; v < 4; ++v) sums[first + v] = held[v];
  }
}

class GroupScorer {
 public:
  GroupScorer(const IndexScoresParams& p, const Group& group, const Faults& faults)
      : p_(p),
        group_(group),
        faults_(faults),
        head_rows_(round_up(p.heads, kRowStep)),
        weights_(group.rows * p.heads),
        queries_(group.rows * head_rows_, depth_of(p.dim)),
        keys_(depth_of(p.dim), kTileKeys),
        products_(kBlockRows, kTileKeys),
        decoded_(p.is_mx() ? kLanes : 0, depth_of(p.dim) + kLanes) {
    for (int r = 0; r < group.rows; ++r) {
      const int64_t row = group.first_row + r;
      lengths_[r] = p.spans.at(row, Faults{}).length;
      for (int head = 0; head < p.heads; ++head) {
        weights_[r * p.heads + head] = p.weights.row(row)[head];
        float* packed = queries_.row(r * head_rows_ + head);
        if (p.is_mx()) {
          dequantise_row(p.head(row, head), p.query_format, bytes_of(packed));
        } else {
          pack_query(p.query.row(row, head), p.query.dtype, p.dim, packed);
        }
      }
    }
  }

  void score(Range positions) {
    KeyTile tiles[2];
    find_keys(p_, group_.span, positions.begin, positions.end, tiles[0], ahead_);
    for (int first = positions.begin, t = 0; first < positions.end; first += kTileKeys, t ^= 1) {
      if (first + kTileKeys < positions.end) {
        find_keys(p_, group_.span, first + kTileKeys, positions.end, tiles[t ^ 1], ahead_);
      }
      pack(tiles[t]);
      for (int r = 0; r < group_.rows; ++r) {
        if (first < lengths_[r]) score_row(r, first, tiles[t]);
      }
    }
  }

 private:
  void pack(const KeyTile& tile) {
    for (int j = 0; j < kTileKeys; j += kLanes) {
      if (p_.is_mx()) {
        pack_decoded(tile, j);
      } else {
        pack_keys(tile.keys + j, p_.key_format.dtype(), p_.dim, keys_, j, ahead_);
      }
    }
    for (int j = 0; j < kTileKeys; ++j) {
      scales_[j] = p_.has_score_scales() ? load<float>(tile.scales[j]) : 1;
    }
  }

  void pack_decoded(const KeyTile& tile, int first) {
    const std::byte* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      std::byte* row = bytes_of(decoded_.row(i));
      const StoredRow key = {tile.keys[first + i], tile.scales[first + i]};
      if (key.data != kZeroRow) dequantise_row(key, p_.key_format, row);
      rows[i] = key.data != kZeroRow ? row : kZeroRow;
    }
    pack_keys(rows, kOperandType, p_.dim, keys_, first, ahead_);
  }

  void score_row(int r, int first, const KeyTile& tile) {
    const int64_t row = group_.first_row + r;
    const int score_bytes = size_of(p_.scores.dtype);
    std::byte* out = p_.scores.row(row) + score_bytes * (p_.first_column(group_.span) + first);
    prefetch_for_writing(out, score_bytes * kTileKeys);
    const Floats floor = splat(p_.relu ? 0 : -kInfinity);
    Floats sums[kVectors] = {};
    for (int head = 0; head < p_.heads; head += kBlockRows) {
      const int heads = smaller(kBlockRows, p_.heads - head);
      const Matrix queries = queries_.from(r * head_rows_ + head);
      multiply({queries, keys_, products_, heads, {0, depth_of(p_.dim)}, {0, kTileKeys}}, ahead_);
      add_heads(products_, &weights_[r * p_.heads + head], heads, floor, sums);
    }

    const int count = smaller(kTileKeys, lengths_[r] - first);
    if (tile.first_fault < count) faults_.report(Fault::kPage, row);
    IXA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int j = v * kLanes;
      if (j >= count) break;
      const Floats scores = choose(static_cast<LaneMask>(tile.masked >> j), splat(-kInfinity),
                                   sums[v] * load_vector(scales_ + j));
      if (p_.scores.dtype == DType::kF32) {
        store_floats<DType::kF32>(out, j, count, scores);
      } else {
        store_floats<DType::kBF16>(out, j, count, scores);
      }
    }
  }

  const IndexScoresParams& p_;
  const Group& group_;
  const Faults& faults_;
  int head_rows_;  // Of queries_, for each row.
  [[maybe_unused]] ProductUnit unit_;
  Scratch<float> weights_;
  ScratchMatrix queries_;
  ScratchPanels keys_;
  ScratchMatrix products_;
  ScratchMatrix decoded_;  // A few mx keys, on their way to keys_.
  Prefetcher ahead_;
  int lengths_[kMaxGroupRows];
  alignas(kVectorBytes) float scales_[kTileKeys];
};

// Returns how many groups it wrote. Rows that need no scores belong to none.
int64_t find_groups(const IndexScoresParams& p, const Faults& faults, Group* groups) {
  const int query_words = round_up(p.heads, kRowStep) * depth_of(p.dim);
  const int max_rows = smaller(kMaxGroupRows, ceil_div(kGroupQueryWords, query_words));
  int64_t count = 0;
  for (int64_t row = 0; row < p.rows; ++row) {
    const RowSpan span = p.spans.at(row, faults);
    if (span.length <= p.skip_up_to) continue;
    if (count > 0) {
      Group& last = groups[count - 1];
      const bool same_keys =
          p.cache ? span.request == last.span.request : span.start == last.span.start;
      if (same_keys && last.first_row + last.rows == row && last.rows < max_rows) {
        ++last.rows;
        last.span.length = larger(last.span.length, span.length);
        continue;
      }
    }
    groups[count++] = {row, 1, span};
  }
  return count;
}

void fill_unscored(const IndexScoresParams& p, int64_t row) {
  const auto fill = [scores = p.scores.row(row), dtype = p.scores.dtype](int64_t begin,
                                                                         int64_t end) {
    for (int64_t column = begin; column < end; ++column) {
      store_float(scores, dtype, column, -kInfinity);
    }
  };
  const RowSpan span = p.spans.at(row, Faults{});
  const int64_t first = span.length > 0 ? p.first_column(span) : 0;
  fill(0, first);
  fill(first + span.length, p.width);
}

}  // namespace

void run(const Call& call, const IndexScoresParams& p) {
#if IXA_TIER_HAS(amx)
  if (!is_exact_in_bf16(p.query.dtype)) return avx512::index_scores::run(call, p);
#endif
  const Scratch<Group> groups(p.rows);
  const int64_t group_count = find_groups(p, call.faults, groups.data());

  int64_t keys = 0;
  double cycles = 0;
  for (int64_t g = 0; g < group_count; ++g) {
    keys += groups[g].span.length;
    cycles += groups[g].span.length * cycles_per_column(groups[g].rows * p.heads, p.dim);
  }
  const int64_t task_keys = round_up(larger(keys / kWantedTasks, kMinTaskKeys), kTileKeys);
  int64_t tasks = 0;
  for (int64_t g = 0; g < group_count; ++g) {
    groups[g].first_task = tasks;
    tasks += ceil_div<int64_t>(groups[g].span.length, task_keys);
  }

  parallel_for(call.device, tasks, cycles, [&](int64_t task) {
    const Group& group = owner_of(task, groups.data(), group_count);
    const int64_t first = (task - group.first_task) * task_keys;
    const int64_t end = smaller<int64_t>(first + task_keys, group.span.length);
    GroupScorer(p, group, call.faults).score({static_cast<int>(first), static_cast<int>(end)});
  });
  if (!p.fill) return;
  parallel_for(call.device, p.rows, 0.5 * p.rows * p.width,
               [&](int64_t row) { fill_unscored(p, row); });
}

}  // namespace ixa::cpu::IXA_TIER::index_scores
