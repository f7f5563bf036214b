// Runs a program of puts (0), signals (1 and 2) and sends (3) on each queue. Step i moves or adds word i of its row.
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void mix(Span<rdma::Queue> senders, Span<rdma::Queue> receivers, const uint64_t* kinds,
                               Buffer source, Buffer target, uint64_t* seen, rdma::Remote remote,
                               rdma::RemoteSignal signals, size_t length) {
    const size_t row = blockIdx.x / 2, first = row * length;
    const bool sends = blockIdx.x % 2;
    const rdma::Queue q = sends ? senders[row] : receivers[row];
    for (size_t i = first; i < first + length; ++i) {
        if (!sends) {
            if (kinds[i] != 3) continue;
            q.wait(q.recv(target + 8 * i, 8));
            for (size_t j = first; j <= i; ++j) seen[i] += target.ptr<uint64_t>()[j];  // all that came before it
        } else if (kinds[i] == 0) {
            q.put(remote + 8 * i, source + 8 * i, 8);
        } else if (kinds[i] == 3) {
            q.send(source + 8 * i, 8);
        } else {
            q.signal(signals[kinds[i] - 1], source.ptr<uint64_t>()[i]);
        }
    }
    q.flush();
}
