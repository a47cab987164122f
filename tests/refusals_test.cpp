// A refused call names the operator and the argument, and writes nothing.
#include "support/refusals.h"
#include "cases/extend_attention.h"
#include "cases/index_inputs.h"
#include "cases/index_scores.h"
#include "cases/kv_store.h"
#include "cases/metadata.h"
#include "cases/sparse_attention.h"
#include "cases/topk.h"
#include "suite.h"

namespace ixa_test {
namespace {

// Spoils each tensor's description in turn.
void refuse_each_tensor(Placed& placed, ixa_status status,
                        const std::function<void(DLTensor&)>& spoil) {
  for (Argument& argument : placed.call.arguments) {
    const DLTensor sound = argument.description;
    spoil(argument.description);
    placed.require_refusal(status, argument.name);
    argument.description = sound;
  }
}

OPERATOR_TEST(RefusesBrokenDescriptions) {
  Maker make;
  Placed placed(device, *op.typical(make, 2));
  int64_t negative[] = {-1, -1, -1, -1};
  int64_t vast[] = {INT64_MAX, INT64_MAX, INT64_MAX, INT64_MAX};
  const DLDeviceType other = device.is_cuda() ? kDLCPU : kDLCUDA;
  refuse_each_tensor(placed, IXA_INVALID_ARGUMENT, [](DLTensor& t) { t.data = nullptr; });
  refuse_each_tensor(placed, IXA_INVALID_ARGUMENT,
                     [](DLTensor& t) { t.data = reinterpret_cast<void*>(256); });
  refuse_each_tensor(placed, IXA_INVALID_ARGUMENT, [](DLTensor& t) { t.shape = nullptr; });
  refuse_each_tensor(placed, IXA_INVALID_ARGUMENT, [](DLTensor& t) { t.ndim = 0; });
  refuse_each_tensor(placed, IXA_INVALID_ARGUMENT, [](DLTensor& t) { t.ndim = -1; });
  refuse_each_tensor(placed, IXA_INVALID_ARGUMENT, [&](DLTensor& t) { t.shape = negative; });
  refuse_each_tensor(placed, IXA_INVALID_ARGUMENT,
                     [&](DLTensor& t) { t.device.device_type = other; });
  refuse_each_tensor(placed, IXA_UNSUPPORTED, [&](DLTensor& t) { t.shape = vast; });
  refuse_each_tensor(placed, IXA_UNSUPPORTED, [&](DLTensor& t) { t.strides = vast; });
  refuse_each_tensor(placed, IXA_UNSUPPORTED, [](DLTensor& t) { t.byte_offset = UINT64_MAX; });
  refuse_each_tensor(placed, IXA_INVALID_DTYPE, [](DLTensor& t) { t.dtype = {kDLFloat, 4, 1}; });
  if (placed.call.name == "gather_rows") return;  // It copies any dtype.
  refuse_each_tensor(placed, IXA_INVALID_DTYPE, [](DLTensor& t) { t.dtype = {kDLFloat, 64, 1}; });
  refuse_each_tensor(placed, IXA_INVALID_DTYPE, [](DLTensor& t) { t.dtype.lanes = 2; });
}

OPERATOR_TEST(RefusesOutputsThatOverlap) {
  Maker make;
  Placed placed(device, *op.typical(make, 2));
  const Argument& input = placed.call.arguments.front();
  int64_t repeating[] = {0, 0, 0, 0};
  for (Argument& output : placed.call.arguments) {
    if (!output.written) continue;
    const DLTensor sound = output.description;
    output.description.data = input.description.data;
    placed.require_refusal(IXA_INVALID_ARGUMENT, output.name);
    output.description = sound;
    output.description.strides = repeating;
    placed.require_refusal(IXA_INVALID_ARGUMENT, output.name);
    output.description = sound;
  }
}

OPERATOR_TEST(RefusesBrokenLaunches) {
  Maker make;
  Placed placed(device, *op.typical(make, 2), {.workspace = Options::kMinimum});
  const Call& call = placed.call;
  const ixa_launch sound = placed.stage.launch(device.stream());
  require_error(call.run(nullptr, call.args.data(), &sound), IXA_INVALID_ARGUMENT,
                call.name + ": context: ");
  require_error(call.run(device.context(), nullptr, &sound), IXA_INVALID_ARGUMENT,
                call.name + ": args: ");
  ixa_launch launch = sound;
  launch.struct_size = 0;
  placed.require_refusal(launch, IXA_INVALID_ARGUMENT, "launch: expected struct_size");
  DLTensor record = *sound.faults;
  record.dtype.bits = 32;
  launch = sound;
  launch.faults = &record;
  placed.require_refusal(launch, IXA_INVALID_DTYPE, "faults: expected dtype int64, got int32");
  if (sound.workspace == nullptr) return;
  DLTensor workspace = *sound.workspace;
  int64_t too_few = workspace.shape[0] - 1;
  workspace.shape = &too_few;
  launch = sound;
  launch.workspace = &workspace;
  placed.require_refusal(
      launch, IXA_INVALID_ARGUMENT,
      text("workspace: expected at least ", too_few + 1, " bytes, got ", too_few));
}

OPERATOR_TEST(StructsMayBeLongerIfTheirTailIsZero) {
  Maker make;
  const auto c = op.typical(make, 2);
  Placed placed(device, *c);
  Ints& args = placed.call.args;
  const int64_t known = args[0];
  for (const int64_t size : {int64_t{0}, int64_t{-8}, known - 1, int64_t{1} << 40}) {
    args[0] = size;
    placed.require_refusal(IXA_INVALID_ARGUMENT, "args: expected struct_size");
  }
  args.insert(args.end(), {0, 1});
  args[0] = known + 16;
  placed.require_refusal(IXA_UNSUPPORTED, text("args: byte ", known + 8, " is set"));
  args.back() = 0;
  require_same_outcome(*c, placed.finish(), run(device, *c));
}

TIER_TEST(Topk, AShorterStructIsZeroExtended) {
  Maker make;
  const Topk c(make, {.width = 9, .k = 2, .values = true});
  Placed placed(device, c);
  placed.call.args[0] = offsetof(ixa_topk_args, values);
  const Outcome got = placed.finish();
  require_same_bytes("values", got[c.values], c.values);
  require_same_bytes("indices", got[c.indices], check(device, c)[c.indices]);
}

Tensor every_other_column(const Tensor& like) {
  Ints strides = like.strides;
  for (int64_t& stride : strides) stride *= 2;
  return {like.type, like.shape, strides};
}

TIER_TEST(BatchMetadata, Refusals) {
  Maker make;
  const Refusals<Metadata> r = {device, {make, {.seq_lens = {3, 4}, .draft_tokens = 2}}};
  r.expect("seq_lens: this argument is required", [](auto& c) { c.seq_lens = {}; });
  r.expect("draft_tokens: expected either it or extend_lens",
           [](auto& c) { c.extend_lens = c.seq_lens; });
  r.expect("draft_context_lens: it needs draft_tokens", [](auto& c) { c.draft_tokens = 0; });
  r.expect("draft_tokens: expected either it or cu_extend_lens", [](auto& c) {
    c.cu_extend_lens = ints({0, 2, 4});
  });
  r.expect("cu_extend_lens: expected either it or extend_lens",
           [](auto& c) { c.cu_extend_lens = c.extend_lens = c.seq_lens; });
  r.expect("ratio: ", [](auto& c) { c.ratio = -1; });
  r.expect("req_to_token: slots needs it", [&](auto& c) {
    c.add_store_outputs(make, 1);
    c.req_to_token = c.token_table = c.page_table = {};
  });
  r.expect("k: selected_lens", [](auto& c) { c.k = 0; });
  r.expect("page_size: page_table needs", [](auto& c) { c.page_size = 0; });
  r.expect("req_to_token: token_table and page_table need it",
           [](auto& c) { c.req_to_token = {}; });
  r.expect("cu_cache_lens: expected shape [B + 1] with B = 2 from seq_lens, got [2]",
           [](auto& c) { c.cu_cache_lens = Tensor(kI32, {2}); });
  r.expect(
      "row_lens: expected dtype int32, got int64", [](auto& c) { c.row_lens = Tensor(kI64, {4}); },
      IXA_INVALID_DTYPE);
  r.expect("row_lens: expected at least 6 rows, got 4", [](auto& c) {
    c.draft_tokens = 3;
    c.draft_context_lens = {};
  });
}

TIER_TEST(GatherRows, Refusals) {
  Maker make;
  Refusals<Gather> r = {device, {}};
  r.sound.indices = ints({0, 1});
  r.sound.add(make, kF32, {3, 4});
  r.expect("sources: ", [](auto& c) { c.sources = c.outputs = {}; });
  r.expect("outputs: expected outputs_count", [](auto& c) { c.sources.push_back(c.sources[0]); });
  r.expect("outputs[0]: expected shape [2, 4]", [](auto& c) {
    c.outputs[0] = Tensor(kF32, {2, 5});
  });
  r.expect(
      "outputs[0]: expected dtype float32",
      [](auto& c) {
        c.outputs[0] = Tensor(kI32, {2, 4});
      },
      IXA_INVALID_DTYPE);
  r.expect(
      "sources: sources_count = 9 is past the limit of 8",
      [&](auto& c) {
        for (int i = 0; i < 8; ++i) c.add(make, kU8, {2});
      },
      IXA_UNSUPPORTED);
}

TIER_TEST(IndexKey, Refusals) {
  Maker make;
  const Refusals<IndexKey> r = {device, {make, {.rows = 2}}};
  r.expect("rope: cos_sin needs it", [](auto& c) { c.rope = IXA_ROPE_UNSET; });
  r.expect("rope: expected a value from 0 to 2, got 3", [](auto& c) { c.rope = 3; });
  r.expect("positions: cos_sin needs it", [](auto& c) { c.positions = {}; });
  r.expect("positions: it needs cos_sin", [](auto& c) { c.cos_sin = {}; });
  r.expect("cos_sin: expected an even width of at most D = 128, got 130", [](auto& c) {
    c.cos_sin = Tensor(kF32, {9, 130});
  });
  r.expect("beta: it needs gamma", [](auto& c) { c.gamma = {}; });
  r.expect("slots: cache needs it", [](auto& c) { c.slots = {}; });
  r.expect("outputs: expected out or cache", [](auto& c) { c.out = c.cache = {}; });
  r.expect("cache: expected shape", [](auto& c) { c.cache = Tensor(kU8, {2, 128 * 64}); });
  r.expect("scale_format: ", [](auto& c) { c.scale_format = 2; });
  r.expect("eps: expected a finite", [](auto& c) { c.eps = kNan; });
  r.expect("key: expected a contiguous last dimension",
           [](auto& c) { c.key = every_other_column(c.key); });
}

TIER_TEST(IndexQuery, Refusals) {
  Maker make;
  const Refusals<IndexQuery> r = {device, {make, {.rows = 2}}};
  r.expect("outputs: expected one of codes and out",
           [](auto& c) { c.out = Tensor(kBf16, c.query.shape); });
  r.expect("hadamard: expected D to be a power of two, got 96",
           [&](auto& c) { c = IndexQuery(make, {.dim = 96}); });
  r.expect(
      "query: D = 2048 is past the limit of 1024",
      [&](auto& c) { c = IndexQuery(make, {.heads = 1, .dim = 2048}); }, IXA_UNSUPPORTED);
  r.expect(
      "query: Hi = 4097 is past the limit of 4096",
      [&](auto& c) { c = IndexQuery(make, {.heads = 4097, .dim = 2, .rope_dim = 0}); },
      IXA_UNSUPPORTED);
}

TIER_TEST(IndexScores, Refusals) {
  Maker make;
  const Refusals<IndexScores> r = {device, {make, Scoring(make, {.contexts = {70, 9}})}};
  r.expect("keys: expected one of cache and keys", [](auto& c) { c.cache = {}; });
  r.expect("keys: expected one of cache and keys", [](auto& c) {
    c.keys = Tensor(kFp8, {9, 128});
  });
  r.expect("page_table: cache needs it", [](auto& c) { c.page_table = c.row_requests = {}; });
  r.expect("row_starts: it goes with keys", [](auto& c) { c.row_starts = c.row_lens; });
  r.expect("absolute_columns: it goes with keys", [](auto& c) { c.absolute_columns = true; });
  r.expect("weights: expected shape [R, Hi] with Hi = 64 from query, got [2, 32]",
           [](auto& c) { c.weights = c.weights.slice(1, 0, 32); });
}

TIER_TEST(IndexSelect, Refusals) {
  Maker make;
  const Refusals<IndexSelect> r = {device,
                                   {make, Scoring(make, {.contexts = {70, 9}, .page_size = 0}), 8}};
  r.expect("slots: it needs page_table or offsets", [](auto& c) { c.offsets = {}; });
  r.expect("max_row_len: ", [](auto& c) { c.max_row_len = -1; });
  r.expect(
      "keys: expected dtype", [](auto& c) { c.keys = Tensor(kBf16, c.keys.shape); },
      IXA_INVALID_DTYPE);
}

TIER_TEST(Topk, Refusals) {
  Maker make;
  const Refusals<Topk> r = {device,
                            {make, {.rows = 2, .width = 9, .k = 4, .slots_by = SlotsBy::kTable}}};
  r.expect("k: expected k of at least 0, got -1", [](auto& c) { c.k = -1; });
  r.expect(
      "k: k = 1073741825 is past the limit", [](auto& c) { c.k = IXA_MAX_CONTEXT + 1; },
      IXA_UNSUPPORTED);
  r.expect("indices: expected shape [R, k] with k = 5 from k, got [2, 4]",
           [](auto& c) { c.k = 5; });
  r.expect("outputs: expected indices, slots or values", [](auto& c) { c.indices = c.slots = {}; });
  r.expect("page_size: page_table needs it", [](auto& c) { c.page_size = 0; });
  r.expect("page_table: ", [](auto& c) { c.page_table = c.page_table.slice(0, 0, 1); });
  r.expect("offsets: expected either it or page_table", [](auto& c) { c.offsets = ints({0, 0}); });
  r.expect("slots: it needs page_table or offsets", [](auto& c) { c.page_table = {}; });
  r.expect("tie_break: ", [](auto& c) { c.tie_break = 2; });
  r.expect("block_size: it needs blocks or candidates", [](auto& c) { c.block_size = 8; });
  r.expect("keep_blocks: it needs blocks", [](auto& c) { c.keep_blocks = 1; });
  r.expect("block_size: blocks and candidates need it", [](auto& c) {
    c.blocks = Tensor(kI32, {2, 3});
  });
  r.expect("candidates: expected either it or blocks", [](auto& c) {
    c.block_size = 2;
    c.candidates = ints({2, 1}, {0, 1});
    c.blocks = Tensor(kI32, {2, 1});
  });
  r.expect(
      "values: expected dtype float32, got float16; its dtype follows from scores",
      [](auto& c) {
        c.values = Tensor(kF16, {2, 4});
      },
      IXA_INVALID_DTYPE);
}

// CuPy divides a negative stride in bytes by the element's size as an unsigned number.
TIER_TEST(Topk, AWrappedNegativeStrideAsksForACopy) {
  Placed placed(device, Topk(reals(kF32, {2, 3}, {1}), 1));
  int64_t strides[] = {static_cast<int64_t>(static_cast<uint64_t>(-12) / 4), 1};
  placed.call["scores"].description.strides = strides;
  placed.require_refusal(IXA_UNSUPPORTED,
                         text("scores: its stride of ", strides[0],
                              " elements is past any memory; CuPy describes a reversed view so, "
                              "and if this is one, copy it"));
}

TIER_TEST(KvStore, Refusals) {
  Maker make;
  const Refusals<KvStore> r = {device, {make, {.tokens = 2}}};
  r.expect("cache: expected shape [slots, 656]", [](auto& c) { c.cache = Tensor(kU8, {9, 584}); });
  r.expect("cache: expected shape [slots, 576]", [](auto& c) {
    c.cache = Tensor(kBf16, {9, 656});
  });
  r.expect("cache_format: ", [](auto& c) { c.cache_format = 7; });
  r.expect("latent: expected shape [T, Dv] or [T, 1, Dv], got [2, 2, 256]", [](auto& c) {
    c.latent = Tensor(c.latent.type, {2, 2, 256});
  });
  r.expect(
      "cache: expected shape [slots, 596] or [pages, P, 596] for fp8_blocks rows of 576 + 0, got "
      "[9, 656]; a row is latent alone, unless the part that RoPE has turned is passed apart, as "
      "rope_key",
      [](auto& c) {
        c.latent = Tensor(kBf16, {2, 576});
        c.rope_key = {};
        c.cache = Tensor(kU8, {9, 656});
      });
}

TIER_TEST(SparseAttention, Refusals) {
  Maker make;
  const Refusals<SparseAttention> r = {device, {make, {.k = 4, .byte_cache = false}}};
  r.expect("value_dim: expected at most the query's 576, got 577",
           [](auto& c) { c.value_dim = 577; });
  r.expect("value_dim: ", [](auto& c) { c.value_dim = 0; });
  r.expect("scale: expected a finite", [](auto& c) { c.scale = kInf; });
  r.expect(
      "cache: expected dtype bfloat16, float8_e4m3fn, uint8 or int8, got float16; its dtype "
      "follows from query",
      [](auto& c) { c.cache = c.cache.as(kF16); }, IXA_INVALID_DTYPE);
  r.expect("sinks: expected shape [H] with H = 16 from query, got [8]",
           [](auto& c) { c.sinks = Tensor(kF32, {8}); });
  r.expect("out: expected a contiguous last dimension",
           [](auto& c) { c.out = every_other_column(c.out); });
  Placed placed(device, r.sound);
  placed.call.edit<ixa_sparse_attention_args>([](auto& args) { args.reserved = 1; });
  placed.require_refusal(IXA_INVALID_ARGUMENT, "reserved: ");
}

TIER_TEST(ExtendAttention, Refusals) {
  Maker make;
  const auto with = [&](uint32_t options) {
    return [&make, options](ExtendAttention& c) {
      c = ExtendAttention(make, {.prefixes = {5}, .extends = {2}, .options = options});
    };
  };
  const Refusals<ExtendAttention> r = {device, {make, {.prefixes = {5}, .extends = {2}}}};
  r.expect("selected: it cannot be combined with tree_mask", with(kSelected | kTreeMask));
  r.expect("selected: it cannot be combined with cross", with(kSelected | kCross));
  r.expect("selected: expected shape", [](auto& c) { c.selected = ints({3, 1}, {0, 0, 0}); });
  r.expect("tree_mask: it cannot be combined with cross", with(kTreeMask | kCross));
  r.expect("window: it cannot be combined with cross", with(kWindow | kCross));
  r.expect("encoder_lens: cross needs it", [](auto& c) { c.cross = true; });
  r.expect("key: it is required unless cross is set", [](auto& c) { c.key = c.value = {}; });
  r.expect("value_cache: ", [](auto& c) { c.value_cache = {}; });
  r.expect("req_to_token: key_cache needs it", [](auto& c) { c.req_to_token = {}; });
  r.expect("logit_cap: ", [](auto& c) { c.logit_cap = -1; });
  r.expect("window: ", [](auto& c) { c.window = -1; });
  r.expect("tree_mask: expected shape", [](auto& c) { c.tree_mask = Tensor(kBool, {5}); });
  r.expect("query: expected H to be a multiple of Hkv = 2, got 7", [&](auto& c) {
    c = ExtendAttention(make, {.prefixes = {0}, .extends = {2}, .heads = 7});
  });
}

}  // namespace
}  // namespace ixa_test
