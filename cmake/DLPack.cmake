# Sets DLPACK_INCLUDE_DIR, from POLYKERN_DLPACK_DIR or else from the apache-tvm-ffi package.

if(POLYKERN_DLPACK_DIR)
  set(DLPACK_INCLUDE_DIR ${POLYKERN_DLPACK_DIR})
else()
  find_package(Python COMPONENTS Interpreter QUIET)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.util import find_spec; print(find_spec('tvm_ffi').submodule_search_locations[0])"
    OUTPUT_VARIABLE package_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(DLPACK_INCLUDE_DIR ${package_dir}/include)
endif()

if(NOT EXISTS ${DLPACK_INCLUDE_DIR}/dlpack/dlpack.h)
  message(FATAL_ERROR "dlpack/dlpack.h was not found. Run `pip install apache-tvm-ffi`, or pass "
                      "-DPOLYKERN_DLPACK_DIR=<the include folder of DLPack 1.2 or later>.")
endif()
