#include <gpunetio/team.cuh>
using namespace gpunetio;

// Each round, every thread puts a word to every rank, on a queue of its own choice; then all must be there.
extern "C" __global__ void swap_words(Team team, Shared inbox, unsigned rounds, bool split, unsigned* wrong) {
    for (unsigned round = 1; round <= rounds; ++round) {
        const Shared half = inbox + round % 2 * (inbox.size() / 2);
        for (int peer = 0; peer < team.size(); ++peer)
            team.queue(peer, threadIdx.x % team.queues())
                .put_value(half.on(peer) + 4 * (team.rank() * blockDim.x + threadIdx.x), round * 1000 + team.rank(), Post::defer);
        if (split) team.arrive();
        if ((split ? team.wait() : team.barrier()) != Status::ok) atomicAdd(wrong, 1u);
        for (int peer = 0; peer < team.size(); ++peer)
            if (half.local().ptr<unsigned>()[peer * blockDim.x + blockDim.x - 1 - threadIdx.x] != round * 1000 + peer)
                atomicAdd(wrong, 1u);
    }
}

// `seen` gets each barrier's status, then whether each rank is alive. With `again`, only the first arrives.
extern "C" __global__ void barriers(Team team, int count, uint64_t ms, bool again, int* seen) {
    const Timeout timeout = ms ? Timeout::ms(ms) : Timeout{};
    for (int i = 0; i < count; ++i) seen[i] = int(again ? team.wait(timeout) : team.barrier(timeout));
    for (int rank = 0; rank < team.size(); ++rank) seen[count + rank] = team.alive(rank);
}

// A token goes from rank to rank, and stops at the first wait that fails. Then everyone meets.
extern "C" __global__ void chain(Team team, SharedSignal token, int waits, bool meets, int* seen) {
    const int rank = team.rank();
    if (threadIdx.x == 0) {
        Status status = Status::ok;
        for (int i = 0; rank > 0 && i < waits; ++i) status = team.queue(rank - 1).wait_signal(token[1].local(), 1);
        if (status == Status::ok && rank + 1 < team.size()) team.queue(rank + 1).signal(token[1].on(rank + 1));
        seen[0] = int(status);
    }
    if (meets) seen[1] = int(team.barrier());
}

extern "C" __global__ void put_to(Team team, int rank, int index, Shared dst, Buffer src, size_t bytes, int* status) {
    const rdma::Queue queue = team.queue(rank, index);
    *status = int(queue.wait(queue.put(dst.on(rank), src, bytes)));
}

extern "C" __global__ void post_to(Team team, int rank, int index, Shared dst, Buffer src) {
    team.queue(rank, index).put(dst.on(rank), src, src.size());
}

extern "C" __global__ void reduce_part(Team team, Shared data, size_t offset, size_t count, int* status) {
    *status = int(team.all_reduce<int>(data + offset, count, Reduce::sum));
}

// One thread writes every operand, late, and the block goes straight into the call.
extern "C" __global__ void write_and_reduce(Team team, Shared data, unsigned writer, int* status) {
    const size_t count = data.size() / sizeof(int);
    if (threadIdx.x == writer) {
        for (const uint64_t start = platform::now_ns(); platform::now_ns() - start < 5000000;) platform::pause(1000);
        for (size_t i = 0; i < count; ++i) data.local().ptr<int>()[i] = team.rank() + 1;
    }
    *status = int(team.all_reduce<int>(data, count));
}

// Short sums in a row, of every length up to `most`. Now and then one rank dawdles, so the others' waits take the slow way.
extern "C" __global__ void short_sums(Team team, Shared data, unsigned most, unsigned* wrong) {
    uint8_t* const bytes = data.local().ptr<uint8_t>();
    const unsigned size = team.size();
    for (unsigned count = 0; count <= most; ++count) {
        for (unsigned i = threadIdx.x; i <= count; i += blockDim.x) bytes[i] = uint8_t(count + i + team.rank());
        const uint64_t start = platform::now_ns();
        while (count % 29 == unsigned(team.rank()) && platform::now_ns() - start < 500000) platform::pause(1000);
        __syncthreads();
        if (team.all_reduce<uint8_t>(data, count) != Status::ok) atomicAdd(wrong, 1u);
        for (unsigned i = threadIdx.x; i <= count; i += blockDim.x)
            if (bytes[i] != uint8_t(i < count ? size * (count + i) + size * (size - 1) / 2 : count + i + team.rank()))
                atomicAdd(wrong, 1u);
        __syncthreads();
    }
}

// Every collective in a row, each on what the last one left.
extern "C" __global__ void all_in_turn(Team team, Span<Shared> buffers, Buffer rows, const int* sent, int* received,
                                       int root, int* statuses) {
    const Shared parts = buffers[0];
    statuses[0] = int(team.all_gather(parts, parts.size() / team.size()));
    statuses[1] = int(team.all_reduce<int>(parts, parts.size() / 4, Reduce::sum));
    if (threadIdx.x == 0) parts.local().ptr<int>()[0] = team.rank();
    statuses[2] = int(team.broadcast(parts, 4, root));
    statuses[3] = int(team.all_to_all(buffers[1], rows, 4, sent, received));
}

extern "C" __global__ void convert(const float* floats, Float16* halves, BFloat16* brains, float* widened, size_t count) {
    for (size_t i = threadIdx.x; i < count; i += blockDim.x) {
        widened[i] = halves[i];
        halves[i] = Float16(floats[i]);
        brains[i] = BFloat16(floats[i]);
    }
}

// Rank 0 puts to the last rank. After the barrier, rank 1 reads the end of that from there.
extern "C" __global__ void read_third(Team team, Shared box, Buffer mine, Buffer seen) {
    const int last = team.size() - 1;
    if (team.rank() == 0 && threadIdx.x == 0) team.queue(last).put(box.on(last), mine, mine.size());
    if (team.barrier() == Status::ok && team.rank() == 1 && threadIdx.x == 0)
        team.queue(last).wait(team.queue(last).get(seen, box.on(last) + (box.size() - seen.size()), seen.size()));
    team.barrier();
}

extern "C" __global__ void raise_first(Team team, SharedSignal counter, int times) {
    for (int i = 0; i < times; ++i) team.queue(0).signal(counter.on(0));
    team.barrier();
}
