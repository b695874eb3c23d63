# pybind11 is the copy among torch's headers, so that the two agree on its internals.
Python_add_library(_C MODULE WITH_SOABI)
jitney_add_unity_source(_C bindings GLOB *.cpp)
target_link_libraries(_C PRIVATE jitney "${JITNEY_TORCH_DIR}/lib/libtorch_python.so")
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
install(TARGETS _C DESTINATION .)

# Read before the libraries load, which they cannot do beside another torch.
file(CONFIGURE OUTPUT _build.py CONTENT "TORCH_VERSION = \"${JITNEY_TORCH_VERSION}\"\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build.py DESTINATION .)
