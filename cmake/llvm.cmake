# Defines LLVM_VERSION, and kiln::llvm: LLVM 19's code generators for the target's architecture
# and for PTX, linked statically. A cross build names the target's copy of LLVM's folder in KILN_LLVM_PREFIX.
find_program(LLVM_CONFIG llvm-config-19)
if(LLVM_CONFIG)
  execute_process(COMMAND ${LLVM_CONFIG} --includedir OUTPUT_VARIABLE llvm_include
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(NOT EXISTS "${llvm_include}/llvm/IR/IRBuilder.h")
  message(FATAL_ERROR "Kiln needs LLVM 19's development files: install the package llvm-19-dev.")
endif()
set(llvm_target native)
if(CMAKE_CROSSCOMPILING)
  set(llvm_target ${CMAKE_SYSTEM_PROCESSOR})
endif()
execute_process(
  COMMAND ${LLVM_CONFIG} --link-static --libfiles --system-libs ${llvm_target}codegen nvptxcodegen
          runtimedyld transformutils
  OUTPUT_VARIABLE llvm_libraries COMMAND_ERROR_IS_FATAL ANY)
if(KILN_LLVM_PREFIX)
  execute_process(COMMAND ${LLVM_CONFIG} --prefix OUTPUT_VARIABLE host_prefix OUTPUT_STRIP_TRAILING_WHITESPACE)
  string(REPLACE ${host_prefix} ${KILN_LLVM_PREFIX} llvm_libraries "${llvm_libraries}")
  string(REPLACE ${host_prefix} ${KILN_LLVM_PREFIX} llvm_include "${llvm_include}")
endif()
execute_process(COMMAND ${LLVM_CONFIG} --version OUTPUT_VARIABLE LLVM_VERSION
                OUTPUT_STRIP_TRAILING_WHITESPACE)
separate_arguments(llvm_libraries UNIX_COMMAND "${llvm_libraries}")
# LLVM lists these for parts that Kiln does not link.
list(FILTER llvm_libraries EXCLUDE REGEX "z3|xml2|tinfo")

add_library(kiln::llvm INTERFACE IMPORTED)
target_include_directories(kiln::llvm INTERFACE ${llvm_include})
target_link_libraries(kiln::llvm INTERFACE ${llvm_libraries})
