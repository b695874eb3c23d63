cmake_minimum_required(VERSION 3.24)
project(serve LANGUAGES CXX)

find_package(jitney REQUIRED)

add_executable(serve main.cpp)
target_link_libraries(serve PRIVATE jitney::jitney)
