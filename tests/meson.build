gtest_dep = dependency('gtest', static: true, required: get_option('tests'))
if not gtest_dep.found()
  subdir_done()
endif

# Cases leave fields out of their initialisers on purpose: zero is each field's default.
test_args = ['-Wno-missing-field-initializers']
test_deps = [indexattn_dep, dependency('openmp', required: false), dependency('threads')]

# The references take the suite's time, so only they are optimised.
test_support = static_library(
  'test_support',
  'cases/caches.cpp',
  'cases/entries.cpp',
  'cases/extend_attention.cpp',
  'cases/formats.cpp',
    'cases/index_inputs.cpp',
  'cases/index_scores.cpp',
  'cases/kv_store.cpp',
  'cases/layer.cpp',
  'cases/metadata.cpp',
  'cases/operators.cpp',
  'cases/selection.cpp',
  'cases/softmax.cpp',
  'cases/sparse_attention.cpp',
  'cases/topk.cpp',
  'cases/v4_layer.cpp',
  'support/call.cpp',
  'support/case.cpp',
  'support/device.cpp',
  'support/maker.cpp',
  'support/mismatch.cpp',
  'support/numbers.cpp',
  'support/settings.cpp',
  'support/tensor.cpp',
  cpp_args: test_args + ['-ftree-vectorize'],
  dependencies: test_deps,
  override_options: {'optimization': '2'},
)

test_sources = []
if have_cuda
  # Listed first, so that the call which it captures in a graph is each operator's very first.
  test_sources += files('cuda/graph_test.cpp', 'cuda/producer.cu', 'cuda/streams_test.cpp')
  test_sources += files('cuda/pinned_test.cpp', 'cuda/long_prefill_test.cpp')
  test_deps += dependency('cuda', modules: ['cudart_static'], include_type: 'system')
endif
test_sources += files(
  'context_test.cpp',
  'descriptions_test.cpp',
  'entries_test.cpp',
  'every_operator_test.cpp',
  'extend_attention_test.cpp',
  'extend_masks_test.cpp',
  'grouped_heads_test.cpp',
  'index_formats_test.cpp',
  'index_scores_test.cpp',
  'heads_test.cpp',
  'kv_formats_test.cpp',
  'layer_test.cpp',
  'metadata_test.cpp',
  'refusals_test.cpp',
  'sparse_attention_test.cpp',
  'sparse_division_test.cpp',
  'sparse_formats_test.cpp',
  'stores_test.cpp',
  'suite.cpp',
  'support_test.cpp',
  'thread_pool_test.cpp',
  'topk_blocks_test.cpp',
  'topk_test.cpp',
)

indexattn_tests = executable(
  'indexattn_tests',
  test_sources,
  link_with: test_support,
  cpp_args: test_args,
  dependencies: test_deps + [gtest_dep],
  cuda_args: ['-gencode=arch=compute_80,code=sm_80', '-gencode=arch=compute_90,code=[sm_90,compute_90]'],
  link_language: 'cpp',
  build_rpath: '$ORIGIN:$ORIGIN/..',
  override_options: {'optimization': '0'},
)

# The tiers run side by side, so idle OpenMP workers must not spin.
foreach tier : ['portable', 'avx2', 'avx512', 'amx', 'sm_80', 'sm_90a', 'library']
  test(
    tier,
    indexattn_tests,
    args: ['--gtest_brief=1', '--gtest_filter=' + (tier == 'library' ? 'Library.*' : '*/' + tier)],
    env: {'OMP_WAIT_POLICY': 'passive'},
    protocol: 'gtest',
    suite: 'operators',
    timeout: 1800,
  )
endforeach

if get_option('b_sanitize') == 'none'
  if not meson.is_cross_build()
    subdir('abi')
  endif
elif cpp.get_id() == 'clang'
  executable(
    'fuzz_arguments',
    'fuzz/arguments.cpp',
    link_with: test_support,
    cpp_args: test_args,
    link_args: '-fsanitize=fuzzer',
    dependencies: test_deps,
  )
endif

if have_cuda
  subdir('gpus')
endif

if host_machine.cpu_family() == 'x86_64'
  subdir('emulation')
endif
