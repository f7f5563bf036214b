// Making and destroying queues.
#include <rdma/mlx5-abi.h>

#include "commands.hpp"
#include "ethernet.hpp"
#include "wire.hpp"

namespace card {

static bool is_power_of_two(uint32_t count) { return count && !(count & (count - 1)); }

template <class T>
static T* pinned(uint64_t address, uint64_t length, uint32_t alignment) {
    require(address % alignment == 0, EINVAL, "a ring or record is misaligned");
    pin(address, length, true);
    return reinterpret_cast<T*>(address);
}

void create_cq(Call& call) {
    ib_uverbs_ex_create_cq in{};
    if (call.extended) {
        in = call.take<ib_uverbs_ex_create_cq>();
    } else {
        auto plain = call.take<ib_uverbs_create_cq>();
        in.user_handle = plain.user_handle, in.cqe = plain.cqe, in.comp_channel = plain.comp_channel;
    }
    auto driver = call.take<mlx5_ib_create_cq>();
    CompletionQueue cq{};
    cq.context = &call.context, cq.user_handle = in.user_handle;
    cq.count = in.cqe + 1, cq.entry_bytes = driver.cqe_size;
    cq.ignore_overrun = in.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
    cq.real_time = driver.flags & MLX5_IB_CREATE_CQ_FLAGS_REAL_TIME_TS;
    call.line("entries", cq.count)("entry_bytes", cq.entry_bytes)("ignore_overrun", cq.ignore_overrun);
    call.line("real_time", cq.real_time);
    require(is_power_of_two(cq.count) && cq.count <= 1 << 22, EINVAL, "a bad number of entries");
    require(cq.entry_bytes == 64 || cq.entry_bytes == 128, EINVAL, "a bad entry size");
    require(!driver.cqe_comp_en, EOPNOTSUPP, "no compression");
    cq.entries = pinned<uint8_t>(driver.buf_addr, uint64_t(cq.count) * cq.entry_bytes, BLOCK);
    cq.record = {pinned<uint32_t>(driver.db_addr, 8, 8), false};
    if (in.comp_channel >= 0) {
        require(the().channels.count(in.comp_channel), EBADF, "no such channel");
        cq.channel = the().channels[in.comp_channel];
    }
    uint32_t handle = the().next_handle++;
    the().cqs[handle] = cq;
    ib_uverbs_ex_create_cq_resp response{};
    response.base.cq_handle = handle, response.base.cqe = in.cqe, response.response_length = sizeof response;
    call.extended ? call.give(response) : call.give(response.base);
    call.give(mlx5_ib_create_cq_resp{handle, 0});
}

void destroy_cq(Call& call) {
    uint32_t handle = call.take<ib_uverbs_destroy_cq>().cq_handle;
    CompletionQueue& cq = find(the().cqs, handle, call.context);
    for (auto& [number, qp] : the().qps) require(qp.send_cq != &cq && qp.receive_cq != &cq, EBUSY, "a queue uses it");
    uint32_t completions = cq.channel ? cq.channel->withdraw(cq.user_handle) : 0;
    call.give(ib_uverbs_destroy_cq_resp{completions, call.context.events.withdraw(cq.user_handle)});
    the().cqs.erase(handle);
}

// Numbers come round again as late as possible, so that a stale address reaches nobody.
static uint32_t unused_number() {
    static uint32_t next;
    require(the().qps.size() < NUMBERS_PER_STATION, ENOMEM, "too many queues");
    for (;;) {
        uint32_t number = station() * NUMBERS_PER_STATION + next++ % NUMBERS_PER_STATION;
        if (!the().qps.count(number)) return number;
    }
}

QueuePair& add_queue(const QueuePair& described) {
    uint32_t number = unused_number();
    QueuePair& qp = the().qps[number] = described;
    qp.number = number, qp.atomics = knob("ATOMICS") != "0";
    if (auto page = the().pages.find(qp.page); page != the().pages.end())
        page->second.queues.push_back(&qp), page->second.numbers.insert(number);
    return qp;
}

void remove_queue(QueuePair& qp) {
    enter(qp, RESET);
    if (auto page = the().pages.find(qp.page); page != the().pages.end()) {
        auto& queues = page->second.queues;
        queues.erase(std::remove(queues.begin(), queues.end(), &qp), queues.end());
    }
    the().qps.erase(uint32_t(qp.number));
}

// BlueFlame stores stay in the page, but for the 8 bytes that the engine takes.
void log_destruction(const QueuePair& qp, Line& line) {
    line("qpn", qp.number);
    if (the().trace && the().pages.count(qp.page)) line.hex("registers", the().pages[qp.page].bytes + 0x800, 0x400);
}

uint32_t unused_register(const Page& page) {
    for (uint32_t offset = 0; offset < 0x800; offset += 8) {
        auto has_it = [&](const QueuePair* qp) { return qp->own_register == offset; };
        if (std::none_of(page.queues.begin(), page.queues.end(), has_it)) return offset;
    }
    throw Refusal{ENOMEM, "too many queues with no send record on one page"};
}

// Its send ring has a buffer of its own, and mlx5_ib scatters nothing to its completions.
static void make_raw(QueuePair& qp, const ib_uverbs_ex_create_qp& in, const mlx5_ib_create_qp& driver) {
    require(knob("NET_RAW") != "0", EPERM, "no CAP_NET_RAW");
    require(qp.context->ethernet, EINVAL, "the card has no Ethernet port");
    require(!in.create_flags, EOPNOTSUPP, "no offloads");
    require(qp.send_blocks || qp.receive_count, EINVAL, "a queue with no ring");
    qp.send_ring = pinned<uint8_t>(driver.sq_buf_addr, qp.send_blocks * BLOCK, BLOCK);
    qp.min_inline = knob("INLINE_HEADER") == "0" ? 0 : L2_INLINE;
    qp.waits_on_time = knob("WAIT_ON_TIME") == "1";
}

void create_qp(Call& call) {
    // The plain command is the start of the extended one, after the address of its response.
    ib_uverbs_ex_create_qp in{};
    if (call.extended) {
        in = call.take<ib_uverbs_ex_create_qp>();
    } else {
        auto plain = call.take<ib_uverbs_create_qp>();
        memcpy(&in, reinterpret_cast<uint8_t*>(&plain) + 8, sizeof plain - 8);
    }
    auto driver = call.take<mlx5_ib_create_qp>();
    QueuePair qp{};
    qp.context = &call.context, qp.user_handle = in.user_handle, qp.user_index = driver.uidx;
    qp.domain = in.pd_handle, qp.page = driver.bfreg_index;
    qp.send_blocks = driver.sq_wqe_count;
    qp.receive_count = driver.rq_wqe_count, qp.receive_shift = driver.rq_wqe_shift;
    qp.scatter_to_cqe = driver.flags & MLX5_QP_FLAG_SCATTER_CQE;
    qp.capacity = {in.max_send_wr, in.max_recv_wr, in.max_send_sge, in.max_recv_sge, in.max_inline_data};
    call.line("send_blocks", qp.send_blocks)("receives", qp.receive_count)("uar", qp.page);
    qp.raw = in.qp_type == IB_UVERBS_QPT_RAW_PACKET;
    call.line("scatter_to_cqe", qp.scatter_to_cqe)("raw", qp.raw);
    require((in.qp_type == IB_UVERBS_QPT_RC || qp.raw) && !in.is_srq, EOPNOTSUPP, "an unknown kind of queue");
    require(!(driver.flags & MLX5_QP_FLAG_SIGNATURE), EOPNOTSUPP, "no signed entries");
    for (uint32_t count : {qp.send_blocks, qp.receive_count})
        require(!count || (is_power_of_two(count) && count <= MAX_RING), EINVAL, "a bad ring size");
    find(the().domains, qp.domain, call.context);
    find(the().pages, qp.page, call.context);
    qp.send_cq = &find(the().cqs, in.send_cq_handle, call.context);
    qp.receive_cq = &find(the().cqs, in.recv_cq_handle, call.context);
    uint64_t receive_bytes = uint64_t(qp.receive_count) << qp.receive_shift;
    uint64_t bytes = receive_bytes + (qp.raw ? 0 : qp.send_blocks * BLOCK);
    qp.receive_ring = pinned<uint8_t>(driver.buf_addr, bytes, BLOCK);
    qp.send_ring = qp.receive_ring + receive_bytes;
    if (qp.raw) make_raw(qp, in, driver);
    qp.record = {pinned<uint32_t>(driver.db_addr, 8, 8), false};
    qp.number = add_queue(qp).number;
    call.line("qpn", qp.number);

    ib_uverbs_ex_create_qp_resp response{};
    response.base.qp_handle = response.base.qpn = qp.number;
    response.base.max_send_wr = in.max_send_wr, response.base.max_recv_wr = in.max_recv_wr;
    response.base.max_send_sge = in.max_send_sge, response.base.max_recv_sge = in.max_recv_sge;
    response.base.max_inline_data = in.max_inline_data, response.response_length = sizeof response;
    call.extended ? call.give(response) : call.give(response.base);
    call.give(mlx5_ib_create_qp_resp{0, qp.raw ? 0 : ece_options()});
}

void destroy_qp(Call& call) {
    QueuePair& qp = find(the().qps, call.take<ib_uverbs_destroy_qp>().qp_handle, call.context);
    log_destruction(qp, call.line);
    for (auto& [handle, flow] : the().flows) require(flow.queue != &qp, EBUSY, "a flow leads to it");
    call.give(ib_uverbs_destroy_qp_resp{call.context.events.withdraw(qp.user_handle)});
    remove_queue(qp);
}

}  // namespace card
