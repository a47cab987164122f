common_sources += files('runtime/processor.cpp', 'runtime/scratch.cpp', 'runtime/threads.cpp')
cpu_deps = [dependency('openmp', language: 'cpp')]

# What the operators share is built for every tier too.
amx_sources += files(
  'attention/attention.cpp',
  'attention/merging.cpp',
  'products/packing.cpp',
  'rows/rows.cpp',
  'products/tile_products.cpp',
  'products/turned_logits.cpp',
)
avx512_sources += files('rows/encode.cpp', 'rows/normaliser.cpp')
avx512_sources += files('products/direct_products.cpp', 'products/products_fma.cpp', 'rows/rotator.cpp')
bf16_sources = amx_sources + files('products/products_fma.cpp')
amx_tier_sources = amx_sources + files('products/products_amx.cpp')

avx2_flags = ['-mavx2', '-mfma', '-mf16c', '-mbmi', '-mbmi2', '-mpopcnt']
avx512_flags = avx2_flags + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
bf16_flags = avx512_flags + ['-mavx512bf16']
amx_flags = bf16_flags + ['-mamx-tile', '-mamx-bf16']

cpu_tiers = [['portable', [], portable_sources + avx512_sources + amx_sources]]
if host_machine.cpu_family() == 'x86_64'
  cpu_tiers += [
    ['avx2', avx2_flags, avx512_sources + amx_sources],
    ['avx512', avx512_flags, avx512_sources + amx_sources + files('products/fp4_products.cpp')],
    ['avx512_bf16', bf16_flags, bf16_sources],
    ['amx', amx_flags, amx_tier_sources],
  ]
endif

# A multiplication and an addition fuse only where the source says so. Otherwise two inlined copies
# of one formula could round differently, and a result would depend on the path that its row took.
cpu_kernel_flags = ['-ffp-contract=off', '-fno-math-errno']

# The objects that multiply pairs of bf16 stand apart, so that the tests can link others in their place.
amx_objects = []
foreach tier : cpu_tiers
  tier_objects = static_library(
    'cpu_' + tier[0],
    tier[2],
    cpp_args: ['-DIXA_TIER=' + tier[0]] + cpu_kernel_flags + tier[1],
    include_directories: root_include,
    gnu_symbol_visibility: 'inlineshidden',
    build_by_default: false,
  ).extract_all_objects(recursive: false)
  if tier[0] in ['avx512_bf16', 'amx']
    amx_objects += tier_objects
  else
    kernel_objects += tier_objects
  endif
endforeach
