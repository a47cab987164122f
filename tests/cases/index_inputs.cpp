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
  const int64_t odd_dim = hadamard ? int64_t{8} << make.between(0, 5) : make.between(8, 200);
  const int64_t dim = usual ? 128 : odd_dim;
  return {.rows = make.size_up_to(24),
          .heads = usual ? make.pick({32, 64}) : make.size_up_to(9),
          .dim = dim,
          .rope_dim = usual ? 64 : 2 * make.between(0, dim / 2),
          .type = make.float_type(),
          .side_type = make.float_type(),
          .rope = make.pick({IXA_ROPE_HALF, IXA_ROPE_INTERLEAVED}),
          .hadamard = hadamard,
          .scale_format = make.pick({IXA_SCALE_FORMAT_LINEAR, IXA_SCALE_FORMAT_POW2}),
          .quantised = !make.one_in(4),
          .norm = !make.one_in(4),
          .page_size = make.pick({1, 5, 64}),
          .cache_rank = make.pick({2, 3, 4})};
}

Reals normalised(const IndexKey& c, Reals x) {
  if (!c.gamma) return x;
  const auto n = static_cast<double>(x.size());
  double mean = 0;
  for (const double value : x) mean += value / n;
  for (double& value : x) value -= mean;
  const double deviation = std::sqrt(dot(x.data(), x.data(), length(x)) / n + c.eps);
  for (int64_t i = 0; i < length(x); ++i) {
    x[i] = x[i] / deviation * c.gamma.real(i) + (c.beta ? c.beta.real(i) : 0);
  }
  return x;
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
    for (int64_t i = 0; i < pairs; ++i) {
      double& a = x[rope == IXA_ROPE_HALF ? i : 2 * i];
      double& b = x[rope == IXA_ROPE_HALF ? i + pairs : 2 * i + 1];
      const double turned = a * table[i] - b * table[pairs + i];
      b = a * table[pairs + i] + b * table[i];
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
    beta = make.side_normals(shape.side_type, {shape.dim}, 0.3);
    eps = 1e-6;
  }
  if (!shape.quantised) return;
  scale_format = shape.scale_format;
  const int64_t pages = ceil_div(shape.rows, shape.page_size) + 1;
  cache = IndexCache::blank(make, pages, shape.page_size, shape.dim, shape.cache_rank).bytes;
  Ints order = make.shuffled(pages * shape.page_size);
  order.resize(shape.rows);
  slots = make.indices(order);
}

IndexKey IndexKey::random(Maker& make) {
  IndexKey c(make, random_shape(make));
  if (c.cache && make.one_in(2)) c.out = {};
  if (make.one_in(3)) c.beta = {};
  if (c.gamma && make.one_in(3)) c.eps = 2;
  return c;
}

void IndexKey::bind(Call& call) const {
  BIND(index_key, INPUT(key), INPUT(gamma), INPUT(beta), SCALAR(eps), INPUT(cos_sin),
       INPUT(positions), INPUT(slots), SCALAR(rope), SCALAR(hadamard), SCALAR(scale_format),
       OUTPUT(out), OUTPUT(cache));
}

Faults IndexKey::verify(const Outcome& outcome) const {
  Faults faults;
  const int64_t dim = key.width();
  const IndexCache got = {outcome[cache], dim};
  const int64_t capacity = cache ? got.pages() * got.page_size() : 0;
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

  const IndexCache expected = {copy_of(cache), dim};
  const Ints counts = occurrences(stored, capacity);
  CodeCheck check(scale_format, epsilon(key.type) + kSumError);
  for (int64_t t = 0; t < key.shape[0]; ++t) {
    const int64_t slot = stored[t];
    if (slot < 0) continue;
    std::memcpy(expected.codes(slot), got.codes(slot), dim);
    std::memcpy(expected.scale(slot), got.scale(slot), 4);
    if (counts[slot] > 1) continue;
    for (double& value : keys[t]) value = rounded(key.type, value);
    const std::string where = text("token ", t, " in slot ", slot);
    check.scale(where, keys[t], load(kF32, got.scale(slot)));
    check.codes(where, keys[t], load(kF32, got.scale(slot)), got.codes(slot));
  }
  check.finish();
  require_same_bytes("outside the slots, cache", got.bytes, expected.bytes);
  return faults;
}

IndexQuery::IndexQuery(Maker& make, const IndexInputShape& shape)
    : Rotation(make, shape),
      query(make.normals(shape.type, {shape.rows, shape.heads, shape.dim})),
      head_weights(make.side_normals(shape.side_type, {shape.rows, shape.heads})),
      weight_scale(1 / std::sqrt(static_cast<double>(shape.heads * shape.dim))),
      scale_format(shape.quantised ? shape.scale_format : IXA_SCALE_FORMAT_LINEAR),
      codes(make.blank_if(shape.quantised, kFp8, query.shape)),
      out(make.blank_if(!shape.quantised, shape.type, query.shape)),
      weights(make.blank_strided(kF32, head_weights.shape)) {}

IndexQuery IndexQuery::random(Maker& make) {
  IndexQuery c(make, random_shape(make));
  if (make.one_in(4)) c.weight_scale = make.pick({0.0, -2.0});
  if (c.codes && make.one_in(3)) c.codes = c.codes.as(kU8);
  return c;
}

void IndexQuery::bind(Call& call) const {
  BIND(index_query, INPUT(query), INPUT(head_weights), SCALAR(weight_scale), INPUT(cos_sin),
       INPUT(positions), SCALAR(rope), SCALAR(hadamard), SCALAR(scale_format), OUTPUT(codes),
       OUTPUT(out), OUTPUT(weights));
}

Faults IndexQuery::verify(const Outcome& outcome) const {
  Faults faults;
  const int64_t heads = query.shape[1];
  const Tensor got = outcome[codes ? codes : out];
  const Reals got_weights = weights ? outcome[weights].reals() : Reals(head_weights.count());
  Reals expected_weights(head_weights.count());
  CodeCheck check(scale_format, kSumError);
  const int64_t interval = sampling_interval(*outcome.device, 400 * query.count());
  for (int64_t r = 0; r < query.shape[0]; ++r) {
    if (is_past_table(r)) faults.add(IXA_OPERATOR_INDEX_QUERY, IXA_FAULT_KIND_POSITION, r);
    if (is_padding(r) || is_past_table(r)) {
      const Tensor row = got[r];
      require_same_bytes(text("padding row ", r), row, reals(row.type, row.shape, {0}));
      continue;
    }
    const Tensor row = query[r];
    for (int64_t h = 0; h < heads; ++h) {
      const int64_t i = r * heads + h;
      const Reals head = rotated(r, row[h].reals());
      const double unscaled = head_weights.real(r, h) * weight_scale;
      const double scale = codes ? scale_behind(got_weights[i], unscaled, head, scale_format) : 1;
      expected_weights[i] = unscaled * scale;
      if (i % interval != 0) continue;
      const std::string where = text("row ", r, ", head ", h);
      codes ? check.codes(where, head, scale, got.at(r, h)) : require_row(where, got[r][h], head);
    }
  }
  check.finish();
  if (weights) require_close("weights", outcome[weights], expected_weights, kSumError);
  return faults;
}

}  // namespace ixa_test
