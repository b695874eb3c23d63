cmake_minimum_required(VERSION 3.24)
project(my_ops LANGUAGES CXX)

find_package(jitney REQUIRED)

add_library(my_ops SHARED op.cpp)
target_link_libraries(my_ops PRIVATE jitney::ops)

add_executable(run_model main.cpp)
target_link_libraries(run_model PRIVATE jitney::jitney)
