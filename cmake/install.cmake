# Installs the libraries, the public headers and the CMake package.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/jitney)
if(NOT SKBUILD) # A wheel's build environment is gone by the time it is used.
  set(build_torch_dir "${JITNEY_TORCH_DIR}")
endif()

install(TARGETS jitney_engine EXPORT jitneyEngineTargets INCLUDES DESTINATION include)
if(NOT SKBUILD)
  install(TARGETS jitney_engine_static EXPORT jitneyEngineTargets INCLUDES DESTINATION include)
endif()
install(DIRECTORY runtime/engine/include/ DESTINATION include)
install(EXPORT jitneyEngineTargets NAMESPACE jitney:: DESTINATION ${package_dir})
if(NOT JITNEY_ENGINE_ONLY)
  install(TARGETS jitney jitney_ops EXPORT jitneyTargets INCLUDES DESTINATION include)
  install(DIRECTORY ops/include/ runtime/include/ DESTINATION include)
  install(EXPORT jitneyTargets NAMESPACE jitney:: DESTINATION ${package_dir})
endif()
configure_package_config_file(cmake/jitneyConfig.cmake.in jitneyConfig.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(jitneyConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/jitneyTorch.cmake
  ${PROJECT_BINARY_DIR}/jitneyConfig.cmake ${PROJECT_BINARY_DIR}/jitneyConfigVersion.cmake
  DESTINATION ${package_dir})
