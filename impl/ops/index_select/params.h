#pragma once

#include "impl/ops/index_scores/params.h"
#include "impl/ops/topk/params.h"

namespace ixa {

// The two operators over the same rows and spans, with their score matrix left unset.
struct IndexSelectParams {
  IndexScoresParams scoring;
  TopkParams selection;

  // Rows [first, first + count).
  IndexSelectParams rows(int64_t first, int64_t count) const;
};

WorkspaceSize workspace_size(const Device& device, const IndexSelectParams& p);
const char* kernel_name(const Call& call, const IndexSelectParams& p);
void run(const Call& call, const IndexSelectParams& p);

}  // namespace ixa
