# Programs that use libtorch with no Python. From the root of the repository:
#   cmake -S native/examples -B build && cmake --build build -j 2
cmake_minimum_required(VERSION 3.18)
project(extautograd_examples LANGUAGES CXX)

add_subdirectory(.. extautograd)

foreach(name keep_the_graph train_through)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE extautograd::extautograd)
endforeach()
