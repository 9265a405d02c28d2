cmake_minimum_required(VERSION 3.24)
project(kda_from_c LANGUAGES C)

find_package(polykern 0.1 REQUIRED)
add_executable(kda kda.c)
set_target_properties(kda PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(kda PRIVATE -Wall -Wextra -pedantic-errors)
target_link_libraries(kda PRIVATE polykern::core m)
