// Checks lists of pages that only the GPU can read, before the same launch moves any page.
#pragma once

#include <gpunetio/core/group.cuh>
#include <gpunetio/core/outcome.cuh>
#include <gpunetio/pages/abi.h>

namespace gpunetio::pages {

struct Plan : gpunetio_page_plan {
    GPUNETIO_DEVICE int64_t dst(uint64_t i) const { return entry(dst_list, dst_width, i); }
    GPUNETIO_DEVICE int64_t src(uint64_t i) const { return entry(src_list, src_width, i); }
    GPUNETIO_DEVICE gpunetio_page_scratch* state() const { return platform::pointer<gpunetio_page_scratch>(scratch); }
    GPUNETIO_DEVICE uint64_t* table() const { return reinterpret_cast<uint64_t*>(state() + 1); }
    GPUNETIO_DEVICE gpunetio_page_span span(uint64_t i) const {
        return platform::pointer<const gpunetio_page_span>(shape.spans)[i];
    }

    // Only the launch's first fault is told.
    GPUNETIO_DEVICE void refuse(uint32_t stamp, gpunetio_page_fault fault, uint64_t first, uint64_t second = 0) const {
        if (platform::exchange(&state()->fault, 1)) return;
        detail::fail_launch(detail::outcome_of(shape.outcomes, stamp), uint32_t(shape.serial), fault, first, second);
    }

private:
    static GPUNETIO_DEVICE int64_t entry(uint64_t list, uint32_t width, uint64_t i) {
        return width == 4 ? platform::pointer<const int32_t>(list)[i] : platform::pointer<const int64_t>(list)[i];
    }
};

enum Use : uint64_t { kUnused, kRead, kWritten };
constexpr unsigned kUseShift = 32, kLaunchShift = 34;

// Enters a page in a hash table, and gives its earlier use. A slot holds the launch's number, the use and the page.
GPUNETIO_DEVICE Use enter(const Plan& plan, uint64_t page, Use use) {
    using namespace platform;
    const uint64_t mine = (load<gpu>(&plan.state()->launches) + 1) << kLaunchShift | use << kUseShift | uint32_t(page);
    for (uint64_t at = page * 0x9e3779b97f4a7c15 >> 32;;) {
        uint64_t* const slot = plan.table() + (at & (plan.slots - 1));
        const uint64_t seen = load<gpu>(slot);
        if ((seen ^ mine) >> kLaunchShift) {
            if (compare_exchange(slot, seen, mine) == seen) return kUnused;
        } else if (uint32_t(seen) == uint32_t(page)) {
            return Use(seen >> kUseShift & 3);
        } else {
            ++at;
        }
    }
}

GPUNETIO_DEVICE void check_entry(const Plan& plan, uint32_t stamp, uint64_t i) {
    const gpunetio_page_shape& shape = plan.shape;
    const uint64_t dst = plan.dst(i), src = plan.src(i);
    if (dst >= plan.dst_pages) return plan.refuse(stamp, GPUNETIO_PAGES_DST_RANGE, dst, plan.dst_pages);
    if (src >= plan.src_pages) return plan.refuse(stamp, GPUNETIO_PAGES_SRC_RANGE, src, plan.src_pages);
    if (const Use earlier = enter(plan, dst, kWritten))
        return plan.refuse(stamp, earlier == kRead ? GPUNETIO_PAGES_READ_AND_WRITTEN : GPUNETIO_PAGES_REPEATED, dst);
    const uint64_t as_dst = src - shape.shift;
    if (shape.shares_memory && as_dst < plan.dst_pages && enter(plan, as_dst, kRead) == kWritten)
        plan.refuse(stamp, GPUNETIO_PAGES_READ_AND_WRITTEN, as_dst);
}

// Every thread of the grid calls it. Blocks claim parts as they come, so none waits for a block that has not started.
inline GPUNETIO_OUTLINED bool check_lists(Plan plan, uint32_t stamp) {
    using namespace platform;
    constexpr uint64_t kPart = 1024;
    const Group block(Scope::block);
    gpunetio_page_scratch* const state = plan.state();
    const uint64_t parts = (plan.count + kPart - 1) / kPart;
    for (uint64_t part; (part = block.led([&] { return fetch_add(&state->claimed, 1); })) < parts;) {
        for (uint64_t i = part * kPart + threadIdx.x; i < (part + 1) * kPart && i < plan.count; i += blockDim.x)
            check_entry(plan, stamp, i);
        block.sync();
        if (block.is_leader()) fetch_add_acq_rel(&state->checked, 1);  // releases this block's faults
    }
    return block.led([&] {
        while (load_acquire<gpu>(&state->checked) < parts) pause(100);
        return !load<gpu>(&state->fault);
    });
}

// By one thread, once no other uses the scratch.
GPUNETIO_DEVICE void prepare_next_launch(const Plan& plan) {
    gpunetio_page_scratch* const state = plan.state();
    state->claimed = state->checked = state->finished = state->fault = 0;
    if (!plan.slots || (++state->launches + 1) << kLaunchShift) return;
    for (uint64_t i = 0; i < plan.slots; ++i) plan.table()[i] = 0;  // the launch's number would wrap
    state->launches = 0;
}

GPUNETIO_DEVICE bool lists_are_sound(const Plan& plan, uint32_t stamp) { return !plan.slots || check_lists(plan, stamp); }

}  // namespace gpunetio::pages
