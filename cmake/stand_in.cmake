# The emulated GPU of the tests: a libcuda.so.1, and CUDA kernels for ATen. It is built against the
# real headers, which the dev extra installs beside a PyTorch for CUDA 13.
set(cuda_include ${TORCH_ROOT}/../nvidia/cu13/include)
# A pattern is checked again in each build, and the extra may be installed later.
file(GLOB crt_headers CONFIGURE_DEPENDS ${cuda_include}/crt/host_config*)
if(NOT crt_headers OR NOT EXISTS ${cuda_include}/cuda.h OR NOT EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
  return()
endif()

file(GLOB driver_sources CONFIGURE_DEPENDS tests/cuda/stand_in/*.cpp)
file(GLOB aten_sources CONFIGURE_DEPENDS tests/cuda/stand_in/aten/*.cpp)
add_library(stand_in_driver SHARED ${driver_sources})
add_library(stand_in_aten SHARED ${aten_sources})
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_link_libraries(stand_in_aten PRIVATE stand_in_driver kiln::torch)
target_compile_options(stand_in_aten PRIVATE -O1)
foreach(library stand_in_driver stand_in_aten)
  target_include_directories(${library} PRIVATE csrc)
  target_include_directories(${library} SYSTEM PRIVATE ${cuda_include})
  target_compile_options(${library} PRIVATE -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
                         -fno-semantic-interposition)
  set_target_properties(${library} PROPERTIES CXX_VISIBILITY_PRESET default UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
endforeach()
