#pragma once

#include <cstdint>

namespace ixa {

// Its multiples, as fractions of 2^32, jitter a sample's draws so that no period of a row matches.
inline constexpr uint32_t kGoldenRatio = 0x9e3779b9;

}  // namespace ixa
