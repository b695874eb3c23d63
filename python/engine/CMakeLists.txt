# The extension holds the whole engine, and uses only Python's stable interface.
Python_add_library(_engine MODULE USE_SABI 3.11 WITH_SOABI extension.cpp)
target_link_libraries(_engine PRIVATE jitney_standalone)
target_link_options(_engine PRIVATE -Wl,--gc-sections,--exclude-libs,ALL)
install(TARGETS _engine DESTINATION jitney_engine)
