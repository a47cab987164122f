#include "cases/extend_attention.h"

#include <algorithm>
#include <cmath>

namespace ixa_test {
namespace {

constexpr ixa_operator kOp = IXA_OPERATOR_EXTEND_ATTENTION;

void add_prefixes(ExtendAttention& c, Maker& make, const ExtendShape& shape) {
  const int64_t batch = length(shape.prefixes);
  int64_t longest = 0;
  for (const int64_t prefix : shape.prefixes) longest = std::max(longest, prefix);
  const bool shifted = (shape.options & kEncoderOffset) != 0 && !c.cross;
  const Ints firsts = make.several(batch, 0, shifted ? 70 : 0);
  if (c.cross || shifted) c.encoder_lens = make.indices(c.cross ? shape.prefixes : firsts);
  if (longest == 0 && !c.encoder_lens && (shape.options & kRequestIds) == 0) return;

  Ints ids = (shape.options & kRequestIds) != 0 ? make.shuffled(batch + 1) : sequence(0, batch + 1);
  ids.pop_back();
  if ((shape.options & kRequestIds) != 0) c.request_ids = make.indices(ids);
  int64_t capacity = 2;
  for (const int64_t prefix : shape.prefixes) capacity += prefix;
  c.key_cache = make.normals(shape.type, {capacity, shape.kv_heads, shape.dim});
  c.value_cache = make.normals(shape.type, {capacity, shape.kv_heads, shape.value_dim});
  Ints unused = make.shuffled(capacity - 1);
  for (int64_t& slot : unused) ++slot;
  Ints unseen = {0};  // A kernel that turns padding into slot 0 then reads poison.
  const int64_t columns = std::max<int64_t>(longest + (shifted ? 70 : 0), 1);
  Ints table((batch + 1) * columns, kInt32Max);
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t p = 0; p < shape.prefixes[b]; ++p, unused.pop_back()) {
      const bool masked = (shape.options & kMaskedSlots) != 0 && make.one_in(b % 2 == 0 ? 2 : 20);
      table[ids[b] * columns + firsts[b] + p] = masked ? -1 : unused.back();
      const int64_t first_seen = shape.prefixes[b] - c.window + (c.tree_mask ? 0 : 1);
      if (c.window > 0 && p < first_seen) unseen.push_back(unused.back());
    }
  }
  for (const int64_t slot : unseen) {
    c.key_cache[slot].poison();
    c.value_cache[slot].poison();
  }
  c.req_to_token = make.indices({batch + 1, columns}, table);
}

// Rows that belong to no request hold picks that would be faults.
void add_picks(ExtendAttention& c, Maker& make, const ExtendShape& shape, const Ints& starts) {
  Ints picks(c.query.shape[0] * shape.k, kInt32Max);
  for (int64_t b = 0; b < length(starts); ++b) {
    const int64_t total = shape.prefixes[b] + shape.extends[b];
    for (int64_t i = 0; i < shape.extends[b] * shape.k; ++i) {
      const int64_t last = make.one_in(8) ? total - 1 : shape.prefixes[b] + i / shape.k;
      picks[starts[b] * shape.k + i] = make.one_in(8) ? -1 : make.between(0, last);
    }
  }
  c.selected = make.indices({c.query.shape[0], shape.k}, picks);
}

struct Request {
  int64_t number = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  bool sees_new_tokens = false;
  Ints prefix;  // Its slots, as the table has them.
};

// Fills in the slots of the prefix. Returns false if the request's id is past the table.
bool read_prefix(const ExtendAttention& c, int64_t wanted, Request& request, Faults& faults) {
  const int64_t b = request.number;
  const int64_t id = c.request_ids.integer_or(b, b);
  if (wanted <= 0) return true;
  if (c.req_to_token && id >= c.req_to_token.shape[0]) {
    faults.add(kOp, IXA_FAULT_KIND_REQUEST, b);
    return false;
  }
  const int64_t first = c.cross ? 0 : std::max<int64_t>(c.encoder_lens.integer_or(b, 0), 0);
  const int64_t room = c.req_to_token ? std::max<int64_t>(c.req_to_token.width() - first, 0) : 0;
  if (wanted > room) faults.add(kOp, IXA_FAULT_KIND_LENGTH, b);
  for (int64_t p = 0; p < std::min(wanted, room); ++p) {
    request.prefix.push_back(c.req_to_token.integer(id, first + p));
  }
  return true;
}

Request read_request(const ExtendAttention& c, int64_t b, int64_t packed_start, Faults& faults) {
  const int64_t extend = c.extend_lens.integer(b);
  const int64_t seq = c.seq_lens.integer(b);
  const int64_t start = c.extend_starts.integer_or(b, packed_start);
  if (extend <= 0 || start < 0) return {};
  const int64_t room = std::max<int64_t>(c.query.shape[0] - start, 0);
  Request request = {.number = b, .first_row = start, .rows = std::min(extend, room)};
  if (seq < extend || c.request_ids.integer_or(b, b) < 0) return request;
  if (extend > room) faults.add(kOp, IXA_FAULT_KIND_LENGTH, b);
  if (room == 0) return request;
  if (c.tree_mask && extend != std::llround(std::sqrt(c.tree_mask.count() / c.seq_lens.count()))) {
    faults.add(kOp, IXA_FAULT_KIND_ROWS, b);
    return request;
  }
  const int64_t prefix = c.cross ? c.encoder_lens.integer(b) : seq - extend;
  request.sees_new_tokens = read_prefix(c, prefix, request, faults) && !c.cross;
  return request;
}

bool in_tree(const ExtendAttention& c, const Request& request, int64_t i, int64_t j) {
  const int64_t n = c.extend_lens.integer(request.number);
  return *c.tree_mask.element((request.number * n + i) * n + j) != 0;
}

// The position of each new token, past the prefix.
Ints depths_of(const ExtendAttention& c, const Request& request) {
  Ints depths = sequence(0, request.rows);
  for (int64_t i = 0; i < request.rows && c.tree_mask && request.sees_new_tokens; ++i) {
    depths[i] = -1;
    for (int64_t j = 0; j < c.extend_lens.integer(request.number); ++j) {
      depths[i] += in_tree(c, request, i, j) ? 1 : 0;
    }
  }
  return depths;
}

// For each key of the prefix and then each new token, whether token i sees it.
std::vector<bool> keys_seen(const ExtendAttention& c, const Request& request, const Ints& depths,
                            int64_t i, Faults& faults) {
  const int64_t b = request.number;
  const int64_t prefix = length(request.prefix);
  std::vector<bool> seen(prefix + (request.sees_new_tokens ? request.rows : 0), !c.selected);
  for (int64_t n = 0; c.selected && request.sees_new_tokens && n < c.selected.width(); ++n) {
    const int64_t pick = c.selected.integer(request.first_row + i, n);
    if (pick >= c.seq_lens.integer(b)) faults.add(kOp, IXA_FAULT_KIND_POSITION, b);
    if (pick >= 0 && pick < static_cast<int64_t>(seen.size())) seen[pick] = true;
  }
  for (int64_t at = 0; at < static_cast<int64_t>(seen.size()); ++at) {
    const int64_t j = at - prefix;
    if (c.window > 0 && depths[i] - (j < 0 ? j : depths[j]) >= c.window) seen[at] = false;
    if (!seen[at]) continue;
    if (j >= 0) {
      seen[at] = c.tree_mask ? in_tree(c, request, i, j) : j <= i;
      continue;
    }
    const bool past = request.prefix[at] >= c.key_cache.shape[0];
    if (past) faults.add(kOp, IXA_FAULT_KIND_SLOT, b);
    seen[at] = request.prefix[at] >= 0 && !past;
  }
  return seen;
}

Attended attend_head(const ExtendAttention& c, const Request& request,
                     const std::vector<bool>& seen, int64_t row, int64_t head) {
  const int64_t kv_heads = (c.key ? c.key : c.key_cache).shape[1];
  const int64_t kv_head = head / (c.query.shape[1] / kv_heads);
  const Reals query = c.query[row][head].reals();
  Reals key(query.size());
  Reals logits;
  std::vector<const uint8_t*> values;
  const auto see = [&](const Tensor& keys, const Tensor& their_values, int64_t at) {
    load_row(keys.type, keys.at(at, kv_head), length(key), key.data());
    const double logit = c.scale * dot(query.data(), key.data(), length(key));
    logits.push_back(c.logit_cap > 0 ? c.logit_cap * std::tanh(logit / c.logit_cap) : logit);
    values.push_back(their_values.at(at, kv_head));
  };
  const int64_t prefix = length(request.prefix);
  for (int64_t at = 0; at < static_cast<int64_t>(seen.size()); ++at) {
    if (seen[at] && at < prefix) see(c.key_cache, c.value_cache, request.prefix[at]);
    if (seen[at] && at >= prefix) see(c.key, c.value, request.first_row + at - prefix);
  }
  return attend(logits, c.out.width(), c.sink(head), [&](int64_t j, double* value) {
    load_row(c.query.type, values[j], c.out.width(), value);
  });
}

}  // namespace

bool may_combine(uint32_t options) {
  const auto has = [&](uint32_t any) { return (options & any) != 0; };
  return !(has(kCross) && has(kWindow | kTreeMask | kSelected)) &&
         !(has(kTreeMask) && has(kSelected));
}

Options with_usual_kernel(const Device& device, Type type) {
  if (type == kF32) return {.kernel = "extend_attention/general"};
  return {.kernel =
              device.tier() == IXA_TIER_SM_90A ? "extend_attention/wgmma" : "extend_attention/mma"};
}

ExtendAttention::ExtendAttention(Maker& make, ExtendShape shape)
    : scale(2 / std::sqrt(static_cast<double>(shape.dim))),
      logit_cap((shape.options & kLogitCap) != 0 ? 3 : 0),
      window((shape.options & kWindow) != 0 ? shape.window : 0),
      cross((shape.options & kCross) != 0),
      batch_invariant((shape.options & kBatchInvariant) != 0) {
  const int64_t batch = length(shape.extends);
  if ((shape.options & kTreeMask) != 0) {
    const int64_t n = std::max<int64_t>(shape.extends[0], 1);
    shape.extends.assign(batch, n);
    tree_mask = make.blank_strided(make.pick({kBool, kU8}), {batch, n, n});
    tree_mask.assign_integers(make.several(tree_mask.count(), 0, 1));
  }
  const bool scattered = (shape.options & kExtendStarts) != 0;
  Ints starts(batch);
  Ints totals(batch);
  int64_t tokens = 0;
  for (int64_t place = 0; place < batch; ++place) {
    const int64_t b = scattered ? batch - 1 - place : place;
    starts[b] = tokens + (scattered ? 2 : 0);
    tokens = starts[b] + shape.extends[b];
    totals[b] = shape.prefixes[b] + shape.extends[b];
  }
  seq_lens = make.indices(totals);
  extend_lens = make.indices(shape.extends);
  if (scattered) extend_starts = make.indices(starts);

  query = make.normals(shape.type, {tokens, shape.heads, shape.dim});
  key = make.blank(shape.type, {tokens, shape.kv_heads, shape.dim});
  value = make.blank(shape.type, {tokens, shape.kv_heads, shape.value_dim});
  for (const Tensor& tensor : {key, value}) {
    if (!cross) make.fill_normal(tensor, 1);
    for (int64_t b = 0; b < batch && scattered; ++b) tensor.slice(0, starts[b] - 2, 2).poison();
  }
  add_prefixes(*this, make, shape);
  if ((shape.options & kSelected) != 0) add_picks(*this, make, shape, starts);
  if ((shape.options & kSinks) != 0) sinks = make.side_normals(make.float_type(), {shape.heads}, 4);
  out = make.blank(shape.type, {tokens, shape.heads, shape.value_dim});
  if ((shape.options & kNoLse) == 0) lse = make.blank_strided(kF32, {tokens, shape.heads});
}

ExtendAttention ExtendAttention::random(Maker& make) {
  const int64_t batch = make.size_up_to(5);
  ExtendShape shape = {.prefixes = make.several(batch, 0, make.size_up_to(300) - 1),
                       .extends = make.several(batch, make.pick({0, 1}), make.size_up_to(150)),
                       .kv_heads = make.size_up_to(3),
                       .type = make.float_type(),
                       .window = make.size_up_to(200),
                       .k = make.size_up_to(300) - 1};
  shape.extends[0] = std::max<int64_t>(shape.extends[0], 1);
  shape.heads = shape.kv_heads * make.pick({1, 1, 2, 3, 4, 8});
  shape.dim =
      make.pick<int64_t>({64, 128, 192, 256, 576, make.size_up_to(200), make.size_up_to(40)});
  shape.value_dim = shape.dim % 192 == 0 ? shape.dim - 64 : shape.dim;
  if (make.one_in(4)) shape.value_dim = make.size_up_to(140);
  do {
    shape.options = make.bits() % (2 * kLastExtendOption);
    shape.options &= make.bits();
  } while (!may_combine(shape.options));
  ExtendAttention c(make, shape);
  if (c.cross && make.one_in(2)) c.key = c.value = {};
  if (make.one_in(6)) c.scale *= make.pick({0.0, -1.0});
  if (c.tree_mask && make.one_in(2))
    c.tree_mask = ints({c.tree_mask.count()}, c.tree_mask.integers(), kBool);
  return c;
}

void ExtendAttention::bind(Call& call) const {
  BIND(extend_attention, INPUT(query), INPUT(key), INPUT(value), INPUT(key_cache),
       INPUT(value_cache), INPUT(req_to_token), INPUT(request_ids), INPUT(seq_lens),
       INPUT(extend_lens), INPUT(extend_starts), SCALAR(scale), SCALAR(logit_cap), SCALAR(window),
       INPUT(sinks), INPUT(tree_mask), INPUT(encoder_lens), SCALAR(cross), SCALAR(batch_invariant),
       OUTPUT(out), OUTPUT(lse), INPUT(selected));
}

Faults ExtendAttention::verify(const Outcome& outcome) const {
  Faults faults;
  std::vector<Request> requests;
  std::vector<Ints> owners(query.shape[0]);
  std::vector<std::vector<bool>> seen(query.shape[0]);
  int64_t packed_start = 0;
  int64_t pairs = 0;
  for (int64_t b = 0; b < seq_lens.shape[0]; ++b) {
    const Request& request = requests.emplace_back(read_request(*this, b, packed_start, faults));
    packed_start += std::clamp<int64_t>(extend_lens.integer(b), 0, kInt32Max);
    const Ints depths = depths_of(*this, request);
    for (int64_t i = 0, row = request.first_row; i < request.rows; ++i, ++row) {
      owners[row].push_back(b);
      seen[row] = keys_seen(*this, request, depths, i, faults);
      pairs += std::count(seen[row].begin(), seen[row].end(), true);
    }
  }
  Ints rows;  // A row that two requests claim is unspecified.
  for (int64_t row = 0; row < length(owners); ++row) {
    if (owners[row].size() == 1) rows.push_back(row);
    if (!owners[row].empty()) continue;
    require_same_bytes(text("unowned row ", row, " of out"), outcome[out][row], out[row]);
    if (lse) require_same_bytes(text("unowned row ", row, " of lse"), outcome[lse][row], lse[row]);
  }
  verify_rows(outcome, rows, pairs * query.shape[1] * (query.width() + out.width()),
              [&](int64_t row, int64_t head) {
                return attend_head(*this, requests[owners[row][0]], seen[row], row, head);
              });
  return faults;
}

}  // namespace ixa_test
