// gpunetio_copier on the CUDA driver.
#include "native.h"

namespace {

gpunetio_cuda_copier& cuda(gpunetio_copier* copier) { return *reinterpret_cast<gpunetio_cuda_copier*>(copier); }

int copy(gpunetio_copier* copier, void* dst, const void* src, uint64_t bytes) {
    gpunetio_cuda_copier& self = cuda(copier);
    if (int error = self.set_context(self.context)) return error;  // one thread may serve several GPUs
    return self.copy_async(dst, src, bytes, self.stream);
}

int finish(gpunetio_copier* copier) {
    gpunetio_cuda_copier& self = cuda(copier);
    if (int error = self.set_context(self.context)) return error;
    return self.synchronize(self.stream);
}

}  // namespace

void gpunetio_cuda_copier_init(gpunetio_cuda_copier* self) {
    self->copier.copy = copy;
    self->copier.finish = finish;
}
