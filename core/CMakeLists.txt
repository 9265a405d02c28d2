# Sources are found by name: cpu*.cpp is compiled once for each instruction set, *.cu for the GPU.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB cpu_kernels CONFIGURE_DEPENDS src/ops/*/cpu*.cpp)
file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS src/*.cu)
list(REMOVE_ITEM host_sources ${cpu_kernels})

# Every device must round IoU alike, so NMS fuses no multiplication with an addition.
set_source_files_properties(src/ops/nms/cpu.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(src/ops/nms/gpu.cu PROPERTIES COMPILE_OPTIONS --fmad=false)

add_library(polykern_settings INTERFACE)
target_include_directories(polykern_settings INTERFACE include src)
target_include_directories(polykern_settings SYSTEM INTERFACE ${DLPACK_INCLUDE_DIR})
target_compile_definitions(polykern_settings INTERFACE
  POLYKERN_VERSION="${PROJECT_VERSION}" POLYKERN_GPU=$<BOOL:${POLYKERN_HAS_CUDA}>)
target_compile_options(polykern_settings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)

add_library(polykern_core STATIC ${host_sources})
add_library(polykern::core ALIAS polykern_core)
target_compile_features(polykern_core PUBLIC cxx_std_20)
target_include_directories(polykern_core PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_include_directories(polykern_core SYSTEM PUBLIC $<BUILD_INTERFACE:${DLPACK_INCLUDE_DIR}>)
find_package(Threads REQUIRED)
target_link_libraries(polykern_core PRIVATE
  $<BUILD_INTERFACE:polykern_settings> Threads::Threads ${CMAKE_DL_LIBS})

foreach(isa ${POLYKERN_ISAS})
  add_library(polykern_${isa} OBJECT ${cpu_kernels})
  target_link_libraries(polykern_${isa} PRIVATE polykern_settings)
  target_compile_definitions(polykern_${isa} PRIVATE POLYKERN_ISA=${isa})
  target_compile_options(polykern_${isa} PRIVATE
    ${POLYKERN_FLAGS_${isa}} -ffp-contract=fast -fno-math-errno -Wno-psabi)
  target_sources(polykern_core PRIVATE $<TARGET_OBJECTS:polykern_${isa}>)
endforeach()

if(POLYKERN_HAS_CUDA)
  # Only sm_90 runs these, so they are built for nothing else.
  file(GLOB hopper_sources CONFIGURE_DEPENDS src/ops/*/gpu_hopper_*.cu)
  list(REMOVE_ITEM gpu_sources ${hopper_sources})
  add_library(polykern_hopper OBJECT ${hopper_sources})
  set_target_properties(polykern_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(polykern_hopper PRIVATE polykern_settings)
  target_include_directories(polykern_hopper SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  # CUTLASS's assertions are calls, which would make its products wait for each other.
  target_compile_definitions(polykern_hopper PRIVATE NDEBUG)
  set_source_files_properties(src/ops/linear/gpu_ampere_int8.cu PROPERTIES
    COMPILE_OPTIONS "-isystem=${CUTLASS_INCLUDE_DIR}")
  target_sources(polykern_core PRIVATE ${gpu_sources} $<TARGET_OBJECTS:polykern_hopper>)
  target_link_libraries(polykern_core PRIVATE CUDA::cudart_static)
endif()
