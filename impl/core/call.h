// What a kernel is given beside its operator's parameters.
#pragma once

#include "impl/core/faults.h"

namespace ixa {

enum class Tier : int32_t { kPortable = 1, kAvx2, kAvx512, kAmx, kSm80 = 80, kSm90a = 90 };

struct NamedTier {
  Tier tier;
  const char* name;
};

inline constexpr NamedTier kTiers[] = {{Tier::kPortable, "portable"}, {Tier::kAvx2, "avx2"},
                                       {Tier::kAvx512, "avx512"},     {Tier::kAmx, "amx"},
                                       {Tier::kSm80, "sm_80"},        {Tier::kSm90a, "sm_90a"}};

// Null for a value that is no tier.
constexpr const char* tier_name(Tier tier) {
  for (const NamedTier& known : kTiers) {
    if (tier == known.tier) return known.name;
  }
  return nullptr;
}

// A host's threads, as ixa_context_options describes them.
struct HostPool {
  void (*run)(void* pool, int32_t threads, void (*task)(void* work), void* work) = nullptr;
  void* pool = nullptr;
};

struct Device {
  Tier tier = Tier::kPortable;
  int id = 0;
  int threads = 0;          // CPU: the cap, or 0 for OpenMP's setting.
  HostPool host_pool = {};  // CPU: in place of OpenMP, if it has `run`.

  // A GPU, as its driver reports it. A cap of sm_80 also lowers `capability` and `shared_bytes` to
  // the least that any GPU has.
  int multiprocessors = 0;
  int capability = 0;    // That the loaded code was compiled for, such as 89.
  int shared_bytes = 0;  // The most for one block.
  int multiprocessor_shared_bytes = 0;
  int64_t l2_bytes = 0;
  float memory_rate = 0;  // Its peak, in bytes a microsecond.

  bool is_cuda() const { return tier >= Tier::kSm80; }
  bool has_fp8_conversion() const { return capability >= 89; }
  bool has_clusters() const { return capability >= 90; }
  bool has_dependent_launch() const { return capability >= 90; }
  bool has_wgmma() const { return tier == Tier::kSm90a; }

  // The blocks with this much shared memory that fit one multiprocessor, by that alone.
  int blocks_that_fit(int block_bytes) const {
    constexpr int kDriverBytes = 1024;  // In each block.
    return multiprocessor_shared_bytes / (block_bytes + kDriverBytes);
  }
};

inline constexpr int64_t kWorkspaceAlignment = 256;

// In bytes. Both follow from shapes and scalars alone, and never shrink as shapes grow.
struct WorkspaceSize {
  int64_t minimum = 0;
  int64_t preferred = 0;

  static WorkspaceSize exactly(int64_t bytes) { return {bytes, bytes}; }
};

// Dirty scratch, aligned to kWorkspaceAlignment and of at least the operator's minimum.
struct Workspace {
  std::byte* data = nullptr;
  int64_t size = 0;
  // Usable past `size`. It varies with alignment, so no result may depend on it.
  int64_t spare = 0;

  // What take() uses up.
  template <typename T>
  static int64_t bytes_for(int64_t count) {
    return round_up(count * static_cast<int64_t>(sizeof(T)), kWorkspaceAlignment);
  }

  template <typename T>
  T* take(int64_t count) {
    T* taken = reinterpret_cast<T*>(data);
    data += bytes_for<T>(count);
    size -= bytes_for<T>(count);
    return taken;
  }
};

struct Call {
  Device device;
  void* stream = nullptr;
  Workspace workspace;
  Faults faults;
};

}  // namespace ixa
