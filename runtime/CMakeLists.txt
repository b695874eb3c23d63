# The system's libz.so.1 is linked: every Linux has it, though not always its header. The library
# in cmeel-zlib is neither optimised nor position-independent.
find_path(JITNEY_ZLIB_INCLUDE_DIR zlib.h HINTS ${cmeel_prefix}/include NO_CACHE REQUIRED)

# ONNX Runtime is opened with dlopen, so the build only records where its library lies. The Python
# package names the wheel's library at run time instead.
if(NOT SKBUILD)
  find_library(JITNEY_ONNXRUNTIME_LIBRARY onnxruntime HINTS ${JITNEY_ONNXRUNTIME_ROOT}/lib)
endif()
if(NOT JITNEY_ONNXRUNTIME_LIBRARY)
  set(JITNEY_ONNXRUNTIME_LIBRARY libonnxruntime.so.1)
endif()

# The status page is compiled in, as a string literal.
set(page_file ${CMAKE_CURRENT_SOURCE_DIR}/serving/protocol/status_page.html)
file(READ ${page_file} page)
file(CONFIGURE OUTPUT generated/status_page.inc CONTENT "R\"page(@page@)page\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_file})

add_library(jitney SHARED)
target_include_directories(jitney PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
jitney_add_unity_source(jitney torchscript GLOB backends/torchscript/*.cpp EXCLUDE /importer/)
jitney_add_unity_source(jitney importer GLOB backends/torchscript/importer/*.cpp)
# A request passes through hundreds of small functions, which -O2 leaves out of line in a large unit.
# Once std::string is inlined, GCC 12 warns wrongly of overlapping copies (its bug 105329).
set(gnu_inlining "$<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=100;-Wno-restrict>")
set(request_path_options "$<$<CONFIG:Release>:-O3;${gnu_inlining}>")
jitney_add_unity_source(jitney serving GLOB serving/*.cpp EXCLUDE "/(http|grpc|runners)/"
  OPTIONS ${request_path_options})
jitney_add_unity_source(jitney runners GLOB serving/servables/runners/*.cpp)
jitney_add_unity_source(jitney transports GLOB serving/http/*.cpp serving/grpc/*.cpp
  OPTIONS ${request_path_options})
jitney_add_unity_source(jitney model GLOB common/*.cpp verify/*.cpp model/*.cpp)
jitney_add_unity_source(jitney backends GLOB backends/*.cpp EXCLUDE /torchscript/
  OPTIONS -DJITNEY_ONNXRUNTIME_LIBRARY="${JITNEY_ONNXRUNTIME_LIBRARY}")
add_library(jitney::jitney ALIAS jitney)
target_include_directories(jitney PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_include_directories(jitney SYSTEM PRIVATE ${JITNEY_BOOST_INCLUDE_DIR} ${JITNEY_ZLIB_INCLUDE_DIR})
target_compile_definitions(jitney PRIVATE
  JITNEY_VERSION="${PROJECT_VERSION}" BOOST_ALL_NO_LIB BOOST_ASIO_NO_DEPRECATED)
target_link_libraries(jitney PUBLIC jitney_ops
  PRIVATE jitney_standalone jitney_openmp -l:libz.so.1 Threads::Threads ${CMAKE_DL_LIBS})
# Boost marks its own symbols visible, where they could meet an application's other version.
target_link_options(jitney PRIVATE
  -Wl,--no-undefined -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# conda's ONNX Runtime needs the newer libstdc++ beside it, and a program gets only the first it finds.
cmake_path(GET JITNEY_ONNXRUNTIME_LIBRARY PARENT_PATH onnxruntime_dir)
if(onnxruntime_dir AND EXISTS ${onnxruntime_dir}/libstdc++.so.6)
  target_link_options(jitney INTERFACE "-Wl,-rpath,${onnxruntime_dir}")
endif()
