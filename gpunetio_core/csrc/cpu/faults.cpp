#include "faults.hpp"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>
#include <unwind.h>

#include <cstdio>
#include <cstring>
#include <mutex>

#include "block.hpp"

namespace gpunetio::cpu {

namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
constexpr size_t kHandlerStackBytes = 96 << 10;
constexpr char kAroundPlace = '\x1e', kWithinPlace = '\x1f';

struct sigaction handlers_before[NSIG];

Dl_info module_of(const void* address) {
    Dl_info module{};
    dladdr(address, &module);
    return module;
}

std::string hex(uintptr_t value) {
    char text[24];
    snprintf(text, sizeof text, "0x%lx", static_cast<unsigned long>(value));
    return text;
}

void pass_on(int signal, siginfo_t* info, void* context) {
    const struct sigaction& before = handlers_before[signal];
    if (before.sa_handler == SIG_IGN && info->si_code <= 0) return;
    if (before.sa_handler == SIG_DFL || before.sa_handler == SIG_IGN) {
        ::signal(signal, SIG_DFL);
        raise(signal);
    } else if (before.sa_flags & SA_SIGINFO) {
        before.sa_sigaction(signal, info, context);
    } else {
        before.sa_handler(signal);
    }
}

void on_fault(int signal, siginfo_t* info, void* context) {
    Block* block = Block::running_here();
    if (!block || !block->is_in_fiber()) return pass_on(signal, info, context);
    // A later handler, such as Python's faulthandler, has stepped aside and raised it again. The fault will recur.
    if (info->si_code == SI_TKILL && info->si_pid == getpid()) return;
    if (info->si_code <= 0) return pass_on(signal, info, context);
    block->crash(signal, info->si_addr, info->si_code != SI_KERNEL);
}

void install_handlers() {
    struct sigaction action{};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // it does not return, so nothing would unblock the signal
    for (int signal : kSignals) sigaction(signal, &action, &handlers_before[signal]);
}

}  // namespace

void Backtrace::take() {
    auto visit = [](_Unwind_Context* context, void* self) {
        auto& trace = *static_cast<Backtrace*>(self);
        int was_interrupted = 0;
        const uintptr_t address = _Unwind_GetIPInfo(context, &was_interrupted);
        if (was_interrupted) trace.count = 0;  // those so far were the signal handler's
        trace.frames[trace.count++] = address - !was_interrupted;  // a return address may be on the next line
        return address && trace.count < kMostFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
    };
    count = 0;
    _Unwind_Backtrace(visit, this);
}

bool Backtrace::ends_near(const void* entry) const {
    for (unsigned i = 0; i < count && i < 2; ++i)
        if (module_of(reinterpret_cast<void*>(frames[i])).dli_fbase == module_of(entry).dli_fbase) return true;
    return false;
}

std::string Backtrace::encode(const void* entry) const {
    const Dl_info module = module_of(entry);
    if (!module.dli_fname) return "";
    std::string text = kAroundPlace + std::string(module.dli_fname);
    for (unsigned i = 0; i < count; ++i)
        if (module_of(reinterpret_cast<void*>(frames[i])).dli_fbase == module.dli_fbase)
            text += kWithinPlace + hex(frames[i] - reinterpret_cast<uintptr_t>(module.dli_fbase));
    return text + kAroundPlace;
}

std::string Crash::describe() const {
    if (signal == SIGFPE) return "an integer division by zero, or one that overflows,";
    if (signal == SIGILL || signal == SIGTRAP) return "code that the compiler took for unreachable";
    if (!has_address) return "an access through a misaligned or wild pointer";
    return "a bad access to address " + hex(reinterpret_cast<uintptr_t>(address));
}

// A sanitizer has handlers and stacks of its own, and says more.
CrashCatcher::CrashCatcher() {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    static std::once_flag installed;
    std::call_once(installed, install_handlers);
    stack_.reset(new char[kHandlerStackBytes]);
    const stack_t stack{stack_.get(), 0, kHandlerStackBytes};
    sigaltstack(&stack, nullptr);
#else
    (void)install_handlers;
#endif
}

CrashCatcher::~CrashCatcher() {
    const stack_t none{nullptr, SS_DISABLE, 0};
    if (stack_) sigaltstack(&none, nullptr);
}

std::string kernel_name(const void* entry) {
    const char* symbol = module_of(entry).dli_sname;
    return symbol ? symbol + strlen("gpunetio_entry_") : "?";
}

void die_of(const Crash& crash, const void* entry, const std::string& why) {
    dprintf(STDERR_FILENO, "gpunetio: kernel %s ended the process from within a library call: %s.\n",
            kernel_name(entry).c_str(), why.c_str());
    ::signal(crash.signal, SIG_DFL);
    raise(crash.signal);
    _exit(128 + crash.signal);
}

}  // namespace gpunetio::cpu
