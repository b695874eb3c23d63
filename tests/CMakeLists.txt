# GoogleTest: the system's library, else the sources in GOOGLETEST_SOURCE, else a download.
find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  if(EXISTS "${GOOGLETEST_SOURCE}/CMakeLists.txt")
    set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST "${GOOGLETEST_SOURCE}")
  endif()
  FetchContent_Declare(googletest
    GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2 GIT_SHALLOW ON)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  FetchContent_MakeAvailable(googletest)
  target_compile_options(gtest PRIVATE -w)
endif()
include(GoogleTest)

function(jitney_add_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O1)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

jitney_add_tests(kernel_tests
  SOURCES ops/warp_kernel_test.cpp ops/lltm_kernel_test.cpp ops/quantized_kernel_test.cpp
    ops/dense_kernel_test.cpp ops/transpose_kernel_test.cpp
  LIBRARIES jitney_kernels)
jitney_add_tests(scheduler_tests
  SOURCES runtime/scheduler_test.cpp ${PROJECT_SOURCE_DIR}/runtime/serving/scheduling/scheduler.cpp)
target_include_directories(scheduler_tests PRIVATE ${PROJECT_SOURCE_DIR})
if(NOT JITNEY_KERNELS_ONLY)
  jitney_add_tests(runtime_tests SOURCES runtime/model_test.cpp LIBRARIES jitney)
endif()
