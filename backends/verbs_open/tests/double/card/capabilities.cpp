// What the firmware says of the card. Offsets: cmd_hca_cap, atomic_caps, roce_cap and roce_addr_layout in mlx5_ifc.h.
#include "ethernet.hpp"
#include "firmware.hpp"

namespace card::capabilities {

enum Type { GENERAL, ATOMIC = 3, ROCE, GENERAL_2 = 0x20 };

static bool describe(Mailbox& box, uint32_t type) {
    auto give = [&](uint32_t offset, uint32_t width, uint64_t value) { box.give({CAPABILITY + offset, width}, value); };
    bool ethernet = box.context.ethernet, atomics = knob("ATOMICS") != "0";
    uint32_t stamps = knob("REAL_TIME") == "1" ? 2 : 0;  // both formats, or only the free-running one
    if (type == GENERAL) {
        give(0x20, 1, 1);                                    // hca_cap_2
        give(0x88, 8, 15), give(0x9b, 5, 17);                // log_max_qp_sz, log_max_qp
        give(0xa3, 1, ece_options() != 0);                   // ece_support
        give(0xc8, 8, 22), give(0xdb, 5, 23);                // log_max_cq_sz, log_max_cq
        give(0xe8, 1, 1);                                    // relaxed_ordering_write
        give(0x14a, 6, 4), give(0x15a, 6, 4);                // log_max_ra_req_qp, log_max_ra_res_qp
        give(0x1b6, 2, ethernet);                            // port_type
        give(0x1b8, 8, box.context.port_states.size());      // num_ports
        give(0x1c3, 5, 30), give(0x1fc, 4, 1);               // log_max_msg, cqe_version
        give(0x215, 1, 1);                                   // sctr_data_cqe
        give(0x21d, 1, ethernet), give(0x21e, 1, atomics);   // roce, atomic
        give(0x220, 1, 1), give(0x23f, 1, 1);                // cq_oi, rc
        give(0x258, 8, 12);                                  // log_pg_sz
        if (knob("BLUEFLAME") != "0") give(0x260, 1, 1), give(0x26b, 5, 9);  // bf, log_bf_reg_size
        give(0x290, 16, 1024), give(0x2b0, 16, 512);         // max_wqe_sz_sq, max_wqe_sz_rq
        give(0x440, 2, stamps), give(0x442, 2, stamps);      // sq_ts_format, rq_ts_format
        give(0x4e0, 32, CLOCK_KHZ);                          // device_frequency_khz
    } else if (type == ATOMIC && atomics) {
        give(0x40, 2, 1), give(0x46, 1, 1);                  // 8-byte requests are in the host's byte order
        give(0x90, 16, 3), give(0xb0, 16, 8);                // atomic_operations, atomic_size_qp
    } else if (type == ROCE && ethernet) {
        give(0x04, 1, 1), give(0x98, 8, 5);                  // sw_r_roce_src_udp_port, roce_version: 1 and 2
        give(0x1e, 2, stamp_formats());                      // qp_ts_format
        give(0xc0, 16, 0xffff), give(0xd0, 16, FIRST_UDP_PORT);  // r_roce_max_src_udp_port, and min
        give(0xf0, 16, 256);                                 // roce_address_table_size
    }
    return type == GENERAL || type == GENERAL_2 || type == ATOMIC || type == ROCE;
}

static void query(Mailbox& box) {
    uint32_t type = box[{0x30, 16}] >> 1;  // the last bit chooses between the current values and the greatest
    box.line("type", type);
    check(describe_capabilities(box, type), BAD_PARAMETER, "no such type of capabilities");
}

static void query_roce_address(Mailbox& box) {
    check(box.context.ethernet, BAD_OPCODE, "the card has no Ethernet port");
    auto entry = read_gid(box.context, std::max<uint32_t>(box[{0x5c, 4}], 1), box[{0x40, 16}]);
    if (!entry) return;
    memcpy(&box.out[16], entry->gid, 16);
    bool ipv4 = !box.out[16] && big32(&box.out[24]) == 0xffff;
    box.give({0x154, 4}, !ipv4);                                               // roce_l3_type
    box.give({0x158, 8}, entry->gid_type == IB_UVERBS_GID_TYPE_ROCE_V2 ? 2 : 0);  // roce_version
}

static Firmware commands(
    {{0x100, "QUERY_HCA_CAP", "query_hca_cap", Role::GENERAL, 0, 16, 16 + 4096, query},
     {0x760, "QUERY_ROCE_ADDRESS", "query_roce_address", Role::GENERAL, 0, 16, 48, query_roce_address}},
    describe);

}  // namespace card::capabilities
