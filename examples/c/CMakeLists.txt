# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(gradwire_examples C)

find_package(gradwire 0.1 REQUIRED)

foreach(example train all_reduce)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} gradwire::gradwire)
  add_executable(${example}_static ${example}.c)
  target_link_libraries(${example}_static gradwire::static)
endforeach()
