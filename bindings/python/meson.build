# The build folder holds the whole package, so PYTHONPATH=<build>/bindings/python imports it.
python = import('python').find_installation(pure: false)
swig = find_program('swig', version: '>=4.5')
package_dir = python.get_install_dir() / 'indexattn'

generate = [python, '-B', '-m', 'bindings.generator']
generator_options = {
  'env': {'PYTHONPATH': meson.project_source_root()},
  'depend_files': [
    public_headers,
    files(
      '../generator/ctypes_module.py',
      '../generator/docstrings.py',
      '../generator/headers.py',
      '../generator/python.py',
    ),
  ],
}

operators_interface = custom_target(
  output: 'operators.i',
  command: [generate, 'swig', '@OUTPUT@'],
  kwargs: generator_options,
)

ctypes_declarations = custom_target(
  output: 'capi.py',
  command: [generate, 'ctypes', '@OUTPUT@'],
  install: true,
  install_dir: package_dir,
  install_tag: 'python-runtime',
  kwargs: generator_options,
)

swig_output = custom_target(
  input: operators_interface,
  output: ['operators_wrap.cpp', 'operators.py'],
  command: [
    swig, '-python', '-c++', '-I' + meson.current_source_dir() / 'native',
    '-o', '@OUTPUT0@', '@INPUT@',
  ],
  depend_files: files('native/module.i', 'native/runtime.h'),
  install: true,
  install_dir: [false, package_dir],
  install_tag: [false, 'python-runtime'],
)

# A wheel cannot hold links, so the package has the library under its SONAME.
packaged_library = custom_target(
  input: indexattn_lib,
  output: 'libindexattn.so.' + meson.project_version().split('.')[0],
  command: ['cp', '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: package_dir,
  install_tag: 'python-runtime',
)

extension = python.extension_module(
  '_operators',
  swig_output[0],
  files(
    'native/call.cpp',
    'native/object.cpp',
    'native/runtime.cpp',
    'native/tensor.cpp',
    'native/torch_rules.cpp',
  ),
  include_directories: 'native',
  dependencies: [indexattn_dep, dependency('dl')],
  cpp_args: ['-Wno-missing-field-initializers', '-Wno-unused-parameter'],
  build_rpath: '$ORIGIN',
  install_rpath: '$ORIGIN',
  limited_api: '3.10',
  subdir: 'indexattn',
  install_tag: 'python-runtime',
  install: true,
)

install_subdir(
  'indexattn',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: '__pycache__',
)
install_data(
  public_headers,
  install_dir: package_dir / 'include/indexattn',
  install_tag: 'python-runtime',
)
# DLPack's licence asks to travel with its header. A wheel's build always has apache-tvm-ffi.
dlpack_licence = run_command(
  python, '-c',
  'from importlib.metadata import files;'
  + 'print(*(f.locate() for f in files("apache-tvm-ffi") if f.match("*.dist-info/*/LICENSE")))',
  check: is_variable('dlpack_dir'),
).stdout().strip()
install_data(
  dlpack_header,
  dlpack_licence == '' ? [] : ['dlpack/NOTICE', dlpack_licence],
  install_dir: package_dir / 'include/dlpack',
  install_tag: 'python-runtime',
)

# Links rather than copies, so that only a new Python file needs a build.
custom_target(
  input: [swig_output[1], ctypes_declarations, extension, packaged_library],
  output: 'indexattn',
  command: [
    'sh', '-ec',
    'mkdir -p "$1/include/dlpack"; cp -rsf "$2/indexattn/." "$1"; cp -rsf "$3" "$1/include"; '
    + 'ln -sf "$4" "$1/include/dlpack"; package=$1; shift 4; ln -srf "$@" "$package"',
    'sh', '@OUTPUT@', meson.current_source_dir(),
    meson.project_source_root() / 'capi/include/indexattn', dlpack_header, '@INPUT@',
  ],
  build_always_stale: true,
  build_by_default: true,
)
