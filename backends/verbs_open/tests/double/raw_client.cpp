// A plain verbs program that proves the double's Ethernet. It answers each line of its input with a line of JSON:
// a result, or {"errno": N}. Queues are numbered from 0, and bytes are in hex.
#include <infiniband/mlx5dv.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

using Bytes = std::vector<uint8_t>;
using std::to_string;

static ibv_context* context;
static ibv_pd* pd;

static void check(int error) {
    if (error) throw error;
}

template <class T>
static T* made(T* object) {
    if (!object) throw int(errno);
    return object;
}

static uint64_t number(std::istream& words) {
    uint64_t value = 0;
    return words >> value, value;
}

static Bytes bytes(std::istream& words) {
    std::string digits;
    words >> digits;
    Bytes data;
    for (size_t at = 0; at < digits.size(); at += 2) data.push_back(std::stoi(digits.substr(at, 2), nullptr, 16));
    return data;
}

static std::string hex(const uint8_t* data, size_t count) {
    std::string digits;
    for (size_t at = 0; at < 2 * count; at++) digits += "0123456789abcdef"[data[at / 2] >> (at % 2 ? 0 : 4) & 15];
    return digits;
}

struct Queue {
    uint32_t depth, room, sent = 0;
    Bytes buffer;  // a slot for each receive, and then for each send
    ibv_mr* mr;
    ibv_cq_ex* cq;
    ibv_qp* qp;
    ibv_counters* counters = nullptr;
    std::vector<ibv_flow*> flows;

    Queue(uint32_t depth, uint32_t room) : depth(depth), room(room), buffer(2 * depth * room) {
        mr = made(ibv_reg_mr(pd, buffer.data(), buffer.size(), IBV_ACCESS_LOCAL_WRITE));
        ibv_cq_init_attr_ex wanted{2 * depth};
        wanted.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        cq = made(ibv_create_cq_ex(context, &wanted));
        ibv_cq* plain = ibv_cq_ex_to_cq(cq);
        ibv_qp_init_attr_ex shape{nullptr, plain, plain, nullptr, {depth, depth, 1, 1, 0}, IBV_QPT_RAW_PACKET};
        shape.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, shape.pd = pd;
        mlx5dv_qp_init_attr more{MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS};
        more.send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE;
        qp = made(mlx5dv_create_qp(context, &shape, &more));
        move(IBV_QPS_INIT, IBV_QP_PORT), move(IBV_QPS_RTR, 0), move(IBV_QPS_RTS, 0);
        for (uint32_t i = 0; i < depth; i++) post_receive(i);
    }

    void move(int state, int mask) {
        ibv_qp_attr to{ibv_qp_state(state)};
        to.port_num = 1;
        check(ibv_modify_qp(qp, &to, IBV_QP_STATE | mask));
    }

    void post_receive(uint64_t slot) {
        ibv_sge place{uint64_t(&buffer[slot * room]), room, mr->lkey};
        ibv_recv_wr work{slot, nullptr, &place, 1}, *bad;
        check(ibv_post_recv(qp, &work, &bad));
    }

    void send(const Bytes& frame) {
        uint64_t slot = depth + sent++ % depth;
        memcpy(&buffer[slot * room], frame.data(), frame.size());
        ibv_sge place{uint64_t(&buffer[slot * room]), uint32_t(frame.size()), mr->lkey};
        ibv_send_wr work{slot, nullptr, &place, 1, IBV_WR_SEND, IBV_SEND_SIGNALED}, *bad;
        check(ibv_post_send(qp, &work, &bad));
    }

    // libmlx5 fills in the index and rings.
    void post_entry(Bytes entry) {
        reinterpret_cast<mlx5_wqe_ctrl_seg*>(entry.data())->qpn_ds = htobe32(qp->qp_num << 8 | entry.size() / 16);
        ibv_qp_ex* poster = ibv_qp_to_qp_ex(qp);
        ibv_wr_start(poster);
        poster->wr_id = depth;
        mlx5dv_wr_raw_wqe(mlx5dv_qp_ex_from_ibv_qp_ex(poster), entry.data());
        check(ibv_wr_complete(poster));
    }

    // Each flow counts into its queue's counters. `specs` are structs ibv_flow_spec_*.
    void add_flow(uint32_t type, uint16_t priority, uint32_t flags, uint8_t count, const Bytes& specs) {
        if (!counters) {
            ibv_counters_init_attr none{};
            counters = made(ibv_create_counters(context, &none));
            ibv_counter_attach_attr point{IBV_COUNTER_PACKETS, 0, 0};
            check(ibv_attach_counters_point_flow(counters, &point, nullptr));
        }
        ibv_flow_spec_counter_action counting{IBV_FLOW_SPEC_ACTION_COUNT, sizeof counting, counters};
        Bytes rule(sizeof(ibv_flow_attr) + specs.size() + sizeof counting);
        auto* head = new (rule.data()) ibv_flow_attr{0, ibv_flow_attr_type(type), 0, priority, ++count, 1, flags};
        memcpy(mempcpy(head + 1, specs.data(), specs.size()), &counting, sizeof counting);
        flows.push_back(made(ibv_create_flow(qp, head)));
    }

    void drop_flows() {
        for (; !flows.empty(); flows.pop_back()) check(ibv_destroy_flow(flows.back()));
    }

    // [status, time, frame] for every completion, once there are `least` or patience has run out.
    std::string poll(uint64_t least) {
        std::string found;
        ibv_poll_cq_attr none{};
        for (uint64_t count = 0, milliseconds = 10'000;;) {
            if (ibv_start_poll(cq, &none)) {
                if (count >= least || !milliseconds--) return "[" + found.erase(0, 1) + "]";
                usleep(1000);
                continue;
            }
            bool received = cq->wr_id < depth;
            uint64_t time = cq->status ? 0 : ibv_wc_read_completion_wallclock_ns(cq);
            std::string frame = received && !cq->status ? hex(&buffer[cq->wr_id * room], ibv_wc_read_byte_len(cq)) : "";
            if (cq->status != IBV_WC_WR_FLUSH_ERR) {
                found += ",[" + to_string(cq->status) + "," + to_string(time) + ",\"" + frame + "\"]", count++;
                if (received) post_receive(cq->wr_id);
            }
            ibv_end_poll(cq);
        }
    }

    void close() {
        check(ibv_destroy_qp(qp));
        if (counters) check(ibv_destroy_counters(counters));
        check(ibv_destroy_cq(ibv_cq_ex_to_cq(cq))), check(ibv_dereg_mr(mr));
    }
};

// The card's frequency in kHz, its cycles, and those in nanoseconds.
static std::string read_clock() {
    ibv_device_attr_ex device;
    ibv_values_ex values{IBV_VALUES_MASK_RAW_CLOCK};
    mlx5dv_clock_info info;
    check(ibv_query_device_ex(context, nullptr, &device)), check(ibv_query_rt_values_ex(context, &values));
    while (int error = mlx5dv_get_clock_info(context, &info)) check(error == EBUSY ? 0 : error);
    uint64_t cycles = values.raw_clock.tv_nsec;
    return "[" + to_string(device.hca_core_clock) + "," + to_string(cycles) + "," +
           to_string(mlx5dv_ts_to_ns(&info, cycles)) + "]";
}

static std::string obey(const std::string& verb, std::istream& words) {
    static std::deque<Queue> queues;
    if (verb == "clock") return read_clock();
    if (verb == "queue") return queues.push_back(Queue{uint32_t(number(words)), uint32_t(number(words))}),
                                to_string(queues.size() - 1);
    Queue& queue = queues.at(number(words));
    if (verb == "poll") return queue.poll(number(words));
    if (uint64_t packets; verb == "count")
        return check(ibv_read_counters(queue.counters, &packets, 1, 0)), to_string(packets);
    if (verb == "send") queue.send(bytes(words));
    if (verb == "entry") queue.post_entry(bytes(words));
    if (verb == "drop_flows") queue.drop_flows();
    if (verb == "close") queue.close();
    if (verb == "move") {
        uint64_t state = number(words);
        queue.move(state, number(words));
    }
    if (verb == "flow") {
        uint64_t type = number(words), priority = number(words), flags = number(words), count = number(words);
        queue.add_flow(type, priority, flags, count, bytes(words));
    }
    return "null";
}

int main() {
    context = made(ibv_open_device(made(ibv_get_device_list(nullptr))[0]));
    pd = made(ibv_alloc_pd(context));
    for (std::string line, verb; std::getline(std::cin, line);) {
        std::istringstream words(line);
        try {
            words >> verb;
            std::cout << obey(verb, words) << std::endl;
        } catch (int error) {
            std::cout << "{\"errno\":" << error << "}" << std::endl;
        }
    }
    ibv_dealloc_pd(pd), ibv_close_device(context);
}
