// The norm that a head goes through before its rotation.
#pragma once

#include "impl/core/views.h"

namespace ixa {

// An RMS norm with `rms`, else LayerNorm with `gamma`, else none.
struct Norm {
  bool rms = false;
  FloatVector gamma;  // Absent: ones.
  FloatVector beta;   // Absent: zeros.
  float eps = 0;

  IXA_INLINE explicit operator bool() const { return rms || gamma; }
};

}  // namespace ixa
