// Kernels for the mlx5 driver's tests.
#include <gpunetio/eth.cuh>
using namespace gpunetio;

// Each row of `notes` gets a frame's size, its size on the wire, and its time.
extern "C" __global__ void take(eth::Receiver rx, unsigned count, uint8_t* frames, uint64_t* notes) {
    for (unsigned n = 0; n < count; ++n, notes += 3) {
        eth::HeldPacket p = rx.receive();
        if (!p) return;
        frames += eth::copy(eth::Bytes(frames, p.frame().size()), p.frame());
        notes[0] = p.frame().size(), notes[1] = p.wire_size(), notes[2] = p.time();
    }
}

// Each row of `plan` has a frame's size, or 0 to skip the turn, and its time, or 0 for at once.
extern "C" __global__ void send(eth::Sender tx, uint64_t first, unsigned count, Buffer frames, const uint64_t* plan,
                                bool copied) {
    for (size_t n = 0, offset = 0; n < count; ++n, offset += plan[0], plan += 2) {
        eth::Turn turn = tx.in_turn(first + n);
        eth::Bytes bytes(frames.ptr<uint8_t>() + offset, plan[0]);
        if (!plan[0]) turn.skip();
        else if (plan[1]) copied ? turn.send_at(plan[1], bytes) : turn.send_at(plan[1], frames + offset, plan[0]);
        else copied ? turn.send(bytes) : turn.send(frames + offset, plan[0]);
    }
    tx.flush();
}

extern "C" __global__ void send_and_leave(eth::Sender tx, Buffer frame) { tx.send(frame, frame.size()); }

// Frames that carry their number. Every `timed`th has a time that is long past.
extern "C" __global__ void flood(eth::Sender tx, unsigned count, unsigned timed) {
    uint8_t frame[64] = {2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 0x88, 0xb5};
    for (unsigned n = blockIdx.x * blockDim.x + threadIdx.x; n < count; n += gridDim.x * blockDim.x) {
        eth::Bytes bytes(frame, sizeof frame);
        bytes.set_be(14, n);
        n % timed ? tx.send(bytes, n % 3 ? Post::defer : Post::now) : tx.send_at(1, bytes);
    }
    tx.flush();
}

// Counts the packets whose number is their index.
extern "C" __global__ void count_in_order(eth::Receiver rx, unsigned count, uint64_t* good) {
    for (eth::Packet p : rx.each()) {
        *good += p.frame().be<uint32_t>(14) == p.index();
        if (!--count) break;
    }
}

extern "C" __global__ void read_clock(eth::Sender tx, uint64_t* now) { *now = tx.now(); }
