# For each emulated target, a copy of the Python module whose GPU kernels run on the CPU.
find_package(Boost CONFIG REQUIRED COMPONENTS context)

get_target_property(gpu_sources polykern_hip SOURCES)
set_source_files_properties(${gpu_sources} PROPERTIES LANGUAGE CXX)
file(GLOB binding_sources ${PROJECT_SOURCE_DIR}/bindings/*.cpp)

function(emulate target wave_size)
  set(module emulated_${target})
  nanobind_add_module(${module} BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS
                      scheduler.cpp ${gpu_sources} ${binding_sources})
  set_target_properties(${module} PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${target})
  target_include_directories(${module} BEFORE PRIVATE .)
  target_compile_definitions(${module} PRIVATE __${target}__
    POLYKERN_WAVE_SIZE=${wave_size} POLYKERN_EMULATED_TARGET="${target}")
  # A GPU faults on a misaligned access, so the emulator does too.
  target_compile_options(${module} PRIVATE -O1 -w -fno-strict-aliasing -mf16c
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  target_link_libraries(${module} PRIVATE polykern_host_objects Boost::context)
endfunction()

set_source_files_properties(scheduler.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=alignment")
emulate(gfx90a 64)
emulate(gfx1030 32)
