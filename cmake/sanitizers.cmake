# Sanitizers slow the compiler severalfold, so a build instruments only the parts that it names.
# The other parts keep their usual flags, and come from ccache.
set(JITNEY_SANITIZE "" CACHE STRING
  "The parts to instrument: instruction sets (avx2), unity sources (serving), and scheduler")
set(JITNEY_SANITIZER_FLAGS -fsanitize=address,undefined CACHE STRING "Flags for those parts")

separate_arguments(sanitizer_flags UNIX_COMMAND "${JITNEY_SANITIZER_FLAGS}")
foreach(part IN LISTS JITNEY_SANITIZE)
  set(JITNEY_SANITIZE_${part} -O1 -g1 ${sanitizer_flags})
endforeach()
if(JITNEY_SANITIZE)
  add_link_options(${sanitizer_flags})
endif()
