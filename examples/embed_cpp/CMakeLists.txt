cmake_minimum_required(VERSION 3.24)
project(read_digits LANGUAGES CXX)

find_package(jitney REQUIRED)

add_executable(read_digits main.cpp)
target_link_libraries(read_digits PRIVATE jitney::jitney)
