cmake_minimum_required(VERSION 3.24)
project(read_digits LANGUAGES C)

option(STATIC "Link everything into the program" OFF)
find_package(jitney REQUIRED COMPONENTS engine)

add_executable(read_digits main.c)
if(STATIC)
  target_link_libraries(read_digits PRIVATE jitney::engine_static -static)
else()
  target_link_libraries(read_digits PRIVATE jitney::engine)
endif()
