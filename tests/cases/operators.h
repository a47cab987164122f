// The operators, for the tests that all of them must pass.
#pragma once

#include "support/case.h"

namespace ixa_test {

struct Operator {
  const char* suite;
  // A case at the models' head sizes, with this many rows, requests or tokens.
  std::unique_ptr<Case> (*typical)(Maker& make, int64_t rows);
  std::unique_ptr<Case> (*random)(Maker& make);
};

const std::vector<Operator>& operators();

// Overwrites some of the case's lengths, ids, positions, slots and table entries with negative,
// huge, borderline and misplaced values.
void corrupt_indices(const Case& test_case, Maker& make);

}  // namespace ixa_test
