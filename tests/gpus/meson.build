# The library's own objects again, with some of their calls of the CUDA runtime sent elsewhere.
library_objects = [indexattn_lib.extract_all_objects(recursive: false), kernel_objects, amx_objects]
imitation_include = [root_include, public_include, include_directories('..')]

# CUDA 12's headers rename cudaGetDeviceProperties to its _v2.
wrap_launches = [
  '-Wl,--wrap=cudaGetDeviceProperties,--wrap=cudaGetDeviceProperties_v2',
  '-Wl,--wrap=cudaFuncGetAttributes,--wrap=cudaFuncSetAttribute',
  '-Wl,--wrap=cudaLaunchKernelExC,--wrap=cudaOccupancyMaxActiveClusters',
]
wrap_devices = [
  '-Wl,--wrap=__cudaRegisterFunction,--wrap=cudaGetDriverEntryPointByVersion',
  '-Wl,--wrap=cudaGetDeviceCount,--wrap=cudaSetDevice,--wrap=cudaGetSymbolAddress',
  '-Wl,--wrap=cudaDeviceGetAttribute',
]

# run.sh loads it ahead of the real library.
shared_library(
  'indexattn_imitating',
  'imitation.cpp',
  'on_hopper.cpp',
  objects: library_objects,
  include_directories: imitation_include,
  dependencies: [cpu_deps, cuda_deps],
  link_args: wrap_launches + ['-Wl,--version-script=' + exports_map],
  link_language: 'cpp',
  build_by_default: false,
)

executable(
  'launch_tests',
  'launches_test.cpp',
  'imitation.cpp',
  'on_paper.cpp',
  objects: library_objects + [test_support.extract_all_objects(recursive: false)],
  cpp_args: test_args,
  include_directories: imitation_include,
  dependencies: [gtest_dep, dlpack_dep, cpu_deps, cuda_deps],
  link_args: wrap_launches + wrap_devices,
  link_language: 'cpp',
  build_by_default: false,
  override_options: {'optimization': '1'},
)
