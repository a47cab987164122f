#pragma once

#include <indexattn/core.h>

namespace ixa::capi {

// "topk", or a placeholder for an unknown number.
const char* operator_name(int64_t op);

// Throws Status::kFault unless the record of the CPU call that has just run is clean.
void throw_if_faulty(const uint64_t* record);

}  // namespace ixa::capi
