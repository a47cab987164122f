// A task scores a group of adjacent rows of one request against a stretch of its keys. Each tile of
// keys is decoded and transposed once for the group; then, row by row, the heads are multiplied
// with it, and ReLU and the weighted sum run down the columns.
#include "impl/cpu/products/products.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/cpu/simd/convert.h"
#include "impl/ops/index_scores/params.h"

#define IXA_HAS_FP4_PRODUCTS (IXA_TIER_HAS(avx512) && !IXA_TIER_HAS(avx512_bf16))
#if IXA_HAS_FP4_PRODUCTS
#include "impl/cpu/products/fp4_products.h"
#endif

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
  RowSpan span;            // Of the longest row.
  bool is_listed = false;  // Its one row's columns are candidates, rather than positions.
  int64_t first_task = 0;
};

struct KeyTile {
  const std::byte* keys[kTileKeys];    // kZeroRow where there is none.
  const std::byte* scales[kTileKeys];  // Likewise.
  uint64_t masked;  // Bit j: key j lies on a page that is padding or past the cache.
  int first_fault;  // The first key on a page past the cache, or kTileKeys.
};

// Keys `in_tile` of the tile are a row's positions from `first`.
void find_paged_keys(const IndexScoresParams& p, int64_t request, int64_t first, Range in_tile,
                     KeyTile& tile, Prefetcher& ahead) {
  const IndexCache& cache = p.cache;
  const IntVector pages = p.page_table.row(request);
  for (int j = in_tile.begin, end = 0; j < in_tile.end; first += end - j, j = end) {
    const int64_t page = pages[cache.page_size.quotient(first)];
    const int64_t offset = cache.page_size.remainder(first);
    end = static_cast<int>(smaller<int64_t>(in_tile.end, j + cache.page_size.value - offset));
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

void find_flat_keys(const IndexScoresParams& p, int64_t first, Range in_tile, KeyTile& tile,
                    Prefetcher& ahead) {
  for (int j = in_tile.begin; j < in_tile.end; ++j, ++first) {
    tile.keys[j] = p.keys.row(first);
    if (p.key_scales) tile.scales[j] = p.key_scales.row(first);
  }
  const int row_bytes = p.key_format.code_bytes();
  const int run = p.keys.stride[0] == row_bytes ? in_tile.size() : 1;
  for (int j = in_tile.begin; j < in_tile.end; j += run) ahead.add(tile.keys[j], run * row_bytes);
}

// The tile from column `first`, with no key from `end` on.
void find_keys(const IndexScoresParams& p, const Group& group, int first, int end, KeyTile& tile,
               Prefetcher& ahead) {
  for (int j = 0; j < kTileKeys; ++j) tile.keys[j] = tile.scales[j] = kZeroRow;
  tile.masked = 0;
  tile.first_fault = kTileKeys;
  ahead.finish();
  const int count = smaller(kTileKeys, end - first);
  for (Range run; run.end < count;) {
    run = {run.end, count};
    int position = first + run.begin;
    if (group.is_listed) {
      const Divisor& block_size = p.candidates.block_size;
      const int64_t left = block_size.value - block_size.remainder(position);
      run.end = static_cast<int>(smaller<int64_t>(count, run.begin + left));
      position = p.candidates.position(group.first_row, position);
    }
    if (p.cache) {
      find_paged_keys(p, group.span.request, position, run, tile, ahead);
    } else {
      find_flat_keys(p, group.span.start + position, run, tile, ahead);
    }
  }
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

// Products in the tier's own operands, with the members of Fp4Products.
class FloatProducts {
 public:
  FloatProducts(const Format& query_format, const Format& key_format, int rows)
      : query_format_(query_format),
        key_format_(key_format),
        depth_(depth_of(key_format.dims())),
        queries_(rows, depth_),
        keys_(depth_, kTileKeys),
        decoded_(is_mx(key_format) ? kLanes : 0, depth_ + kLanes) {}

  void set_query(int row, StoredRow query) {
    float* to = queries_.row(row);
    if (is_mx(query_format_)) return dequantise_row(query, query_format_, bytes_of(to));
    pack_query(query.data, query_format_.dtype(), query_format_.dims(), to);
  }

  void set_keys(const std::byte* const* codes, const std::byte* const* scales, Prefetcher& ahead) {
    for (int first = 0; first < kTileKeys; first += kLanes) {
      if (is_mx(key_format_)) {
        pack_decoded(codes + first, scales + first, first, ahead);
      } else {
        pack_keys(codes + first, key_format_.dtype(), key_format_.dims(), keys_, first, ahead);
      }
    }
  }

  void multiply(int first, int rows, const Matrix& out, Prefetcher& ahead) const {
    IXA_TIER::multiply({queries_.from(first), keys_, out, rows, {0, depth_}, {0, kTileKeys}},
                       ahead);
  }

 private:
  static bool is_mx(const Format& format) {
    return format.code == Code::kFp4 || format.scale == Scale::kE8m0;
  }

  void pack_decoded(const std::byte* const* codes, const std::byte* const* scales, int first,
                    Prefetcher& ahead) {
    const std::byte* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      std::byte* row = bytes_of(decoded_.row(i));
      if (codes[i] != kZeroRow) dequantise_row({codes[i], scales[i]}, key_format_, row);
      rows[i] = codes[i] != kZeroRow ? row : kZeroRow;
    }
    pack_keys(rows, kOperandType, key_format_.dims(), keys_, first, ahead);
  }

  const Format& query_format_;
  const Format& key_format_;
  int depth_;
  [[maybe_unused]] ProductUnit unit_;
  ScratchMatrix queries_;
  ScratchPanels keys_;
  ScratchMatrix decoded_;  // A few mx keys, on their way to keys_.
};

template <typename Products>
class GroupScorer {
 public:
  GroupScorer(const IndexScoresParams& p, const Group& group, const Faults& faults)
      : p_(p),
        group_(group),
        faults_(faults),
        head_rows_(round_up(p.heads, kRowStep)),
        weights_(group.rows * p.heads),
        products_(p.query_format, p.key_format, group.rows * head_rows_),
        block_(kBlockRows, kTileKeys) {
    for (int r = 0; r < group.rows; ++r) {
      const int64_t row = group.first_row + r;
      lengths_[r] = p.spans.at(row, Faults{}).length;
      for (int head = 0; head < p.heads; ++head) {
        weights_[r * p.heads + head] = p.weights.row(row)[head];
        products_.set_query(r * head_rows_ + head, p.head(row, head));
      }
    }
  }

  void score(Range columns) {
    KeyTile tiles[2];
    find_keys(p_, group_, columns.begin, columns.end, tiles[0], ahead_);
    for (int first = columns.begin, t = 0; first < columns.end; first += kTileKeys, t ^= 1) {
      if (first + kTileKeys < columns.end) {
        find_keys(p_, group_, first + kTileKeys, columns.end, tiles[t ^ 1], ahead_);
      }
      pack(tiles[t]);
      for (int r = 0; r < group_.rows; ++r) {
        if (first < lengths_[r]) score_row(r, first, tiles[t]);
      }
    }
  }

 private:
  void pack(const KeyTile& tile) {
    products_.set_keys(tile.keys, tile.scales, ahead_);
    for (int j = 0; j < kTileKeys; ++j) {
      scales_[j] = p_.has_score_scales() ? load<float>(tile.scales[j]) : 1;
    }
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
      products_.multiply(r * head_rows_ + head, heads, block_, ahead_);
      add_heads(block_, &weights_[r * p_.heads + head], heads, floor, sums);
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
  int head_rows_;  // Of the products, for each row.
  Scratch<float> weights_;
  Products products_;
  ScratchMatrix block_;  // The products of some heads with a tile.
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
    const bool is_listed = p.candidates.has_gaps(row, span.length);
    if (count > 0 && !is_listed && !groups[count - 1].is_listed) {
      Group& last = groups[count - 1];
      const bool same_keys =
          p.cache ? span.request == last.span.request : span.start == last.span.start;
      if (same_keys && last.first_row + last.rows == row && last.rows < max_rows) {
        ++last.rows;
        last.span.length = larger(last.span.length, span.length);
        continue;
      }
    }
    groups[count++] = {row, 1, span, is_listed};
  }
  return count;
}

void score(const IndexScoresParams& p, const Group& group, const Faults& faults, Range columns) {
#if IXA_HAS_FP4_PRODUCTS
  static_assert(Fp4Products::kKeys == kTileKeys);
  if (p.key_format.code == Code::kFp4 && Fp4Products::is_available()) {
    return GroupScorer<Fp4Products>(p, group, faults).score(columns);
  }
#endif
  GroupScorer<FloatProducts>(p, group, faults).score(columns);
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
#if IXA_TIER_HAS(avx512_bf16)
  // Only tiles multiply fp4 faster than integers do.
  const bool suits_integers = p.key_format.code == Code::kFp4 && !IXA_TIER_HAS(amx);
  if (!is_exact_in_bf16(p.query.dtype) || suits_integers) return avx512::index_scores::run(call, p);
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
    score(p, group, call.faults, {static_cast<int>(first), static_cast<int>(end)});
  });
  if (!p.fill) return;
  parallel_for(call.device, p.rows, 0.5 * p.rows * p.width,
               [&](int64_t row) { fill_unscored(p, row); });
}

}  // namespace ixa::cpu::IXA_TIER::index_scores
