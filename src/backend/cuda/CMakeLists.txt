# The plug-in, libhalfstep_cuda.so, which libhalfstep looks for beside itself.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CXX CUDA)
find_package(CUDAToolkit 12 REQUIRED)
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR} REQUIRED)
find_path(CUDNN_INCLUDE cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
find_path(CUDNN_FRONTEND_INCLUDE cudnn_frontend.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cu *.cpp)
add_library(halfstep_cuda MODULE ${sources})
set_target_properties(halfstep_cuda PROPERTIES
  CXX_STANDARD 17 CUDA_STANDARD 17 CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(halfstep_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(halfstep_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE} ${CUDNN_FRONTEND_INCLUDE})
target_compile_definitions(halfstep_cuda PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
target_compile_options(halfstep_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
if(HALFSTEP_WERROR)
  target_compile_options(halfstep_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
target_link_libraries(halfstep_cuda PRIVATE halfstep CUDA::cublasLt CUDA::nvrtc ${CUDNN_LIBRARY})
target_link_options(halfstep_cuda PRIVATE LINKER:--no-undefined)
set_target_properties(halfstep_cuda PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS halfstep_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
