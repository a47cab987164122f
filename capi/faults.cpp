// Fault records in words.
#include "capi/faults.h"

#include <cinttypes>
#include <cstdio>
#include <iterator>

#include "capi/barrier.h"
#include "capi/context.h"
#include "impl/core/error.h"
#include "impl/cuda/runtime/runtime.h"

namespace ixa::capi {
namespace {

static_assert(static_cast<int>(Fault::kLength) == IXA_FAULT_KIND_LENGTH &&
              static_cast<int>(Fault::kRows) == IXA_FAULT_KIND_ROWS);

// Both in the order of their public numbers, from 1.
constexpr const char* kOperators[] = {
    "batch_metadata",
    "gather_rows",
    "index_key",
    "index_query",
    "index_scores",
    "index_select",
    "topk",
    "map_indices",
    "kv_store",
    "sparse_attention",
    "extend_attention",
    "merge_attention",
    "kv_load",
    "norm_rope",
    "compress",
    "expand_indices",
};
constexpr const char* kKinds[] = {
    "a length or start runs past its tensor",
    "a request id is past its table",
    "a position or index is past its table",
    "a page is past its cache",
    "a slot is past its cache",
    "a result overflows int32",
    "extend_lens disagrees with the rows of the outputs or of tree_mask",
};

// The arguments whose contents can cause a fault. A record holds only the operator and the kind.
struct Suspects {
  ixa_operator op;
  Fault kind;
  const char* arguments;
};

constexpr Suspects kSuspects[] = {
    {IXA_OPERATOR_BATCH_METADATA, Fault::kRequest, "request_ids"},
    {IXA_OPERATOR_BATCH_METADATA, Fault::kPosition, "seq_lens against req_to_token"},
    {IXA_OPERATOR_BATCH_METADATA, Fault::kOverflow, "seq_lens and req_to_token"},
    {IXA_OPERATOR_GATHER_ROWS, Fault::kPosition, "indices"},
    {IXA_OPERATOR_INDEX_KEY, Fault::kPosition, "positions against cos_sin"},
    {IXA_OPERATOR_INDEX_KEY, Fault::kSlot, "slots"},
    {IXA_OPERATOR_INDEX_QUERY, Fault::kPosition, "positions against cos_sin"},
    {IXA_OPERATOR_INDEX_SCORES, Fault::kLength, "row_lens and row_starts"},
    {IXA_OPERATOR_INDEX_SCORES, Fault::kRequest, "row_requests"},
    {IXA_OPERATOR_INDEX_SCORES, Fault::kPage, "page_table"},
    {IXA_OPERATOR_INDEX_SELECT, Fault::kLength, "row_lens, row_starts and max_row_len"},
    {IXA_OPERATOR_INDEX_SELECT, Fault::kRequest, "row_requests"},
    {IXA_OPERATOR_INDEX_SELECT, Fault::kPage, "page_table"},
    {IXA_OPERATOR_INDEX_SELECT, Fault::kOverflow, "page_table or offsets"},
    {IXA_OPERATOR_TOPK, Fault::kLength, "row_lens and row_starts against scores"},
    {IXA_OPERATOR_TOPK, Fault::kRequest, "row_requests"},
    {IXA_OPERATOR_TOPK, Fault::kPosition, "page_table's width, page_size and table_starts"},
    {IXA_OPERATOR_TOPK, Fault::kOverflow, "page_table or offsets"},
    {IXA_OPERATOR_MAP_INDICES, Fault::kRequest, "row_requests"},
    {IXA_OPERATOR_MAP_INDICES, Fault::kPosition, "indices against page_table"},
    {IXA_OPERATOR_MAP_INDICES, Fault::kOverflow, "page_table"},
    {IXA_OPERATOR_KV_STORE, Fault::kSlot, "slots"},
    {IXA_OPERATOR_SPARSE_ATTENTION, Fault::kLength, "selected_lens against slots"},
    {IXA_OPERATOR_SPARSE_ATTENTION, Fault::kSlot, "slots"},
    {IXA_OPERATOR_EXTEND_ATTENTION, Fault::kLength,
     "seq_lens, extend_lens, extend_starts and encoder_lens"},
    {IXA_OPERATOR_EXTEND_ATTENTION, Fault::kRequest, "request_ids"},
    {IXA_OPERATOR_EXTEND_ATTENTION, Fault::kPosition, "selected against seq_lens"},
    {IXA_OPERATOR_EXTEND_ATTENTION, Fault::kSlot, "req_to_token"},
    {IXA_OPERATOR_KV_LOAD, Fault::kSlot, "slots"},
    {IXA_OPERATOR_NORM_ROPE, Fault::kPosition, "positions against cos_sin"},
    {IXA_OPERATOR_COMPRESS, Fault::kRequest, "row_requests"},
    {IXA_OPERATOR_COMPRESS, Fault::kPosition, "positions against state_table and state_span"},
    {IXA_OPERATOR_COMPRESS, Fault::kPage, "state_table"},
    {IXA_OPERATOR_EXPAND_INDICES, Fault::kLength, "row_lens, window and blocks against k"},
    {IXA_OPERATOR_EXPAND_INDICES, Fault::kRequest, "row_requests"},
    {IXA_OPERATOR_EXPAND_INDICES, Fault::kPosition, "row_lens against page_table"},
    {IXA_OPERATOR_EXPAND_INDICES, Fault::kOverflow, "page_table"},
};

const char* kind_text(uint64_t kind) {
  return kind - 1 < std::size(kKinds) ? kKinds[kind - 1] : "a fault of an unknown kind";
}

// The operator is left out where the message already starts with it.
const char* describe_record(uint64_t kinds, uint64_t largest, bool name_operator) {
  if (kinds == 0 && largest == 0) return "no faults";
  thread_local char text[576];  // Enough for every kind at once.
  const auto op = static_cast<int64_t>(largest >> kFaultOperatorShift);
  const uint64_t kind = largest >> kFaultKindShift & 0xff;
  int length = snprintf(text, sizeof text, "fault in %s%srow %" PRIu64 ": %s",
                        name_operator ? operator_name(op) : "", name_operator ? ", " : "",
                        largest & ((uint64_t{1} << kFaultKindShift) - 1), kind_text(kind));
  for (const Suspects& suspects : kSuspects) {
    if (suspects.op != op || static_cast<uint64_t>(suspects.kind) != kind) continue;
    length += snprintf(text + length, sizeof text - length, " (check %s)", suspects.arguments);
  }
  for (uint64_t other = 1; other <= std::size(kKinds); ++other) {
    if (other == kind || (kinds >> other & 1) == 0) continue;
    length += snprintf(text + length, sizeof text - length, "; elsewhere %s", kind_text(other));
  }
  return text;
}

}  // namespace

const char* operator_name(int64_t op) {
  return op >= 1 && op <= std::ssize(kOperators) ? kOperators[op - 1] : "an unknown operator";
}

void throw_if_faulty(const uint64_t* record) {
  if (record[0] != 0) fail(Status::kFault, "%s", describe_record(record[0], record[1], false));
}

}  // namespace ixa::capi

const char* ixa_faults_describe(const int64_t* record) {
  return record != nullptr ? ixa::capi::describe_record(record[0], record[1], true)
                           : "no fault record";
}

ixa_status ixa_faults_check(const ixa_context* context, void* stream) {
  return ixa::capi::guarded("faults_check", [&] {
    if (!ixa::capi::checked(context).device.is_cuda()) return;
    const ixa::cuda::CurrentDevice current(context->device);
    uint64_t record[2] = {};
    ixa::cuda::take_default_faults(record, stream);
    if (record[0] == 0) return;
    ixa::fail(ixa::Status::kFault, "%s", ixa::capi::describe_record(record[0], record[1], true));
  });
}
