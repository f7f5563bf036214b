// Stands in for a profiler: NVTX loads it, and it prints each range of a domain.
#include <cstdint>
#include <cstdio>
#include <cstring>

namespace {

// The parts of NVTX's interface for injection that this needs.
constexpr int kCallbacksTable = 1, kDomainsModule = 5;
constexpr int kPush = 4, kPop = 5, kRegisterString = 10, kCreateDomain = 12;
using Function = void (*)();
struct Callbacks {
    size_t size;
    int (*functions_of)(int module, Function*** table, unsigned* count);
};
struct Attributes {
    char before[40];
    const char* message;
};

void* create_domain(const char* name) { return strdup(name); }
void* register_string(void*, const char* text) { return strdup(text); }
int push(const char* domain, const Attributes* range) { return printf("%s: push %s\n", domain, range->message); }
int pop(const char* domain) { return printf("%s: pop\n", domain); }

}  // namespace

extern "C" int InitializeInjectionNvtx2(const void* (*table_of)(uint32_t)) {
    Function** table;
    unsigned count;
    if (!static_cast<const Callbacks*>(table_of(kCallbacksTable))->functions_of(kDomainsModule, &table, &count)) return 0;
    *table[kPush] = Function(push), *table[kPop] = Function(pop);
    *table[kRegisterString] = Function(register_string), *table[kCreateDomain] = Function(create_domain);
    return 1;
}
