// Overlaps that are certain. Views that interleave without sharing a byte must pass, so an overlap
// that would take a search to prove passes too.
#pragma once

#include "capi/tensor.h"

namespace ixa::capi {

bool certainly_overlap(const Tensor& a, const Tensor& b);
bool certainly_overlaps_itself(const Tensor& tensor);
// Whether two descriptions are of one tensor.
bool same_elements(const Tensor& a, const Tensor& b);

}  // namespace ixa::capi
