#include "impl/cpu/runtime/processor.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ixa::cpu {
namespace {

// A forked child inherits libgomp's record of its pool but not the threads, and would wait for
// them.
std::atomic<bool> is_forked_child = false;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

#ifdef __x86_64__

struct Cpuid {
  uint32_t eax = 0;
  uint32_t ebx = 0;
  uint32_t ecx = 0;
  uint32_t edx = 0;
};

// Zeros for a leaf that the processor lacks.
Cpuid cpuid(uint32_t leaf) {
  Cpuid result;
  __get_cpuid_count(leaf, 0, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

bool has_all(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

// Whether the operating system saves the registers that these bits of XCR0 stand for.
bool system_saves(uint32_t states) {
  if (!has_all(cpuid(1).ecx, bit_OSXSAVE)) return false;
  uint32_t saved = 0;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return has_all(saved, states);
}

bool has_avx2() {
  return has_all(cpuid(1).ecx, bit_AVX | bit_FMA | bit_F16C | bit_POPCNT) &&
         has_all(cpuid(7).ebx, bit_AVX2 | bit_BMI | bit_BMI2) && system_saves(0x6);
}

bool has_avx512() {
  return has_all(cpuid(7).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
         system_saves(0xe0);
}

#endif

}  // namespace

#ifdef __x86_64__

Tier best_tier(Tier cap) {
  static const Tier vectors = [] {
    if (!has_avx2()) return Tier::kPortable;
    return has_avx512() ? Tier::kAvx512 : Tier::kAvx2;
  }();
  if (vectors < Tier::kAvx512 || cap < Tier::kAmx) return smaller(vectors, cap);
  // Permission cannot be given back, and with it Linux refuses small signal stacks.
  static const bool has_amx = amx::obtain();
  return has_amx ? Tier::kAmx : Tier::kAvx512;
}

std::string processor_name() {
  const Cpuid brand[] = {cpuid(0x80000002), cpuid(0x80000003), cpuid(0x80000004), {}};
  const std::string name = reinterpret_cast<const char*>(brand);
  const size_t first = name.find_first_not_of(' ');
  if (first == std::string::npos) return "x86-64 processor";
  return name.substr(first, name.find_last_not_of(' ') + 1 - first);
}

#else

Tier best_tier(Tier /*cap*/) { return Tier::kPortable; }

std::string processor_name() {
#ifdef __aarch64__
  return "AArch64 processor";
#else
  return "CPU";
#endif
}

#endif

int thread_count(const Device& device) {
  if (is_forked_child && device.host_pool.run == nullptr) return 1;
  return device.threads > 0 ? device.threads : omp_get_max_threads();
}

}  // namespace ixa::cpu
