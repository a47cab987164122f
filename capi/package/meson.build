# What a C user gets besides the shared library: headers, the static library, and the files by
# which pkg-config and CMake find them.
public_headers = files(
  '../include/indexattn/attention.h',
  '../include/indexattn/core.h',
  '../include/indexattn/indexattn.h',
  '../include/indexattn/indexer.h',
  '../include/indexattn/metadata.h',
  '../include/indexattn/rows.h',
  '../include/indexattn/tensor.h',
  '../include/indexattn/topk.h',
)
install_headers(public_headers, subdir: 'indexattn')

# Our headers need the DLPack header that the build used, so it goes beside them.
included_files = run_command(
  cpp.cmd_array(), dlpack_args, '-M', '-include', 'dlpack/dlpack.h', '-xc++', '/dev/null',
  check: true,
).stdout().split()
foreach path : included_files
  if path.endswith('dlpack/dlpack.h')
    dlpack_header = path
  endif
endforeach
install_headers(dlpack_header, subdir: 'dlpack')

runtime_libraries = ['stdc++', cpp.get_id() == 'gcc' ? 'gomp' : 'omp', 'm', 'dl', 'rt', 'pthread']
runtime_flags = []
foreach name : runtime_libraries
  runtime_flags += '-l' + name
endforeach

# The archive holds one object, linked as the shared library is: baseline code first, CUDA's runtime
# inside, and only ixa_* visible. Separate objects would let a host's linker take our AVX-512 copy
# of an inline function for its own.
if wants_static
  linker = [cpp.cmd_array(), '-r', '-nostdlib', '-Wl,--force-group-allocation']
  if have_cuda
    # nvcc drives the same link, since it knows where its runtime lies.
    linker = [
      meson.get_compiler('cuda').cmd_array(),
      '--no-device-link', '--cudart=none', '--cudadevrt=none', '-lcudart_static',
      '-Xcompiler=-r,-nostdlib', '-Xlinker=--force-group-allocation',
    ]
  endif
  joined = custom_target(
    input: [indexattn_lib.extract_all_objects(recursive: false), kernel_objects, amx_objects],
    output: 'joined.o',
    command: [linker, '-o', '@OUTPUT@', '@INPUT@'],
  )
  sealed = custom_target(
    input: joined,
    output: 'indexattn.o',
    command: [
      find_program('objcopy'), '--wildcard', '--keep-global-symbol=ixa_*', '@INPUT@', '@OUTPUT@',
    ],
  )
  indexattn_static = static_library('indexattn', sealed, link_language: 'c', install: true)
  static_dep = declare_dependency(
    link_with: indexattn_static,
    link_args: runtime_flags,
    include_directories: public_include,
    dependencies: dlpack_dep,
  )
  meson.override_dependency('indexattn', static_dep, static: true)
endif

import('pkgconfig').generate(
  name: 'indexattn',
  description: 'The operators of DeepSeek Sparse Attention, on CPU and CUDA',
  libraries: ['-L${libdir}', '-lindexattn'] + (wants_shared ? [] : runtime_flags),
  libraries_private: runtime_flags,
)

cmake_dir = get_option('prefix') / get_option('libdir') / 'cmake/indexattn'
foreach name : ['indexattnConfig.cmake', 'indexattnConfigVersion.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {
      'VERSION': meson.project_version(),
      'MAJOR': meson.project_version().split('.')[0],
      'HAS_SHARED': wants_shared.to_int(),
      'HAS_STATIC': wants_static.to_int(),
      'RUNTIME_LIBRARIES': ';'.join(runtime_libraries),
      'INCLUDE_DIR': fs.relative_to(get_option('prefix') / get_option('includedir'), cmake_dir),
    },
    install_dir: cmake_dir,
    install_tag: 'devel',
  )
endforeach
