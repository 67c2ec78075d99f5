# libhalfstep_lm and the command.
find_library(JANSSON jansson REQUIRED)
find_library(XXHASH xxhash REQUIRED)
file(GLOB lm_sources CONFIGURE_DEPENDS src/io/*.c src/lm/*.c)
add_library(halfstep_lm SHARED ${lm_sources})
add_library(halfstep::lm ALIAS halfstep_lm)
target_include_directories(halfstep_lm PRIVATE src)
target_link_libraries(halfstep_lm PUBLIC halfstep PRIVATE ${JANSSON} ${XXHASH} m)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(halfstep_cli ${cli_sources})
set_target_properties(halfstep_cli PROPERTIES OUTPUT_NAME halfstep)
target_link_libraries(halfstep_cli PRIVATE halfstep_lm ${JANSSON} m)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(halfstep_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
set_target_properties(halfstep_lm PROPERTIES INSTALL_RPATH "$ORIGIN" EXPORT_NAME lm)
install(TARGETS halfstep_cli)
install(TARGETS halfstep_lm EXPORT targets)
