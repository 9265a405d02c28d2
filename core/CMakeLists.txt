# A source's place picks its target. In ops/, gemm/ and math/, cpu/ and cpu*.cpp are compiled once for each
# instruction set. Any .cu is for every GPU, but those in cuda/ are for NVIDIA's, and sm90/ for Hopper.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB cpu_kernels CONFIGURE_DEPENDS src/ops/*/cpu*.cpp src/ops/*/cpu/*.cpp src/*/cpu/*.cpp)
list(REMOVE_ITEM host_sources ${cpu_kernels})

file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS src/*.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS src/ops/*/sm90/*.cu src/gemm/sm90/*.cu)
file(GLOB cuda_sources CONFIGURE_DEPENDS src/ops/*/cuda/*.cu src/gemm/cuda/*.cu src/gpu/arch/cuda/*.cu)
list(REMOVE_ITEM portable_sources ${hopper_sources} ${cuda_sources})

include(Instances)
file(GLOB instance_lists CONFIGURE_DEPENDS src/ops/*/instances.cmake)
foreach(instance_list ${instance_lists})
  include(${instance_list})
endforeach()
foreach(source ${instance_sources})
  if(source MATCHES "/sm90_[^/]*$")
    list(APPEND hopper_sources ${source})
  else()
    list(APPEND portable_sources ${source})
  endif()
endforeach()

# Every device must round IoU alike, so NMS fuses no multiplication with an addition.
set_source_files_properties(src/ops/nms/cpu.cpp src/ops/nms/gpu.cu PROPERTIES
  COMPILE_OPTIONS $<IF:$<COMPILE_LANGUAGE:CUDA>,--fmad=false,-ffp-contract=off>)

add_library(polykern_settings INTERFACE)
target_include_directories(polykern_settings INTERFACE include src)
target_include_directories(polykern_settings SYSTEM INTERFACE ${DLPACK_INCLUDE_DIR})
target_compile_definitions(polykern_settings INTERFACE
  POLYKERN_VERSION="${PROJECT_VERSION}"
  POLYKERN_CUDA=$<BOOL:${POLYKERN_HAS_CUDA}> POLYKERN_HIP=$<BOOL:${POLYKERN_HAS_HIP}>
  POLYKERN_GPU=$<OR:$<BOOL:${POLYKERN_HAS_CUDA}>,$<BOOL:${POLYKERN_HAS_HIP}>>)
target_compile_options(polykern_settings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)
find_package(Threads REQUIRED)
target_link_libraries(polykern_settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

# The library's object files. Tests of its internals link these themselves.
add_library(polykern_host_objects INTERFACE)
add_library(polykern_objects INTERFACE)
target_link_libraries(polykern_host_objects INTERFACE polykern_settings)
target_link_libraries(polykern_objects INTERFACE polykern_host_objects)

function(polykern_add_objects name group)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE polykern_settings)
  target_sources(${group} INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

polykern_add_objects(polykern_host polykern_host_objects ${host_sources})
foreach(isa ${POLYKERN_ISAS})
  polykern_add_objects(polykern_${isa} polykern_host_objects ${cpu_kernels})
  target_compile_definitions(polykern_${isa} PRIVATE POLYKERN_ISA=${isa})
  target_compile_options(polykern_${isa} PRIVATE
    ${POLYKERN_FLAGS_${isa}} -ffp-contract=fast -fno-math-errno -Wno-psabi)
endforeach()

if(POLYKERN_HAS_CUDA)
  polykern_add_objects(polykern_cuda polykern_objects ${portable_sources} ${cuda_sources})
  polykern_add_objects(polykern_hopper polykern_objects ${hopper_sources})
  # Only sm_90 runs these, so they are built for nothing else.
  set_target_properties(polykern_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  foreach(target polykern_cuda polykern_hopper)
    target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
    # CUTLASS's assertions are calls, which would make its products wait for each other.
    target_compile_definitions(${target} PRIVATE NDEBUG)
    target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  endforeach()
  target_link_libraries(polykern_objects INTERFACE CUDA::cudart_static)
elseif(POLYKERN_HAS_HIP)
  set_source_files_properties(${portable_sources} PROPERTIES LANGUAGE HIP)
  polykern_add_objects(polykern_hip polykern_objects ${portable_sources})
  target_compile_definitions(polykern_hip PRIVATE POLYKERN_WAVE_SIZE=${POLYKERN_WAVE_SIZE})
  # Kernels read shared memory under several types.
  target_compile_options(polykern_hip PRIVATE -fno-strict-aliasing)
  # nvcc includes its runtime's header in every file by itself.
  target_compile_options(polykern_hip PRIVATE "SHELL:-include hip/hip_runtime.h")
endif()

add_library(polykern_core SHARED)
add_library(polykern::core ALIAS polykern_core)
file(STRINGS include/polykern/c_api.h abi_line REGEX "define POLYKERN_ABI_VERSION")
string(REGEX MATCH "[0-9]+" abi_version "${abi_line}")
set_target_properties(polykern_core PROPERTIES
  OUTPUT_NAME polykern EXPORT_NAME core SOVERSION ${abi_version})
target_compile_features(polykern_core PUBLIC cxx_std_20)
target_include_directories(polykern_core PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_include_directories(polykern_core SYSTEM PUBLIC $<BUILD_INTERFACE:${DLPACK_INCLUDE_DIR}>)
target_link_libraries(polykern_core PRIVATE polykern_objects)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Keeps our copy of the CUDA runtime apart from the frameworks' own.
  target_link_options(polykern_core PRIVATE LINKER:--exclude-libs,ALL)
endif()
