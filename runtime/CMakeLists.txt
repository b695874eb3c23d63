# Boost's headers alone are used, and none of them reaches jitney's own headers.
jitney_python_package_dir(cmeel cmeel_dir)
find_path(JITNEY_BOOST_INCLUDE_DIR boost/json/src.hpp
  HINTS "${cmeel_dir}/../cmeel.prefix/include" ${Boost_ROOT} ${Boost_ROOT}/include NO_CACHE)
if(JITNEY_BOOST_INCLUDE_DIR)
  file(STRINGS "${JITNEY_BOOST_INCLUDE_DIR}/boost/version.hpp" line REGEX "#define BOOST_VERSION ")
  string(REGEX MATCH "[0-9]+" boost_version "${line}")
endif()
if(NOT JITNEY_BOOST_INCLUDE_DIR OR boost_version LESS 108100)
  message(FATAL_ERROR "The headers of Boost 1.81 or later were not found. Install them "
    "(pip install cmeel-boost, or your system's package), or pass -DBoost_ROOT=/path/to/boost.")
endif()
find_package(Threads REQUIRED)

add_library(jitney SHARED
  src/model.cpp src/aliases.cpp src/arguments.cpp src/values.cpp src/signature.cpp src/metadata.cpp
  src/op_library.cpp src/threads.cpp src/device_lane.cpp src/json.cpp
  verify/magnitudes.cpp verify/comparison.cpp verify/loss.cpp verify/inputs.cpp verify/probes.cpp
  verify/checker.cpp verify/trial.cpp
  src/backends/open.cpp src/backends/archive.cpp src/backends/checksums.cpp
  src/backends/folder.cpp
  src/backends/onnx/plugin.cpp
  src/backends/program/backend.cpp src/backends/program/interface.cpp
  src/backends/aotinductor/package.cpp src/backends/aotinductor/wrapper.cpp
  src/backends/aotinductor/call_spec.cpp
  src/backends/torchscript/backend.cpp src/backends/torchscript/graphs.cpp
  src/backends/torchscript/effects.cpp src/backends/torchscript/state.cpp
  src/backends/torchscript/guards.cpp src/backends/torchscript/data_flow.cpp
  src/backends/torchscript/optimizer.cpp src/backends/torchscript/passes/freezing.cpp
  src/backends/torchscript/passes/packing.cpp src/backends/torchscript/passes/lltm.cpp
  src/backends/torchscript/passes/batch_norm.cpp src/backends/torchscript/passes/strides.cpp
  src/backends/torchscript/passes/layout_readers.cpp src/backends/torchscript/errors.cpp
  src/backends/torchscript/methods.cpp src/backends/torchscript/folding.cpp
  src/backends/torchscript/constants.cpp src/backends/torchscript/callable.cpp
  src/backends/torchscript/originals.cpp src/backends/torchscript/call_forms.cpp
  src/backends/torchscript/rewrite_check.cpp src/backends/torchscript/rewrites.cpp
  src/batching/scheduler.cpp src/batching/worker_pool.cpp src/batching/merging.cpp
  src/batching/preparation.cpp src/batching/sequences.cpp src/batching/endpoint.cpp
  src/batching/batcher.cpp
  src/protocol/messages.cpp src/protocol/decode.cpp src/protocol/encode.cpp
  src/protocol/compression.cpp src/protocol/describe.cpp src/protocol/metrics.cpp
  src/protocol/exchange.cpp src/protocol/inference.cpp src/protocol/handler.cpp
  src/http/connection.cpp src/http/listener.cpp
  src/serving/log.cpp src/serving/service.cpp src/serving/server.cpp
  src/protocol/access.cpp src/protocol/path.cpp src/protocol/pictures.cpp src/protocol/redaction.cpp)
add_library(jitney::jitney ALIAS jitney)
target_include_directories(jitney
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE . src ../ops)
target_include_directories(jitney SYSTEM PRIVATE ${JITNEY_BOOST_INCLUDE_DIR})
target_compile_definitions(jitney PRIVATE
  JITNEY_VERSION="${PROJECT_VERSION}" BOOST_ALL_NO_LIB BOOST_ASIO_NO_DEPRECATED)
target_link_libraries(jitney PUBLIC jitney_ops PRIVATE jitney_openmp Threads::Threads ${CMAKE_DL_LIBS})
# Boost marks its own symbols visible, where they could meet an application's other version.
target_link_options(jitney PRIVATE
  -Wl,--no-undefined -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# The Python package reaches ONNX Runtime through its wheel, which has no headers.
if(NOT SKBUILD)
  find_path(JITNEY_ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h HINTS ${JITNEY_ONNXRUNTIME_ROOT}/include
    PATH_SUFFIXES onnxruntime onnxruntime/core/session)
  find_library(JITNEY_ONNXRUNTIME_LIBRARY onnxruntime HINTS ${JITNEY_ONNXRUNTIME_ROOT}/lib)
endif()
if(JITNEY_ONNXRUNTIME_INCLUDE_DIR AND JITNEY_ONNXRUNTIME_LIBRARY)
  message(STATUS "jitney: ONNX Runtime in ${JITNEY_ONNXRUNTIME_LIBRARY}")
  # A library of its own, opened for the first ONNX file: other programs do not pay for loading it,
  # and its telemetry can be turned off beforehand.
  add_library(jitney_onnx MODULE src/backends/onnx/session.cpp)
  target_include_directories(jitney_onnx PRIVATE src)
  target_include_directories(jitney_onnx SYSTEM PRIVATE ${JITNEY_ONNXRUNTIME_INCLUDE_DIR})
  target_link_libraries(jitney_onnx PRIVATE jitney ${JITNEY_ONNXRUNTIME_LIBRARY})
  set_target_properties(jitney_onnx PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS jitney_onnx DESTINATION ${CMAKE_INSTALL_LIBDIR})
  # conda's build needs the newer libstdc++ beside it, and a program gets only the first it finds.
  get_filename_component(onnxruntime_dir ${JITNEY_ONNXRUNTIME_LIBRARY} DIRECTORY)
  if(EXISTS ${onnxruntime_dir}/libstdc++.so.6)
    target_link_options(jitney INTERFACE "-Wl,-rpath,${onnxruntime_dir}")
  endif()
elseif(NOT SKBUILD)
  message(STATUS "jitney: no ONNX Runtime, so ONNX files are refused; see JITNEY_ONNXRUNTIME_ROOT")
endif()
