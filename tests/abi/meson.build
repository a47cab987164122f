frozen_client = executable(
  'frozen_client',
  'frozen_client.c',
  link_with: indexattn_lib,
  dependencies: dlpack_dep,
)
test('frozen_client', frozen_client, suite: 'abi')

dlpack_flags = is_variable('dlpack_dir') ? ['-isystem', get_variable('dlpack_dir')] : []
foreach check : ['headers', 'symbols', 'libraries', 'layout', 'types']
  test(check, find_program('python3'), args: [files('check.py'), check, indexattn_lib, dlpack_flags], suite: 'abi')
endforeach
