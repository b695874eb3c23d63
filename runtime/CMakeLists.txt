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
  model/model.cpp model/aliases.cpp model/arguments.cpp common/values.cpp common/signature.cpp backends/metadata.cpp
  model/op_library.cpp common/threads.cpp model/device_lane.cpp common/json.cpp
  verify/magnitudes.cpp verify/comparison.cpp verify/loss.cpp verify/inputs.cpp verify/probes.cpp
  verify/checker.cpp verify/trial.cpp
  backends/open.cpp backends/archive.cpp backends/checksums.cpp
  backends/folder.cpp
  backends/onnx/plugin.cpp
  backends/program/backend.cpp backends/program/interface.cpp
  backends/aotinductor/package.cpp backends/aotinductor/wrapper.cpp
  backends/aotinductor/call_spec.cpp
  backends/torchscript/backend.cpp backends/torchscript/graphs.cpp
  backends/torchscript/effects.cpp backends/torchscript/state.cpp
  backends/torchscript/guards.cpp backends/torchscript/data_flow.cpp
  backends/torchscript/optimizer.cpp backends/torchscript/passes/freezing.cpp
  backends/torchscript/passes/packing.cpp backends/torchscript/passes/lltm.cpp
  backends/torchscript/passes/batch_norm.cpp backends/torchscript/passes/strides.cpp
  backends/torchscript/passes/layout_readers.cpp backends/torchscript/errors.cpp
  backends/torchscript/methods.cpp backends/torchscript/folding.cpp
  backends/torchscript/constants.cpp backends/torchscript/callable.cpp
  backends/torchscript/originals.cpp backends/torchscript/call_forms.cpp
  backends/torchscript/rewrite_check.cpp backends/torchscript/rewrites.cpp
  serving/scheduling/scheduler.cpp serving/scheduling/worker_pool.cpp serving/scheduling/merging.cpp
  serving/servables/preparation.cpp serving/scheduling/sequences.cpp serving/servables/endpoint.cpp
  serving/servables/batcher.cpp
  serving/protocol/messages.cpp serving/protocol/decode.cpp serving/protocol/encode.cpp
  serving/protocol/compression.cpp serving/protocol/describe.cpp serving/protocol/metrics.cpp
  serving/protocol/exchange.cpp serving/protocol/inference.cpp serving/protocol/handler.cpp
  serving/http/connection.cpp serving/http/listener.cpp
  serving/servables/log.cpp serving/service.cpp serving/server.cpp
  serving/protocol/access.cpp serving/protocol/path.cpp serving/protocol/pictures.cpp serving/protocol/redaction.cpp)
add_library(jitney::jitney ALIAS jitney)
target_include_directories(jitney
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE ${PROJECT_SOURCE_DIR})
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
  add_library(jitney_onnx MODULE backends/onnx/session.cpp)
  target_include_directories(jitney_onnx PRIVATE ${PROJECT_SOURCE_DIR})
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
