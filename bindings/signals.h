// Holding signals back from Python while a table is saved or loaded, and noticing them meanwhile.
//
// A Python handler that ran in the middle of a save would find the table and the folder locked.
// So the process's handlers are swapped for one that only takes a note. The operation reads the
// notes without the GIL, and the signals are raised again when it has ended. The policy, of which
// signal stops an operation and what happens then, is in python/stepwell/_signals.py.
#pragma once

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <exception>
#include <utility>
#include <vector>

#include "stepwell/table.h"

namespace stepwell::python {

/// Thrown out of an operation that a held signal has stopped.
struct Interrupted : std::exception {
  const char* what() const noexcept override { return "a signal has stopped the operation"; }
};

/// Holds signals back from its construction until release(). Only the main thread may hold any.
class HeldSignals {
 public:
  /// A signal's number, and the share of an operation up to which it stops that operation.
  using Limits = std::vector<std::pair<int, double>>;

  /// Inside another one, as in a progress callback, it holds nothing and stops nothing.
  explicit HeldSignals(Limits limits) : outer_(std::exchange(innermost_, this)) {
    if (outer_ || limits.empty()) return;
    limits_ = std::move(limits);
    holder_ = getpid();
    struct sigaction action{};
    action.sa_handler = note;
    action.sa_flags = SA_RESTART | SA_ONSTACK;
    for (const auto& [number, share] : limits_) sigaction(number, &action, &previous_[number]);
  }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals() { release(); }

  /// Puts the handlers back, and raises the signals that arrived. Python's own C handler only marks
  /// a signal as pending, so no Python code runs here.
  void release() {
    if (std::exchange(released_, true)) return;
    innermost_ = outer_;
    if (limits_.empty()) return;
    for (const auto& [number, share] : limits_) {
      struct sigaction current{};
      sigaction(number, nullptr, &current);
      // A progress callback may have installed a new handler, which then stays.
      if (current.sa_handler == note) sigaction(number, &previous_[number], nullptr);
    }
    holder_ = 0;
    for (const auto& [number, share] : limits_) pass_on(number);
  }

  bool released() const { return released_; }

  /// Throws Interrupted if a signal has arrived that stops this thread's operation at this share.
  static void check(double done) {
    if (!innermost_) return;
    for (const auto& [number, share] : innermost_->limits_) {
      if (arrived_[number] && done <= share) throw Interrupted();
    }
  }

  /// Whether check() can throw on this thread.
  static bool can_stop() { return innermost_ && !innermost_->limits_.empty(); }

 private:
  static void pass_on(int number) {
    if (arrived_[number].exchange(false)) raise(number);
  }

  /// The signal handler. It may run on any thread.
  static void note(int number) {
    arrived_[number] = true;
    if (holder_ == getpid()) return;
    // Nobody will read the note: release() has run meanwhile, or this is a forked child.
    sigaction(number, &previous_[number], nullptr);
    pass_on(number);
  }

  static inline thread_local HeldSignals* innermost_ = nullptr;
  static inline std::atomic<pid_t> holder_ = 0;
  static inline std::atomic<bool> arrived_[NSIG];
  static inline struct sigaction previous_[NSIG];

  HeldSignals* outer_;
  Limits limits_;
  bool released_ = false;
};

/// Adds a check for held signals to each call of `progress`, which may be empty.
inline Progress checking_signals(const Progress& progress = {}) {
  if (!HeldSignals::can_stop()) return progress;
  return [progress](double done) {
    if (progress) progress(done);
    HeldSignals::check(done);
  };
}

}  // namespace stepwell::python
