// A plain verbs program that proves the double: client VERB [name=number ...].
// It sends `count` messages between two queues, perhaps with one thing wrong, and prints as JSON what came of them.
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

static std::string verb;
static std::map<std::string, long> options;
static long bytes, count;

static long option(const char* name, long otherwise = 0) { return options.count(name) ? options[name] : otherwise; }

static void check(bool succeeded, const char* what) {
    if (succeeded) return;
    fprintf(stderr, "%s: %s\n", what, strerror(errno));
    exit(1);
}

static std::vector<uint8_t> pattern(unsigned seed) {
    std::vector<uint8_t> data(bytes * count);
    std::minstd_rand random(seed);
    for (uint8_t& byte : data) byte = random() >> 8;
    return data;
}

struct Address {
    uint32_t qpn, lid, rkey;
    uint64_t buffer;
};

struct End {
    bool target;  // options that set something wrong apply to this end
    ibv_context* context;
    ibv_cq* cq;
    ibv_qp* qp;
    ibv_mr* mr;
    std::vector<uint8_t> buffer = pattern(1 + target);

    long wrong(const char* name, long otherwise = 0) { return target ? option(name, otherwise) : otherwise; }

    explicit End(bool target) : target(target) {
        ibv_device** devices = ibv_get_device_list(nullptr);
        check(devices && devices[0] && (context = ibv_open_device(devices[0])), "open");
        fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
        ibv_pd* pd = ibv_alloc_pd(context);
        check(pd, "alloc_pd");
        uint64_t start = uint64_t(buffer.data()), access = wrong("access", 15);
        if (option("dmabuf"))
            mr = ibv_reg_dmabuf_mr(pd, start % 4096, buffer.size(), start, memfd_create("", 0), access);
        else
            mr = ibv_reg_mr_iova2(pd, buffer.data(), buffer.size(), start, access);
        check(mr, "register");
        ibv_cq_init_attr_ex wanted{};
        wanted.cqe = target ? count : option("cq", count);
        wanted.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
        wanted.flags = option("ignore_overrun") ? IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN : 0;
        check((cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &wanted))), "create_cq");
        ibv_qp_init_attr shape{nullptr, cq, cq, nullptr, {uint32_t(count), uint32_t(count), 1, 1, 0}, IBV_QPT_RC, 0};
        if (verb == "inline") shape.cap.max_inline_data = bytes;
        check((qp = ibv_create_qp(pd, &shape)), "create_qp");
    }

    Address address() { return {qp->qp_num, 1, mr->rkey, uint64_t(buffer.data())}; }

    void connect(Address peer) {
        ibv_qp_attr to{};
        to.port_num = to.ah_attr.port_num = 1, to.qp_access_flags = 14, to.pkey_index = wrong("pkey_index");
        to.path_mtu = ibv_mtu(wrong("mtu", IBV_MTU_1024));
        to.dest_qp_num = peer.qpn + wrong("qpn"), to.ah_attr.dlid = peer.lid + wrong("lid");
        to.sq_psn = 0xfffffe, to.rq_psn = 0xfffffe + wrong("psn");
        to.max_rd_atomic = to.max_dest_rd_atomic = 16, to.min_rnr_timer = 12;
        to.timeout = option("timeout", 12), to.retry_cnt = 7, to.rnr_retry = option("rnr_retry", 7);
        auto move = [&](ibv_qp_state state, int mask) {
            to.qp_state = state;
            if (state != wrong("skip_state", -1))
                check(!(errno = ibv_modify_qp(qp, &to, (IBV_QP_STATE | mask) ^ wrong("flip_mask"))), "modify_qp");
        };
        move(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
        if (wrong("never_ready")) return;
        move(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                              IBV_QP_MIN_RNR_TIMER);
        move(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                              IBV_QP_MAX_QP_RD_ATOMIC);
    }

    ibv_sge message(long i) { return {uint64_t(&buffer[i * bytes]), uint32_t(bytes), mr->lkey}; }

    void post_receives() {
        for (long i = 0; verb == "send" && i < option("receives", count); i++) {
            ibv_sge room = message(i);
            room.length -= option("short_by");
            ibv_recv_wr work{0, nullptr, &room, 1}, *bad;
            check(!(errno = ibv_post_recv(qp, &work, &bad)), "post_recv");
        }
    }

    void post(Address peer) {
        for (long i = 0; i < count; i++) {
            ibv_sge local = message(i);
            local.lkey += option("lkey");
            ibv_send_wr work{}, *bad;
            work.sg_list = &local, work.num_sge = 1;
            work.send_flags = IBV_SEND_SIGNALED | (verb == "inline" ? IBV_SEND_INLINE : 0);
            work.opcode = verb == "send" ? IBV_WR_SEND : verb == "read" ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
            uint64_t remote = peer.buffer + i * bytes + option("shift");
            work.wr.rdma = {remote, uint32_t(peer.rkey + option("rkey"))};
            if (verb == "fetch_add")
                work.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, work.wr.atomic = {remote, 1, 0, peer.rkey};
            check(!(errno = ibv_post_send(qp, &work, &bad)), "post_send");
        }
    }

    // One write with no help from libmlx5's posting, so that each step can be left out.
    void post_by_hand(Address peer) {
        mlx5dv_qp rings{};
        mlx5dv_obj object{};
        object.qp = {qp, &rings};
        check(!mlx5dv_init_obj(&object, MLX5DV_OBJ_QP), "init_obj");
        auto* control = static_cast<mlx5_wqe_ctrl_seg*>(rings.sq.buf);
        mlx5dv_set_ctrl_seg(control, option("index"), MLX5_OPCODE_RDMA_WRITE, 0, qp->qp_num,
                            MLX5_WQE_CTRL_CQ_UPDATE, 3, 0, 0);
        *reinterpret_cast<mlx5_wqe_raddr_seg*>(control + 1) = {htobe64(peer.buffer), htobe32(peer.rkey), 0};
        mlx5dv_set_data_seg(reinterpret_cast<mlx5_wqe_data_seg*>(control + 2), bytes, mr->lkey, message(0).addr);
        __atomic_store_n(&rings.dbrec[MLX5_SND_DBR], htobe32(option("record", 1)), __ATOMIC_SEQ_CST);
        uint64_t head;
        memcpy(&head, control, 8);
        head ^= htobe64(option("misnamed") << 8 | option("index") << 40);  // a wrong index is only the entry's
        if (option("doorbell", 1)) __atomic_store_n(static_cast<uint64_t*>(rings.bf.reg), head, __ATOMIC_SEQ_CST);
    }

    std::string poll(long expected, long milliseconds) {
        std::string statuses;
        for (ibv_wc completion; expected;) {
            if (ibv_poll_cq(cq, 1, &completion) == 1) statuses += "," + std::to_string(completion.status), expected--;
            else if (milliseconds--) usleep(1000);
            else break;
        }
        return statuses.erase(0, 1);
    }

    void report(const std::string& statuses) {
        std::string events;
        for (ibv_async_event event; !ibv_get_async_event(context, &event); ibv_ack_async_event(&event))
            events += "," + std::to_string(event.event_type);
        ibv_qp_attr now;
        ibv_qp_init_attr shape;
        check(!ibv_query_qp(qp, &now, IBV_QP_STATE, &shape), "query_qp");
        std::vector<uint8_t> own = pattern(1 + target), added = own;
        for (long i = 0; i < count && verb == "fetch_add"; i++) ++*reinterpret_cast<uint64_t*>(&added[i * 8]);
        const char* holds = buffer == own                   ? "own"
                            : buffer == pattern(2 - target) ? "peer's"
                            : buffer == added               ? "sums"
                                                            : "a mix";
        printf("{\"statuses\":[%s],\"events\":[%s],\"failed\":%s,\"holds\":\"%s\"}\n", statuses.c_str(),
               events.erase(0, 1).c_str(), now.qp_state == IBV_QPS_ERR ? "true" : "false", holds);
        fflush(stdout);
    }

    void initiate(Address peer) {
        verb == "by_hand" ? post_by_hand(peer) : post(peer);
        // Leaves the completions unread until they have overrun, or the card has had time to be wrong.
        if (option("cq")) usleep(300'000);
        report(poll(option("ignore_overrun") ? 0 : count, option("patience", 30'000)));
    }

    void conclude() { report(poll(count, 0)); }
};

static Address swap(int socket, Address address) {
    check(write(socket, &address, sizeof address) > 0 && read(socket, &address, sizeof address) > 0, "swap");
    return address;
}

int main(int, char** arguments) {
    verb = arguments[1];
    for (char** at = arguments + 2; *at; at++)
        options[std::string(*at, strchr(*at, '='))] = atol(strchr(*at, '=') + 1);
    bytes = option("bytes", 8), count = option("count", 1);
    if (!option("fork")) {
        End initiator(false), target(true);
        initiator.connect(target.address()), target.connect(initiator.address());
        target.post_receives();
        initiator.initiate(target.address());
        target.conclude();
        _exit(0);
    }
    int sockets[2];
    check(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), "socketpair");
    End end(fork() != 0);
    close(sockets[!end.target]);
    int socket = sockets[end.target];
    Address peer = swap(socket, end.address());
    if (option("late") && end.target) usleep(100'000);
    end.connect(peer);
    if (option("late") && end.target) usleep(100'000);
    if (end.target) end.post_receives();
    if (!option("late")) swap(socket, {});
    if (!end.target) end.initiate(peer);
    swap(socket, {});
    if (end.target) end.conclude();
    _exit(0);
}
