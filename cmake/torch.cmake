# Defines kiln::torch, TORCH_ROOT and TORCH_SERIES from the interpreter's PyTorch. PyTorch's own
# CMake package would ask for a CUDA toolkit whenever the wheel was built with one.
set(find_torch "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
# pip hides the environment's packages from a build through variables, which -E ignores.
foreach(isolation "" -E)
  execute_process(COMMAND ${Python_EXECUTABLE} ${isolation} -c "${find_torch}"
                  OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(TORCH_ROOT)
    break()
  endif()
endforeach()
if(NOT TORCH_ROOT)
  message(FATAL_ERROR "Kiln is built against PyTorch, which ${Python_EXECUTABLE} cannot find.")
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_ROOT}/version.py)
file(STRINGS ${TORCH_ROOT}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+" TORCH_SERIES "${torch_version}")

# Stopping here also keeps pip from replacing the user's PyTorch with a supported one.
file(READ ${CMAKE_CURRENT_LIST_DIR}/../pyproject.toml pyproject)
string(REGEX MATCH "torch>=([0-9.]+),<([0-9.]+)" supported "${pyproject}")
if(TORCH_SERIES VERSION_LESS CMAKE_MATCH_1 OR TORCH_SERIES VERSION_GREATER_EQUAL CMAKE_MATCH_2)
  message(FATAL_ERROR "Kiln needs ${supported}, but PyTorch ${TORCH_SERIES} is installed.")
endif()

add_library(kiln::torch INTERFACE IMPORTED)
target_include_directories(kiln::torch INTERFACE ${TORCH_ROOT}/include
                           ${TORCH_ROOT}/include/torch/csrc/api/include)
# Keeps ATen's headers from including the declaration of every operator.
target_compile_definitions(kiln::torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(kiln::torch INTERFACE ${TORCH_ROOT}/lib/libc10.so ${TORCH_ROOT}/lib/libtorch_cpu.so)
