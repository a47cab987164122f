// What this machine's processor offers.
#pragma once

#include <string>

#include "impl/core/call.h"

namespace ixa::cpu {

// The highest tier up to `cap` that this process can use.
Tier best_tier(Tier cap);
std::string processor_name();

// The threads that a call may use: one in a forked child, unless they are the host's.
int thread_count(const Device& device);

namespace amx {
// Whether this process may use the AMX tier. It is part of that tier, so it needs AVX-512.
bool obtain();
}  // namespace amx

}  // namespace ixa::cpu
