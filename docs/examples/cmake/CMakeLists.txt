cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "The GPUs to build for, such as 90")
project(scatter LANGUAGES CUDA)

# The Python that will run the kernels: the active environment's, or -DPython_EXECUTABLE=...
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import gpunetio; print(*gpunetio.include_dirs(), sep=';', end='')"
  OUTPUT_VARIABLE GPUNETIO_INCLUDE_DIRS
  COMMAND_ERROR_IS_FATAL ANY)

add_library(scatter SHARED scatter.cu)
target_include_directories(scatter PRIVATE ${GPUNETIO_INCLUDE_DIRS})
target_compile_features(scatter PRIVATE cuda_std_17)
