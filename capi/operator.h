// The three C functions of an operator, built from one function that checks its arguments.
#pragma once

#include <cstdlib>
#include <memory>

#include "capi/barrier.h"
#include "capi/context.h"
#include "capi/faults.h"
#include "capi/signature.h"
#include "impl/core/error.h"
#include "impl/cuda/runtime/runtime.h"

namespace ixa::capi {

// A checked ixa_launch. A CPU call that lacks a workspace or a fault record gets them here.
class Launch {
 public:
  Launch(ixa_operator op, const ixa_context& context, const ixa_launch* launch, WorkspaceSize size,
         Signature& signature);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch() = default;

  const Call& call() const { return call_; }
  void throw_unrecorded_faults() const { throw_if_faulty(own_faults_); }

 private:
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };

  void place_workspace(const Tensor& given, WorkspaceSize size);

  Call call_;
  std::unique_ptr<void, Free> own_workspace_;
  uint64_t own_faults_[2] = {};
};

// With the slack to align any workspace.
WorkspaceSize public_size(WorkspaceSize size);

template <typename Args, typename Params>
ixa_status run_operator(ixa_operator op, Params (*check)(Signature&, const Args&),
                        const ixa_context* context, const Args* args, const ixa_launch* launch) {
  return guarded(operator_name(op), [&] {
    const Device& device = checked(context).device;
    Signature signature(device, Signature::Data::kNeeded);
    const Params params = check(signature, read_sized("args", args));
    const Launch checked_launch(op, *context, launch, workspace_size(device, params), signature);
    const cuda::CurrentDevice current(device);
    run(checked_launch.call(), params);
    checked_launch.throw_unrecorded_faults();
  });
}

template <typename Args, typename Params>
ixa_status size_operator(ixa_operator op, Params (*check)(Signature&, const Args&),
                         const ixa_context* context, const Args* args, int64_t* minimum,
                         int64_t* preferred) {
  return guarded(operator_name(op), [&] {
    const Device& device = checked(context).device;
    Signature signature(device, Signature::Data::kMayBeNull);
    const WorkspaceSize size =
        public_size(workspace_size(device, check(signature, read_sized("args", args))));
    if (minimum != nullptr) *minimum = size.minimum;
    if (preferred != nullptr) *preferred = size.preferred;
  });
}

template <typename Args, typename Params>
ixa_status name_kernel(ixa_operator op, Params (*check)(Signature&, const Args&),
                       const ixa_context* context, const Args* args, const char** name) {
  return guarded(operator_name(op), [&] {
    const Device& device = checked(context).device;
    require(name != nullptr, "name: expected somewhere to put it, got NULL");
    Signature signature(device, Signature::Data::kMayBeNull);
    const Params params = check(signature, read_sized("args", args));
    Call call;
    call.device = device;
    call.workspace.size = workspace_size(device, params).preferred;
    *name = kernel_name(call, params);
  });
}

}  // namespace ixa::capi

// Defines ixa_<name>, ixa_<name>_workspace and ixa_<name>_kernel from ixa::capi::check_<name>.
#define IXA_DEFINE_OPERATOR(name, op)                                                          \
  ixa_status ixa_##name(const ixa_context* context, const ixa_##name##_args* args,             \
                        const ixa_launch* launch) {                                            \
    return ixa::capi::run_operator(op, ixa::capi::check_##name, context, args, launch);        \
  }                                                                                            \
  ixa_status ixa_##name##_workspace(const ixa_context* context, const ixa_##name##_args* args, \
                                    int64_t* minimum, int64_t* preferred) {                    \
    return ixa::capi::size_operator(op, ixa::capi::check_##name, context, args, minimum,       \
                                    preferred);                                                \
  }                                                                                            \
  ixa_status ixa_##name##_kernel(const ixa_context* context, const ixa_##name##_args* args,    \
                                 const char** kernel) {                                        \
    return ixa::capi::name_kernel(op, ixa::capi::check_##name, context, args, kernel);         \
  }
