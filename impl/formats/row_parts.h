// The floats that a KV row is made from, or read into: the latent, then the RoPE part.
#pragma once

#include "impl/core/views.h"

namespace ixa {

template <typename Byte>
struct RowPartsOf {
  RowsOf<Byte> latent;
  RowsOf<Byte> rope_key;  // Of the latent's dtype; absent when rope_dim is 0.
  int latent_dim = 0;     // Dv
  int rope_dim = 0;       // Dr

  IXA_INLINE DType dtype() const { return latent.dtype; }
  IXA_INLINE int dims() const { return latent_dim + rope_dim; }
  // Where number `i` of a token's row lies.
  IXA_INLINE Byte* at(int64_t token, int i) const {
    return i < latent_dim ? latent.row(token) + i * size_of(dtype())
                          : rope_key.row(token) + (i - latent_dim) * size_of(dtype());
  }
  // Whether runs of `count` numbers never straddle the parts, and start at multiples of `bytes`.
  IXA_INLINE bool has_aligned_runs(int count, int64_t bytes) const {
    return latent.aligned(bytes) && rope_key.aligned(bytes) && latent_dim % count == 0 &&
           rope_dim % count == 0;
  }
};

}  // namespace ixa
