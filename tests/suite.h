// Registers a test once for each tier, as Suite.Name/tier. A tier that the machine lacks is
// skipped.
#pragma once

#include <functional>

#include "cases/operators.h"

namespace ixa_test {

enum class Tiers { kAll, kCpu, kCuda };

struct TestSite {
  const char* name;
  Tiers tiers;
  const char* file;
  int line;
};

bool register_test(const char* suite, const TestSite& site,
                   const std::function<void(Device&)>& body);
bool register_operator_test(const TestSite& site, void (*body)(Device&, const Operator&));

// check(), except that the test fails and goes on, so that one run shows several wrong cases.
void expect_right(Device& device, const Case& test_case, const Options& options = {},
                  const std::string& note = "", const char* file = __builtin_FILE(),
                  int line = __builtin_LINE());

// Ends the test as skipped.
[[noreturn]] void skip(const std::string& reason);

// Throws unless the record holds just this fault.
void require_fault(const Outcome& outcome, ixa_operator op, ixa_fault_kind kind, int64_t row);

}  // namespace ixa_test

#define TEST_ON(tiers, suite, name)                                                  \
  void suite##name(Device&);                                                         \
  const bool kRegistered##suite##name =                                              \
      register_test(#suite, {#name, Tiers::tiers, __FILE__, __LINE__}, suite##name); \
  void suite##name(Device& device)

#define TIER_TEST(suite, name) TEST_ON(kAll, suite, name)

// A test in the suite of each operator.
#define OPERATOR_TEST_ON(tiers, name)                                          \
  void name(Device&, const Operator&);                                         \
  const bool kRegistered##name =                                               \
      register_operator_test({#name, Tiers::tiers, __FILE__, __LINE__}, name); \
  void name(Device& device, const Operator& op)

#define OPERATOR_TEST(name) OPERATOR_TEST_ON(kAll, name)
