// How a check reports a wrong result, and the comparisons that operators share.
#pragma once

#include <initializer_list>
#include <stdexcept>

#include "support/tensor.h"

namespace ixa_test {

struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A piece of a message.
struct Word {
  // NOLINTBEGIN(google-explicit-constructor): a message is a list of anything printable.
  Word(const char* value) : text(value) {}
  Word(std::string value) : text(std::move(value)) {}
  Word(int value) : text(std::to_string(value)) {}
  Word(int64_t value) : text(std::to_string(value)) {}
  Word(double value);
  // NOLINTEND(google-explicit-constructor)
  std::string text;
};

std::string joined(std::initializer_list<Word> words);

template <typename... Words>
std::string text(const Words&... words) {
  return joined({words...});
}

template <typename... Words>
[[noreturn]] void fail(const Words&... words) {
  throw Mismatch(joined({words...}));
}

// Each of these names the first wrong element, and fails an absent tensor. Wherever a number is
// compared, NaN matches only NaN, and an infinity only itself.
bool is_close(double got, double expected, double tolerance);
void require_integers(const char* name, const Tensor& got, const Ints& expected);
void require_close(const char* name, const Tensor& got, const Reals& expected, double relative,
                   double absolute = 0);
void require_same_bytes(const std::string& name, const Tensor& got, const Tensor& expected);

// For checks that run on several threads and so cannot throw. An empty complaint is none.
void require_no_complaints(const std::vector<std::string>& complaints, const char* of_what);

}  // namespace ixa_test
