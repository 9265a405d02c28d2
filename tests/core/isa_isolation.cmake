# A function that two instruction sets' objects both define may be linked from either, and then
# crashes older CPUs. So every function that they export must have the set in its name.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]*" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "No functions were found in ${OBJECTS}")
endif()
list(FILTER functions EXCLUDE REGEX "3IsaE[0-9]E")  # As Isa is mangled.
if(functions)
  message(FATAL_ERROR "Shared between instruction sets: ${functions}")
endif()
