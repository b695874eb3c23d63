# The engine needs the kernels and nothing of torch's.
add_library(jitney_engine_objects OBJECT)
jitney_add_unity_source(jitney_engine_objects engine_program GLOB program/*.cpp)
jitney_add_unity_source(jitney_engine_objects engine_plan GLOB graph/*.cpp passes/*.cpp plan/*.cpp)

# Boost gets another name here, so that it cannot meet another version in a program.
set(own_boost -Dboost=jitney_boost -DBOOST_NO_USER_CONFIG -DBOOST_ALL_NO_LIB)
set(reads_json "/(container|model|json)\\.cpp")
jitney_add_unity_source(jitney_engine_objects engine_file
  GLOB standalone/container.cpp standalone/model.cpp OPTIONS ${own_boost})
jitney_add_unity_source(jitney_engine_objects engine_json GLOB standalone/json.cpp OPTIONS ${own_boost})
jitney_add_unity_source(jitney_engine_objects engine_standalone
  GLOB standalone/*.cpp EXCLUDE "${reads_json}|/c_interface\\.cpp")
target_include_directories(jitney_engine_objects PRIVATE include)
target_include_directories(jitney_engine_objects SYSTEM PRIVATE ${JITNEY_BOOST_INCLUDE_DIR})

# For the project's own code, which uses the C++ classes.
add_library(jitney_standalone STATIC $<TARGET_OBJECTS:jitney_engine_objects>)
target_include_directories(jitney_standalone PUBLIC include)
target_link_libraries(jitney_standalone PUBLIC jitney_kernels Threads::Threads)

# libjitney_engine, shared and static, with the C interface.
add_library(jitney_c_interface OBJECT standalone/c_interface.cpp)
target_include_directories(jitney_c_interface PRIVATE ${PROJECT_SOURCE_DIR} include)
target_compile_options(jitney_c_interface PRIVATE ${JITNEY_SANITIZE_engine_standalone})
get_property(kernel_objects GLOBAL PROPERTY JITNEY_KERNEL_OBJECTS)
set(objects $<TARGET_OBJECTS:jitney_c_interface> $<TARGET_OBJECTS:jitney_engine_objects>
  ${kernel_objects})
add_library(jitney_engine SHARED ${objects})
add_library(jitney_engine_static STATIC ${objects})
set_target_properties(jitney_engine PROPERTIES EXPORT_NAME engine)
set_target_properties(jitney_engine_static PROPERTIES
  EXPORT_NAME engine_static OUTPUT_NAME jitney_engine)
add_library(jitney::engine ALIAS jitney_engine)
add_library(jitney::engine_static ALIAS jitney_engine_static)
foreach(library jitney_engine jitney_engine_static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
endforeach()
target_link_libraries(jitney_engine PRIVATE -pthread)
target_link_options(jitney_engine PRIVATE -Wl,--no-undefined,--gc-sections
  -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(jitney_engine_static INTERFACE stdc++ m -pthread)
