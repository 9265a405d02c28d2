# Installs the notices of the third-party code that is compiled in, from the packages that hold it.

# `folder` is where the code was found. The package's metadata lies beside one of its parents.
function(polykern_install_notices package folder)
  string(REPLACE "-" "_" stem ${package})
  foreach(level RANGE 6)
    file(GLOB notices LIST_DIRECTORIES false
         ${folder}/${stem}-*.dist-info/licenses/* ${folder}/dist-info/${stem}-*.dist-info/licenses/*
         ${folder}/LICENSE* ${folder}/NOTICE* ${folder}/EULA*)
    if(notices)
      install(FILES ${notices} DESTINATION notices/${package})
      return()
    endif()
    cmake_path(GET folder PARENT_PATH folder)
  endforeach()
  message(WARNING "No notice was found for ${package}. Add it before you distribute this build.")
endfunction()

polykern_install_notices(apache-tvm-ffi ${DLPACK_INCLUDE_DIR})
if(SKBUILD)
  polykern_install_notices(nanobind ${nanobind_DIR})
endif()
if(POLYKERN_HAS_CUDA)
  polykern_install_notices(nvidia-cutlass ${CUTLASS_INCLUDE_DIR})
  polykern_install_notices(nvidia-cuda-runtime ${CUDAToolkit_BIN_DIR})
  polykern_install_notices(nvidia-cuda-cccl ${CUDAToolkit_BIN_DIR})
endif()
