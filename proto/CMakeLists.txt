# Only messages are generated. The service is registered from its descriptor (server/transport/listener.cc).
set(protos farstep/v1/checkpoint.proto farstep/v1/optimizer.proto farstep/v1/ranks.proto)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.cc" OUTPUT_VARIABLE sources)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.h" OUTPUT_VARIABLE headers)
add_custom_command(
  OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${protos}
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

add_library(farstep_proto STATIC ${sources})
target_include_directories(farstep_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(farstep_proto PUBLIC protobuf::libprotobuf)
