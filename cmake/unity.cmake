# Compiles the sources of each folder as one unit. Reading PyTorch's and LLVM's headers takes most of
# a file's time, and a folder's files read the same ones. A file with options of its own stays apart.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    string(REGEX MATCH "^[a-z]+/([a-z]+(/handwritten)?)" _ ${path})
    string(MAKE_C_IDENTIFIER ${CMAKE_MATCH_1} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
