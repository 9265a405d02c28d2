# Generates the files that share out a kernel template's instances, so that each is quick to compile.

# For a family's instances.cmake. Each argument after `declaration` makes one file, and lists the
# template arguments that stand for @ in it. The files are appended to `instance_sources`.
function(polykern_instantiate header declaration)
  cmake_path(GET CMAKE_CURRENT_LIST_DIR FILENAME family)
  cmake_path(REMOVE_EXTENSION header OUTPUT_VARIABLE stem)
  foreach(group ${ARGN})
    set(text "#include \"ops/${family}/${header}\"\nnamespace polykern::${family} {\n")
    string(REPLACE " " ";" instances ${group})
    foreach(arguments ${instances})
      string(REPLACE @ ${arguments} instance "${declaration}")
      string(APPEND text "template ${instance};\n")
    endforeach()
    list(GET instances 0 first)
    string(MAKE_C_IDENTIFIER ${stem}_${first} name)
    set(source ${CMAKE_CURRENT_BINARY_DIR}/instances/${family}/${name}.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT "${text}}\n" @ONLY)
    list(APPEND instance_sources ${source})
  endforeach()
  set(instance_sources ${instance_sources} PARENT_SCOPE)
endfunction()
