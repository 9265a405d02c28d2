# Finds the header-only libraries, which come as Python packages.

# Sets <name>_INCLUDE_DIR to POLYKERN_<name>_DIR, or else to `folder` of the Python module `module`.
function(polykern_find_headers name header package module folder)
  set(found ${POLYKERN_${name}_DIR})
  if(NOT found)
    find_package(Python COMPONENTS Interpreter QUIET)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
              "from importlib.util import find_spec; print(find_spec('${module}').submodule_search_locations[0])"
      OUTPUT_VARIABLE module_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    set(found ${module_dir}/${folder})
  endif()
  if(NOT EXISTS ${found}/${header})
    message(FATAL_ERROR "${header} was not found. Run `pip install ${package}`, or pass "
                        "-DPOLYKERN_${name}_DIR=<the folder that holds it>.")
  endif()
  set(${name}_INCLUDE_DIR ${found} PARENT_SCOPE)
endfunction()

polykern_find_headers(DLPACK dlpack/dlpack.h apache-tvm-ffi tvm_ffi include)
if(POLYKERN_HAS_CUDA)
  polykern_find_headers(CUTLASS cutlass/cutlass.h nvidia-cutlass==4.2.0.0 cutlass_library source/include)
endif()
