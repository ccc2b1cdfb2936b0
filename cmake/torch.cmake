# Defines kiln::torch, TORCH_ROOT and TORCH_SERIES from the interpreter's PyTorch. PyTorch's own
# CMake package would ask for a CUDA toolkit whenever the wheel was built with one.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing ERROR_QUIET)
if(torch_missing)
  message(FATAL_ERROR "Kiln is built against PyTorch, which ${Python_EXECUTABLE} cannot find.")
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_ROOT}/version.py)
file(STRINGS ${TORCH_ROOT}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+" TORCH_SERIES "${torch_version}")

add_library(kiln::torch INTERFACE IMPORTED)
target_include_directories(kiln::torch INTERFACE ${TORCH_ROOT}/include
                           ${TORCH_ROOT}/include/torch/csrc/api/include)
# Keeps ATen's headers from including the declaration of every operator.
target_compile_definitions(kiln::torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(kiln::torch INTERFACE ${TORCH_ROOT}/lib/libc10.so ${TORCH_ROOT}/lib/libtorch_cpu.so)
