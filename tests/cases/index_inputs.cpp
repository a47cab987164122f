#include "cases/index_inputs.h"

#include <algorithm>
#include <cmath>

namespace ixa_test {
namespace {

// What fp32 sums may lose on the way through a norm and a rotation, relative to a row's largest.
constexpr double kSumError = 1e-5;

IndexInputShape random_shape(Maker& make) {
  const bool usual = make.one_in(2);
  const bool hadamard = make.one_in(2);
  const ixa_index_format format = kIndexFormats[make.pick({0, 0, 1, 2})];
  // The dims that are a multiple of this suit the format, and with 8 or more a GPU's warps.
  const int64_t step = format == IXA_INDEX_FORMAT_FP8 ? make.pick({1, 8}) : 32;
  const int64_t odd_dim = hadamard ? std::max<int64_t>(step, 8) << make.between(0, 4)
                                   : step * make.between(ceil_div(8, step), 280 / step);
  const int64_t dim = usual ? 128 : odd_dim;
  const int64_t rope_step = step > 1 && !make.one_in(4) ? 16 : 2;
  return {.rows = make.size_up_to(24),
          .heads = usual ? make.pick({32, 64}) : make.size_up_to(9),
          .dim = dim,
          .rope_dim = usual ? 64 : rope_step * make.between(0, dim / rope_step),
          .type = make.float_type(),
          .side_type = make.float_type(),
          .rope = make.pick({IXA_ROPE_HALF, IXA_ROPE_INTERLEAVED}),
          .hadamard = hadamard,
          .scale_format = make.pick({IXA_SCALE_FORMAT_LINEAR, IXA_SCALE_FORMAT_POW2}),
          .quantised = !make.one_in(4),
          .norm = !make.one_in(4),
          .page_size = make.pick({1, 5, 64}),
          .cache_rank = make.pick({2, 3, 4}),
          .rms = make.one_in(2),
          .rope_last = make.one_in(2),
          .index_format = format,
          .cache_type = format == IXA_INDEX_FORMAT_FP8 && make.one_in(3) ? make.float_type() : kU8};
}

Reals rms_normed(Reals x, const Tensor& gamma, double eps) {
  const double rms = std::sqrt(dot(x.data(), x.data(), length(x)) / length(x) + eps);
  for (int64_t i = 0; i < length(x); ++i) x[i] = x[i] / rms * (gamma ? gamma.real(i) : 1);
  return x;
}

Reals normalised(const IndexKey& c, Reals x) {
  if (c.rms) return rms_normed(x, c.gamma, c.eps);
  if (!c.gamma) return x;
  double mean = 0;
  for (const double value : x) mean += value / length(x);
  for (double& value : x) value -= mean;
  x = rms_normed(x, c.gamma, c.eps);
  for (int64_t i = 0; c.beta && i < length(x); ++i) x[i] += c.beta.real(i);
  return x;
}

// An index cache as [pages, P, (1,) width].
Tensor in_pages(const Tensor& cache, const ByteRow& layout) {
  if (cache.rank() != 2) return cache;
  return cache.viewed({cache.shape[0], cache.width() / layout.bytes(), layout.bytes()},
                      {cache.strides[0], layout.bytes(), 1});
}

Tensor blank_index_cache(Maker& make, const IndexInputShape& shape, int64_t pages) {
  const bool floats = shape.cache_type != kU8;
  const int64_t width =
      floats ? shape.dim : ByteRow::of_index(shape.index_format, shape.dim).bytes();
  Tensor flat = make.blank(shape.cache_type, {pages, shape.page_size * width});
  if (shape.cache_rank == 2 && !floats) return flat;
  Tensor paged = flat.viewed({pages, shape.page_size, width}, {flat.strides[0], width, 1});
  return shape.cache_rank == 4 ? paged.with_unit_dimension(2) : paged;
}

void require_row(const std::string& where, const Tensor& got, const Reals& expected) {
  const double largest = largest_magnitude(expected);
  if (std::isnan(largest)) return;  // How far a NaN spreads within its row is unspecified.
  require_close(where.c_str(), got, expected, epsilon(got.type) / 2,
                kSumError * largest + smallest(got.type) / 2);
}

// The scale that a head's weight was multiplied by. At a power of two, rounding may go either way.
double scale_behind(double weight, double unscaled, const Reals& head, ixa_scale_format format) {
  const double largest = largest_magnitude(head);
  if (format == IXA_SCALE_FORMAT_POW2) {
    for (const double nudge : {1 - kSumError, 1 + kSumError}) {
      const double scale = scale_for(largest * nudge, format);
      if (weight != 0 && std::abs(weight / unscaled / scale - 1) < kSumError) return scale;
    }
  }
  return scale_for(largest, format);
}

}  // namespace

Rotation::Rotation(Maker& make, const IndexInputShape& shape) : hadamard(shape.hadamard) {
  if (shape.rope_dim == 0) return;
  const int64_t pairs = shape.rope_dim / 2;
  rope = shape.rope;
  rope_last = shape.rope_last;
  positions = make.indices(make.several(shape.rows, 0, kPositions - 1));
  cos_sin = make.blank(shape.side_type, {kPositions, shape.rope_dim});
  for (int64_t i = 0; i < kPositions * pairs; ++i) {
    const double angle = 7 * make.uniform();
    store(cos_sin.type, cos_sin.at(i / pairs, i % pairs), std::cos(angle));
    store(cos_sin.type, cos_sin.at(i / pairs, pairs + i % pairs), std::sin(angle));
  }
}

Reals Rotation::rotated(int64_t row, Reals x) const {
  if (cos_sin) {
    const Reals table = cos_sin[positions.integer(row)].reals();
    const int64_t pairs = length(table) / 2;
    const int64_t first = rope_last ? length(x) - 2 * pairs : 0;
    for (int64_t i = 0; i < pairs; ++i) {
      double& a = x[first + (rope == IXA_ROPE_HALF ? i : 2 * i)];
      double& b = x[first + (rope == IXA_ROPE_HALF ? i + pairs : 2 * i + 1)];
      const double sine = inverse ? -table[pairs + i] : table[pairs + i];
      const double turned = a * table[i] - b * sine;
      b = a * sine + b * table[i];
      a = turned;
    }
  }
  if (!hadamard) return x;
  // H(2n) = [[H(n), H(n)], [H(n), -H(n)]].
  for (int64_t bit = 1; bit < length(x); bit *= 2) {
    const Reals before = x;
    for (int64_t i = 0; i < length(x); ++i) {
      x[i] = before[i ^ bit] + ((i & bit) != 0 ? -before[i] : before[i]);
    }
  }
  for (double& value : x) value /= std::sqrt(static_cast<double>(x.size()));
  return x;
}

IndexKey::IndexKey(Maker& make, const IndexInputShape& shape)
    : Rotation(make, shape),
      key(make.normals(shape.type, {shape.rows, shape.dim}, 3)),
      out(make.blank(shape.type, {shape.rows, shape.dim})) {
  if (shape.norm) {
    gamma = make.side_normals(shape.side_type, {shape.dim});
    rms = shape.rms;
    if (!rms) beta = make.side_normals(shape.side_type, {shape.dim}, 0.3);
    eps = 1e-6;
  }
  if (!shape.quantised) return;
  index_format = shape.index_format;
  if (index_format == IXA_INDEX_FORMAT_FP8 && shape.cache_type == kU8) {
    scale_format = shape.scale_format;
  }
  const int64_t pages = ceil_div(shape.rows, shape.page_size) + 1;
  cache = blank_index_cache(make, shape, pages);
  Ints order = make.shuffled(pages * shape.page_size);
  order.resize(shape.rows);
  slots = make.indices(order);
}

IndexKey IndexKey::random(Maker& make) {
  IndexKey c(make, random_shape(make));
  if (c.cache && make.one_in(2)) c.out = {};
  if (make.one_in(3)) c.beta = {};
  if (c.gamma && make.one_in(3)) c.eps = 2;
  if (c.rms && make.one_in(3)) c.gamma = {};
  return c;
}

void IndexKey::bind(Call& call) const {
  BIND(index_key, INPUT(key), INPUT(gamma), INPUT(beta), SCALAR(eps), INPUT(cos_sin),
       INPUT(positions), INPUT(slots), SCALAR(rope), SCALAR(hadamard), SCALAR(scale_format),
       OUTPUT(out), OUTPUT(cache), SCALAR(rms), SCALAR(rope_last), SCALAR(index_format));
}

Faults IndexKey::verify(const Outcome& outcome) const {
  Faults faults;
  const int64_t dim = key.width();
  const ByteRow layout = ByteRow::of_index(index_format, dim);
  const Tensor got = in_pages(outcome[cache], layout);
  const int64_t capacity = cache ? got.rows() : 0;
  Ints stored(key.shape[0], -1);
  std::vector<Reals> keys(key.shape[0], Reals(dim));
  for (int64_t t = 0; t < key.shape[0]; ++t) {
    const int64_t slot = slots.integer_or(t, -1);
    if (!is_padding(t) && (slot >= 0 || out)) {
      if (slot >= capacity) faults.add(IXA_OPERATOR_INDEX_KEY, IXA_FAULT_KIND_SLOT, t);
      if (is_past_table(t)) {
        faults.add(IXA_OPERATOR_INDEX_KEY, IXA_FAULT_KIND_POSITION, t);
      } else {
        keys[t] = rotated(t, normalised(*this, key[t].reals()));
        if (slot < capacity) stored[t] = slot;
      }
    }
    if (out) require_row(text("out[", t, "]"), outcome[out][t], keys[t]);
  }
  if (!cache) return faults;

  const Tensor expected = in_pages(copy_of(cache), layout);
  const Ints counts = occurrences(stored, capacity);
  CodeCheck check(scale_format, epsilon(key.type) + kSumError);
  for (int64_t t = 0; t < key.shape[0]; ++t) {
    const int64_t slot = stored[t];
    if (slot < 0) continue;
    const bool floats = size_of(cache.type) > 1;
    if (floats) {
      std::memcpy(expected.row(slot), got.row(slot), dim * size_of(cache.type));
    } else {
      copy_row(layout, got, expected, slot);
    }
    if (counts[slot] > 1) continue;
    const std::string where = text("token ", t, " in slot ", slot);
    if (floats) {
      const Tensor row = got[slot / got.shape[1]][slot % got.shape[1]];
      require_close(where.c_str(), row, keys[t], (epsilon(key.type) + epsilon(got.type)) / 2,
                    kSumError * largest_magnitude(keys[t]) + smallest(kF16));
    } else {
      for (double& value : keys[t]) value = rounded(key.type, value);
      check.row(where, layout, keys[t], layout.codes_at(got, slot), layout.scale_at(got, slot));
    }
  }
  check.finish();
  require_same_bytes("outside the slots, cache", got, expected);
  return faults;
}

IndexQuery::IndexQuery(Maker& make, const IndexInputShape& shape)
    : Rotation(make, shape),
      query(make.normals(shape.type, {shape.rows, shape.heads, shape.dim})),
      head_weights(make.side_normals(shape.side_type, {shape.rows, shape.heads})),
      weight_scale(1 / std::sqrt(static_cast<double>(shape.heads * shape.dim))),
      out(make.blank_if(!shape.quantised, shape.type, query.shape)),
      weights(make.blank_strided(kF32, head_weights.shape)) {
  if (!shape.quantised) return;
  index_format = shape.index_format;
  const ByteRow layout = ByteRow::of_index(index_format, shape.dim);
  codes = make.blank(layout.fp4 ? kU8 : kFp8, {shape.rows, shape.heads, layout.code_bytes()});
  if (index_format == IXA_INDEX_FORMAT_FP8) {
    scale_format = shape.scale_format;
  } else {
    query_scales = make.blank(kU8, {shape.rows, shape.heads, layout.groups()});
  }
}

IndexQuery IndexQuery::random(Maker& make) {
  IndexQuery c(make, random_shape(make));
  if (make.one_in(4)) c.weight_scale = make.pick({0.0, -2.0});
  if (c.codes && make.one_in(3)) c.codes = c.codes.as(kU8);
  return c;
}

void IndexQuery::bind(Call& call) const {
  BIND(index_query, INPUT(query), INPUT(head_weights), SCALAR(weight_scale), INPUT(cos_sin),
       INPUT(positions), SCALAR(rope), SCALAR(hadamard), SCALAR(scale_format), OUTPUT(codes),
       OUTPUT(out), OUTPUT(weights), SCALAR(rope_last), SCALAR(index_format), OUTPUT(query_scales));
}

Faults IndexQuery::verify(const Outcome& outcome) const {
  Faults faults;
  const int64_t heads = query.shape[1];
  const Tensor got = outcome[codes ? codes : out];
  const Reals got_weights = weights ? outcome[weights].reals() : Reals(head_weights.count());
  Reals expected_weights(head_weights.count());
  const Tensor got_scales = outcome[query_scales];
  CodeCheck check(scale_format, kSumError + (query_scales ? epsilon(query.type) : 0));
  const int64_t interval = sampling_interval(*outcome.device, 400 * query.count());
  for (int64_t r = 0; r < query.shape[0]; ++r) {
    if (is_past_table(r)) faults.add(IXA_OPERATOR_INDEX_QUERY, IXA_FAULT_KIND_POSITION, r);
    if (is_padding(r) || is_past_table(r)) {
      for (const Tensor& output : {got, got_scales}) {
        if (!output) continue;
        const Tensor row = output[r];
        require_same_bytes(text("padding row ", r), row, reals(row.type, row.shape, {0}));
      }
      continue;
    }
    const Tensor row = query[r];
    for (int64_t h = 0; h < heads; ++h) {
      const int64_t i = r * heads + h;
      Reals head = rotated(r, row[h].reals());
      const double unscaled = head_weights.real(r, h) * weight_scale;
      const bool folded = codes && !query_scales;
      const double scale = folded ? scale_behind(got_weights[i], unscaled, head, scale_format) : 1;
      expected_weights[i] = unscaled * scale;
      if (i % interval != 0) continue;
      const std::string where = text("row ", r, ", head ", h);
      if (query_scales) {
        for (double& value : head) value = rounded(query.type, value);
        check.row(where, ByteRow::of_index(index_format, query.width()), head, got.at(r, h),
                  got_scales.at(r, h));
      } else {
        codes ? check.codes(where, head, scale, got.at(r, h)) : require_row(where, got[r][h], head);
      }
    }
  }
  check.finish();
  if (weights) require_close("weights", outcome[weights], expected_weights, kSumError);
  return faults;
}

NormRope::NormRope(Maker& make, const IndexInputShape& shape)
    : Rotation(make, shape),
      input(make.normals(
          shape.type,
          shape.heads > 0 ? Ints{shape.rows, shape.heads, shape.dim} : Ints{shape.rows, shape.dim},
          3)),
      eps(1e-6),
      rms(shape.norm),
      out(make.blank(shape.type, input.shape)) {
  hadamard = false;
  if (rms) gamma = make.side_normals(shape.side_type, {shape.dim});
}

NormRope NormRope::random(Maker& make) {
  IndexInputShape shape = random_shape(make);
  shape.heads = make.between(0, 5);
  if (make.one_in(2)) shape.dim = std::max(shape.rope_dim, 16 * make.between(1, 64));
  NormRope c(make, shape);
  c.inverse = c.cos_sin && make.one_in(2);
  if (make.one_in(2)) c.gamma = {};
  if (make.one_in(3)) c.eps = 2;
  c.out = make.one_in(4) ? c.input : make.blank(make.float_type(), c.input.shape);
  return c;
}

void NormRope::bind(Call& call) const {
  BIND(norm_rope, INPUT(input), INPUT(gamma), SCALAR(eps), INPUT(cos_sin), INPUT(positions),
       SCALAR(rms), SCALAR(rope), SCALAR(rope_last), SCALAR(inverse), OUTPUT(out));
}

Faults NormRope::verify(const Outcome& outcome) const {
  Faults faults;
  const auto with_heads = [](const Tensor& t) {
    return t.rank() == 2 ? t.with_unit_dimension(1) : t;
  };
  const Tensor heads = with_heads(input);
  const Tensor got = with_heads(outcome[out]);
  for (int64_t r = 0; r < heads.shape[0]; ++r) {
    if (is_past_table(r)) faults.add(IXA_OPERATOR_NORM_ROPE, IXA_FAULT_KIND_POSITION, r);
    for (int64_t h = 0; h < heads.shape[1]; ++h) {
      Reals head(input.width());
      if (!is_padding(r) && !is_past_table(r)) {
        head = heads[r][h].reals();
        head = rotated(r, rms ? rms_normed(head, gamma, eps) : head);
      }
      require_row(text("row ", r, ", head ", h), got[r][h], head);
    }
  }
  return faults;
}

}  // namespace ixa_test
