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
        : engine(engine), memory_(memory), stream_(engine.cuda, engine.cuda_worker, memory.stream, memory.passed),
          posted_(memory.first_index), next_(posted_), completed_(posted_) {}

    gpunetio_dma_engine& engine;

    void post(uint64_t end) { posted_ = end; }
    void stop(bool kernels_ended) { stopped_ = true, kernels_ended_ = kernels_ended; }
    const gpunetio_dma_job* failed_job() const { return failed_.load(std::memory_order_acquire) ? &failed_job_ : nullptr; }

    bool is_busy(uint64_t key) const {
        if (!key) return !pieces_.empty() || !stream_.is_idle();
        return std::any_of(pieces_.begin(), pieces_.end(), [key](const Piece& piece) {
            return piece.stage != Stage::done && (piece.to.key == key || piece.from.key == key);
        });
    }

    bool poll() {
        if (!is_busy(0) && (stopped_ || completed_ == posted_)) return false;
        auto is_set = [](const uint64_t& failure) { return __atomic_load_n(&failure, __ATOMIC_RELAXED) != 0; };
        // The report of a stopped queue may have been freed.
        if (!stopped_ && (is_set(memory_.report->host_failure) || is_set(memory_.report->kernel_failure))) stopped_ = true;
        bool worked = false, has_begun_step = false;
        while (!stopped_ && next_ != posted_ && cut_piece()) worked = true;
        for (Piece& piece : pieces_) {
            worked |= advance(piece);
            const Stage stage = piece.stage.load(std::memory_order_relaxed);
            has_begun_step |= stage != Stage::awaiting_worker && stage != Stage::done;
        }
        for (; !pieces_.empty() && pieces_.front().stage == Stage::done; pieces_.pop_front())
            bytes_begun_ -= pieces_.front().bytes;

        stream_.submit();
        if (stream_.failure()) fail(stream_.failure(), completed_);
        engine.progress += worked;
        if (stopped_) return worked;

        // A queue that only waits its turn for workers or slots shares the progress of those that have them.
        if (worked || (!has_begun_step && engine.progress != seen_progress_)) gpunetio_report_progress(memory_.report);
        seen_progress_ = engine.progress;
        if (const uint64_t completed = pieces_.empty() ? next_ : pieces_.front().job; completed != completed_)
            __atomic_store_n(memory_.completed, completed_ = completed, __ATOMIC_RELEASE);  // releases the jobs' bytes
        return worked;
    }

private:
    gpunetio_dma_job& job_at(uint64_t index) const { return memory_.jobs[index & (memory_.depth - 1)]; }

    // Without the words that the posting threads may be changing.
    gpunetio_dma_job read_job(uint64_t index) const {
        const gpunetio_dma_job& job = job_at(index);
        return {job.dst, job.dst_key, job.src, job.src_key, job.bytes, job.verb, job.is_staged, 0, 0};
    }

    // Always false, for its caller to return.
    bool fail(uint32_t code, uint64_t job) {
        if (stopped_) return false;
        stopped_ = true;
        failed_job_ = read_job(job);
        failed_.store(true, std::memory_order_release);
        gpunetio_report_failure(memory_.report, GPUNETIO_CAUSE_BACKEND, code);
        return false;
    }

    bool cut_piece() {
        if (pieces_.size() >= kMostPieces || bytes_begun_ >= kMostBytes) return false;
        const gpunetio_dma_job job = read_job(next_);
        const bool reads = job.verb == GPUNETIO_DMA_READ, writes = job.verb == GPUNETIO_DMA_WRITE;
        const gpunetio_dma_region *to = engine.find(job.dst_key), *from = engine.find(job.src_key);
        if ((reads && !from) || (writes && !to)) return fail(GPUNETIO_DMA_FILE_CLOSED, next_);
        if (!to || !from) return fail(GPUNETIO_DMA_LOCAL_CLOSED, next_);
        if (to->read_only) return fail(GPUNETIO_DMA_LOCAL_READ_ONLY, next_);
        if (!holds(*to, writes, job.dst, job.bytes) || !holds(*from, reads, job.src, job.bytes) || job.bytes < cut_ ||
            (job.is_staged && (job.bytes > GPUNETIO_DMA_SLOT_BYTES || !(reads || writes))))
            return fail(GPUNETIO_DMA_DAMAGED_JOB, next_);

        if (job.bytes) {
            const Cut cut = next_cut(job, cut_, *to, *from);
            uint8_t* slot = nullptr;
            if (cut.route.needs_slot() && !(slot = engine.slots.take(!job.is_staged))) return false;
            Piece& piece = pieces_.emplace_back();
            piece.job = next_, piece.dst = job.dst + cut_, piece.src = job.src + cut_, piece.bytes = cut.bytes;
            piece.to = *to, piece.from = *from, piece.route = cut.route, piece.is_staged = job.is_staged;
            piece.slot = slot, piece.cuda = engine.cuda, piece.cancelled = &stopped_;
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
            if (piece.route.fetches) start_copy(piece, uint64_t(piece.slot), piece.src);
            stage = Stage::fetching;
        }
        if (stage == Stage::fetching && has_copied(piece)) {
            const Work work = stopped_ || stream_.failure() ? Work::none : piece.route.work;
            if (work == Work::move && piece.bytes <= kShortMove) {
                piece.run();
            } else if (work != Work::none) {
                piece.stage.store(Stage::awaiting_worker, std::memory_order_relaxed);
                if (hand_over(piece)) return true;
                piece.code = GPUNETIO_DMA_NO_THREAD;
            }
            stage = Stage::to_deliver;
        }
        if (stage == Stage::to_deliver) {
            if (piece.code) fail(piece.code, piece.job);
            if (piece.route.delivers) start_copy(piece, piece.dst, piece.slot ? uint64_t(piece.slot) : piece.src);
            stage = Stage::delivering;
        }
        if (stage == Stage::delivering && has_copied(piece)) {
            if (piece.slot) engine.slots.give_back(piece.slot, !piece.is_staged);
            stage = Stage::done;
        }
        if (stage != before) piece.stage.store(stage, std::memory_order_relaxed);
        return stage != before;
    }

    // Registering a buffer gives cuFile what one call on it needs. For a second call at once it creates a stream and a
    // bounce buffer, which can wait for ever beside a waiting kernel.
    bool hand_over(Piece& piece) {
        if (!piece.route.is_direct()) return engine.workers.take(piece);
        return engine.cufile_workers.take(piece, (piece.route.work == Work::direct_read ? piece.to : piece.from).address);
    }

    // To or from the GPU.
    void start_copy(Piece& piece, uint64_t dst, uint64_t src) {
        if (stopped_) return;
        if (piece.is_staged) {
            piece.is_lent = true;
            __atomic_store_n(&job_at(piece.job).slot, uint64_t(piece.slot), __ATOMIC_RELEASE);  // releases what was read
        } else {
            piece.mark = stream_.copy(dst, src, piece.bytes);
        }
    }

    bool has_copied(const Piece& piece) {
        if (!piece.is_lent || kernels_ended_) return stream_.has_passed(piece.mark);
        const uint64_t outcome = __atomic_load_n(&job_at(piece.job).outcome, __ATOMIC_ACQUIRE);  // acquires the slot
        if (outcome == GPUNETIO_DMA_GAVE_UP) stopped_ = true;  // the failure may not have reached the report yet
        return outcome != 0;
    }

    const gpunetio_dma_queue_memory memory_;
    Stream stream_;
    uint64_t posted_, next_, completed_;  // counts of jobs: rung for, wholly cut, and done
    uint64_t cut_ = 0;                    // bytes of job `next_`
    uint64_t bytes_begun_ = 0;
    uint64_t seen_progress_ = 0;
    std::deque<Piece> pieces_;  // which never move, since workers point to them
    std::atomic<bool> stopped_{false};
    bool kernels_ended_ = false;
    std::atomic<bool> failed_{false};
    gpunetio_dma_job failed_job_ = {};
};

gpunetio_dma_queue* gpunetio_dma_queue_open(gpunetio_dma_engine* engine, const gpunetio_dma_queue_memory* memory) try {
    const Paused paused(engine->thread);
    engine->queues.reserve(engine->queues.size() + 1);
    return engine->queues.emplace_back(new gpunetio_dma_queue(*engine, *memory));
} catch (const std::bad_alloc&) {
    return nullptr;
}

void gpunetio_dma_queue_stop(gpunetio_dma_queue* queue, int kernels_ended) {
    const Paused paused(queue->engine.thread);
    queue->stop(kernels_ended);
}

int gpunetio_dma_is_busy(gpunetio_dma_engine* engine, const gpunetio_dma_queue* queue, uint64_t key) {
    const Paused paused(engine->thread);
    return std::any_of(engine->queues.begin(), engine->queues.end(),
                       [=](const gpunetio_dma_queue* one) { return (!queue || one == queue) && one->is_busy(key); });
}

const gpunetio_dma_job* gpunetio_dma_queue_failed_job(const gpunetio_dma_queue* queue) { return queue->failed_job(); }

void gpunetio_dma_queue_close(gpunetio_dma_queue* queue) {
    const Paused paused(queue->engine.thread);
    auto& queues = queue->engine.queues;
    queues.erase(std::find(queues.begin(), queues.end(), queue));
    delete queue;
}

// A ring entry is not reused until its job is complete, so the jobs can stay where they are.
uint64_t gpunetio_dma_post(void* queue, uint64_t, uint64_t end) {
    static_cast<gpunetio_dma_queue*>(queue)->post(end);
    return end;
}

int gpunetio_dma_poll(void* queue) { return static_cast<gpunetio_dma_queue*>(queue)->poll(); }
