# Parsing torch's headers takes most of a file's compile time, so sources compile in groups
# (a unity build). The files of one group share their anonymous namespaces.
#
# CMake's own UNITY_BUILD writes absolute paths, with which no two checkouts share ccache's entries.

# jitney_add_unity_source(target name GLOB patterns... [EXCLUDE regex] [OPTIONS flags...])
# Adds unity/NAME.cpp to the target. It includes the files that match, in subfolders too.
function(jitney_add_unity_source target name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "EXCLUDE" "GLOB;OPTIONS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${arg_GLOB})
  if(arg_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${arg_EXCLUDE})
  endif()
  list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"  // NOLINT(bugprone-suspicious-include)\n")
  list(JOIN sources "" includes)
  set(file ${PROJECT_BINARY_DIR}/unity/${name}.cpp)
  file(CONFIGURE OUTPUT ${file} CONTENT "${includes}")

  target_sources(${target} PRIVATE ${file})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  # GCC takes an included source for a header, where a file-local member type would be a mistake.
  set_property(SOURCE ${file} PROPERTY COMPILE_OPTIONS
    $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage> ${arg_OPTIONS} ${JITNEY_SANITIZE_${name}})
endfunction()
