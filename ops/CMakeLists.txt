# The kernels take pointers and know nothing of torch. Each is compiled once per instruction set.
file(GLOB dispatch CONFIGURE_DEPENDS kernels/isa/*.cpp)
add_library(jitney_dispatch OBJECT ${dispatch})
target_include_directories(jitney_dispatch PRIVATE ${PROJECT_SOURCE_DIR})
set_property(GLOBAL PROPERTY JITNEY_KERNEL_OBJECTS $<TARGET_OBJECTS:jitney_dispatch>)
add_library(jitney_kernels STATIC $<TARGET_OBJECTS:jitney_dispatch>)
target_include_directories(jitney_kernels PUBLIC ${PROJECT_SOURCE_DIR})

function(jitney_add_kernels isa)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;FLAGS")
  add_library(jitney_kernels_${isa} OBJECT ${arg_SOURCES})
  target_include_directories(jitney_kernels_${isa} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(jitney_kernels_${isa} PRIVATE JITNEY_ISA=${isa})
  # Always optimised: otherwise inline functions of the standard library are emitted with this
  # instruction set, and the linker may hand them to a CPU that lacks it.
  # No contraction: every path through a kernel must round alike, so each FMA is spelled out.
  target_compile_options(jitney_kernels_${isa} PRIVATE
    ${arg_FLAGS} -O2 -ffp-contract=off -fno-math-errno -fno-trapping-math -Wno-psabi
    ${JITNEY_SANITIZE_${isa}})
  target_sources(jitney_kernels PRIVATE $<TARGET_OBJECTS:jitney_kernels_${isa}>)
  set_property(GLOBAL APPEND PROPERTY JITNEY_KERNEL_OBJECTS $<TARGET_OBJECTS:jitney_kernels_${isa}>)
endfunction()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS kernels/*.cpp)
list(REMOVE_ITEM kernels ${dispatch})
file(GLOB_RECURSE integer_kernels CONFIGURE_DEPENDS kernels/quantized/*.cpp)
list(APPEND integer_kernels kernels/int8/convolution.cpp kernels/int8/depthwise.cpp)

# These are written as plain loops, which GCC vectorizes only at this level.
set_source_files_properties(kernels/elementwise/typed.cpp kernels/normalization/exact_reduce.cpp
  PROPERTIES COMPILE_OPTIONS -O3)

jitney_add_kernels(generic SOURCES ${kernels})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
    # GCC 12 warns about the deliberately undefined operands in its own AVX-512 headers.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  jitney_add_kernels(avx2 SOURCES ${kernels} FLAGS ${avx2})
  jitney_add_kernels(avx512 SOURCES ${kernels} FLAGS ${avx512})
  jitney_add_kernels(avx512_vnni SOURCES ${integer_kernels} FLAGS ${avx512} -mavx512vnni)
endif()

if(JITNEY_ENGINE_ONLY)
  return()
endif()

# at::parallel_for is an inline OpenMP loop: without OpenMP it silently runs on one thread.
# Linked by flag rather than by path, so that torch's own copy of the library serves at run time.
find_package(OpenMP REQUIRED COMPONENTS CXX)
separate_arguments(openmp_flags UNIX_COMMAND "${OpenMP_CXX_FLAGS}")
add_library(jitney_openmp INTERFACE)
target_compile_options(jitney_openmp INTERFACE ${openmp_flags})
target_link_options(jitney_openmp INTERFACE ${openmp_flags})

add_library(jitney_ops SHARED)
jitney_add_unity_source(jitney_ops operators GLOB torch/*.cpp)
add_library(jitney::ops ALIAS jitney_ops)
set_target_properties(jitney_ops PROPERTIES EXPORT_NAME ops)
target_include_directories(jitney_ops PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(jitney_ops PUBLIC jitney::torch PRIVATE jitney_kernels jitney_openmp)
target_link_options(jitney_ops PRIVATE -Wl,--no-undefined)

if(JITNEY_WITH_CUDA)
  file(GLOB cuda_kernels CONFIGURE_DEPENDS kernels/cuda/*.cu)
  add_library(jitney_cuda_kernels STATIC ${cuda_kernels})
  target_include_directories(jitney_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR})
  # A runtime of its own, so that it need not be the version that torch has.
  set_target_properties(jitney_cuda_kernels jitney_ops PROPERTIES
    CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(jitney_cuda_kernels PRIVATE --expt-relaxed-constexpr)
  target_compile_definitions(jitney_ops PRIVATE JITNEY_WITH_CUDA)
  target_link_libraries(jitney_ops PRIVATE jitney_cuda_kernels)
  target_link_options(jitney_ops PRIVATE -Wl,--exclude-libs,libcudart_static.a)
endif()
