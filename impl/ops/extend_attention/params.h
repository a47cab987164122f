#pragma once

#include "impl/core/views.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// One request, once padding and faults are dealt with. New token i stands at position prefix + i.
struct ExtendRequest {
  int64_t first_row = 0;
  int rows = 0;          // Of `out` to write. Without any key they get zeros.
  int prefix = 0;        // Keys in the caches.
  bool has_new = false;  // Whether its rows of `key` and `value` are keys too.
  IntVector slots;       // Of the prefix's positions. One past the caches is Fault::kSlot.
};

struct TreeMask {
  const std::byte* data = nullptr;
  int64_t size = 0;  // n
  int64_t stride[3] = {};

  IXA_INLINE explicit operator bool() const { return data != nullptr; }
  IXA_INLINE bool visible(int64_t b, int64_t query, int64_t key) const {
    return data[b * stride[0] + query * stride[1] + key * stride[2]] != std::byte{0};
  }
  // A new token's position past the prefix: the new tokens that it sees, less one.
  IXA_INLINE int depth(int64_t b, int64_t token) const {
    int seen = 0;
    for (int64_t key = 0; key < size; ++key) seen += visible(b, token, key) ? 1 : 0;
    return seen - 1;
  }
};

struct ExtendAttentionParams {
  static constexpr Tier kTopCpuTier = Tier::kAmx;

  int64_t requests = 0;  // B
  int64_t tokens = 0;    // T
  int heads = 0;         // H
  int kv_heads = 0;      // Hkv, which divides H.
  int dim = 0;           // D
  int value_dim = 0;     // Dv
  Rows query;
  Rows key;  // Absent with `cross`.
  Rows value;
  Rows key_cache;  // Absent together with value_cache and req_to_token.
  Rows value_cache;
  int64_t cache_slots = 0;
  IntTable req_to_token;
  IntVector request_ids;
  IntVector seq_lens;
  IntVector extend_lens;
  IntVector extend_starts;
  IntVector encoder_lens;
  TreeMask tree_mask;
  IntTable selected;
  FloatVector sinks;
  float scale = 0;
  float logit_cap = 0;  // 0: none.
  int64_t window = 0;   // 0: none. At most kInt32Max.
  bool cross = false;
  bool batch_invariant = false;

  OutRows out;
  OutTable<float> lse;

  bool empty() const { return requests == 0; }

  // Whether kernels first turn what each token sees into a bit for each position; see sight.h.
  IXA_INLINE bool needs_bit_mask() const { return selected || (tree_mask && window > 0); }

  // The first key that `token` or a later one may see, counted from the first new token.
  IXA_INLINE int first_key_seen(const ExtendRequest& request, int token) const {
    if (window == 0) return -request.prefix;
    const int position = tree_mask ? -1 : token;  // A tree's token may have any depth from -1.
    return larger(-request.prefix, position + 1 - static_cast<int>(window));
  }

  // What request b adds to the packed start of the next; bounded, so that sums cannot overflow.
  IXA_INLINE int64_t packed_rows(int64_t b) const {
    return larger<int64_t>(0, smaller(extend_lens[b], kInt32Max));
  }

  // `packed_start` is the sum of packed_rows before b; extend_starts overrides it.
  IXA_INLINE ExtendRequest request(int64_t b, int64_t packed_start, const Faults& faults) const {
    ExtendRequest result;
    const int64_t extend = extend_lens[b];
    const int64_t start = extend_starts.get(b, packed_start);
    const int64_t seq = seq_lens[b];
    const int64_t id = request_ids.get(b, b);
    const int64_t encoder = larger<int64_t>(encoder_lens.get(b, 0), 0);
    if (extend <= 0 || start < 0) return result;
    const bool padding = seq < extend || id < 0;
    result.first_row = smaller(start, tokens);
    if (extend > tokens - result.first_row && !padding) faults.report(Fault::kLength, b);
    result.rows = static_cast<int>(smaller(extend, tokens - result.first_row));
    if (padding || result.rows == 0) return result;
    if (tree_mask && extend != tree_mask.size) {
      faults.report(Fault::kRows, b);
      return result;
    }
    const int64_t prefix = cross ? encoder : seq - extend;
    if (prefix > 0 && req_to_token) {
      if (!faults.in_range(id, req_to_token.rows, Fault::kRequest, b)) return result;
      const int64_t first = cross ? 0 : smaller(encoder, req_to_token.columns);
      const int64_t room = smaller(req_to_token.columns - first, kMaxContext);
      result.prefix = static_cast<int>(faults.cut(prefix, room, b));
      result.slots = req_to_token.row(id).from(first);
    } else if (prefix > 0) {
      faults.report(Fault::kLength, b);
    }
    result.has_new = !cross;
    return result;
  }
};

IXA_DECLARE_KERNELS(extend_attention, ExtendAttentionParams)

}  // namespace ixa
