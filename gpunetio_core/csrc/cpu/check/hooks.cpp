// What checked kernels call.
#include "../block.hpp"
#include "threads.hpp"

using gpunetio::cpu::Block;
using gpunetio::cpu::check::Checker;
using gpunetio::cpu::check::Threads;

namespace {

// Null outside a kernel, as in a module's static constructors.
Threads* threads() {
    Block* block = Block::running_here();
    return block ? &block->checked_threads() : nullptr;
}

Threads* looking() {
    Threads* found = threads();
    return found && found->is_looking() ? found : nullptr;
}

}  // namespace

void gpunetio_check_call(const void* site) {
    if (Threads* found = threads()) found->call(site);
}

void gpunetio_check_return() {
    if (Threads* found = threads()) found->leave_call();
}

void gpunetio_check_access(const void* site, const void* at, uint64_t bytes, bool writes) {
    if (Threads* found = looking(); found && !Block::current().is_on_stack(at)) found->access(site, reinterpret_cast<uint64_t>(at), bytes, writes);
}

void gpunetio_check_fence() {
    if (Threads* found = looking()) found->fence();
}

void gpunetio_check_publish(uint64_t key, bool releases) {
    if (Threads* found = looking()) found->publish(key, releases);
}

void gpunetio_check_acquire(uint64_t key) {
    if (Threads* found = looking()) found->acquire(key);
}

void gpunetio_check_undefined(const void* site, const char* what) {
    if (Threads* found = looking()) found->undefined(site, what);
}

void gpunetio_check_look_away(int levels) { threads()->look_away(levels); }
bool gpunetio_check_is_looking() { return looking(); }

uint64_t gpunetio_check_posting(uint64_t queue, const gpunetio_check_post* post) {
    return threads()->post(__builtin_return_address(0), queue, *post);
}

void gpunetio_check_posted(uint64_t number, uint64_t ticket, bool was_refused) {
    std::lock_guard lock(Checker::get().mutex);
    if (Checker::Post* post = Checker::get().post(number)) post->ticket = ticket, post->origin->was_refused = was_refused;
}

bool gpunetio_check_ticket_of(uint64_t number, uint64_t* ticket) {
    std::lock_guard lock(Checker::get().mutex);
    const Checker::Post* post = Checker::get().post(number);
    if (post) *ticket = post->ticket;
    return post;
}

void gpunetio_check_completed(uint64_t number) { threads()->completed(number); }
void gpunetio_check_flushed(uint64_t queue) { threads()->flushed(queue); }

void gpunetio_check_signalled(uint64_t word, uint64_t value) {
    if (Threads* found = looking()) found->signalled(word, value);
}

void gpunetio_check_failed(uint64_t queue) {
    std::lock_guard lock(Checker::get().mutex);
    Checker::get().retire(queue);
}
