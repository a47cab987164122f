// Products of mxfp4 rows as integer dot products (AVX512-VNNI). Twice an fp4 code is an integer of
// at most 12, so a group's sum is exact, and only then meets the group's two scales.
#pragma once

#include "impl/cpu/products/products.h"

namespace ixa::cpu::avx512 {

class Fp4Products {
 public:
  static constexpr int kKeys = 64;

  static bool is_available();

  // The formats are those of mxfp4, with or without their scales.
  Fp4Products(const Format& query_format, const Format& key_format, int rows);

  void set_query(int row, StoredRow query);
  // kKeys of each.
  void set_keys(const std::byte* const* codes, const std::byte* const* scales, Prefetcher& ahead);
  // out[i][j] = query (first + i) . key j, for i below `rows`.
  void multiply(int first, int rows, const Matrix& out, Prefetcher& ahead) const;

 private:
  static constexpr int kGroupWords = 8;

  // A word has four doubled codes: the low or the high halves of four stored bytes.
  struct QueryGroup {
    int32_t words[kGroupWords];
    int32_t start;  // Takes back what the keys' offset adds to the sum.
    float scale;
  };

  // The instruction wants one operand unsigned, so the keys' doubled codes are offset.
  struct KeyGroup {
    int32_t words[kGroupWords][kKeys];
    float scales[kKeys];
  };

  void set_slab(int first_group, int first_key, const std::byte* const* codes,
                const std::byte* const* scales);
  template <int kRows>
  void multiply_block(int first, const Matrix& out, Prefetcher& ahead) const;

  Scale query_scale_;
  Scale key_scale_;
  int groups_;
  Scratch<QueryGroup> queries_;
  Scratch<KeyGroup> keys_;
};

}  // namespace ixa::cpu::avx512
