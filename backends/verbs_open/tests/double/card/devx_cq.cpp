// CREATE_CQ.
#include "firmware.hpp"

namespace card {

namespace devx_cq {

constexpr uint32_t CQC = 0x80;
constexpr Field CQE_SZ{CQC + 0x08, 3}, CC{CQC + 0x0b, 1}, OI{CQC + 0x0e, 1}, CQE_COMP_EN{CQC + 0x11, 1};
constexpr Field DBR_UMEM_ID{CQC + 0x20, 32}, PAGE_OFFSET{CQC + 0x54, 6}, LOG_CQ_SIZE{CQC + 0x63, 5};
constexpr Field UAR_PAGE{CQC + 0x68, 24}, C_EQN{CQC + 0xa0, 32}, DBR_ADDR{CQC + 0x1c0, 64};
constexpr Field CQ_UMEM_OFFSET{0x280, 64}, CQ_UMEM_ID{0x2c0, 32};

// Linux sets both of the bits that say that a umem is named.
static void create(Mailbox& box) {
    check(box[LOG_CQ_SIZE] <= 22 && box[CQE_SZ] <= 1, BAD_PARAMETER, "a bad number or size of entries");
    CompletionQueue cq{};
    cq.context = &box.context;
    cq.count = 1 << box[LOG_CQ_SIZE], cq.entry_bytes = 64 << box[CQE_SZ];
    cq.ignore_overrun = box[OI], cq.collapsed = box[CC];
    box.line("entries", cq.count)("entry_bytes", cq.entry_bytes)("ignore_overrun", cq.ignore_overrun);
    box.line("collapsed", cq.collapsed);
    check(!box[CQE_COMP_EN] && !box[PAGE_OFFSET], BAD_PARAMETER, "no compression, and no offset within a page");
    check(box[C_EQN] == EVENT_QUEUE, BAD_RESOURCE, "no such event queue");
    check(has(the().pages, box[UAR_PAGE], box.context), BAD_RESOURCE, "no such UAR");
    Place ring = box.use_ring(box[CQ_UMEM_ID], box[CQ_UMEM_OFFSET], uint64_t(cq.count) * cq.entry_bytes, true);
    cq.entries = ring.bytes, cq.entries_on_gpu = ring.on_gpu;
    cq.record = box.use_record(box[DBR_UMEM_ID], box[DBR_ADDR]);
    uint32_t number = box.object.number = the().next_handle++;
    box.line("cqn", number)("umem", box[CQ_UMEM_ID])("record_umem", box[DBR_UMEM_ID]);
    the().cqs[number] = cq;
    box.object.release = [number] { the().cqs.erase(number); };
}

static Firmware commands({{CREATE_CQ, "CREATE_CQ", "create_cq", Role::CREATE, CREATE_CQ, 272, 16, create}});

}  // namespace devx_cq

// One made by verbs serves too.
CompletionQueue& Mailbox::use_cq(uint32_t number) {
    check(has(the().cqs, number, context), BAD_RESOURCE, "no such CQ");
    if (!the().cqs[number].user_handle) use(CREATE_CQ, number);
    return the().cqs[number];
}

}  // namespace card
