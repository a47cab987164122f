// The rotation of a head: RoPE, then the Hadamard transform.
#pragma once

#include "impl/core/faults.h"
#include "impl/core/views.h"

namespace ixa {

struct Rotation {
  Rows cos_sin;  // [max_position, 2 * pairs]. Absent: no RoPE.
  IntVector positions;
  int64_t max_position = 0;
  int pairs = 0;
  int first_dim = 0;         // Of the 2 * pairs that RoPE turns.
  bool inverse = false;      // Negate the sines.
  bool interleaved = false;  // Pair dims (2i, 2i + 1) rather than (i, i + pairs).
  bool hadamard = false;     // The head size is then a power of two.

  IXA_INLINE int64_t position(int64_t row) const { return positions.get(row, 0); }

  // Whether the row can be computed; with no RoPE it always can.
  IXA_INLINE bool admits(int64_t position, int64_t row, const Faults& faults) const {
    return !cos_sin || faults.in_range(position, max_position, Fault::kPosition, row);
  }
};

}  // namespace ixa
