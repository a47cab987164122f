#include "cases/sparse_attention.h"

#include <algorithm>
#include <cmath>

namespace ixa_test {
namespace {

// One of a call's caches, and the keys that it gives each row and KV head.
struct Pool {
  Tensor cache;
  ixa_cache_format format;
  Tensor slots;
  Tensor lens;
  std::vector<Ints> keys = {};      // Rows of `cache`, for each row and then KV head.
  std::vector<Reals> numbers = {};  // Of the rows that are used.
};

int64_t kv_heads_of(const SparseAttention& c) {
  return c.value_cache ? c.cache.shape[c.cache.rank() - 2] : 1;
}

void find_keys(const SparseAttention& c, Pool& pool, Faults& faults) {
  constexpr ixa_operator kOp = IXA_OPERATOR_SPARSE_ATTENTION;
  const int64_t kv_heads = kv_heads_of(c);
  const int64_t capacity = pool.cache.rows() / kv_heads;
  const int64_t k = pool.slots.width();
  for (int64_t r = 0; r < pool.slots.shape[0]; ++r) {
    const int64_t count = pool.lens.integer_or(r, k);
    if (count > k) faults.add(kOp, IXA_FAULT_KIND_LENGTH, r);
    for (int64_t h = 0; h < kv_heads; ++h) {
      const Tensor list = pool.slots.rank() == 3 ? pool.slots[r][h] : pool.slots[r];
      Ints& keys = pool.keys.emplace_back();
      for (const int64_t slot : list.slice(0, 0, std::clamp<int64_t>(count, 0, k)).integers()) {
        if (slot >= capacity && !c.pad_out_of_range) faults.add(kOp, IXA_FAULT_KIND_SLOT, r);
        if (slot >= 0 && slot < capacity) keys.push_back(slot * kv_heads + h);
      }
    }
  }
}

// A byte row is rounded to the query's dtype if `round` is set.
void read_numbers(const SparseAttention& c, Pool& pool, bool round) {
  const int64_t dim = c.query.width() + (c.query_rope ? c.query_rope.width() : 0);
  const auto layout = ByteRow::of(pool.format, c.value_dim, dim - c.value_dim);
  Bytes used(pool.cache.rows());
  for (const Ints& keys : pool.keys) {
    for (const int64_t key : keys) used[key] = 1;
  }
  pool.numbers.assign(pool.cache.rows(), {});
#pragma omp parallel for if (pool.cache.count() > 100'000)
  for (int64_t key = 0; key < length(used); ++key) {
    if (used[key] == 0) continue;
    Reals& row = pool.numbers[key];
    if (size_of(pool.cache.type) > 1) {
      row.resize(dim);
      load_row(pool.cache.type, pool.cache.row(key), dim, row.data());
      continue;
    }
    row = layout.numbers(pool.cache, key);
    if (!round) continue;
    // A kernel has the product in fp32 before it narrows it.
    for (double& number : row) number = rounded(c.query.type, static_cast<float>(number));
  }
}

void verify_against(const SparseAttention& c, const Outcome& outcome, std::vector<Pool>& pools,
                    bool round) {
  const int64_t kv_heads = kv_heads_of(c);
  const int64_t group = c.query.shape[1] / kv_heads;
  int64_t products = 0;
  for (Pool& pool : pools) {
    read_numbers(c, pool, round);
    for (const Ints& keys : pool.keys) products += length(keys) * group * c.value_dim;
  }
  c.verify_rows(outcome, sequence(0, c.query.shape[0]), products, [&](int64_t row, int64_t head) {
    Reals query = c.query[row][head].reals();
    if (c.query_rope) {
      for (const double number : c.query_rope[row][head].reals()) query.push_back(number);
    }
    const int64_t list = row * kv_heads + head / group;
    std::vector<const double*> keys;
    Reals logits;
    for (const Pool& pool : pools) {
      for (const int64_t key : pool.keys[list]) {
        keys.push_back(pool.numbers[key].data());
        logits.push_back(c.scale * dot(query.data(), keys.back(), length(query)));
      }
    }
    return attend(logits, c.value_dim, c.sink(head), [&](int64_t j, double* value) {
      if (!c.value_cache) return static_cast<void>(std::copy_n(keys[j], c.value_dim, value));
      load_row(c.query.type, c.value_cache.row(pools[0].keys[list][j]), c.value_dim, value);
    });
  });
}

Tensor random_cache(Maker& make, const SparseShape& shape, int64_t k, bool bytes,
                    ixa_cache_format format) {
  const int64_t least_slots = std::min<int64_t>(k, 1500) + 20;
  if (bytes) {
    const auto layout = ByteRow::of(format, shape.value_dim, shape.rope_dim);
    Tensor cache = layout.blank(make, least_slots, shape.cache_rank, shape.page_size);
    layout.fill(make, cache);
    for (const int64_t slot : {int64_t{0}, cache.rows() - 1}) layout.poison(cache, slot);
    return cache;
  }
  const int64_t dim = shape.value_dim + shape.rope_dim;
  Tensor cache = blank_kv_cache(make, shape.type, least_slots, dim, shape.cache_rank);
  make.fill_normal(cache, 1);
  for (const int64_t slot : {int64_t{0}, cache.rows() - 1}) {
    std::memset(cache.row(slot), poison_of(kU8), dim * size_of(cache.type));
  }
  return cache;
}

Tensor random_heads(Maker& make, const SparseShape& shape, int64_t dim) {
  const int64_t pages = ceil_div(std::min<int64_t>(shape.k, 1500) + 20, kKvPageSize);
  const Ints slots = shape.cache_rank == 2 ? Ints{pages * kKvPageSize} : Ints{pages, kKvPageSize};
  Ints sizes = slots;
  sizes.insert(sizes.end(), {shape.kv_heads, dim});
  Tensor cache = make.normals(shape.type, sizes);
  for (int64_t h = 0; h < shape.kv_heads; ++h) {
    for (const int64_t row : {h, cache.rows() - 1 - h}) {
      std::memset(cache.row(row), poison_of(kU8), dim * size_of(cache.type));
    }
  }
  return cache;
}

// `sizes` is [rows, k] or [rows, lists, k]. Sets `lens` if the lists are ragged.
Tensor random_slots(Maker& make, const Ints& sizes, int64_t capacity, bool ragged, Tensor& lens) {
  const int64_t rows = sizes[0];
  const int64_t k = sizes.back();
  const int64_t each = sizes.size() == 3 ? sizes[1] * k : k;
  Ints picks = make.several(rows * each, 1, capacity - 2);
  if (!ragged) return make.indices(sizes, picks);
  Ints counts(rows);
  for (int64_t r = 0; r < rows; ++r) {
    counts[r] = make.pick({k, make.between(0, k), make.size_up_to(k) - 1});
    const int64_t sparseness = make.pick({2, 10, 1000});
    for (int64_t j = 0; j < each; ++j) {
      if (make.one_in(sparseness)) picks[r * each + j] = -1;
      if (j % k >= counts[r]) picks[r * each + j] = make.pick<int64_t>({0, kInt32Max});
    }
  }
  lens = make.indices(counts);
  return make.indices(sizes, picks);
}

ixa_cache_format random_format(Maker& make, const SparseShape& shape) {
  const int64_t dim = shape.value_dim + shape.rope_dim;
  if (dim % 64 != 0 || dim < 128) return make.one_in(4) ? IXA_CACHE_FORMAT_FP8_PLAIN : 0;
  return make.one_in(3) ? 0 : kCacheFormats[make.between(1, std::size(kCacheFormats) - 1)];
}

}  // namespace

SparseAttention::SparseAttention(Maker& make, const SparseShape& shape)
    : value_dim(shape.value_dim) {
  const int64_t dim = value_dim + shape.rope_dim;
  const bool two_pieces = shape.two_pieces && shape.rope_dim > 0;
  query = make.normals(shape.type, {shape.rows, shape.heads, two_pieces ? value_dim : dim});
  if (two_pieces) query_rope = make.normals(shape.type, {shape.rows, shape.heads, shape.rope_dim});
  scale = 2 / std::sqrt(static_cast<double>(dim));

  if (shape.kv_heads > 0) {
    cache = random_heads(make, shape, dim);
    value_cache = random_heads(make, shape, value_dim);
  } else {
    cache = random_cache(make, shape, shape.k, shape.byte_cache, shape.format);
    if (shape.byte_cache) cache_format = shape.format;
  }
  const Ints lists =
      shape.list_per_head ? Ints{shape.rows, shape.kv_heads, shape.k} : Ints{shape.rows, shape.k};
  slots = random_slots(make, lists, cache.rows() / kv_heads_of(*this), shape.ragged, selected_lens);
  if (shape.extra_k > 0) {
    extra_cache = random_cache(make, shape, shape.extra_k, shape.byte_extra, shape.extra_format);
    if (shape.byte_extra) extra_cache_format = shape.extra_format;
    extra_slots = random_slots(make, {shape.rows, shape.extra_k}, extra_cache.rows(), shape.ragged,
                               extra_lens);
  }
  if (shape.sinks) sinks = make.side_normals(make.float_type(), {shape.heads}, 4);
  out = make.blank(shape.type, {shape.rows, shape.heads, value_dim});
  lse = make.blank_strided(kF32, {shape.rows, shape.heads});
  max_logits = make.blank_strided(kF32, lse.shape);
}

SparseAttention SparseAttention::random(Maker& make) {
  const bool usual = make.one_in(2);
  SparseShape shape = {
      .rows = make.size_up_to(usual ? 4 : 12),
      .heads = usual ? make.pick({8, 16, 32, 64, 128, 24}) : make.size_up_to(70),
      .k = make.size_up_to(300),
      .value_dim = usual ? 512 : make.size_up_to(300),
      .rope_dim = usual ? make.pick({64, 64, 64, 0}) : make.pick({0, 1, 8, 32, 37}),
      .type = usual ? make.pick({kBf16, kF16}) : make.float_type(),
      .byte_cache = make.one_in(2),
      .ragged = make.one_in(2),
      .two_pieces = make.one_in(2),
      .sinks = make.one_in(3),
      .cache_rank = make.pick({2, 3, 4})};
  shape.format = random_format(make, shape);
  shape.page_size = make.pick({16, 2, 64, 3});
  if (make.one_in(3)) {
    shape.extra_k = make.size_up_to(200);
    shape.byte_extra = make.one_in(4) != shape.byte_cache;
    shape.extra_format = make.one_in(2) ? shape.format : random_format(make, shape);
  } else if (make.one_in(5)) {
    shape.kv_heads = make.size_up_to(4);
    shape.heads = shape.kv_heads * make.size_up_to(20);
    shape.value_dim = usual ? make.pick({128, 256}) : shape.value_dim;
    shape.list_per_head = make.one_in(2);
  }
  SparseAttention c(make, shape);
  if (make.one_in(4)) c.scale *= make.pick({0.0, -1.0});
  if (make.one_in(3)) c.lse = {};
  if (c.lse && make.one_in(8)) c.out = {};
  if (make.one_in(2)) c.max_logits = {};
  c.pad_out_of_range = make.one_in(4);
  c.batch_invariant = make.one_in(4);
  return c;
}

SparseAttention SparseAttention::rows(int64_t first, int64_t count) const {
  SparseAttention part = *this;
  for (Tensor* tensor :
       {&part.query, &part.query_rope, &part.slots, &part.selected_lens, &part.extra_slots,
        &part.extra_lens, &part.out, &part.lse, &part.max_logits}) {
    *tensor = tensor->slice(0, first, count);
  }
  return part;
}

void SparseAttention::bind(Call& call) const {
  BIND(sparse_attention, INPUT(query), INPUT(query_rope), INPUT(cache), INPUT(slots), SCALAR(scale),
       SCALAR(value_dim), INPUT(selected_lens), INPUT(sinks), SCALAR(cache_format),
       SCALAR(pad_out_of_range), SCALAR(batch_invariant), OUTPUT(out), OUTPUT(lse),
       OUTPUT(max_logits), INPUT(extra_cache), INPUT(extra_slots), INPUT(extra_lens),
       INPUT(value_cache), SCALAR(extra_cache_format));
}

Faults SparseAttention::verify(const Outcome& outcome) const {
  std::vector<Pool> pools = {{cache, cache_format, slots, selected_lens}};
  if (extra_cache) pools.push_back({extra_cache, extra_cache_format, extra_slots, extra_lens});
  Faults faults;
  // A kernel may round each code * scale to the query's dtype, or leave it exact.
  bool may_round = false;
  for (Pool& pool : pools) {
    find_keys(*this, pool, faults);
    may_round |= size_of(pool.cache.type) == 1 && query.type != kF32;
  }
  try {
    verify_against(*this, outcome, pools, may_round);
  } catch (const Mismatch& rounded_error) {
    if (!may_round) throw;
    try {
      verify_against(*this, outcome, pools, false);
    } catch (const Mismatch& exact_error) {
      fail("on rounded rows, ", rounded_error.what(), "\n  on exact rows, ", exact_error.what());
    }
  }
  return faults;
}

Options on_tiles_of(int heads, const Device& device, const SparseAttention& c) {
  const bool transposes = device.tier() == IXA_TIER_SM_90A && c.query.type == kBf16 &&
                          c.cache.type == kU8 && c.cache_format <= IXA_CACHE_FORMAT_FP8_PLANES;
  if (heads <= 16)
    return {.kernel = transposes ? "sparse_attention/wgmma16" : "sparse_attention/mma16"};
  return {.kernel = device.tier() == IXA_TIER_SM_90A ? "sparse_attention/wgmma64"
                                                     : "sparse_attention/mma64"};
}

Merge::Merge(Maker& make, const MergeShape& shape)
    : outs(make.normals(shape.type, {shape.parts, shape.rows, shape.heads, shape.value_dim})),
      lses(make.side_normals(kF32, {shape.parts, shape.rows, shape.heads}, 3)) {
  for (int64_t i = 0; i < lses.count(); ++i) {
    if (!make.one_in(5)) continue;
    store(kF32, lses.element(i), make.pick({-kInf, -kInf, kInf}));
    std::memset(outs.row(i), poison_of(shape.type), shape.value_dim * size_of(shape.type));
  }
  if (shape.sinks) sinks = make.side_normals(make.float_type(), {shape.heads}, 4);
  out = make.blank(shape.type, {shape.rows, shape.heads, shape.value_dim});
  lse = make.blank_strided(kF32, {shape.rows, shape.heads});
}

Merge Merge::random(Maker& make) {
  Merge c(make, {.parts = make.size_up_to(40),
                 .rows = make.size_up_to(6),
                 .heads = make.size_up_to(10),
                 .value_dim = make.one_in(2) ? make.pick({64, 128, 512}) : make.size_up_to(300),
                 .type = make.float_type(),
                 .sinks = make.one_in(2)});
  if (make.one_in(3)) c.lse = {};
  return c;
}

void Merge::bind(Call& call) const {
  BIND(merge_attention, INPUT(outs), INPUT(lses), INPUT(sinks), OUTPUT(out), OUTPUT(lse));
}

Faults Merge::verify(const Outcome& outcome) const {
  verify_rows(outcome, sequence(0, out.shape[0]), outs.count(), [&](int64_t row, int64_t head) {
    Ints parts;
    Reals logits;
    for (int64_t s = 0; s < outs.shape[0]; ++s) {
      if (std::isinf(lses.real(s, row, head))) continue;
      parts.push_back(s);
      logits.push_back(lses.real(s, row, head));
    }
    return attend(logits, out.width(), sink(head), [&](int64_t j, double* value) {
      load_row(outs.type, outs.at(parts[j], row, head), out.width(), value);
    });
  });
  return {};
}

}  // namespace ixa_test
