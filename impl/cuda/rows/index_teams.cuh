// The choice of a team for index keys and queries.
#pragma once

#include "impl/cuda/rows/rotate.cuh"

namespace ixa::cuda {

// What a call's own tensors allow, apart from its rotation.
struct HeadFormats {
  int dim;
  bool aligned;
  bool model;
};

// Whether a part of a warp can hold the head. If not, a block does.
inline bool fits_warp(HeadFormats formats, const Rotation& rotation) {
  return formats.aligned && formats.dim <= LaneTeam::kStretch &&
         rotates_as_runs(rotation, formats.dim);
}

// Calls launch_with(team) for the fastest team that fits.
template <int kLongRun, typename Launch>
void choose_team(const Call& call, int64_t heads, HeadFormats formats, const Rotation& rotation,
                 Launch launch_with) {
  // Short runs answer soonest; long ones spend the fewest instructions on a head.
  constexpr int kShortRun = kModelHeadDim / kWarp;
  constexpr int kShortRunHeadsPerSm = 32;
  if (!fits_warp(formats, rotation)) {
    launch_with(BlockTeam());
  } else if (!formats.model || formats.dim != kModelHeadDim || rotation.pairs != kModelPairs ||
             rotation.cos_sin.dtype != DType::kF32) {
    launch_with(LaneTeam());
  } else if (heads <= kShortRunHeadsPerSm * call.device.multiprocessors) {
    launch_with(ModelTeam<kShortRun>());
  } else {
    launch_with(ModelTeam<kLongRun>());
  }
}

}  // namespace ixa::cuda
