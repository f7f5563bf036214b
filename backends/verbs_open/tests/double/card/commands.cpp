// Commands that arrive by write(2), and those of them that concern devices and memory.
#include "commands.hpp"

#include <rdma/mlx5-abi.h>

#include "ethernet.hpp"

namespace card {

static void query_device(Call& call) {
    call.context.opened = true;
    ib_uverbs_ex_query_device_resp response{};
    ib_uverbs_query_device_resp& device = response.base;
    device.fw_ver = 20ull << 32 | 39 << 16 | 1002;
    device.node_guid = device.sys_image_guid = read_guid(call.context);
    device.max_mr_size = ~0ull, device.page_size_cap = ~0xfffull;
    device.vendor_id = 0x2c9, device.vendor_part_id = 4123;
    device.max_qp = NUMBERS_PER_STATION, device.max_qp_wr = MAX_RING;
    device.max_sge = device.max_sge_rd = 30;
    device.max_cq = device.max_mr = device.max_pd = 1 << 23, device.max_cqe = (1 << 22) - 1;
    device.max_qp_rd_atom = device.max_qp_init_rd_atom = MAX_READS;
    device.max_res_rd_atom = MAX_READS * device.max_qp;
    device.atomic_cap = knob("ATOMICS") != "0";
    device.max_pkeys = 128, device.local_ca_ack_delay = 16;
    device.phys_port_cnt = call.context.port_states.size();
    if (call.context.ethernet) {
        response.device_cap_flags_ex = device.device_cap_flags = IB_UVERBS_DEVICE_MANAGED_FLOW_STEERING;
        response.hca_core_clock = CLOCK_KHZ, response.timestamp_mask = ~0ull >> 1;
    }
    response.response_length = std::min(sizeof response, call.out_bytes);
    call.extended ? call.give(response) : call.give(device);
}

static void query_port(Call& call) {
    uint8_t number = call.take<ib_uverbs_query_port>().port_num;
    call.line("port", number);
    Port port = read_port(call.context, number);
    ib_uverbs_query_port_resp response{};
    response.state = port.state, response.phys_state = port.state == 1 ? 3 : 5;
    response.max_mtu = 5, response.active_mtu = port.active_mtu, response.max_msg_sz = MAX_MESSAGE;
    response.gid_tbl_len = port.gids, response.pkey_tbl_len = port.pkeys;
    response.lid = port.lid, response.sm_lid = port.lid ? 1 : 0;
    response.active_width = 2, response.active_speed = 32, response.max_vl_num = 4;
    response.link_layer = port.ethernet ? 2 : 1;
    response.flags = port.ethernet ? IB_UVERBS_QPF_GRH_REQUIRED : 0;
    response.port_cap_flags = port.ethernet ? IB_UVERBS_PCF_IP_BASED_GIDS : 0;
    call.give(response);
}

static void alloc_pd(Call& call) {
    uint32_t handle = the().next_handle++;
    the().domains[handle] = {&call.context};
    call.give(handle);
    call.give(mlx5_ib_alloc_pd_resp{handle});
}

static void dealloc_pd(Call& call) {
    uint32_t handle = call.take<ib_uverbs_dealloc_pd>().pd_handle;
    find(the().domains, handle, call.context);
    for (auto& [key, region] : the().regions) require(region.domain != handle, EBUSY, "memory is still registered");
    for (auto& [number, qp] : the().qps) require(qp.domain != handle, EBUSY, "a queue still uses it");
    the().domains.erase(handle);
}

static void reg_mr(Call& call) {
    auto in = call.take<ib_uverbs_reg_mr>();
    Region region{&call.context, in.pd_handle, in.access_flags, in.hca_va, in.start, in.length, false};
    uint32_t key = add_region(region, false, call.line);
    call.give(std::array{key, key, key});
}

static void dereg_mr(Call& call) {
    uint32_t key = call.take<ib_uverbs_dereg_mr>().mr_handle;
    call.line("key", key);
    find(the().regions, key, call.context);
    the().regions.erase(key);
}

static void create_comp_channel(Call& call) {
    auto channel = std::make_shared<Events>(sizeof(ib_uverbs_comp_event_desc));
    int fd = channel->open();
    the().channels[fd] = channel;
    watch_descriptor(fd);
    call.give(fd);
}

static void unsupported(Call&) { throw Refusal{EOPNOTSUPP, "the double lacks this command"}; }

static std::pair<const char*, void (*)(Call&)> look_up(uint32_t command) {
    switch (command) {
        case IB_USER_VERBS_CMD_QUERY_DEVICE: return {"query_device", query_device};
        case IB_USER_VERBS_CMD_QUERY_PORT: return {"query_port", query_port};
        case IB_USER_VERBS_CMD_ALLOC_PD: return {"alloc_pd", alloc_pd};
        case IB_USER_VERBS_CMD_DEALLOC_PD: return {"dealloc_pd", dealloc_pd};
        case IB_USER_VERBS_CMD_CREATE_AH: return {"create_ah", create_ah};
        case IB_USER_VERBS_CMD_DESTROY_AH: return {"destroy_ah", destroy_ah};
        case IB_USER_VERBS_CMD_REG_MR: return {"reg_mr", reg_mr};
        case IB_USER_VERBS_CMD_DEREG_MR: return {"dereg_mr", dereg_mr};
        case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: return {"create_comp_channel", create_comp_channel};
        case IB_USER_VERBS_CMD_CREATE_CQ: return {"create_cq", create_cq};
        case IB_USER_VERBS_CMD_DESTROY_CQ: return {"destroy_cq", destroy_cq};
        case IB_USER_VERBS_CMD_CREATE_QP: return {"create_qp", create_qp};
        case IB_USER_VERBS_CMD_MODIFY_QP: return {"modify_qp", modify_qp};
        case IB_USER_VERBS_CMD_QUERY_QP: return {"query_qp", query_qp};
        case IB_USER_VERBS_CMD_DESTROY_QP: return {"destroy_qp", destroy_qp};
        case IB_USER_VERBS_EX_CMD_CREATE_FLOW: return {"create_flow", create_flow};
        case IB_USER_VERBS_EX_CMD_DESTROY_FLOW: return {"destroy_flow", destroy_flow};
        default: return {"unsupported", unsupported};
    }
}

int run_command(Context& context, const uint8_t* bytes, size_t count) {
    auto command = look_up(count ? bytes[0] : 0);
    return logged(command.first, context, [&](Line& line) {
        Call call{context, false, bytes, count, nullptr, 0, line};
        auto header = call.take<ib_uverbs_cmd_hdr>();
        call.extended = header.command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
        if (call.extended) {
            auto more = call.take<ib_uverbs_ex_cmd_hdr>();
            call.out = reinterpret_cast<uint8_t*>(more.response);
            call.out_bytes = (header.out_words + more.provider_out_words) * 8;
        } else if (header.out_words) {
            memcpy(&call.out, call.in, 8);
            call.out_bytes = header.out_words * 4;
        }
        if (call.out_bytes) memset(call.out, 0, call.out_bytes);
        command.second(call);
    });
}

}  // namespace card
