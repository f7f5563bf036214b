// The launch path. It uses Python's stable C API directly: no binding library is as quick, and one wheel serves
// every Python from 3.11.
#include "types.hpp"

PyMODINIT_FUNC PyInit__launch() {
    using namespace gpunetio::launch;
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gpunetio._runtime._launch", nullptr, -1};
    Ref module(PyModule_Create(&definition));
    const bool is_whole = module && add_launches(module.get()) && add_arguments(module.get()) && add_kernel(module.get()) &&
                          add_control(module.get()) && add_tensor_kinds(module.get()) && add_repeats(module.get());
    return is_whole ? module.release() : nullptr;
}
