# The suite again, on a copy of the library whose products of pairs need only AVX-512. Its avx512
# tier takes them, as on AMD's processors.
emulated_objects = []
foreach tier : [['avx512_bf16', bf16_sources], ['amx', amx_tier_sources]]
  emulated_objects += static_library(
    'emulated_' + tier[0],
    tier[1],
    cpp_args: [
      '-DIXA_TIER=' + tier[0],
      '-DIXA_AMX_EMULATION="tests/emulation/amx_instructions.h"',
      '-DIXA_BF16_EMULATION="tests/emulation/bf16_instructions.h"',
    ]
    + cpu_kernel_flags
    + avx512_flags,
    include_directories: root_include,
    gnu_symbol_visibility: 'inlineshidden',
    build_by_default: false,
  ).extract_all_objects(recursive: false)
endforeach

emulated_amx_lib = shared_library(
  'indexattn_emulated_amx',
  objects: [indexattn_lib.extract_all_objects(recursive: false), kernel_objects, emulated_objects],
  dependencies: [cpu_deps, cuda_deps],
  link_language: 'cpp',
)

emulated_amx_tests = executable(
  'emulated_amx_tests',
  objects: [
    indexattn_tests.extract_all_objects(recursive: false),
    test_support.extract_all_objects(recursive: false),
  ],
  link_with: emulated_amx_lib,
  dependencies: [gtest_dep, cpu_deps, cuda_deps],
  link_language: 'cpp',
)

foreach tier : ['avx512', 'amx']
  test(
    'emulated_' + tier,
    emulated_amx_tests,
    args: ['--gtest_brief=1', '--gtest_filter=*Attention*/@0@:IndexS*/@0@:Layer*/@0@'.format(tier)],
    protocol: 'gtest',
    timeout: 1800,
  )
endforeach
