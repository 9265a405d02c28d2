find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS
                    module.cpp call.cpp)
target_link_libraries(_native PRIVATE polykern::core)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Keeps our copy of the CUDA runtime apart from the frameworks' own.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _native LIBRARY DESTINATION polykern COMPONENT python)
