cmake_minimum_required(VERSION 3.22)
project(examples LANGUAGES CXX)

find_package(stepwell 0.2 REQUIRED)

foreach(example click_model serve spirals)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE stepwell::stepwell)
endforeach()
