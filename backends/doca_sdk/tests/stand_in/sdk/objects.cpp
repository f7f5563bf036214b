// The table of objects, the log, and failures on demand. Knobs come by the environment, read at each use.
#include "objects.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>

namespace stand_in {

namespace {

struct Failure {
    Error error;
};

std::mutex lock;
auto& objects = *new std::map<Handle, Object>;  // never destroyed: the caller may clean up as it exits
auto& line = *new std::string;

std::string knob(const char* name) {
    const char* value = getenv((std::string("STAND_IN_") + name).c_str());
    return value ? value : "";
}

// The setting is N, FUNCTION:N, or FUNCTION for its every call.
bool chosen_to_fail(const std::string& name) {
    static auto& setting = *new std::string;
    static long seen;
    if (std::string current = knob("FAIL"); current != setting) setting = current, seen = 0;
    if (setting.empty() || setting == name) return !setting.empty();
    size_t colon = setting.find(':');
    if (colon != setting.npos && setting.substr(0, colon) != name) return false;
    return ++seen == atol(setting.c_str() + (colon == setting.npos ? 0 : colon + 1));
}

doca_error_t logged(const char* name, const std::function<void()>& body) {
    std::lock_guard turn(lock);
    line = "{\"pid\":" + std::to_string(getpid());
    note("call", name);
    doca_error_t error = 0;
    try {
        body();
    } catch (const Failure& failure) {
        error = failure.error;
    }
    note("error", error);
    line += "}\n";
    int log = open(knob("LOG").c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (log < 0) return error;
    [[maybe_unused]] auto written = write(log, line.data(), line.size());
    close(log);
    return error;
}

bool is_release(const char* name) { return strstr(name, "_destroy") || strstr(name, "_free") || strstr(name, "_close"); }

__attribute__((destructor)) void say_goodbye() { logged("unload", [] {}); }

}  // namespace

// A release that is made to fail still releases, since nobody could avoid that leak.
doca_error_t call(const char* name, const std::function<void()>& body) {
    return logged(name, [&] {
        bool failing = chosen_to_fail(name);
        if (!failing || is_release(name)) body();
        if (failing) refuse(DRIVER, "chosen to fail");
    });
}

void getter(const char* name, const std::function<void()>& body) {
    logged(name, [&] { note("getter", 1), body(); });
}

doca_error_t destroy(const char* name, Handle handle, const char* kind) {
    return call(name, [&] { remove(find(handle, kind)); });
}

void expect(bool condition, const std::string& violation, Error error) {
    if (condition) return;
    note("violation", violation);
    throw Failure{error};
}

void refuse(Error error, const std::string& why) {
    note("why", why);
    throw Failure{error};
}

void note(const std::string& key, uint64_t value) { line += ",\"" + key + "\":" + std::to_string(value); }
void note(const std::string& key, const std::string& text) { line += ",\"" + key + "\":\"" + text + '"'; }
void note(const Object& object) {
    for (auto& [name, value] : object.values) note(name, value);
}

uint64_t Object::get(const char* name) const {
    if (!has(name)) expect(false, "the " + kind + "'s " + name + " was never set");
    return values.at(name);
}

Object& find(Handle handle, const char* kind) {
    auto found = objects.find(handle);
    expect(found != objects.end() && found->second.kind == kind, std::string("not a live ") + kind);
    return found->second;
}

std::vector<Object*> all(const char* kind) {
    std::vector<Object*> found;
    for (auto& [handle, object] : objects)
        if (object.kind == kind) found.push_back(&object);
    return found;
}

Object& make(const char* kind, std::vector<Handle> uses, std::map<std::string, uint64_t> values) {
    static uint64_t last = 0xd0ca'0000'0000;  // too wide for an int, as a pointer is
    Handle handle = reinterpret_cast<Handle>(last += 16);
    note("made", kind), note("object", last);
    Object& object = objects[handle] = {kind, handle, values, uses, {}};
    note(object);
    return object;
}

void remove(Object& object) {
    for (auto& [handle, user] : objects)
        if (std::count(user.uses.begin(), user.uses.end(), object.handle))
            expect(false, "a " + user.kind + " still uses the " + object.kind, IN_USE);
    if (object.release) object.release();
    note("destroyed", object.kind), note("object", number(object.handle));
    objects.erase(Handle(object.handle));
}

bool switched_off(const char* name) { return knob(name) == "0"; }

void* symbol(const char* library, const char* name) {
    void* loaded = dlopen(library, RTLD_NOW);
    void* found = loaded ? dlsym(loaded, name) : nullptr;
    if (!found) refuse(NOT_FOUND, std::string("no function ") + name);
    return found;
}

}  // namespace stand_in
