# interfaces.py builds this against the installed package.
cmake_minimum_required(VERSION 3.22)
project(survey LANGUAGES CXX)

find_package(stepwell REQUIRED)
add_library(optimizer MODULE optimizer.cpp)
target_link_libraries(optimizer PRIVATE stepwell::stepwell)
