if not have_cuda
  common_sources += files('runtime/runtime_absent.cpp')
  cuda_deps = []
  subdir_done()
endif

cuda_deps = [dependency('cuda', modules: ['cudart_static'], static: true)]

# Every architecture gets the same sources; Hopper also gets its own. A GPU that is not listed
# compiles sm_80's PTX when a context is created.
architectures = get_option('gpu_architectures')
common_flags = []
foreach architecture : architectures
  common_flags += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach
if '80' in architectures
  common_flags += '-gencode=arch=compute_80,code=compute_80'
endif

cuda_targets = [
  ['sm80', common_flags, files('attention/partials.cu', 'runtime/runtime.cu') + cuda_sources],
  ['sm90a', ['-gencode=arch=compute_90a,code=sm_90a', '-DIXA_SM90A'], sm90_sources],
]
cuda_flags = ['-Xcompiler=-fvisibility=hidden', '--expt-relaxed-constexpr']
if architectures.length() > 1
  cuda_flags += '--compress-mode=size'
endif
if get_option('nvcc_werror')
  cuda_flags += '--Werror=all-warnings'
endif

foreach target : cuda_targets
  kernel_objects += static_library(
    'cuda_' + target[0],
    target[2],
    cuda_args: target[1] + cuda_flags,
    include_directories: root_include,
    build_by_default: false,
  ).extract_all_objects(recursive: false)
endforeach
