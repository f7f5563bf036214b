// The host's side of a queue: it cuts jobs into pieces, moves each piece on, and completes jobs in order.
#include "engine.hpp"
#include "routes.hpp"
#include "stream.hpp"

using namespace gpunetio::dma;

namespace {

constexpr size_t kMostPieces = 512;
constexpr uint64_t kMostBytes = 2 * routes::kLongestCopy;  // begun and not finished
constexpr uint64_t kShortMove = 16 << 10;                  // quicker to do than to hand to a worker

bool holds(const gpunetio_dma_region& region, bool as_file, uint64_t address, uint64_t bytes) {
    if (as_file != (region.descriptor >= 0)) return false;
    return as_file || (address - region.address <= region.bytes && bytes <= region.bytes - (address - region.address));
}

}  // namespace

struct gpunetio_dma_queue {
    gpunetio_dma_queue(gpunetio_dma_engine& engine, const gpunetio_dma_queue_memory& memory)
        : engine_(engine), memory_(memory), stream_(engine.cuda, memory.stream, memory.passed),
          posted_(memory.first_index), next_(posted_), published_(posted_) {}

    void post(uint64_t end) { posted_ = end; }
    void stop() { stopped_ = true; }
    const gpunetio_dma_job* failed_job() const { return failed_.load(std::memory_order_acquire) ? &failed_job_ : nullptr; }

    bool is_busy(uint64_t key) const {
        if (!key) return !pieces_.empty() || !stream_.is_idle();
        return std::any_of(pieces_.begin(), pieces_.end(), [key](const Piece& piece) {
            return piece.stage != Stage::done && (piece.to.key == key || piece.from.key == key);
        });
    }

    bool poll() {
        if (!is_busy(0) && (stopped_ || published_ == posted_)) return false;
        auto is_set = [](const uint64_t& failure) { return __atomic_load_n(&failure, __ATOMIC_RELAXED) != 0; };
        // The report of a stopped queue may have been freed.
        stopped_ = stopped_ || is_set(memory_.report->host_failure) || is_set(memory_.report->kernel_failure);
        bool worked = false;
        while (!stopped_ && next_ != posted_ && cut_piece()) worked = true;

        // Jobs before this one need nothing more than what the stream has, or is about to get.
        uint64_t settled = next_;
        for (Piece& piece : pieces_) {
            worked |= advance(piece);
            if (piece.stage.load(std::memory_order_relaxed) < Stage::delivering) settled = std::min(settled, piece.job);
        }
        for (; !pieces_.empty() && pieces_.front().stage == Stage::done; pieces_.pop_front())
            bytes_begun_ -= pieces_.front().bytes;

        const bool publishes = !stopped_ && settled != published_;
        stream_.submit(publishes ? memory_.completed : 0, settled);
        if (publishes) published_ = settled;
        if (stream_.error()) fail(failure_code(GPUNETIO_DMA_CUDA_FAILED, stream_.error()), published_);
        return worked || publishes;
    }

private:
    const gpunetio_dma_job& job_at(uint64_t index) const { return memory_.slots[index & (memory_.depth - 1)]; }

    // Always false, for its caller to return.
    bool fail(uint32_t code, uint64_t job) {
        if (stopped_) return false;
        stopped_ = true;
        failed_job_ = job_at(job);
        failed_.store(true, std::memory_order_release);
        gpunetio_report_failure(memory_.report, GPUNETIO_CAUSE_BACKEND, code);
        return false;
    }

    bool cut_piece() {
        if (pieces_.size() >= kMostPieces || bytes_begun_ >= kMostBytes) return false;
        const gpunetio_dma_job job = job_at(next_);
        const bool reads = job.verb == GPUNETIO_DMA_READ, writes = job.verb == GPUNETIO_DMA_WRITE;
        const gpunetio_dma_region *to = engine_.find(job.dst_key), *from = engine_.find(job.src_key);
        if ((reads && !from) || (writes && !to)) return fail(GPUNETIO_DMA_FILE_CLOSED, next_);
        if (!to || !from) return fail(GPUNETIO_DMA_LOCAL_CLOSED, next_);
        if (to->read_only) return fail(GPUNETIO_DMA_LOCAL_READ_ONLY, next_);
        if (!holds(*to, writes, job.dst, job.bytes) || !holds(*from, reads, job.src, job.bytes) || job.bytes < cut_)
            return fail(GPUNETIO_DMA_DAMAGED_JOB, next_);

        if (job.bytes) {
            const Cut cut = next_cut(job, cut_, *to, *from);
            if (cut.route.needs_slot() && engine_.free_slots.empty()) return false;
            Piece& piece = pieces_.emplace_back();
            piece.job = next_, piece.dst = job.dst + cut_, piece.src = job.src + cut_, piece.bytes = cut.bytes;
            piece.to = *to, piece.from = *from, piece.route = cut.route;
            if (cut.route.needs_slot()) {
                piece.slot = engine_.free_slots.back();
                engine_.free_slots.pop_back();
            }
            cut_ += cut.bytes, bytes_begun_ += cut.bytes;
        }
        if (cut_ == job.bytes) ++next_, cut_ = 0;
        return true;
    }

    // As far as it can go now. Once the queue has stopped, it only waits for the step that has begun.
    bool advance(Piece& piece) {
        const Stage before = piece.stage.load(std::memory_order_acquire);
        Stage stage = before;
        if (stage == Stage::to_fetch) {
            if (piece.route.fetches && !stopped_) piece.mark = stream_.copy(uint64_t(piece.slot), piece.src, piece.bytes);
            stage = Stage::fetching;
        }
        if (stage == Stage::fetching && stream_.has_passed(piece.mark)) {
            const Work work = stopped_ || stream_.error() ? Work::none : piece.route.work;
            if (work == Work::move && piece.bytes <= kShortMove) {
                carry_out(piece);
            } else if (work != Work::none) {
                piece.stage.store(Stage::working, std::memory_order_relaxed);
                if (engine_.workers.take(piece)) return true;
                piece.code = GPUNETIO_DMA_NO_THREAD;
            }
            stage = Stage::to_deliver;
        }
        if (stage == Stage::to_deliver) {
            if (piece.code) fail(piece.code, piece.job);
            if (piece.route.delivers && !stopped_)
                piece.mark = stream_.copy(piece.dst, piece.slot ? uint64_t(piece.slot) : piece.src, piece.bytes);
            stage = Stage::delivering;
        }
        if (stage == Stage::delivering && stream_.has_passed(piece.mark)) {
            if (piece.slot) engine_.free_slots.push_back(piece.slot);
            stage = Stage::done;
        }
        if (stage != before) piece.stage.store(stage, std::memory_order_relaxed);
        return stage != before;
    }

    gpunetio_dma_engine& engine_;
    const gpunetio_dma_queue_memory memory_;
    Stream stream_;
    uint64_t posted_, next_, published_;  // counts of jobs: rung for, wholly cut, and given to the stream to complete
    uint64_t cut_ = 0;                    // bytes of job `next_`
    uint64_t bytes_begun_ = 0;
    std::deque<Piece> pieces_;  // which never move, since workers point to them
    bool stopped_ = false;
    std::atomic<bool> failed_{false};
    gpunetio_dma_job failed_job_ = {};
};

gpunetio_dma_queue* gpunetio_dma_queue_open(gpunetio_dma_engine* engine, const gpunetio_dma_queue_memory* memory) try {
    return new gpunetio_dma_queue(*engine, *memory);
} catch (const std::bad_alloc&) {
    return nullptr;
}

void gpunetio_dma_queue_stop(gpunetio_dma_queue* queue) { queue->stop(); }
int gpunetio_dma_queue_is_busy(const gpunetio_dma_queue* queue, uint64_t key) { return queue->is_busy(key); }
const gpunetio_dma_job* gpunetio_dma_queue_failed_job(const gpunetio_dma_queue* queue) { return queue->failed_job(); }
void gpunetio_dma_queue_close(gpunetio_dma_queue* queue) { delete queue; }

// A slot is not reused until its job is complete, so the jobs can stay where they are.
uint64_t gpunetio_dma_post(void* queue, uint64_t, uint64_t end) {
    static_cast<gpunetio_dma_queue*>(queue)->post(end);
    return end;
}

int gpunetio_dma_poll(void* queue) { return static_cast<gpunetio_dma_queue*>(queue)->poll(); }
