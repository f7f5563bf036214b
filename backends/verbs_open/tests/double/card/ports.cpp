// The fake sysfs tree is the one description of devices and ports, so the library and the card cannot disagree.
#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "card.hpp"

namespace card {

static std::string sysfs_path(const std::string& name) {
    static const auto& root = *new std::string(getenv("SYSFS_PATH") ? getenv("SYSFS_PATH") : "");
    return root + "/class/" + name;
}

static std::optional<std::string> read_sysfs(const std::string& name) {
    int fd = open(sysfs_path(name).c_str(), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return {};
    char text[128];
    ssize_t count = read(fd, text, sizeof text);
    close(fd);
    if (count <= 0) return {};
    return std::string(text, count - (text[count - 1] == '\n'));
}

static std::optional<std::string> port_file(const Context& context, uint32_t port, const std::string& name) {
    return read_sysfs("infiniband/" + context.device + "/ports/" + std::to_string(port) + "/" + name);
}

static long port_number(const Context& context, uint32_t port, const std::string& name) {
    auto text = port_file(context, port, name);
    require(text.has_value(), EINVAL, "no such port or table entry");
    return strtol(text->c_str(), nullptr, 0);
}

std::string device_of(const std::string& node) {
    return read_sysfs("infiniband_verbs/" + node + "/ibdev").value_or("");
}

uint8_t port_count(const Context& context) {
    uint8_t count = 0;
    while (port_file(context, count + 1, "state")) count++;
    return count;
}

uint8_t port_state(const Context& context, uint32_t port) {
    return atoi(port_file(context, port, "state").value_or("1").c_str());
}

Port read_port(const Context& context, uint32_t port) {
    auto number = [&](const char* name) { return uint32_t(port_number(context, port, name)); };
    bool ethernet = port_file(context, port, "link_layer") == "Ethernet";
    return {uint8_t(number("state")), uint8_t(number("double/mtu")), ethernet,
            uint16_t(number("lid")),  number("double/gids"),         number("double/pkeys")};
}

std::optional<ib_uverbs_gid_entry> read_gid(const Context& context, uint32_t port, uint32_t index) {
    ib_uverbs_gid_entry entry{};
    auto text = port_file(context, port, "gids/" + std::to_string(index));
    require(text && inet_pton(AF_INET6, text->c_str(), entry.gid) == 1, EINVAL, "the GID cannot be read");
    if (!entry.gid[0] && !entry.gid[1]) return {};
    entry.gid_index = index;
    entry.port_num = port;
    if (port_file(context, port, "link_layer") == "Ethernet") {
        bool v2 = port_file(context, port, "gid_attrs/types/" + std::to_string(index)) == "RoCE v2";
        entry.gid_type = v2 ? IB_UVERBS_GID_TYPE_ROCE_V2 : IB_UVERBS_GID_TYPE_ROCE_V1;
        std::string interface = interface_of(context, port);
        entry.netdev_ifindex = interface.empty() ? 1 : if_nametoindex(interface.c_str());
    }
    return entry;
}

uint16_t read_pkey(const Context& context, uint32_t port, uint32_t index) {
    return port_number(context, port, "pkeys/" + std::to_string(index));
}

uint64_t read_guid(const Context& context) {
    std::string text = read_sysfs("infiniband/" + context.device + "/node_guid").value_or("");
    text.erase(std::remove(text.begin(), text.end(), ':'), text.end());
    return htobe64(strtoull(text.c_str(), nullptr, 16));
}

std::string interface_of(const Context& context, uint32_t port) {
    return port_file(context, port, "double/interface").value_or("");
}

// Processes on one card share the file, and a reader never sees half of it.
void add_to_counter(const std::string& device, uint32_t port, const char* name, uint64_t count) {
    std::string counters = "infiniband/" + device + "/ports/" + std::to_string(port) + "/hw_counters/";
    int folder = open(sysfs_path(counters).c_str(), O_RDONLY | O_CLOEXEC);
    if (folder < 0) return;
    flock(folder, LOCK_EX);
    uint32_t total = atoll(read_sysfs(counters + name).value_or("0").c_str()) + count;  // 32 bits, as on a card
    int fd = openat(folder, ".new", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    dprintf(fd, "%u\n", total);
    renameat(folder, ".new", folder, name);
    flock(folder, LOCK_UN);  // a forked child may hold the descriptor too
    close(fd), close(folder);
}

}  // namespace card
