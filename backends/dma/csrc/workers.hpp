// Threads for the calls that may block, so that the host thread never does.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

namespace gpunetio::dma {

// Its owner may destroy it as soon as `run` has said that it is done.
struct Task {
    virtual void run() = 0;

protected:
    ~Task() = default;
};

class Workers {
public:
    explicit Workers(uint32_t most) : most_(most) {}
    ~Workers();

    // From the host thread. Threads start as they are needed, and inherit its blocked signals. False if none can.
    // Tasks of one `series`, other than 0, run one at a time and in order. Those that wait their turn hold no thread.
    bool take(Task& task, uint64_t series = 0);

private:
    struct Turn {
        Task* task;
        uint64_t series;
    };

    // Its task is null once the workers are closing.
    Turn next(uint64_t finished_series);

    const uint32_t most_;
    std::mutex mutex_;
    std::condition_variable wanted_;
    std::deque<Turn> waiting_;
    std::unordered_map<uint64_t, std::deque<Task*>> held_;  // behind the task of each series that is waiting or running
    std::atomic<size_t> waiting_count_{0};
    size_t spinning_ = 0, sleeping_ = 0;  // threads with no task
    bool closing_ = false;
    std::vector<std::thread> threads_;
};

}  // namespace gpunetio::dma
