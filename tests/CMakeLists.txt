# Each program runs once per target, and is skipped where the machine cannot run that target.
function(add_programs folder prefix libraries targets)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${prefix}${name} ${source})
    target_link_libraries(${prefix}${name} PRIVATE ${libraries} m)
    foreach(target ${targets})
      add_test(NAME ${prefix}${name}.${target} COMMAND ${prefix}${name} ${target})
      set_tests_properties(${prefix}${name}.${target} PROPERTIES
                           SKIP_RETURN_CODE 77 TIMEOUT 300 ENVIRONMENT OMP_WAIT_POLICY=passive)
    endforeach()
  endforeach()
endfunction()

add_programs(kernels kernels_ halfstep "${instruction_sets}")
add_programs(../examples example_ halfstep default) # they check their own results
if(NOT HALFSTEP_LM)
  return()
endif()

find_library(CMOCKA cmocka REQUIRED)
add_programs(. "" "halfstep_lm;${CMOCKA}" "${instruction_sets};cuda")

foreach(language "c;-std=c11" "c++;-std=c++11")
  list(GET language 0 name)
  add_test(NAME headers.${name}
           COMMAND ${CMAKE_C_COMPILER} -x ${language} -pedantic-errors -Wall -Wextra -Werror
                   -fsyntax-only ${PROJECT_SOURCE_DIR}/include/halfstep/lm.h)
endforeach()
