// Knobs come in by the environment, read at each use; what happened goes out by the log.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "card.hpp"

namespace card {

std::string knob(const char* name) {
    const char* value = getenv((std::string("DOUBLE_") + name).c_str());
    return value ? value : "";
}

bool is_chosen_to_fail(const std::string& event, const std::string& firmware_command) {
    static auto& setting = *new std::string;
    static long seen;
    if (std::string current = knob("FAIL"); current != setting) setting = current, seen = 0;
    // Releases are spared, since nobody could avoid that leak.
    if (setting.empty() || event.rfind("de", 0) == 0) return false;
    size_t colon = setting.find(':');
    if (std::string name = setting.substr(0, colon); colon != setting.npos && name != event && name != firmware_command)
        return false;
    return ++seen == atol(setting.c_str() + (colon == setting.npos ? 0 : colon + 1));
}

Line& add_record(Line& line, const QueuePair& qp) {
    uint32_t word = htobe32(read_record(qp.record + 1));
    return line.hex("record", &word, 4);
}

Line::Line(const char* event) : json("{\"pid\":" + std::to_string(getpid())) { text("event", event); }

Line& Line::operator()(const char* key, int64_t value) {
    json += std::string(",\"") + key + "\":" + std::to_string(value);
    return *this;
}

Line& Line::text(const char* key, const std::string& value) {
    json += std::string(",\"") + key + "\":\"" + value + '"';
    return *this;
}

Line& Line::hex(const char* key, const void* bytes, size_t count) {
    std::string digits;
    for (size_t i = 0; i < count; i++)
        for (int shift : {4, 0}) digits += "0123456789abcdef"[static_cast<const uint8_t*>(bytes)[i] >> shift & 15];
    return text(key, digits);
}

void Line::write() {
    static const auto& path = *new std::string(knob("LOG"));
    int fd = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return;
    json += "}\n";
    [[maybe_unused]] auto written = ::write(fd, json.data(), json.size());
    close(fd);
}

void add_live_counts(Line& line, const Context* only) {
    auto count = [&](const auto& objects) -> int64_t {
        if (!only) return objects.size();
        return std::count_if(objects.begin(), objects.end(), [&](auto& item) { return item.second.context == only; });
    };
    Card& card = the();
    line("contexts", card.contexts.size())("pds", count(card.domains))("mrs", count(card.regions));
    line("cqs", count(card.cqs))("qps", count(card.qps))("uars", count(card.pages));
    line("flows", count(card.flows))("counters", count(card.counters))("matchers", count(card.matchers));
    line("umems", count(card.umems))("devx_objects", count(card.objects))("ahs", count(card.handles));
    if (!only || card.contexts.empty()) line("channels", card.channels.size());
}

}  // namespace card
