#!/usr/bin/env bash
# run.sh TESTS IMITATING_LIBRARY REPORTS [IMITATION...]: runs the CUDA tiers' tests on a Hopper GPU
# as each imitation, sharded over the cores. An imitation is a name in imitation.cpp, one_block or ptx.
# IXA_TEST_FILTER, a GoogleTest pattern without the tier, narrows the tests.
set -euo pipefail
tests=$1 library=$2 reports=$3
shift 3
[[ $# == 0 ]] && set -- a100 a10 l40s h100_slice b200 rtx_pro_6000 one_block ptx
cores=$(env -u OMP_NUM_THREADS nproc)  # nproc would report that limit.
shards=$(( (cores + $# - 1) / $# ))
export IXA_TEST_REQUIRE_GPU=1 OMP_NUM_THREADS=1

imitate() {
  local tier=sm_80
  export IXA_TEST_GPU=$1
  case $1 in
    h*) tier=sm_90a ;;
    one_block) tier='sm_*' IXA_TEST_GPU=h100; export IXA_TEST_ONE_BLOCK=1 ;;
    ptx) export IXA_TEST_GPU=a100 CUDA_FORCE_PTX_JIT=1 CUDA_CACHE_DISABLE=1 ;;  # Each shard compiles.
  esac
  seq 0 $((shards - 1)) | GTEST_TOTAL_SHARDS=$shards xargs -P 0 -I @@ \
    env GTEST_SHARD_INDEX=@@ LD_PRELOAD="$library" "$tests" --gtest_brief=1 \
    --gtest_filter="${IXA_TEST_FILTER:-*}/$tier" --gtest_output="xml:$reports/$1-@@.xml"
}

jobs=()
for imitation; do
  imitate "$imitation" 2>&1 | sed -u "s/^/$imitation: /" &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
