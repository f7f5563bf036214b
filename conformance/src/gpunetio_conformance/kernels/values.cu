// put_value at every width.
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

template <int width>
struct Bytes {
    uint8_t byte[width];
};

template <class T>
__device__ Ticket put_as(rdma::Queue q, rdma::Remote dst, Buffer src) {
    T value;
    memcpy(&value, src.ptr<char>(), sizeof value);
    return q.put_value(dst, value);
}

// Sends the first `width` bytes of `src` as one value.
extern "C" __global__ void put_value(rdma::Queue q, rdma::Remote dst, Buffer src, size_t offset, int width) {
    Ticket ticket{};
    switch (width) {
        case 1: ticket = put_as<uint8_t>(q, dst + offset, src); break;
        case 2: ticket = put_as<int16_t>(q, dst + offset, src); break;
        case 3: ticket = put_as<Bytes<3>>(q, dst + offset, src); break;
        case 4: ticket = put_as<float>(q, dst + offset, src); break;
        case 5: ticket = put_as<Bytes<5>>(q, dst + offset, src); break;
        case 6: ticket = put_as<Bytes<6>>(q, dst + offset, src); break;
        case 7: ticket = put_as<Bytes<7>>(q, dst + offset, src); break;
        case 8: ticket = put_as<double>(q, dst + offset, src); break;
    }
    q.wait(ticket);
}
