# Finds libtorch and defines the target jitney::torch, for jitney's build and for its users.
#
# find_package(Torch) is avoided: with a CUDA build of torch it fails unless a CUDA toolkit is
# installed, though nothing here needs one.

# jitney_find_torch([fallback folders...])
# Sets JITNEY_TORCH_DIR and JITNEY_TORCH_VERSION, or JITNEY_TORCH_ERROR.
function(jitney_find_torch)
  set(candidates ${JITNEY_TORCH_ROOT} ${TORCH_INSTALL_PREFIX})
  if(NOT SKBUILD)
    cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST from_environment)
    foreach(prefix IN LISTS CMAKE_PREFIX_PATH from_environment)
      # torch.utils.cmake_prefix_path is two levels below torch's root.
      list(APPEND candidates "${prefix}" "${prefix}/../..")
    endforeach()
  endif()
  list(APPEND candidates ${ARGN})
  jitney_python_package_dir(torch from_python)
  list(APPEND candidates ${from_python})

  set(root "")
  foreach(candidate IN LISTS candidates)
    if(EXISTS "${candidate}/lib/libtorch_cpu.so" AND EXISTS "${candidate}/include/ATen/ATen.h")
      file(REAL_PATH "${candidate}" root)
      break()
    endif()
  endforeach()
  if(NOT root)
    set(JITNEY_TORCH_ERROR "torch was not found. Activate an environment that has it, or pass \
-DJITNEY_TORCH_ROOT=/path/to/libtorch." PARENT_SCOPE)
    return()
  endif()

  file(STRINGS "${root}/share/cmake/Torch/TorchConfigVersion.cmake" line
       REGEX "set\\(PACKAGE_VERSION \"" LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${line}")

  if(NOT TARGET jitney::torch)
    # The string ABI is whichever torch's own symbols use.
    file(STRINGS "${root}/lib/libc10.so" new_abi REGEX "^_ZN3c10.*__cxx11" LIMIT_COUNT 1)
    add_library(jitney::torch INTERFACE IMPORTED GLOBAL)
    target_include_directories(jitney::torch INTERFACE
      "${root}/include" "${root}/include/torch/csrc/api/include")
    target_compile_definitions(jitney::torch INTERFACE
      "_GLIBCXX_USE_CXX11_ABI=$<BOOL:${new_abi}>")
    target_compile_features(jitney::torch INTERFACE cxx_std_20)
    # libtorch.so has no symbols; it brings in the device libraries that this torch has.
    target_link_libraries(jitney::torch INTERFACE
      "-Wl,--push-state,--no-as-needed,\"${root}/lib/libtorch.so\",--pop-state"
      "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so")
  endif()
  set(JITNEY_TORCH_DIR "${root}" PARENT_SCOPE)
  set(JITNEY_TORCH_VERSION "${version}" PARENT_SCOPE)
endfunction()

# The folder of an installed Python package, found without importing it. Empty if there is none.
function(jitney_python_package_dir package result)
  set(folder "")
  find_program(Python_EXECUTABLE NAMES python3 python NO_CACHE)
  if(Python_EXECUTABLE)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
        "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()
