capi_sources = files(
  'attention.cpp',
  'barrier.cpp',
  'caches.cpp',
  'compress.cpp',
  'context.cpp',
  'device_helpers.cpp',
  'faults.cpp',
  'heads.cpp',
  'indexer.cpp',
  'indices.cpp',
  'kv_rows.cpp',
  'metadata.cpp',
  'operator.cpp',
  'overlap.cpp',
  'signature.cpp',
  'sparse_attention.cpp',
  'tensor.cpp',
  'topk.cpp',
)

public_include = include_directories('include')
exports_map = meson.current_source_dir() / 'exports.map'

# Baseline code comes first, so that the linker keeps its copy of any shared inline function.
indexattn_lib = shared_library(
  'indexattn',
  capi_sources + common_sources,
  objects: kernel_objects + amx_objects,
  include_directories: [root_include, public_include],
  cpp_args: ['-DIXA_VERSION_TEXT="@0@"'.format(meson.project_version())],
  dependencies: [dlpack_dep, cpu_deps, cuda_deps],
  gnu_symbol_visibility: 'inlineshidden',
  link_language: 'cpp',
  # nodelete: OpenMP's workers outlive a dlclose, and would run code that had been unmapped.
  link_args: ['-Wl,--version-script=' + exports_map, '-Wl,-z,nodelete'],
  link_depends: exports_map,
  version: meson.project_version(),
  build_by_default: wants_shared,
  install: wants_shared,
)

indexattn_dep = declare_dependency(
  link_with: indexattn_lib,
  include_directories: public_include,
  dependencies: dlpack_dep,
)

if wants_shared
  meson.override_dependency('indexattn', indexattn_dep, static: false)
endif
