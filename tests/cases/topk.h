#pragma once

#include "cases/selection.h"

namespace ixa_test {

enum class Scores {
  kNormal,
  kClustered,     // 1 + 0.001 * uniform: the leading bits tell nothing apart.
  kFewValues,     // Ties everywhere, zeros of both signs among them.
  kEqual,         // Only the tie rule decides.
  kRising,        // Every score beats the threshold so far.
  kFalling,       // A sample from the start misleads.
  kAnyBits,       // NaNs of both signs, infinities and subnormals.
  kMostlyMasked,  // Few scores are above -inf.
  kSpikes,        // The winners stand at one period, which a strided sample hits or misses whole.
  kTwoValues,     // A few ulps apart.
  kMostlyZeros,   // The threshold is 0 or one of a few others, as k has it.
  kRounded,       // Each value is a small flood, which a sample does not show.
  kFiniteMask,    // Most scores are -1e30, and the others are spread over many octaves.
  kCount
};

void fill_scores(Maker& make, const Tensor& scores, Scores distribution);

enum class SlotsBy { kNothing, kTable, kOffsets };

struct TopkShape {
  int64_t rows = 1;
  int64_t width = 0;
  int64_t k = 2048;
  Type type = kF32;
  Scores distribution = Scores::kNormal;
  bool ragged = false;   // Random row_lens; the other columns hold +inf.
  bool shifted = false;  // Random row_starts and table_starts too.
  SlotsBy slots_by = SlotsBy::kNothing;
  int64_t page_size = 64;
  bool values = false;
};

struct Topk : Case, RowRanges, Selection {
  Tensor scores;
  int64_t page_size = 0;
  Tensor table_starts;

  // Just the indices.
  Topk(const Tensor& scores, int64_t k);
  Topk(Maker& make, const TopkShape& shape);
  static Topk random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

struct MapIndices : Case {
  Tensor indices, page_table;
  int64_t page_size = 0;
  Tensor row_requests, slots;

  MapIndices() = default;
  MapIndices(Maker& make, int64_t rows, int64_t k, int64_t page_size, int64_t columns);
  static MapIndices random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

}  // namespace ixa_test
