project(
  'indexattn',
  'c',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.12',
  default_options: {
    'buildtype': 'release',
    'b_ndebug': 'if-release',
    'c_std': 'c99',
    'cpp_std': 'c++20',
    'cuda_std': 'c++20',
    'warning_level': '2',
    'pkgconfig.relocatable': true,
  },
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
root_include = include_directories('.')

# GCC 12 sees overlapping copies in every std::string concatenation (GCC bug 105651).
if cpp.get_id() == 'gcc' and cpp.version().startswith('12.')
  add_project_arguments('-Wno-restrict', language: 'cpp')
endif

have_cuda = add_languages('cuda', required: get_option('cuda'), native: false)
if have_cuda
  nvcc_version = meson.get_compiler('cuda').version()
  if nvcc_version.version_compare('<12.8')
    error(f'The CUDA kernels need nvcc 12.8 or later, but this is @nvcc_version@.',
          'Put a newer one on PATH, or build for the CPU alone with -Dcuda=disabled.')
  endif
  add_project_arguments('-DIXA_HAVE_CUDA', language: ['cpp', 'cuda'])
endif

# Where two equal temporaries share a place on the stack, GCC 12 may drop the second's stores and
# then move its loads ahead of the first's. On AArch64 that gave index_select a wild pointer.
if cpp.get_id() == 'gcc'
  add_project_arguments('-fstack-reuse=named_vars', language: 'cpp')
  add_project_arguments('-Xcompiler=-fstack-reuse=named_vars', language: 'cuda')
endif

# The static library keeps its inner symbols to itself, which GNU unique symbols would resist.
wants_static = get_option('default_library') != 'shared'
wants_shared = get_option('default_library') != 'static'
if wants_static and cpp.get_id() == 'gcc'
  add_project_arguments('-fno-gnu-unique', language: 'cpp')
  add_project_arguments('-Xcompiler=-fno-gnu-unique', language: 'cuda')
endif

# Package metadata misreports DLPack's version, so ask the header itself.
dlpack_probe = '''#include <dlpack/dlpack.h>
static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "");'''
if cpp.compiles(dlpack_probe, name: 'DLPack 1.3 in the system headers')
  dlpack_args = []
else
  tvm_ffi_config = find_program('tvm-ffi-config', required: false, native: true)
  if not tvm_ffi_config.found()
    error('DLPack 1.3 is needed: install its header, or `pip install apache-tvm-ffi`')
  endif
  dlpack_dir = run_command(tvm_ffi_config, '--dlpack-includedir', check: true).stdout().strip()
  dlpack_args = ['-isystem', dlpack_dir]
endif
dlpack_dep = declare_dependency(compile_args: dlpack_args)

subdir('impl')
subdir('capi')
subdir('capi/package')
if get_option('python').allowed()
  subdir('bindings/python')
endif
if get_option('tests').disable_auto_if(meson.is_subproject()).allowed()
  subdir('tests')
endif
