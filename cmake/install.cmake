# Headers, libraries, a pkg-config file and a CMake package.
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/halfstep)

set_target_properties(halfstep_static PROPERTIES EXPORT_NAME static)

install(DIRECTORY include/halfstep TYPE INCLUDE)
install(TARGETS halfstep halfstep_static EXPORT targets)
install(EXPORT targets NAMESPACE halfstep:: FILE halfstep-targets.cmake DESTINATION ${package_folder})

# Paths are relative to the file, so that `--prefix` can be given at install time.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/halfstep.pc.in halfstep.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/halfstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

configure_file(cmake/halfstep-config.cmake.in halfstep-config.cmake @ONLY)
write_basic_package_version_file(halfstep-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/halfstep-config.cmake ${PROJECT_BINARY_DIR}/halfstep-config-version.cmake
        DESTINATION ${package_folder})
