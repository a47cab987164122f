#include "support/mismatch.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace ixa_test {
namespace {

void require_present(const std::string& name, const Tensor& tensor) {
  if (!tensor) fail(name, " is absent, so there is nothing to compare");
}

template <typename Values, typename Matches>
void require_each(const char* name, const Tensor& tensor, const Values& got, const Values& expected,
                  const Matches& matches) {
  if (got.size() != expected.size()) throw std::logic_error(text(name, " has another size"));
  int64_t wrong = 0;
  int64_t first = 0;
  int64_t last = 0;
  for (int64_t i = 0; i < length(got); ++i) {
    if (matches(got[i], expected[i])) continue;
    if (wrong++ == 0) first = i;
    last = i;
  }
  if (wrong == 0) return;
  fail(name, tensor.coordinates(first), " is ", got[first], ", expected ", expected[first], "; ",
       wrong, " of ", length(got), " differ, the last at ", tensor.coordinates(last));
}

}  // namespace

Word::Word(double value) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%.9g", value);
  text = digits;
}

std::string joined(std::initializer_list<Word> words) {
  std::string all;
  for (const Word& word : words) all += word.text;
  return all;
}

bool is_close(double got, double expected, double tolerance) {
  if (std::isnan(expected)) return std::isnan(got);
  return got == expected || (std::isfinite(expected) && std::abs(got - expected) <= tolerance);
}

void require_integers(const char* name, const Tensor& got, const Ints& expected) {
  require_present(name, got);
  require_each(name, got, got.integers(), expected, [](int64_t a, int64_t b) { return a == b; });
}

void require_close(const char* name, const Tensor& got, const Reals& expected, double relative,
                   double absolute) {
  require_present(name, got);
  require_each(name, got, got.reals(), expected, [&](double a, double b) {
    return is_close(a, b, absolute + relative * std::abs(b));
  });
}

void require_same_bytes(const std::string& name, const Tensor& got, const Tensor& expected) {
  require_present(name, got);
  require_present("the expected " + name, expected);
  const Bytes a = got.bytes();
  const Bytes b = expected.bytes();
  if (a == b) return;
  if (a.size() != b.size()) throw std::logic_error(name + " has another size");
  const int64_t i =
      (std::mismatch(a.begin(), a.end(), b.begin()).first - a.begin()) / size_of(got.type);
  fail(name, got.coordinates(i), " is ", load(got.type, got.element(i)), ", expected the bytes of ",
       load(expected.type, expected.element(i)));
}

void require_no_complaints(const std::vector<std::string>& complaints, const char* of_what) {
  constexpr int64_t kShown = 4;
  std::string report;
  int64_t count = 0;
  for (const std::string& complaint : complaints) {
    if (!complaint.empty() && count++ < kShown) report += "\n  " + complaint;
  }
  if (count > 0) fail(count, " of ", length(complaints), " ", of_what, " are wrong:", report);
}

}  // namespace ixa_test
