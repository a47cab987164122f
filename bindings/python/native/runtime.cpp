#include "runtime.h"

#include <dlfcn.h>

#include <map>
#include <utility>

namespace ixa::python {
namespace {

struct Runtime {
  int num_threads = 0;
  ixa_tier cpu_tier = IXA_TIER_BEST;
  ixa_tier cuda_tier = IXA_TIER_BEST;
  int64_t settings_changes = 0;
  // A context is reset, not erased, when the settings change, so the keys are the devices used.
  std::map<std::pair<int, int>, Context> contexts;

  void reset_contexts() {
    ++settings_changes;
    for (auto& entry : contexts) entry.second.reset();
  }
};

// Never destroyed: daemon threads may still be in a call at exit.
Runtime& runtime() {
  static auto* const instance = new Runtime;
  return *instance;
}

// OpenMP's thread count belongs to each thread, and torch gives a new thread its own setting only
// when that thread first asks for it.
void follow_torch_threads() {
  thread_local bool following = false;
  if (following) return;
  PyObject* torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  // Another thread may be half way through importing it.
  if (torch == nullptr || PyObject_HasAttrString(torch, "get_num_threads") == 0) return;
  own(PyObject_CallMethod(torch, "get_num_threads", nullptr));
  following = true;
}

}  // namespace

Context context_for(DLDevice device) {
  const bool on_cpu = device.device_type == kDLCPU;
  if (on_cpu) follow_torch_threads();
  Runtime& state = runtime();
  const std::pair<int, int> key(device.device_type, device.device_id);
  const auto found = state.contexts.find(key);
  if (found != state.contexts.end() && found->second) return found->second;

  ixa_context_options options{};
  options.struct_size = sizeof options;
  options.device_type = device.device_type;
  options.device_id = device.device_id;
  options.max_tier = on_cpu ? state.cpu_tier : state.cuda_tier;
  options.num_threads = on_cpu ? state.num_threads : 0;
  ixa_context* created = nullptr;
  // Loading a GPU's kernels takes seconds where the driver has to compile them.
  const int64_t changes_before = state.settings_changes;
  check(without_gil([&] { return ixa_context_create(&options, &created); }));
  Context context(created, ixa_context_destroy);
  Context& kept = state.contexts[key];
  if (state.settings_changes == changes_before) kept = context;
  return context;
}

void set_num_threads(int count) {
  runtime().num_threads = count;
  runtime().reset_contexts();
}

void set_max_tiers(int cpu_tier, int cuda_tier) {
  runtime().cpu_tier = cpu_tier;
  runtime().cuda_tier = cuda_tier;
  runtime().reset_contexts();
}

PyObject* describe_device(int device_type, int device_id) {
  const Context context = context_for({static_cast<DLDeviceType>(device_type), device_id});
  ixa_context_info info{};
  info.struct_size = sizeof info;
  check(ixa_context_describe(context.get(), &info));
  return Py_BuildValue("ssi", info.name, ixa_tier_name(info.tier), info.processors);
}

PyObject* used_gpus() {
  Reference ordinals = own(PyList_New(0));
  for (const auto& [device, context] : runtime().contexts) {
    if (device.first == kDLCUDA) append(ordinals.get(), own(PyLong_FromLong(device.second)).get());
  }
  return ordinals.release();
}

void check_gpu_faults(int device_id, unsigned long long stream) {
  const Context context = context_for({kDLCUDA, device_id});
  void* handle = reinterpret_cast<void*>(stream);
  check(without_gil([&] { return ixa_faults_check(context.get(), handle); }));
}

const char* describe_faults(long long kinds, long long last) {
  const int64_t record[] = {kinds, last};
  return ixa_faults_describe(record);
}

const char* library_path() {
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(&ixa_version), &info) == 0) {
    raise_error(PyExc_RuntimeError, "the loader cannot name libindexattn's file");
  }
  return info.dli_fname;
}

}  // namespace ixa::python
