# Boost's headers alone are used, and none of them reaches jitney's own headers.
# The PyPI packages cmeel-boost and cmeel-zlib install into this prefix.
jitney_python_package_dir(cmeel cmeel_dir)
cmake_path(SET cmeel_prefix NORMALIZE "${cmeel_dir}/../cmeel.prefix")

find_path(JITNEY_BOOST_INCLUDE_DIR boost/json/src.hpp
  HINTS ${cmeel_prefix}/include ${Boost_ROOT} ${Boost_ROOT}/include
  NO_CACHE CMAKE_FIND_ROOT_PATH_BOTH)
if(JITNEY_BOOST_INCLUDE_DIR)
  file(STRINGS "${JITNEY_BOOST_INCLUDE_DIR}/boost/version.hpp" line REGEX "#define BOOST_VERSION ")
  string(REGEX MATCH "[0-9]+" boost_version "${line}")
endif()
if(NOT JITNEY_BOOST_INCLUDE_DIR OR boost_version LESS 108400)
  message(FATAL_ERROR "The headers of Boost 1.84 or later were not found. Install them "
    "(pip install cmeel-boost, or your system's package), or pass -DBoost_ROOT=/path/to/boost.")
endif()
