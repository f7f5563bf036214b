// The kernels behind a dma queue's calls from Python. Each ends only when its ticket is complete.
#include <gpunetio/dma.cuh>
#include <gpunetio/pages/moving.cuh>
#if __CUDA_ARCH__ >= 900
#include <gpunetio/pages/bulk.cuh>
#endif
using namespace gpunetio;

// Each block copies one part.
extern "C" __global__ void copy_parts(dma::Queue q, Buffer dst, size_t dst_at, Buffer src, size_t src_at, size_t bytes,
                                      size_t part) {
    const size_t at = blockIdx.x * part, left = bytes - at;
    const Ticket ticket = q.copy(Scope::block, dst + dst_at + at, src + src_at + at, left < part ? left : part);
    if (threadIdx.x == 0) q.wait(ticket);
}

// Blocks take parts in turn, so that the file is visited nearly in order. A block is one warp at most. Its first lane
// posts the part; the others post no bytes, and so share any copying that the backend leaves to the posting lanes.
template <class PostPart>
__device__ void post_parts(dma::Queue q, size_t bytes, size_t part, PostPart post) {
    Ticket ticket;
    size_t at = blockIdx.x * part;
    do {
        ticket = post(at, threadIdx.x ? 0 : bytes - at < part ? bytes - at : part);
        at += gridDim.x * part;
    } while (!__syncthreads_or(ticket.was_refused()) && at < bytes);
    if (threadIdx.x == 0) q.wait(ticket);
}

extern "C" __global__ void read_file(dma::Queue q, Buffer dst, size_t dst_at, dma::File file, uint64_t offset,
                                     size_t bytes, size_t part) {
    post_parts(q, bytes, part, [&](size_t at, size_t count) { return q.read(dst + dst_at + at, file, offset + at, count); });
}

extern "C" __global__ void write_file(dma::Queue q, dma::File file, uint64_t offset, Buffer src, size_t src_at,
                                      size_t bytes, size_t part) {
    post_parts(q, bytes, part, [&](size_t at, size_t count) { return q.write(file, offset + at, src + src_at + at, count); });
}

__device__ Transfer transfer_of(Buffer dst, Buffer src, pages::Piece piece) {
    return {uint64_t(dst.ptr<char>() + piece.dst), uint64_t(src.ptr<char>() + piece.src), piece.bytes};
}

// A post for each page would fence each. Here an empty post has the backend check the buffers for a whole batch.
extern "C" __global__ void copy_pages(dma::Queue q, Buffer dst, Buffer src, pages::Plan plan) {
    auto move = [&](Lanes lanes, pages::Piece mine) {
        if (q.copy(Scope::warp, dst, src, 0).was_refused()) return false;
        pages::copy_batch(lanes, transfer_of(dst, src, mine), unsigned(plan.batch), plan.shape.piece_bytes);
        return true;
    };
    if (pages::lists_are_sound(plan, q.raw.stamp)) pages::in_batches(plan, q, move);
    pages::finish(plan, q);
}

#if __CUDA_ARCH__ >= 900
// The buffers are checked only once, since a post's fence would wait for the copies under way. The launch keeps them.
extern "C" __global__ void copy_pages_in_bulk(dma::Queue q, Buffer dst, Buffer src, pages::Plan plan) {
    pages::BulkCopier copier;
    auto move = [&](Lanes lanes, pages::Piece mine) {
        copier.copy_batch(lanes, transfer_of(dst, src, mine), unsigned(plan.batch));
        return true;
    };
    if (pages::lists_are_sound(plan, q.raw.stamp) && !q.copy(Scope::warp, dst, src, 0).was_refused())
        pages::in_batches(plan, q, move);
    copier.finish();
    pages::finish(plan, q);
}
#endif

template <class PostPiece>
__device__ void post_all(dma::Queue q, const pages::Plan& plan, PostPiece post) {
    if (pages::lists_are_sound(plan, q.raw.stamp)) pages::post_runs(plan, q, post);
    pages::finish(plan, q);
}

// For copies that are left to the host.
extern "C" __global__ void post_pages(dma::Queue q, Buffer dst, Buffer src, pages::Plan plan) {
    post_all(q, plan, [&](pages::Piece piece) { return q.copy(dst + piece.dst, src + piece.src, piece.bytes); });
}

extern "C" __global__ void read_pages(dma::Queue q, Buffer dst, dma::File file, pages::Plan plan) {
    post_all(q, plan, [&](pages::Piece piece) { return q.read(dst + piece.dst, file, piece.src, piece.bytes); });
}

extern "C" __global__ void write_pages(dma::Queue q, dma::File file, Buffer src, pages::Plan plan) {
    post_all(q, plan, [&](pages::Piece piece) { return q.write(file, piece.dst, src + piece.src, piece.bytes); });
}
