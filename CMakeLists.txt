cmake_minimum_required(VERSION 3.18)
project(halfstep VERSION 0.1.0 LANGUAGES C)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" is_top_level)
option(HALFSTEP_OPENMP "Use OpenMP for threads, if it is found" ON)
option(HALFSTEP_CUDA "Build the CUDA plug-in" OFF)
option(HALFSTEP_TESTS "Build the C tests, which need cmocka" OFF)
option(HALFSTEP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(HALFSTEP_WERROR "Treat warnings as errors" OFF)
if(is_top_level AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# Kernels say where they want an fma, so that the compiler cannot change a result.
set(c_flags -Wall -Wextra -Wshadow -Wstrict-prototypes -Wno-missing-field-initializers
            -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(HALFSTEP_WERROR)
  list(APPEND c_flags -Werror)
endif()
if(HALFSTEP_SANITIZE)
  list(APPEND c_flags -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
include_directories(include)

# ---- libhalfstep, shared and static

include(GNUInstallDirs)
find_package(Threads REQUIRED)
set(system_libraries m Threads::Threads ${CMAKE_DL_LIBS})
if(HALFSTEP_OPENMP)
  find_package(OpenMP COMPONENTS C)
  if(OpenMP_C_FOUND)
    list(APPEND system_libraries OpenMP::OpenMP_C)
  endif()
endif()

add_library(halfstep SHARED)
add_library(halfstep_static STATIC)
add_library(halfstep::halfstep ALIAS halfstep)
add_library(halfstep::static ALIAS halfstep_static)
foreach(library halfstep halfstep_static)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME halfstep)
  target_link_libraries(${library} PRIVATE ${system_libraries})
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()

function(add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE src)
  target_sources(halfstep PRIVATE $<TARGET_OBJECTS:${name}>)
  target_sources(halfstep_static PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

file(GLOB core_sources CONFIGURE_DEPENDS src/base/*.c src/backend/*.c src/numeric/*.c src/amp/*.c
                                         src/tensor/*.c src/tensor/ops/*.c)
add_objects(halfstep_core ${core_sources} src/backend/cpu/dispatch.c)
target_link_libraries(halfstep_core PRIVATE ${system_libraries})

# The CPU loops are compiled once for each instruction set.
file(GLOB loop_sources CONFIGURE_DEPENDS src/backend/cpu/*.c src/backend/cpu/gemm/*.c)
list(FILTER loop_sources EXCLUDE REGEX "/dispatch\\.c$")
function(add_instruction_set name)
  add_objects(halfstep_${name} ${loop_sources})
  target_compile_definitions(halfstep_${name} PRIVATE ISA_NAME=${name} ISA_${name})
  target_compile_options(halfstep_${name} PRIVATE ${ARGN})
  set(instruction_sets ${instruction_sets} ${name} PARENT_SCOPE)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512bf16 ${avx512} -mavx512bf16)
else()
  add_instruction_set(neon)
endif()

if(HALFSTEP_CUDA)
  add_subdirectory(src/backend/cuda)
endif()

# ---- libhalfstep_lm and the command

file(GLOB lm_sources CONFIGURE_DEPENDS src/io/*.c src/lm/*.c)
add_library(halfstep_lm SHARED ${lm_sources})
add_library(halfstep::lm ALIAS halfstep_lm)
target_include_directories(halfstep_lm PRIVATE src)
target_link_libraries(halfstep_lm PUBLIC halfstep PRIVATE m)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(halfstep_cli ${cli_sources})
set_target_properties(halfstep_cli PROPERTIES OUTPUT_NAME halfstep)
target_link_libraries(halfstep_cli PRIVATE halfstep_lm m)

include(cmake/install.cmake)

if(is_top_level AND OpenMP_C_FOUND)
  add_executable(limits EXCLUDE_FROM_ALL bench/limits.c)
  target_link_libraries(limits PRIVATE OpenMP::OpenMP_C)
  add_library(calls MODULE EXCLUDE_FROM_ALL bench/calls.c)
  target_link_libraries(calls PRIVATE halfstep OpenMP::OpenMP_C)
endif()

if(HALFSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
