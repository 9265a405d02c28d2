cmake_minimum_required(VERSION 3.20)
project(plain LANGUAGES CXX)

find_package(polykern 0.1 REQUIRED)
add_executable(plain main.cpp)
target_link_libraries(plain PRIVATE polykern::core)

# Only for the program's own stream and memory: polykern's headers need no CUDA.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(plain PRIVATE WITH_CUDA)
  target_link_libraries(plain PRIVATE CUDA::cudart_static)
endif()
