#include "tests/cuda/standin/fiber.h"

#include "tests/cuda/standin/internal.h"

#include <sys/mman.h>

/* Null in a program without AddressSanitizer, which otherwise must hear of every change of stack. */
extern "C" __attribute__((weak)) void __sanitizer_start_switch_fiber(void **fake_stack, const void *bottom,
                                                                     size_t size);
extern "C" __attribute__((weak)) void __sanitizer_finish_switch_fiber(void *fake_stack, const void **old_bottom,
                                                                      size_t *old_size);

#ifdef __x86_64__
extern "C" void standin_switch(void **from, void **to);
asm(R"(
    .pushsection .text
    standin_switch:
    .irp name, rbx, rbp, r12, r13, r14, r15
    push %\name
    .endr
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    .irp name, r15, r14, r13, r12, rbp, rbx
    pop %\name
    .endr
    pop %rax
    jmp *%rax
    .popsection
)");

/* From the top: a null return address for `entry`, `entry` itself, and six registers. */
static void prepare(void *&context, char *stack, size_t bytes, void (*entry)()) {
    void **top = reinterpret_cast<void **>(stack + bytes);
    top[-2] = reinterpret_cast<void *>(entry);
    context = top - 8;
}
#else
static void standin_switch(ucontext_t *from, ucontext_t *to) {
    swapcontext(from, to);
}

static void prepare(ucontext_t &context, char *stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    makecontext(&context, entry, 0);
}
#endif

namespace standin {

constexpr size_t STACK_BYTES = 256 << 10;

static fiber *running;
static fiber::context caller;
static const void *caller_stack;
static size_t caller_stack_bytes;

void fiber::start(void (*body)()) {
    void *pages = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) fault("no memory for a fiber's stack");
    stack = static_cast<char *>(pages);
    function = body;

    /* Stacks that all began at the same place in a page would compete for the same few lines of the cache. */
    static size_t fibers;
    prepare(saved, stack, STACK_BYTES - fibers++ % 32 * 1088, enter);
}

void fiber::enter() {
    if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(nullptr, &caller_stack, &caller_stack_bytes);
    running->function();
}

void fiber::resume() {
    void *fake_stack = nullptr;
    running = this;
    if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, stack, STACK_BYTES);
    standin_switch(&caller, &saved);
    if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void fiber::yield() {
    void *fake_stack = nullptr;
    if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, caller_stack, caller_stack_bytes);
    standin_switch(&running->saved, &caller);
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(fake_stack, &caller_stack, &caller_stack_bytes);
}

} // namespace standin
