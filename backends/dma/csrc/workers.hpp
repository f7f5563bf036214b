// The threads that make the calls which may block: reads, writes, and long copies within host memory.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "piece.hpp"

namespace gpunetio::dma {

// Does a piece's middle step on the calling thread, and returns 0 or a failure's code.
uint32_t carry_out(const Piece& piece);

class Workers {
public:
    Workers(uint32_t most, const gpunetio_dma_cuda* cuda) : most_(most), cuda_(cuda) {}
    ~Workers();

    // From the host thread. Threads start as they are needed, and inherit its blocked signals. False if none can.
    bool take(Piece& piece);

private:
    void run();
    Piece* next();

    const uint32_t most_;
    const gpunetio_dma_cuda* cuda_;
    std::mutex mutex_;
    std::condition_variable wanted_;
    std::deque<Piece*> waiting_;
    std::atomic<size_t> waiting_count_{0};
    size_t looking_ = 0, sleeping_ = 0;  // threads with no piece
    bool closing_ = false;
    std::vector<std::thread> threads_;
};

}  // namespace gpunetio::dma
