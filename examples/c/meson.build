# meson setup build && meson compile -C build
# It uses an installed indexattn, or else builds the one in subprojects/indexattn.
project('indexattn_examples', 'c')

indexattn = dependency('indexattn')
executable('layer', 'layer.c', dependencies: indexattn)
executable('engine', 'engine.c', dependencies: indexattn)
