cmake_minimum_required(VERSION 3.22)
project(torch_kiln LANGUAGES C CXX)

option(KILN_DEVELOP "Put the extension in the source tree, and build the C++ tests" OFF)

set(KILN_SANITIZE "" CACHE STRING "Sanitizers for the C++ tests, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(KILN_DEVELOP)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  # With paths relative to the checkout, another checkout finds the same cache entries.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ccache)
  add_link_options(-B/usr/lib/llvm-19/bin -fuse-ld=lld)
endif()

if(KILN_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1 -DNDEBUG")
  add_compile_options(-fsanitize=${KILN_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${KILN_SANITIZE})
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
include(cmake/torch.cmake)
include(cmake/llvm.cmake)
include(cmake/unity.cmake)
find_library(XXHASH xxhash)
if(NOT XXHASH)
  message(FATAL_ERROR "Kiln needs xxHash's development files: install the package libxxhash-dev.")
endif()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/csrc/python/")
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(FILTER core_sources EXCLUDE REGEX "_avx[0-9]+\\.cpp")
endif()
add_library(kiln_core STATIC ${core_sources})
target_include_directories(kiln_core PUBLIC csrc)
target_compile_options(kiln_core PUBLIC -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
                       $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# Square roots become vector instructions only without errno. No vector crosses a real call.
set_source_files_properties(csrc/embedding/kernels.cpp PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-Wno-psabi")
target_link_libraries(kiln_core PUBLIC kiln::torch kiln::llvm ${XXHASH})
# The hand-written kernels' inner loops are compiled once for each instruction set.
set(loops csrc/cpu/handwritten/vector_loops)
set_property(SOURCE ${loops}_baseline.cpp ${loops}_avx2.cpp ${loops}_avx512.cpp
             PROPERTY COMPILE_OPTIONS -O3 -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_property(SOURCE ${loops}_avx2.cpp APPEND PROPERTY COMPILE_OPTIONS -march=x86-64-v3)
  set_property(SOURCE ${loops}_avx512.cpp APPEND PROPERTY COMPILE_OPTIONS -march=x86-64-v4)
endif()
compile_by_folder(kiln_core)
# The disk cache tells builds apart by this.
target_link_options(kiln_core PUBLIC LINKER:--build-id=sha1)

if(KILN_DEVELOP)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(kiln_tests ${test_sources})
  target_link_libraries(kiln_tests PRIVATE kiln_core GTest::gtest_main)
  compile_by_folder(kiln_tests)
endif()

# A cross build has no Python to load the extension.
if(CMAKE_CROSSCOMPILING)
  return()
endif()

if(KILN_DEVELOP)
  include(cmake/stand_in.cmake)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${python_sources})
target_link_libraries(_C PRIVATE kiln_core ${TORCH_ROOT}/lib/libtorch_python.so)
compile_by_folder(_C)
# LLVM's symbols stay hidden, so that another copy of it in the process cannot clash with ours.
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL LINKER:--gc-sections)

if(KILN_DEVELOP)
  set(package_dir ${PROJECT_SOURCE_DIR}/torch_kiln)
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package_dir})
else()
  set(package_dir ${PROJECT_BINARY_DIR})
  install(TARGETS _C DESTINATION torch_kiln)
  install(FILES ${package_dir}/_build_info.py DESTINATION torch_kiln)
endif()
file(GENERATE OUTPUT ${package_dir}/_build_info.py
     CONTENT "\"\"\"Written by the build.\"\"\"\n\nTORCH_SERIES = \"${TORCH_SERIES}\"\nLLVM_VERSION = \"${LLVM_VERSION}\"\n")
