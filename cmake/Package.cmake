# Installs the headers, the library and a relocatable CMake package. A wheel holds the same tree.
include(CMakePackageConfigHelpers)

install(TARGETS polykern_core EXPORT polykern
        LIBRARY DESTINATION lib NAMELINK_SKIP INCLUDES DESTINATION include include/polykern/external)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # For -lpolykern. It is a linker script, because a wheel would turn a link into a second copy.
  file(GENERATE OUTPUT linking/libpolykern.so
       CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:polykern_core>)\n")
  install(FILES ${PROJECT_BINARY_DIR}/linking/libpolykern.so DESTINATION lib)
endif()
install(DIRECTORY core/include/ DESTINATION include)
install(FILES ${DLPACK_INCLUDE_DIR}/dlpack/dlpack.h DESTINATION include/polykern/external/dlpack)
install(EXPORT polykern NAMESPACE polykern:: FILE polykern-config.cmake
        DESTINATION lib/cmake/polykern)
write_basic_package_version_file(polykern-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/polykern-config-version.cmake DESTINATION lib/cmake/polykern)
