cmake_minimum_required(VERSION 3.18)
project(treelr_example LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Point CMAKE_PREFIX_PATH at an onnxruntime release or a conda environment, or set these two yourself.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
find_package(Threads REQUIRED)

add_library(treelr_scorer scorer.cpp)
target_compile_features(treelr_scorer PUBLIC cxx_std_17)
target_include_directories(treelr_scorer PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(treelr_scorer SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(treelr_scorer PRIVATE ${ONNXRUNTIME_LIBRARY} nlohmann_json::nlohmann_json PUBLIC Threads::Threads)
# conda's onnxruntime may need the newer C++ library that lies beside it.
get_filename_component(ONNXRUNTIME_FOLDER ${ONNXRUNTIME_LIBRARY} DIRECTORY)
target_link_directories(treelr_scorer PUBLIC ${ONNXRUNTIME_FOLDER})

add_executable(score main.cpp rows.cpp)
target_link_libraries(score PRIVATE treelr_scorer)
