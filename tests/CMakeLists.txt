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
  target_compile_options(gtest PRIVATE -w -O0)
endif()
include(GoogleTest)

add_custom_target(tests)

function(jitney_add_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O1)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  add_dependencies(tests ${name})
endfunction()

file(GLOB kernel_tests CONFIGURE_DEPENDS ops/*_test.cpp)
jitney_add_tests(kernel_tests SOURCES ${kernel_tests} LIBRARIES jitney_standalone)
jitney_add_unity_source(kernel_tests engine_tests GLOB engine/*_test.cpp)

jitney_add_tests(file_tests SOURCES standalone/file_test.cpp
  LIBRARIES jitney_c_interface jitney_standalone)
target_compile_definitions(file_tests PRIVATE
  JITNEY_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/compatibility/version_1")

jitney_add_tests(scheduler_tests
  SOURCES runtime/scheduler_test.cpp ${PROJECT_SOURCE_DIR}/runtime/serving/scheduling/scheduler.cpp
    ${PROJECT_SOURCE_DIR}/runtime/serving/scheduling/fair_share.cpp)
target_include_directories(scheduler_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(scheduler_tests PRIVATE ${JITNEY_SANITIZE_scheduler})

if(NOT JITNEY_ENGINE_ONLY)
  file(GLOB runtime_tests CONFIGURE_DEPENDS runtime/*_test.cpp)
  list(FILTER runtime_tests EXCLUDE REGEX "/scheduler_test.cpp$")
  jitney_add_tests(runtime_tests SOURCES ${runtime_tests} LIBRARIES jitney)
  target_include_directories(runtime_tests PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(runtime_tests PRIVATE -O0) # It compiles for longer than it runs.
endif()
