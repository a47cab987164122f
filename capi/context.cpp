// Contexts and tiers.
#include "capi/context.h"

#include <cstdlib>
#include <memory>
#include <string_view>

#include "capi/barrier.h"
#include "capi/signature.h"
#include "impl/core/error.h"
#include "impl/cpu/runtime/processor.h"
#include "impl/cuda/runtime/runtime.h"

namespace ixa::capi {
namespace {

constexpr int kMaxThreads = 4096;

static_assert(static_cast<int>(Tier::kAmx) == IXA_TIER_AMX &&
              static_cast<int>(Tier::kSm90a) == IXA_TIER_SM_90A);

bool is_cuda_tier(ixa_tier tier) { return tier >= IXA_TIER_SM_80; }

ixa_tier tier_named(std::string_view name) {
  for (const NamedTier& known : kTiers) {
    if (name == known.name) return static_cast<ixa_tier>(known.tier);
  }
  fail(Status::kInvalidArgument,
       "IXA_MAX_TIER: expected portable, avx2, avx512, amx, sm_80 or sm_90a, got \"%s\"",
       std::string(name).c_str());
}

// The lowest of the option's and the environment's caps for one kind of device.
Tier tier_cap(ixa_tier option, bool cuda) {
  if (option != IXA_TIER_BEST &&
      (ixa_tier_name(option) == nullptr || is_cuda_tier(option) != cuda)) {
    fail(Status::kInvalidArgument, "max_tier: expected a %s tier, got %d", cuda ? "CUDA" : "CPU",
         option);
  }
  ixa_tier cap = option != IXA_TIER_BEST ? option : IXA_TIER_SM_90A;
  const char* variable = std::getenv("IXA_MAX_TIER");  // NOLINT(concurrency-mt-unsafe)
  for (std::string_view rest = variable != nullptr ? variable : ""; !rest.empty();) {
    const std::string_view name = rest.substr(0, rest.find(','));
    rest.remove_prefix(smaller(name.size() + 1, rest.size()));
    const ixa_tier tier = tier_named(name);
    if (is_cuda_tier(tier) == cuda) cap = smaller(cap, tier);
  }
  return static_cast<Tier>(cap);
}

ixa_context open_context(const ixa_context_options& options) {
  const int type = options.device_type;
  if (type != 0 && type != kDLCPU && type != kDLCUDA) {
    fail(Status::kInvalidArgument, "device_type: expected kDLCPU or kDLCUDA, got %d", type);
  }
  const Tier cap = tier_cap(options.max_tier, type == kDLCUDA);
  const auto threads =
      static_cast<int>(bounded("num_threads", options.num_threads, 0, kMaxThreads));
  const HostPool host_pool = {options.run_on_pool, options.pool};
  require(host_pool.run != nullptr || host_pool.pool == nullptr, "pool: needs run_on_pool");
  require(host_pool.run == nullptr || type != kDLCUDA, "run_on_pool: only the CPU has threads");
  require(host_pool.run == nullptr || threads > 0, "num_threads: expected the size of the pool");
  if (type == kDLCUDA) {
    const cuda::Gpu gpu = cuda::open_gpu(options.device_id, cap);
    return {gpu.device, gpu.name, gpu.default_faults};
  }
  require(options.device_id == 0, "device_id: expected 0 for the CPU");
  return {{.tier = cpu::best_tier(cap), .threads = threads, .host_pool = host_pool},
          cpu::processor_name()};
}

}  // namespace

const ixa_context& checked(const ixa_context* context) {
  require(context != nullptr, "context: expected one from ixa_context_create, got NULL");
  return *context;
}

}  // namespace ixa::capi

using namespace ixa::capi;  // NOLINT(google-build-using-namespace)

const char* ixa_last_error() { return last_error(); }

const char* ixa_version() { return IXA_VERSION_TEXT; }

const char* ixa_tier_name(ixa_tier tier) { return ixa::tier_name(static_cast<ixa::Tier>(tier)); }

ixa_status ixa_context_create(const ixa_context_options* options, ixa_context** context) {
  return guarded("context_create", [&] {
    require(context != nullptr, "context: expected somewhere to put it, got NULL");
    *context = nullptr;
    const auto known = options != nullptr ? read_sized("options", options) : ixa_context_options{};
    *context = std::make_unique<ixa_context>(open_context(known)).release();
  });
}

void ixa_context_destroy(ixa_context* context) { delete context; }

ixa_status ixa_context_describe(const ixa_context* context, ixa_context_info* info) {
  return guarded("context_describe", [&] {
    const ixa::Device& device = checked(context).device;
    const size_t size = struct_size("info", info);
    const ixa_context_info known = {
        .struct_size = static_cast<int64_t>(size),
        .device_type = device.is_cuda() ? kDLCUDA : kDLCPU,
        .device_id = device.id,
        .tier = static_cast<ixa_tier>(device.tier),
        .processors = device.is_cuda() ? device.multiprocessors : ixa::cpu::thread_count(device),
        .name = context->name.c_str(),
    };
    memset(info, 0, size);
    memcpy(info, &known, ixa::smaller(size, sizeof known));
  });
}
