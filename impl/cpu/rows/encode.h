// The last stage of every store: a row of fp32 scratch into any format.
#pragma once

#include "impl/cpu/rows/rows.h"
#include "impl/formats/format.h"

namespace ixa::cpu::IXA_TIER {

// Writes the codes, the scales with their padding, and the plain numbers.
void encode_row(const FloatRow& row, const Format& format, ScaleFormat rounding, OutStoredRow to);

}  // namespace ixa::cpu::IXA_TIER
