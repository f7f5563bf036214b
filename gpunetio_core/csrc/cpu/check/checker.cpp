#include "checker.hpp"

#include <gpunetio/core/abi.h>
#include <pthread.h>

#include "../../native.h"
#include "../faults.hpp"

namespace gpunetio::cpu::check {

// It is never destroyed, since kernels may outlive main().
Checker& Checker::get() {
    static Checker* const checker = [] {
        pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); }, [] { get().mutex.unlock(); });
        return new Checker;
    }();
    return *checker;
}

std::shared_ptr<Queue> Checker::queue_at(uint64_t state) {
    std::shared_ptr<Queue>& queue = queues_[state];
    if (!queue) {
        queue = by_realm_[next_realm_] = std::make_shared<Queue>();
        queue->first_realm = next_realm_;
        next_realm_ += kPromises;
    }
    const auto* header = reinterpret_cast<const gpunetio_state*>(state);
    queue->device = header->device, queue->peer = header->peer;
    return queue;
}

void Checker::retire(uint64_t state) {
    const auto found = queues_.extract(state);
    if (!found) return;
    found.mapped()->is_retired = true;
    by_realm_.erase(found.mapped()->first_realm);
}

Checker::Post* Checker::post(uint64_t number) { return number - first_post < posts.size() ? &posts[number - first_post] : nullptr; }

Clock Checker::signalled(uint64_t word, uint64_t value) {
    const auto found = counters.find(word);
    return found == counters.end() ? Clock() : found->second.at(value);
}

Clock Checker::tidied(const Clock& known) const {
    std::vector<Moment> kept;
    for (const Moment& entry : known.entries()) {
        if (entry.realm) {
            const auto queue = by_realm_.find(entry.realm - (entry.realm - 1) % kPromises);
            if (queue == by_realm_.end()) continue;
            if (entry.launch && known.covers_launch(entry) && !queue->second->open.count({entry.stream, entry.launch})) continue;
        }
        kept.push_back(entry);
    }
    return kept.size() == known.entries().size() ? known : Clock(std::move(kept));
}

void Checker::learn(Clock& clock, const Clock& known) const {
    const Clock before = clock;
    if (!(clock |= known).is(before)) clock = tidied(clock);
}

std::string thread_of(const Origin& origin) {
    return "thread " + std::to_string(origin.moment.thread - 1) + " of block " + std::to_string(origin.moment.block - 1);
}

std::string lines_of(const Origin& origin) {
    Backtrace backtrace;
    for (const void* site : origin.sites)
        if (site) backtrace.frames[backtrace.count++] = reinterpret_cast<uintptr_t>(site) - 1;
    return backtrace.encode(origin.kernel);
}

std::string Checker::name_of(uint64_t device) const {
    const auto found = device_names.find(device);
    return found == device_names.end() ? "an unchecked device" : found->second;
}

std::string Checker::describe(const Buffer& buffer, uint64_t address) const {
    return "byte " + std::to_string(address - buffer.address) + " of " + name_of(buffer.device) + "'s " + buffer.name;
}

std::string Checker::describe(const Access& access) const {
    static constexpr const char* kKinds[] = {"put", "put_value", "signal", "get", "atomic", "send", "receive", "dma post"};
    static constexpr const char* kVerbs[] = {" reads it", " writes it", " adds to it"};
    const char* verb = kVerbs[int(access.role)];
    if (!access.origin) return std::string("Python") + verb;
    const Origin& origin = *access.origin;
    const std::string who = thread_of(origin) + " in kernel " + kernel_name(origin.kernel);
    const std::string what = origin.queue ? name_of(origin.queue->device) + "'s " + kKinds[origin.kind] + verb + ", posted by " + who : who + verb;
    return what + lines_of(origin);
}

std::string Checker::describe(const Race& race, const Access& later, const std::string& rule) const {
    const Buffer* buffer = shadow.find(race.address);
    return kRaceMark + ("a race on " + (buffer ? describe(*buffer, race.address) : "a closed buffer")) + ":\n  " +
           describe(race.earlier) + "\n  " + describe(later) + "\n" + rule;
}

std::string Checker::describe(const Reliance& unsound) const {
    return describe(unsound.use, unsound.later, "Other adds can bring the signal to " + std::to_string(unsound.value) +
                                                    " before that put lands: wait for all senders, or give each a signal of its own");
}

}  // namespace gpunetio::cpu::check

using namespace gpunetio::cpu::check;

void gpunetio_check_name_device(uint64_t device, const char* name) {
    Checker& checker = Checker::get();
    std::lock_guard lock(checker.mutex);
    if (name) checker.device_names[device] = name;
    else checker.device_names.erase(device);
    Checker::is_on = true;
}

void gpunetio_check_add_buffer(uint64_t id, uint64_t address, uint64_t bytes, uint64_t guard_bytes, uint64_t device, const char* name) {
    Checker& checker = Checker::get();
    std::lock_guard lock(checker.mutex);
    checker.shadow.add(id, {address, bytes, guard_bytes, device, name});
}

void gpunetio_check_remove_buffer(uint64_t id, uint64_t address, uint64_t bytes) {
    Checker& checker = Checker::get();
    std::lock_guard lock(checker.mutex);
    checker.shadow.remove(id);
    if (checker.shadow.find(address)) return;
    checker.published.erase(checker.published.lower_bound(address), checker.published.lower_bound(address + bytes));
    checker.counters.erase(checker.counters.lower_bound(address), checker.counters.lower_bound(address + bytes));
}

void gpunetio_check_retire_queue(uint64_t state) {
    Checker& checker = Checker::get();
    std::lock_guard lock(checker.mutex);
    checker.retire(state);
}

void gpunetio_check_host_signalled(uint64_t word, uint64_t value) {
    Checker& checker = Checker::get();
    std::lock_guard lock(checker.mutex);
    checker.host |= checker.signalled(word, value);
}

size_t gpunetio_check_host_write(uint64_t address, uint64_t bytes, char* text, size_t capacity) {
    Checker& checker = Checker::get();
    std::lock_guard lock(checker.mutex);
    const Access access{nullptr, Role::writes};
    const std::optional<Race> race = checker.shadow.visit(address, bytes, access, checker.host);
    return race ? checker.describe(*race, access, broken_rule(race->earlier, access, checker.host)).copy(text, capacity) : 0;
}
