# cmake -S . -B build -DCMAKE_PREFIX_PATH=<where indexattn is installed> && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(indexattn_examples C)

find_package(indexattn 0.1 REQUIRED)

add_executable(layer layer.c)
target_link_libraries(layer PRIVATE indexattn::indexattn)

add_executable(engine engine.c)
target_link_libraries(engine PRIVATE indexattn::indexattn)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(layer_graph layer_graph.c)
  target_link_libraries(layer_graph PRIVATE indexattn::indexattn CUDA::cudart_static)
endif()
