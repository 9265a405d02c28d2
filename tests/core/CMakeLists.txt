file(GLOB tests CONFIGURE_DEPENDS test_*.cpp)
foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE polykern_objects)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endforeach()

if(CMAKE_CROSSCOMPILING_EMULATOR)
  target_compile_definitions(test_thread_pool PRIVATE POLYKERN_UNDER_QEMU)
endif()

file(GLOB calls CONFIGURE_DEPENDS calls/*.cpp)
target_sources(test_outputs PRIVATE ${calls})
target_include_directories(test_outputs PRIVATE .)

if(CMAKE_BUILD_TYPE STREQUAL "Release")
  foreach(isa ${POLYKERN_ISAS})
    add_test(NAME isa_isolation_${isa}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:polykern_${isa}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/isa_isolation.cmake)
  endforeach()
endif()
