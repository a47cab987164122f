#pragma once

#include "cases/softmax.h"

namespace ixa_test {

// The options of a case, as bits.
enum ExtendOption : uint32_t {
  kLogitCap = 1,
  kWindow = 2,
  kSinks = 4,
  kTreeMask = 8,  // Every request gets as many new tokens as the first.
  kEncoderOffset = 16,
  kCross = 32,  // The prefixes are the encoder's tokens.
  kRequestIds = 64,
  kExtendStarts = 128,  // Requests lie in reverse, with unowned rows between them.
  kNoLse = 256,
  kBatchInvariant = 512,
  kMaskedSlots = 1024,  // Some of the prefix's slots are negative.
  kSelected = 2048,     // In any order, with padding, repeats and later positions among them.
  kLastExtendOption = kSelected
};

bool may_combine(uint32_t options);

// Asks for the GPU kernel that serves aligned rows of this type.
Options with_usual_kernel(const Device& device, Type type);

struct ExtendShape {
  Ints prefixes;
  Ints extends;
  int64_t heads = 8;
  int64_t kv_heads = 2;
  int64_t dim = 128;
  int64_t value_dim = 128;
  Type type = kBf16;
  uint32_t options = 0;
  int64_t window = 40;  // With kWindow.
  int64_t k = 48;       // With kSelected.
};

struct ExtendAttention : Case, AttentionOutputs {
  Tensor query, key, value, key_cache, value_cache, req_to_token, request_ids, seq_lens,
      extend_lens, extend_starts;
  double scale = 1, logit_cap = 0;
  int64_t window = 0;
  Tensor tree_mask, encoder_lens, selected;
  bool cross = false, batch_invariant = false;

  ExtendAttention() = default;
  // Table entries, cache rows and new rows that no token sees are poison.
  ExtendAttention(Maker& make, ExtendShape shape);
  static ExtendAttention random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

}  // namespace ixa_test
