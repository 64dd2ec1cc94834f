find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(farstep_native NB_SUPPRESS_WARNINGS NB_DOMAIN farstep
  binding.cc context.cc embedded.cc interrupts.cc layouts.cc reader.cc writer.cc)
set_target_properties(farstep_native PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
target_link_libraries(farstep_native PRIVATE farstep_client farstep_server)
compile_by_folder(farstep_native)
# Other extensions in the process, PyTorch among them, carry their own fmt and Protobuf.
target_link_options(farstep_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS farstep_native DESTINATION farstep COMPONENT python)
