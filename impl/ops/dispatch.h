// Routes an operator's parameters to the kernels of the call's device and tier.
//
// A Params type has empty(), true when there is nothing to write, and kTopCpuTier, the highest tier
// that its CPU source is built for. Kernels never see empty parameters.
#pragma once

#include "impl/core/call.h"
#include "impl/cuda/runtime/kernel_table.h"

namespace ixa {

inline constexpr const char* kNoKernel = "none";

namespace cpu::avx512_bf16 {
// Whether the avx512 tier should multiply pairs of bf16 on this processor. It needs AVX-512.
bool is_fast();
}  // namespace cpu::avx512_bf16

// A CPU kernel is named for the tier that it was built for.
template <typename Params>
const char* cpu_kernel_name(const Device& device) {
  return tier_name(smaller(device.tier, Params::kTopCpuTier));
}

}  // namespace ixa

// Declares an operator's kernels, in the namespaces `op`. CPU kernels allocate their own scratch.
// clang-format off
#define IXA_DECLARE_KERNELS(op, Params)                                                      \
  namespace cpu::portable::op { void run(const Call& call, const Params& p); }               \
  namespace cpu::avx2::op { void run(const Call& call, const Params& p); }                   \
  namespace cpu::avx512::op { void run(const Call& call, const Params& p); }                 \
  namespace cpu::avx512_bf16::op { void run(const Call& call, const Params& p); }            \
  namespace cpu::amx::op { void run(const Call& call, const Params& p); }                    \
  namespace cuda::op {                                                                       \
  KernelTable<Params> kernels();                                                             \
  WorkspaceSize workspace_size(const Device& device, const Params& p);                       \
  }                                                                                          \
  inline WorkspaceSize workspace_size([[maybe_unused]] const Device& device,                 \
                                      [[maybe_unused]] const Params& p) {                    \
    IXA_ON_CUDA(if (device.is_cuda() && !p.empty()) return cuda::op::workspace_size(device, p);) \
    return {};                                                                               \
  }                                                                                          \
  inline const char* kernel_name(const Call& call, const Params& p) {                        \
    if (p.empty()) return kNoKernel;                                                         \
    IXA_ON_CUDA(if (call.device.is_cuda()) return choose(cuda::op::kernels(), call, p).name;) \
    return cpu_kernel_name<Params>(call.device);                                             \
  }                                                                                          \
  inline void run(const Call& call, const Params& p) {                                       \
    if (p.empty()) return;                                                                   \
    IXA_ON_CUDA(if (call.device.is_cuda()) return choose(cuda::op::kernels(), call, p).launch(call, p);) \
    IXA_ON_X86(op, Params, kAmx, amx, call.device.tier >= Tier::kAmx)                        \
    IXA_ON_X86(op, Params, kAmx, avx512_bf16,                                                \
               call.device.tier >= Tier::kAvx512 && cpu::avx512_bf16::is_fast())             \
    IXA_ON_X86(op, Params, kAvx512, avx512, call.device.tier >= Tier::kAvx512)               \
    IXA_ON_X86(op, Params, kAvx2, avx2, call.device.tier >= Tier::kAvx2)                     \
    cpu::portable::op::run(call, p);                                                         \
  }
// clang-format on

#ifdef IXA_HAVE_CUDA
#define IXA_ON_CUDA(statement) statement
#else
#define IXA_ON_CUDA(statement)
#endif

#ifdef __x86_64__
#define IXA_ON_X86(op, Params, kTier, name, usable)   \
  if constexpr (Params::kTopCpuTier >= Tier::kTier) { \
    if (usable) return cpu::name::op::run(call, p);   \
  }
#else
#define IXA_ON_X86(op, Params, kTier, name, usable)
#endif
