cmake_minimum_required(VERSION 3.18...3.31)
project(debug_agent LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

add_subdirectory(adapters/native)
add_subdirectory(adapters/torch/native)
add_subdirectory(adapters/jax/native)
install(FILES packaging/adapters.py DESTINATION .)
