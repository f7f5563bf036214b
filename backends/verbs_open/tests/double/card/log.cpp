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

void fail_if_chosen(const std::string& command) {
    static auto& setting = *new std::string;
    static long seen;
    if (std::string current = knob("FAIL"); current != setting) setting = current, seen = 0;
    // Releases are spared, since nobody could avoid that leak.
    if (setting.empty() || command.rfind("de", 0) == 0) return;
    size_t colon = setting.find(':');
    if (colon != setting.npos && setting.substr(0, colon) != command) return;
    require(++seen != atol(setting.c_str() + (colon == setting.npos ? 0 : colon + 1)), EIO, "chosen to fail");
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
}

}  // namespace card
