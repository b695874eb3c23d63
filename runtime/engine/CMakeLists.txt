# The engine needs the kernels and nothing of torch's.
add_library(jitney_engine STATIC)
jitney_add_unity_source(jitney_engine engine_program GLOB program/*.cpp)
jitney_add_unity_source(jitney_engine engine_plan GLOB graph/*.cpp passes/*.cpp plan/*.cpp)
target_link_libraries(jitney_engine PUBLIC jitney_kernels)
