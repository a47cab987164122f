// A whole layer at the models' sizes: one case for each operator, each reading the last one's
// outputs.
#pragma once

#include "support/case.h"

namespace ixa_test {

struct Steps {
  std::vector<std::unique_ptr<Case>> steps;
  std::vector<Tensor> lengths;  // The inputs that change from one run to the next.
  Tensor out;

  template <typename Kind>
  void add(const Kind& step) {
    steps.push_back(std::make_unique<Kind>(step));
  }
};

struct LayerShape {
  int64_t capacity = 0;  // The tokens that each request has pages for.
  Ints new_tokens;       // Of each request.
  enum Mode { kDecode, kVerify, kExtend } mode = kDecode;
  int64_t heads = 16;
  int64_t index_heads = 64;
  bool fused = false;  // index_select in place of index_scores and topk.
};

// DeepSeek-V3.2's.
class Layer : public Steps {
 public:
  // The caches start out full of earlier tokens.
  Layer(Maker& make, const LayerShape& shape);

  // Each request's tokens, new ones included. 0 makes it padding.
  void set_lengths(const Ints& totals) const;

 private:
  LayerShape shape_;
  Tensor req_to_token_, seq_lens_, positions_, new_slots_;
};

// DeepSeek-V4's, with entries of 4 tokens and an indexer. It derives everything from the lengths.
class V4Layer : public Steps {
 public:
  // The caches and the states start out full of earlier tokens. `capacity` is whole pages of 256.
  V4Layer(Maker& make, int64_t capacity, const Ints& new_tokens, int64_t heads);

  // Each request's tokens, new ones included. 0 makes it padding.
  void set_lengths(const Ints& totals) const { lengths.front().assign_integers(totals); }
};

// A layer's steps on one stage, so that nothing but the stream orders them.
class PlacedLayer {
 public:
  PlacedLayer(Device& device, const Steps& layer);

  void upload_lengths();
  void enqueue(void* stream);

  Stage stage;

 private:
  const Steps& layer_;
  std::list<Call> calls_;
};

}  // namespace ixa_test
