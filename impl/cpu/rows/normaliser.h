// The first stage of a store: a norm on a row of fp32 scratch.
#pragma once

#include "impl/core/norm.h"
#include "impl/cpu/rows/rows.h"

namespace ixa::cpu::IXA_TIER {

class Normaliser {
 public:
  Normaliser(const Norm& norm, int dim);

  // Does nothing when there is no norm.
  void apply(FloatRow& row) const;

 private:
  const Norm& norm_;
  int dim_;
  FloatRow gamma_;
  FloatRow beta_;
};

}  // namespace ixa::cpu::IXA_TIER
