# Most of a source file's compile time goes to the headers of Protobuf, Abseil, fmt and gRPC. So the
# sources of each folder are compiled as one unit, and names in their unnamed namespaces must differ.
option(FARSTEP_UNITY "Compile the sources of each folder as one unit" ON)

function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${FARSTEP_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${target}_${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
