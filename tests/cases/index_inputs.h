// index_key, index_query and norm_rope.
#pragma once

#include "cases/caches.h"

namespace ixa_test {

struct IndexInputShape {
  int64_t rows = 1;
  int64_t heads = 64;  // Of queries.
  int64_t dim = 128;
  int64_t rope_dim = 64;  // 0: no RoPE.
  Type type = kBf16;
  Type side_type = kF32;
  ixa_rope rope = IXA_ROPE_HALF;
  bool hadamard = true;
  ixa_scale_format scale_format = IXA_SCALE_FORMAT_LINEAR;
  bool quantised = true;
  bool norm = true;  // Of keys, like the rest.
  int64_t page_size = 64;
  int cache_rank = 2;
  bool rms = false;  // The norm of keys.
  bool rope_last = false;
  ixa_index_format index_format = IXA_INDEX_FORMAT_FP8;
  Type cache_type = kU8;
};

struct Rotation {
  static constexpr int64_t kPositions = 50;  // Of a random table.

  Tensor cos_sin, positions;
  ixa_rope rope = IXA_ROPE_UNSET;
  bool hadamard = false, rope_last = false, inverse = false;

  Rotation() = default;
  Rotation(Maker& make, const IndexInputShape& shape);
  bool is_padding(int64_t row) const { return positions.integer_or(row, 0) < 0; }
  bool is_past_table(int64_t row) const {
    return cos_sin && positions.integer(row) >= cos_sin.shape[0];
  }
  Reals rotated(int64_t row, Reals x) const;
};

struct IndexKey : Case, Rotation {
  Tensor key, gamma, beta;
  double eps = 0;
  Tensor slots;
  ixa_scale_format scale_format = IXA_SCALE_FORMAT_LINEAR;
  Tensor out, cache;
  bool rms = false;
  ixa_index_format index_format = IXA_INDEX_FORMAT_FP8;

  IndexKey() = default;
  // With `out`, and a cache if quantised.
  IndexKey(Maker& make, const IndexInputShape& shape);
  static IndexKey random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

struct IndexQuery : Case, Rotation {
  Tensor query, head_weights;
  double weight_scale = 1;
  ixa_scale_format scale_format = IXA_SCALE_FORMAT_LINEAR;
  Tensor codes, out, weights;
  ixa_index_format index_format = IXA_INDEX_FORMAT_FP8;
  Tensor query_scales;

  IndexQuery() = default;
  IndexQuery(Maker& make, const IndexInputShape& shape);
  static IndexQuery random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

struct NormRope : Case, Rotation {
  Tensor input, gamma;
  double eps = 0;
  bool rms = false;
  Tensor out;

  NormRope() = default;
  // With rms and gamma if the shape has a norm. `heads` = 0 leaves that dimension out.
  NormRope(Maker& make, const IndexInputShape& shape);
  static NormRope random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

}  // namespace ixa_test
