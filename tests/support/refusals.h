#pragma once

#include <functional>

#include "support/case.h"

namespace ixa_test {

// Changes a copy of a sound case, which must then be refused with these words.
template <typename Kind>
struct Refusals {
  Device& device;
  Kind sound;

  void expect(const std::string& words, const std::function<void(Kind&)>& spoil,
              ixa_status status = IXA_INVALID_ARGUMENT) const {
    Kind c = sound;
    spoil(c);
    Placed(device, c).require_refusal(status, words);
  }
};

}  // namespace ixa_test
