# The header-only Functions, as the target extautograd::extautograd. They need libtorch alone.
cmake_minimum_required(VERSION 3.18)
project(extautograd LANGUAGES CXX)

add_library(extautograd INTERFACE)
add_library(extautograd::extautograd ALIAS extautograd)
target_include_directories(extautograd INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}/include")
target_compile_features(extautograd INTERFACE cxx_std_20)

# The including project's torch, or one on CMAKE_PREFIX_PATH, or else the one that Python has.
if(NOT TARGET torch AND NOT Python3_EXECUTABLE)
  find_package(Torch CONFIG QUIET)
endif()
if(TARGET torch)
  target_link_libraries(extautograd INTERFACE torch)
  return()
endif()

set(advice "Activate an environment that has torch, or pass -DPython3_EXECUTABLE=<its python>, or \
pass -DCMAKE_PREFIX_PATH=<the folder of an unpacked libtorch>.")
find_program(Python3_EXECUTABLE NAMES python3 python)
execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c
          "import torch; print(torch.__path__[0], int(torch.compiled_with_cxx11_abi()), sep=';')"
  OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  set(tried "${Python3_EXECUTABLE}")
  unset(Python3_EXECUTABLE CACHE)  # So that the next run looks again.
  message(FATAL_ERROR "extautograd found no libtorch, and ${tried} cannot import torch. ${advice}")
endif()
list(GET answer 0 root)
list(GET answer 1 abi)
message(STATUS "extautograd: using the torch in ${root}")

# Not through this torch's TorchConfig.cmake: that of a CUDA wheel demands the CUDA toolkit.
target_include_directories(
  extautograd SYSTEM INTERFACE "${root}/include" "${root}/include/torch/csrc/api/include")
target_compile_definitions(extautograd INTERFACE _GLIBCXX_USE_CXX11_ABI=${abi})
foreach(name torch torch_cpu c10)
  target_link_libraries(
    extautograd INTERFACE "${root}/lib/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()
