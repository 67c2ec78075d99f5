find_library(CMOCKA cmocka REQUIRED)

# Each program runs once per target, and is skipped where the machine cannot run that target.
set(targets avx512bf16 avx512 avx2 portable cuda)
file(GLOB programs CONFIGURE_DEPENDS test_*.c)
foreach(source ${programs})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE halfstep_lm ${CMOCKA} m)
  foreach(target ${targets})
    add_test(NAME ${name}.${target} COMMAND ${name} ${target})
    set_tests_properties(${name}.${target} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300
                                                      ENVIRONMENT OMP_WAIT_POLICY=passive)
  endforeach()
endforeach()

# The examples check their own results.
file(GLOB examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/*.c)
foreach(source ${examples})
  get_filename_component(name ${source} NAME_WE)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE halfstep m)
  add_test(NAME example.${name} COMMAND example_${name})
  set_tests_properties(example.${name} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()

foreach(language "c;-std=c11" "c++;-std=c++11")
  list(GET language 0 name)
  add_test(NAME headers.${name}
           COMMAND ${CMAKE_C_COMPILER} -x ${language} -pedantic-errors -Wall -Wextra -Werror
                   -fsyntax-only ${PROJECT_SOURCE_DIR}/include/halfstep/lm.h)
endforeach()
