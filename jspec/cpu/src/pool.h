// The kernels' threads. A decoding step is hundreds of calls of some microseconds each, which is
// too short to wake a thread for. So a worker spins for a moment after a call, and then sleeps.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <ctime>
#include <new>

#include "simd.h"

namespace jspec {

class Pool {
  public:
    // The caller of `run` is one of the threads. A pool lasts until the process ends.
    explicit Pool(int threads) : threads_(threads), shares_(new Share[threads]) {
        for (int i = 1; i < threads; ++i) {
            pthread_t thread; // If it cannot start, the others take its share.
            if (!pthread_create(&thread, nullptr, serve, this)) pthread_detach(thread);
        }
    }

    // Calls `body(i)` for each task. `work` is their total cost, in about a cycle's worth.
    template <class Body> void run(Size tasks, Size work, const Body &body) {
        const auto call = [](const void *own, Size i) { (*static_cast<const Body *>(own))(i); };
        run(tasks, work, call, &body);
    }

  private:
    using Function = void (*)(const void *, Size);
    static constexpr Size LEAST_WORK = 4000; // that repays one more thread
    static constexpr Size SPIN_NANOSECONDS = 200000;

    // Each thread starts on a run of tasks of its own, so that it reads memory in order.
    struct alignas(64) Share {
        std::atomic<Size> left{0};
        Size end = 0;
    };

    void run(Size tasks, Size work, Function function, const void *body) {
        const Size threads = std::min({Size{threads_}, tasks, work / LEAST_WORK});
        // While the pool serves another caller, such as another device of a mesh, work alone.
        if (threads < 2 || busy_.exchange(true)) {
            for (Size i = 0; i < tasks; ++i) function(body, i);
            return;
        }
        function_ = function;
        body_ = body;
        std::fegetenv(&environment_);
        unfinished_ = tasks;
        for (Size i = 0; i < threads; ++i) {
            shares_[i].end = tasks * (i + 1) / threads;
            shares_[i].left = shares_[i].end - tasks * i / threads;
        }
        if (sleepers_) {
            pthread_mutex_lock(&mutex_);
            pthread_cond_broadcast(&wake_);
            pthread_mutex_unlock(&mutex_);
        }
        drain(0);
        while (!spin([this] { return unfinished_ == 0; })) sched_yield();
        const bool failed = out_of_memory_.exchange(false);
        busy_ = false;
        if (failed) throw std::bad_alloc();
    }

    // Runs the thread's own tasks, and then those that others have not reached. A thread reads
    // the call's fields only once it holds a task, which keeps that call from ending.
    void drain(int thread) {
        Size done = 0;
        for (int i = 0; i < threads_; ++i) {
            Share &share = shares_[(thread + i) % threads_];
            for (Size left = share.left; left > 0;) {
                if (!share.left.compare_exchange_weak(left, left - 1)) continue;
                // XLA flushes subnormal numbers, and a result must not depend on its thread.
                if (done++ == 0 && thread) std::fesetenv(&environment_);
                try {
                    function_(body_, share.end - left--);
                } catch (const std::bad_alloc &) {
                    out_of_memory_ = true;
                }
            }
        }
        if (done) unfinished_ -= done;
    }

    static void *serve(void *own) {
        Pool &pool = *static_cast<Pool *>(own);
        const int thread = ++pool.started_;
#if defined(__linux__)
        pthread_setname_np(pthread_self(), "jspec-kernels");
#endif
        const auto has_tasks = [&] { return pool.shares_[thread].left > 0; };
        for (;; pool.drain(thread)) {
            if (spin(has_tasks)) continue;
            pthread_mutex_lock(&pool.mutex_);
            ++pool.sleepers_;
            if (!has_tasks()) pthread_cond_wait(&pool.wake_, &pool.mutex_);
            --pool.sleepers_;
            pthread_mutex_unlock(&pool.mutex_);
        }
    }

    // Returns whether `ready` came true in time.
    template <class Ready> static bool spin(const Ready &ready) {
        for (const Size end = now() + SPIN_NANOSECONDS; now() < end;) {
            for (int i = 0; i < 64; ++i, relax())
                if (ready()) return true;
        }
        return false;
    }

    static Size now() {
        timespec time{};
        clock_gettime(CLOCK_MONOTONIC, &time);
        return time.tv_sec * 1000000000 + time.tv_nsec;
    }

    const int threads_;
    Share *const shares_;
    Function function_ = nullptr;
    const void *body_ = nullptr;
    std::fenv_t environment_{};
    std::atomic<Size> unfinished_{0};
    std::atomic<int> started_{0}, sleepers_{0};
    std::atomic<bool> busy_{false}, out_of_memory_{false};
    pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t wake_ = PTHREAD_COND_INITIALIZER;
};

} // namespace jspec
