#include "threads.hpp"

#include <utility>

namespace gpunetio::cpu::check {

namespace {

constexpr size_t kReusedOrigins = 8, kRememberedWaits = 16;

}  // namespace

Threads::Threads(Launch& launch, uint64_t block) : launch_(launch), moment_(launch.order.moment), threads_(launch.threads()) {
    moment_.block = uint32_t(block + 1), moment_.time = 1;
    for (Thread& thread : threads_) thread.known = launch.order.start;
}

Threads::~Threads() {
    std::lock_guard lock(checker_.mutex);
    std::vector<Clock> clocks;
    for (Thread& thread : threads_) catch_up(thread), clocks.push_back(thread.known);
    clocks.push_back(Clock({moment_}));
    launch_.order.block_ends.push_back(Clock::join(std::move(clocks)));
}

std::shared_ptr<Origin> Threads::new_origin(const void* site) {
    auto origin = std::make_shared<Origin>();
    origin->moment = moment_, origin->moment.thread = uint32_t(me_ - threads_.data() + 1);
    origin->kernel = reinterpret_cast<const void*>(launch_.entry);
    origin->sites[0] = site;
    std::copy_n(me_->calls.rbegin(), std::min(me_->calls.size(), origin->sites.size() - 1), origin->sites.begin() + 1);
    me_->has_acted = true;
    return origin;
}

// Its clock, with all that it has done itself.
const Clock& Threads::release(Thread& thread) {
    catch_up(thread);
    if (std::exchange(thread.has_acted, false)) {
        Moment own = moment_;
        own.thread = uint32_t(&thread - threads_.data() + 1);
        thread.known |= Clock({own});
        thread.origins.clear();
        ++moment_.time;
    }
    return thread.known;
}

void Threads::catch_up(Thread& thread) {
    if (thread.polled) take(thread, std::exchange(thread.polled, 0));
}

void Threads::take(Thread& thread, uint64_t key) {
    const auto found = checker_.published.find(key);
    if (found != checker_.published.end() && !found->second.is(thread.acquired)) thread.known |= thread.acquired = found->second;
}

void Threads::visit(uint64_t address, uint64_t bytes, const Access& access) {
    if (!address || !checker_.shadow.find(address)) return;
    std::vector<Race> signalled;
    const std::optional<Race> race = checker_.shadow.visit(address, bytes, access, me_->known, waits_.empty() ? nullptr : &signalled);
    if (race && !launch_.has_error()) launch_.note(checker_.describe(*race, access, broken_rule(race->earlier, access, me_->known)));
    for (const Race& use : signalled) rely_on_wait(use, access);
}

// A wait is first credited with the adds that were posted first. If waits on one counter are all that tell of that put,
// the counter checks that no others could have ended them.
void Threads::rely_on_wait(const Race& use, const Access& access) {
    const Origin& put = *use.earlier.origin;
    const SignalWait* highest = nullptr;
    for (const SignalWait& wait : waits_) {
        if (!put.has_finished(wait.gained)) continue;
        if (highest ? wait.word != highest->word : put.has_finished(wait.before)) return;
        if (!highest || wait.value > highest->value) highest = &wait;
    }
    const auto counter = highest ? checker_.counters.find(highest->word) : checker_.counters.end();
    if (counter == checker_.counters.end()) return;
    const Reliance reliance{use, access, highest->value};
    if (!counter->second.rely(reliance) && !launch_.has_error()) launch_.note(checker_.describe(reliance));
}

void Threads::report_alone(const void* site, const std::string& what) {
    if (launch_.has_error()) return;
    const std::shared_ptr<Origin> origin = new_origin(site);
    launch_.note(kRaceMark + what + " in " + thread_of(*origin) + lines_of(*origin));
}

void Threads::access(const void* site, uint64_t address, uint64_t bytes, bool writes) {
    std::lock_guard lock(checker_.mutex);
    const Buffer* buffer = checker_.shadow.find(address);
    if (!buffer || !bytes) return;
    if (const uint64_t end = buffer->address + buffer->bytes; address + bytes > end && (buffer->guard_bytes || !checker_.shadow.find(end)))
        return report_alone(site, std::string(writes ? "a store to " : "a load of ") + checker_.describe(*buffer, std::max(address, end)) + ", which is beyond its end,");
    catch_up(*me_);
    const void* caller = me_->calls.empty() ? nullptr : me_->calls.back();
    auto& origins = me_->origins;
    auto origin = std::find_if(origins.begin(), origins.end(), [&](auto& one) { return one->sites[0] == site && one->sites[1] == caller; });
    if (origin == origins.end()) {
        if (origins.size() == kReusedOrigins) origins.pop_back();
        origin = origins.insert(origins.begin(), new_origin(site));
    }
    visit(address, bytes, {*origin, writes ? Role::writes : Role::reads});
    if (writes)
        for (auto at = checker_.counters.lower_bound(address); at != checker_.counters.end() && at->first < address + bytes; ++at) at->second.clear();
}

void Threads::undefined(const void* site, const std::string& what) {
    std::lock_guard lock(checker_.mutex);
    report_alone(site, what);
}

void Threads::fence() {
    std::lock_guard lock(checker_.mutex);
    me_->fenced = release(*me_);
}

void Threads::publish(uint64_t key, bool releases) {
    if (!releases && me_->fenced.entries().empty()) return;
    std::lock_guard lock(checker_.mutex);
    const Clock& passed_on = releases ? release(*me_) : me_->fenced;
    checker_.published[key] |= passed_on;
}

void Threads::acquire(uint64_t key) {
    std::lock_guard lock(checker_.mutex);
    if (me_->polled != key) catch_up(*me_);
    take(*me_, me_->polled = key);
}

void Threads::meet_block() {
    std::lock_guard lock(checker_.mutex);
    std::vector<Clock> clocks;
    bool has_acted = false;
    for (Thread& thread : threads_) {
        catch_up(thread);
        has_acted |= std::exchange(thread.has_acted, false);
        thread.origins.clear();
        if (clocks.empty() || !clocks.back().is(thread.known)) clocks.push_back(thread.known);
    }
    if (has_acted || clocks.size() > 1) clocks.push_back(Clock({moment_})), ++moment_.time;
    const Clock shared = Clock::join(std::move(clocks));
    for (Thread& thread : threads_) thread.known = shared;
}

void Threads::meet_lanes(unsigned warp, unsigned mask) {
    std::lock_guard lock(checker_.mutex);
    std::vector<Clock> clocks;
    for (unsigned rest = mask; rest; rest &= rest - 1) clocks.push_back(release(threads_[32 * warp + __builtin_ctz(rest)]));
    const Clock shared = Clock::join(std::move(clocks));
    for (unsigned rest = mask; rest; rest &= rest - 1) threads_[32 * warp + __builtin_ctz(rest)].known = shared;
}

uint64_t Threads::post(const void* site, uint64_t state, const gpunetio_check_post& post) {
    std::lock_guard lock(checker_.mutex);
    catch_up(*me_);
    const std::shared_ptr<Origin> origin = new_origin(site);
    origin->queue = checker_.queue_at(state), origin->kind = post.kind;
    origin->number = checker_.first_post + checker_.posts.size();
    Queue& queue = *origin->queue;
    queue.open.insert({moment_.stream, moment_.launch});
    launch_.order.posts.push_back(origin);

    visit(post.read, post.bytes, {origin, Role::reads});
    visit(post.written, post.bytes, {origin, Role::writes});
    visit(post.word, sizeof(uint64_t), {origin, Role::adds});

    const Clock known = release(*me_);
    auto with = [&](Promise promise) { return Clock(known) |= queue.promise(promise, known); };
    if (post.kind == GPUNETIO_CHECK_ATOMIC) {
        checker_.published[post.word] |= with(kSeen);
        me_->fetching.insert({queue.first_realm, post.word});
    } else if (post.kind == GPUNETIO_CHECK_PUT_VALUE) {
        checker_.published[post.written] |= with(kSeen);
    } else if (post.kind == GPUNETIO_CHECK_SEND || post.word) {
        if (!post.word) queue.sends.take(origin->moment, known);
        Counter& counter = post.word ? checker_.counters[post.word] : checker_.sent[{queue.device, queue.peer}][origin->queue];
        if (const auto broken = counter.add(post.word ? post.add : 1, with(kLanded), origin->number)) launch_.note(checker_.describe(*broken));
        me_->known = with(kSeparated);
    } else if (post.kind == GPUNETIO_CHECK_RECV) {
        origin->turn = queue.receives.take(origin->moment, known);
    }

    checker_.posts.push_back({origin, known, 0});
    if (checker_.posts.size() > Checker::kRememberedPosts) checker_.posts.pop_front(), ++checker_.first_post;
    return origin->number;
}

void Threads::complete(const Queue& queue, Promise promise, const Clock& known) {
    me_->known |= Clock(known) |= queue.promise(promise, known);
    // A fetched value shows what came before it, as when it takes a lock.
    auto& fetching = me_->fetching;
    for (auto at = fetching.lower_bound({queue.first_realm, 0}); at != fetching.end() && at->first == queue.first_realm; at = fetching.erase(at))
        take(*me_, at->second);
}

void Threads::completed(uint64_t number) {
    std::lock_guard lock(checker_.mutex);
    const Checker::Post* post = checker_.post(number);
    if (!post) return;
    const Queue& queue = *post->origin->queue;
    const bool is_receive = post->origin->kind == GPUNETIO_CHECK_RECV;
    complete(queue, is_receive ? kReceived : kComplete, post->known);
    if (!is_receive) return;
    // Which of the peer's queues is this one's other end is not known, so each is credited with as many sends.
    for (auto& [sender, sends] : checker_.sent[{queue.peer, queue.device}])
        me_->known |= sends.at(sender->sends.are_ordered && queue.receives.are_ordered ? post->origin->turn : ~uint64_t(0));
}

void Threads::flushed(uint64_t state) {
    std::lock_guard lock(checker_.mutex);
    complete(*checker_.queue_at(state), kComplete, Clock(release(*me_)));
}

void Threads::signalled(uint64_t word, uint64_t value) {
    std::lock_guard lock(checker_.mutex);
    const Clock gained = checker_.signalled(word, value);
    if (gained.entries().empty()) return;  // as for any atomic load of another word
    if (waits_.empty() || waits_.back().word != word || waits_.back().value != value) {  // else a poll, or another thread's wait
        if (waits_.size() == kRememberedWaits) waits_.pop_front();
        waits_.push_back({word, value, me_->known, gained});
    }
    me_->known |= gained;
}

}  // namespace gpunetio::cpu::check
