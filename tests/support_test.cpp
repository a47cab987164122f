// The suite's own comparisons must be able to fail.
#include <gtest/gtest.h>

#include "support/mismatch.h"

namespace ixa_test {
namespace {

TEST(Library, AComparisonFailsAWrongTensor) {
  EXPECT_NO_THROW(require_integers("x", ints({1, 2}), {1, 2}));
  EXPECT_THROW(require_integers("x", ints({1, 2}), {1, 3}), Mismatch);
  EXPECT_THROW(require_close("x", reals(kF32, {1}, {1}), {1.1}, 0.01), Mismatch);
  EXPECT_THROW(require_same_bytes("x", ints({1, 2}), ints({1, 3})), Mismatch);
}

TEST(Library, AComparisonFailsAnAbsentTensor) {
  EXPECT_THROW(require_integers("x", Tensor(), {1}), Mismatch);
  EXPECT_THROW(require_close("x", Tensor(), {1}, 0), Mismatch);
  EXPECT_THROW(require_same_bytes("x", Tensor(), ints({1})), Mismatch);
  EXPECT_THROW(require_same_bytes("x", ints({1}), Tensor()), Mismatch);
}

}  // namespace
}  // namespace ixa_test
