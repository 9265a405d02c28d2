cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(polykern VERSION ${version} LANGUAGES CXX)

set(POLYKERN_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO (if nvcc is found)")
set(POLYKERN_DLPACK_DIR "" CACHE PATH "Folder holding dlpack/dlpack.h, 1.2 or later")
set(POLYKERN_CUTLASS_DIR "" CACHE PATH "Folder holding cutlass/cutlass.h, 4.2")
option(POLYKERN_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Toolchain)
include(Headers)

add_subdirectory(core)
if(SKBUILD)
  add_subdirectory(bindings)
endif()
if(POLYKERN_TESTS)
  enable_testing()
  add_subdirectory(tests/core)
endif()
