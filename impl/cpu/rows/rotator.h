// RoPE and the Hadamard transform at one position.
#pragma once

#include "impl/core/rotation.h"
#include "impl/cpu/rows/rows.h"

namespace ixa::cpu::IXA_TIER {

class Rotator {
 public:
  // The rotation must admit `position`.
  Rotator(const Rotation& rotation, int64_t position, int dim);

  void apply(FloatRow& row) const;

 private:
  const Rotation& rotation_;
  int dim_;
  FloatRow cos_sin_;
};

}  // namespace ixa::cpu::IXA_TIER
