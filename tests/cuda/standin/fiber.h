/* A function with a stack of its own, which runs only between resume() and its next yield(). */
#pragma once

#include <stddef.h>
#include <ucontext.h>

namespace standin {

class fiber {
  public:
    /* `body` must never return. */
    void start(void (*body)());
    bool started() const {
        return stack;
    }
    void resume();
    static void yield();

#ifdef __x86_64__
    using context = void *; /* the stack pointer; swapcontext() would make a system call for every switch */
#else
    using context = ucontext_t;
#endif

  private:
    static void enter();
    void (*function)();
    char *stack;
    context saved;
};

} // namespace standin
