// The methods that exist only by ioctl(2), or say more there. For the rest, the library falls back to write(2).
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "ethernet.hpp"
#include "firmware.hpp"

namespace card {

namespace {

void get_context(Method& method) {
    mlx5_ib_alloc_ucontext_req_v2 request{};
    Bytes asked = method.take(UVERBS_ATTR_UHW_IN);
    memcpy(&request, asked.data(), std::min(asked.size(), sizeof request));
    require(!(request.flags & MLX5_IB_ALLOC_UCTX_DEVX) || knob("DEVX") != "0", EOPNOTSUPP, "no DEVX");
    method.context.devx = request.flags & MLX5_IB_ALLOC_UCTX_DEVX;
    mlx5_ib_alloc_ucontext_resp response{};  // tot_bfregs stays 0, so that pages are asked for one by one
    response.qp_tab_size = 1 << 18, response.cache_line_size = 64;
    response.bf_reg_size = knob("BLUEFLAME") == "0" ? 0 : 512;
    response.max_sq_desc_sz = 1024, response.max_rq_desc_sz = 512;
    response.max_send_wqebb = response.max_recv_wr = MAX_RING;
    response.num_ports = method.context.port_states.size();
    response.cqe_version = 1, response.log_uar_size = 12, response.num_uars_per_page = 1;
    response.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH;
    if (method.context.ethernet) {
        start_clock();
        response.eth_min_inline = knob("INLINE_HEADER") == "0" ? MLX5_USER_INLINE_MODE_NONE : MLX5_USER_INLINE_MODE_L2;
        response.clock_info_versions = 1 << MLX5_IB_CLOCK_INFO_V1;
        response.comp_mask |= clock_features();
    }
    if (ece_options()) response.comp_mask |= MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE;
    response.response_length = std::min<size_t>(sizeof response, method[UVERBS_ATTR_UHW_OUT].len);
    method.give(UVERBS_ATTR_UHW_OUT, response);
    method.give(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32_t(1));
    // Without this the library strips relaxed ordering from every registration.
    method.give(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, uint64_t(IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS));
}

void alloc_async_event(Method& method) {
    method[UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE].data = method.context.events.open();
}

void query_gid(Method& method) {
    uint32_t port = method[UVERBS_ATTR_QUERY_GID_ENTRY_PORT].data;
    uint32_t index = method[UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX].data;
    method.line("port", port)("gid_index", index);
    auto entry = read_gid(method.context, port, index);
    require(entry.has_value(), ENODATA, "the entry is empty");
    method.give(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, *entry);
}

void query_gid_table(Method& method) {
    std::vector<ib_uverbs_gid_entry> entries;
    for (uint32_t port = 1; port <= method.context.port_states.size(); port++)
        for (uint32_t index = 0, count = read_port(method.context, port).gids; index < count; index++)
            if (auto entry = read_gid(method.context, port, index)) entries.push_back(*entry);
    size_t bytes = entries.size() * sizeof entries[0];
    require(bytes <= method[UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES].len, EINVAL, "no room for the table");
    method.give(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, entries.data(), bytes);
    method.give(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64_t(entries.size()));
}

// If the double did not see the descriptor exported, the iova must be the memory's address in this process.
void reg_dmabuf_mr(Method& method) {
    require(knob("DMABUF") != "0", EOPNOTSUPP, "no dma-buf support");
    uint64_t offset = method[UVERBS_ATTR_REG_DMABUF_MR_OFFSET].data, iova = method[UVERBS_ATTR_REG_DMABUF_MR_IOVA].data;
    uint64_t length = method[UVERBS_ATTR_REG_DMABUF_MR_LENGTH].data;
    method.line("offset", offset);
    int fd = method[UVERBS_ATTR_REG_DMABUF_MR_FD].data;
    check_data_direct(iova, method.line);
    check_dmabuf(fd, offset, length);
    uint64_t address = exported_address(fd).value_or(iova - offset) + offset;
    require(offset % PAGE == iova % PAGE, EINVAL, "offset and iova differ within the page");
    uint32_t domain = method[UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE].data;
    uint32_t access = method[UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS].data;
    uint32_t key = add_region({&method.context, domain, access, iova, address, length, false}, true, method.line);
    method[UVERBS_ATTR_REG_DMABUF_MR_HANDLE].data = key;
    method.give(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, key);
    method.give(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, key);
}

void alloc_uar(Method& method) {
    method.line("blueflame", method[MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE].data == MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF);
    std::string limit = knob("DOORBELL_PAGES");
    auto is_ours = [&](auto& item) { return item.second.context == &method.context; };
    long held = std::count_if(the().pages.begin(), the().pages.end(), is_ours);
    require(limit.empty() || held < atol(limit.c_str()), EPERM, "the doorbell page is denied");
    int fd = memfd_create("connectx-double-uar", MFD_CLOEXEC);
    require(fd >= 0 && !ftruncate(fd, PAGE), ENOMEM, "no memory for the page");
    void* bytes = mmap(nullptr, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(bytes != MAP_FAILED, ENOMEM, "no memory for the page");
    // A completion queue names its page in 16 bits.
    uint32_t handle = 1;
    while (the().pages.count(handle)) handle++;
    the().pages[handle] = {&method.context, fd, static_cast<uint8_t*>(bytes), {}, {}};
    method.line("uar", handle);
    method[MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE].data = handle;
    method.give(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, uint64_t(FIRST_UAR_PAGE + handle) * PAGE);
    method.give(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, PAGE);
    method.give(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, handle);
}

void destroy_uar(Method& method) {
    uint32_t handle = method[MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE].data;
    find(the().pages, handle, method.context);
    release_page(handle);
}

void create_counters(Method& method) {
    require(knob("FLOW_COUNTERS") != "0", EOPNOTSUPP, "no flow counters");
    uint32_t handle = the().next_handle++;
    the().counters[handle] = {&method.context};
    method[UVERBS_ATTR_CREATE_COUNTERS_HANDLE].data = handle;
}

void read_counters(Method& method) {
    Counters& counters = find(the().counters, method[UVERBS_ATTR_READ_COUNTERS_HANDLE].data, method.context);
    require(is_bound(counters), EINVAL, "no flow uses the counters");
    std::vector<uint64_t> values(method[UVERBS_ATTR_READ_COUNTERS_BUFF].len / 8);
    for (auto [index, counts_bytes] : counters.points) {
        require(index < values.size(), EINVAL, "no room for the counters");
        values[index] += counts_bytes ? counters.bytes : counters.packets;
    }
    method.give(UVERBS_ATTR_READ_COUNTERS_BUFF, values.data(), values.size() * 8);
}

void destroy_counters(Method& method) {
    uint32_t handle = method[UVERBS_ATTR_DESTROY_COUNTERS_HANDLE].data;
    require(!is_bound(find(the().counters, handle, method.context)), EBUSY, "a flow uses the counters");
    the().counters.erase(handle);
}

// Only the flags, which come first, are given.
void query_vport(Method& method) {
    method.give(MLX5_IB_ATTR_QUERY_PORT, uint64_t(knob("SWITCHDEV") == "1" ? MLX5_IB_UAPI_QUERY_PORT_VPORT : 0));
}

void query_eqn(Method& method) {
    require(uint32_t(method[MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC].data) == 0, ENOENT, "no such completion vector");
    method.give(MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN, EVENT_QUEUE);
}

void create_matcher(Method& method) {
    ib_uverbs_attr& type = method[MLX5_IB_ATTR_FLOW_MATCHER_FLOW_TYPE];  // its data is the priority
    require(type.attr_data.enum_data.elem_id == MLX5_IB_FLOW_TYPE_NORMAL, EOPNOTSUPP, "the double lacks this type");
    Bytes criteria = method.take(MLX5_IB_ATTR_FLOW_MATCHER_MATCH_CRITERIA),
          bits = method.take(MLX5_IB_ATTR_FLOW_MATCHER_MATCH_MASK);
    bool everything = criteria == Bytes{0} && bits == Bytes(bits.size());
    require(everything || criteria == Bytes{1}, EOPNOTSUPP, "only outer headers match");
    Headers mask = read_match(bits);
    uint32_t handle = the().next_handle++;
    the().matchers[handle] = {&method.context, uint16_t(type.data) * 2 + 1, mask};
    method[MLX5_IB_ATTR_FLOW_MATCHER_CREATE_HANDLE].data = handle;
}

void destroy_matcher(Method& method) {
    uint32_t handle = method[MLX5_IB_ATTR_FLOW_MATCHER_DESTROY_HANDLE].data;
    Matcher& matcher = find(the().matchers, handle, method.context);
    for (auto& [number, flow] : the().flows) require(flow.matcher != &matcher, EBUSY, "a flow uses the matcher");
    the().matchers.erase(handle);
}

void create_matched_flow(Method& method) {
    require(knob("NET_RAW") != "0", EPERM, "no CAP_NET_RAW");
    Flow flow{&method.context};
    auto use = [&](uint16_t attribute) -> DevxObject& {
        flow.uses.insert(method[attribute].data);
        return find(the().objects, method[attribute].data, method.context);
    };
    if (method.has(MLX5_IB_ATTR_CREATE_FLOW_DEST_DEVX)) {
        constexpr uint16_t CREATE_TIR = 0x900;
        DevxObject& destination = use(MLX5_IB_ATTR_CREATE_FLOW_DEST_DEVX);
        require(destination.kind == CREATE_TIR, EINVAL, "the destination is not a TIR");
        flow.queue = destination.queue;
    } else {
        flow.queue = &find(the().qps, method[MLX5_IB_ATTR_CREATE_FLOW_DEST_QP].data, method.context);
    }
    require(flow.queue->raw && flow.queue->receive_count && flow.queue->cable, EINVAL,
            "the queue cannot receive frames");
    flow.matcher = &find(the().matchers, method[MLX5_IB_ATTR_CREATE_FLOW_MATCHER].data, method.context);
    flow.table = flow.matcher->table, flow.mask = flow.matcher->mask, flow.cable = flow.queue->cable;
    flow.value = read_match(method.take(MLX5_IB_ATTR_CREATE_FLOW_MATCH_VALUE));
    require(matches(flow, flow.value), EINVAL, "a value has bits outside its mask");
    if (method.has(MLX5_IB_ATTR_CREATE_FLOW_ARR_COUNTERS_DEVX)) {
        DevxObject& counter = use(MLX5_IB_ATTR_CREATE_FLOW_ARR_COUNTERS_DEVX);
        require(counter.kind == ALLOC_FLOW_COUNTER, EINVAL, "the object is not a counter");
        flow.counters = &the().counters.at(counter.number);
    }
    uint32_t handle = the().next_handle++;
    the().flows[handle] = flow;
    method[MLX5_IB_ATTR_CREATE_FLOW_HANDLE].data = handle;
}

constexpr struct {
    uint16_t object, method;
    const char* name;
    void (*run)(Method&);
} METHODS[] = {
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, "get_context", get_context},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, "query_gid", query_gid},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE, "query_gid_table", query_gid_table},
    {UVERBS_OBJECT_DEVICE, MLX5_IB_METHOD_QUERY_PORT, "query_vport", query_vport},
    {UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, "alloc_async_event", alloc_async_event},
    {UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, "reg_dmabuf_mr", reg_dmabuf_mr},
    {UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_CREATE, "create_counters", create_counters},
    {UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_READ, "read_counters", read_counters},
    {UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_DESTROY, "destroy_counters", destroy_counters},
    {MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_QUERY_EQN, "query_eqn", query_eqn},
    {MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_SUBSCRIBE_EVENT, "subscribe_event", subscribe_event},
    {MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD, MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC, "create_event_channel",
     create_event_channel},
    {MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG, "reg_umem", reg_umem},
    {MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG, "dereg_umem", dereg_umem},
    {MLX5_IB_OBJECT_FLOW_MATCHER, MLX5_IB_METHOD_FLOW_MATCHER_CREATE, "create_matcher", create_matcher},
    {MLX5_IB_OBJECT_FLOW_MATCHER, MLX5_IB_METHOD_FLOW_MATCHER_DESTROY, "destroy_matcher", destroy_matcher},
    {UVERBS_OBJECT_FLOW, MLX5_IB_METHOD_CREATE_FLOW, "create_matched_flow", create_matched_flow},
    {MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC, "alloc_uar", alloc_uar},
    {MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY, "destroy_uar", destroy_uar},
};

constexpr struct {
    uint16_t object, method;
    Role role;
} CARRIERS[] = {
    {MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER, Role::GENERAL},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE, Role::CREATE},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_MODIFY, Role::MODIFY},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_QUERY, Role::QUERY},
};

const char* destruction_event(const Method& method) {
    auto found = the().objects.find(method.header.num_attrs ? method.header.attrs[0].data : 0);
    switch (found == the().objects.end() ? 0 : found->second.kind) {
        case CREATE_CQ: return "destroy_cq";
        case CREATE_QP: return "destroy_qp";
        case ALLOC_FLOW_COUNTER: return "destroy_devx_counter";
        default: return "destroy_object";
    }
}

}  // namespace

void release_page(uint32_t handle) {
    Page page = the().pages.extract(handle).mapped();
    munmap(page.bytes, PAGE);
    if (page.fd >= 0) close(page.fd);
}

int run_method(Context& context, ib_uverbs_ioctl_hdr& header) {
    auto is_called = [&](auto& known) { return known.object == header.object_id && known.method == header.method_id; };
    auto run = [&](const char* event, auto body, bool spared = false) {
        auto with_line = [&](Line& line) {
            Method method{context, header, line};
            body(method);
        };
        return logged(event, context, with_line, spared);
    };
    for (auto& known : METHODS)
        if (is_called(known)) return run(known.name, known.run);
    Line unused("");
    Method peek{context, header, unused};
    for (auto& carrier : CARRIERS) {
        if (!is_called(carrier)) continue;
        auto command = firmware_command(peek, carrier.role);
        const char* event = !context.opened ? "describe_device" : command ? command->event : "unsupported";
        // The firmware chooses whether to fail, so that the mailbox says so.
        return run(event, [&](Method& method) { run_firmware(method, carrier.role); }, true);
    }
    if (header.object_id == MLX5_IB_OBJECT_DEVX_OBJ && header.method_id == MLX5_IB_METHOD_DEVX_OBJ_DESTROY)
        return run(destruction_event(peek), destroy_object);
    return EPROTONOSUPPORT;
}

}  // namespace card
