cmake_minimum_required(VERSION 3.20)
project(extension LANGUAGES CXX)

find_package(polykern 0.1 REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(rotary rotary.cpp)
target_link_libraries(rotary PRIVATE polykern::core)
