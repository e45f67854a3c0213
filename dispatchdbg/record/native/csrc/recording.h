// The state of one recording that Python and C++ share, and the questions whose answers C++ keeps.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>

#include "log.h"
#include "origins.h"
#include "plans.h"

namespace dispatchdbg {

// As in core/position.py.
struct Position {
  std::shared_ptr<Site> site;
  Word phase = PHASE_FORWARD, forward = -1;
  bool is_direct = false;
};

struct Recording {
  std::atomic<Route> route = Route::kPython;  // of every op, unless it is kNative. It changes under the lock
  const void* module_call = nullptr;          // the code of `Module._call_impl`
  Word serial = serial_numbers.take();
  std::shared_ptr<Counter> events = std::make_shared<Counter>();
  Cache<CallPlan> plans;
  Cache<Site> sites;
  Cache<Call> calls;
  Cache<Entry> entries;                  // of settings, and of the calls that are amended
  std::atomic<Word> open_events = 0;     // it rises under the lock
  std::atomic<Word> observed_from = -1;  // if set, new calls are Python's, and so are all from this index on
  std::mutex drawing;                    // no other thread may draw between the copy of a generator's state and its op

  // These need the lock.
  std::shared_ptr<Log> log;
  Storages storages;
  Origins origins;
  Entry returned_nothing{RETURNED_NOTHING};
  Word step = 0;
  Word check_at = 0, check_every = 0;  // Python checks the segment's size after the event with that index
  bool is_light = false, in_optimizer_step = false;

  // Take an index, and put the words that every BEGIN record has.
  Word start_record(Words& record, Entry& plan, const Position& at, Word flags, Word stream, bool is_marked) {
    Word entry = log->id_of(TABLE_PLAN, plan), site = log->id_of(TABLE_SITE, at.site->entry);
    return record.restart(events->take(), entry, site, flags, at.forward, stream, step, at.phase, is_marked)[0];
  }
};

// What a recorded thread holds. It rides in torch's thread-local state, so backward threads inherit it as they do a
// dispatch mode. That state has room only for Python objects, so this poses as one; torch never looks at it.
struct Subscription {
  Subscription(std::shared_ptr<Recording> state, py::object owner)
      : recording(std::move(state)), front_end(std::move(owner)) {}

  std::shared_ptr<Recording> recording;
  PythonRef front_end;

  static std::shared_ptr<Subscription> here() {
    return Tls::contains(kKey) ? std::reinterpret_pointer_cast<Subscription>(Tls::get(kKey)) : nullptr;
  }

  static void set_here(const std::shared_ptr<Subscription>& subscription) {
    Tls::set(kKey, std::reinterpret_pointer_cast<c10::SafePyObject>(subscription));
  }

  // Call a method of `NativeFrontEnd`. Needs InPython.
  py::object ask(const char* method, auto&&... arguments) const { return front_end.get().attr(method)(arguments...); }

  // The same, only if the cache lacks the answer.
  template <class Value>
  std::shared_ptr<Value> ask_once(Cache<Value>& cache, const Key& key, const char* method, auto... arguments) const {
    return cache.get(key, [&] {
      InPython in_python;
      return ask(method, arguments...).template cast<std::shared_ptr<Value>>();
    });
  }

 private:
  using Tls = at::impl::ThreadLocalPythonObjects;
  static inline const std::string& kKey = *new std::string("dispatchdbg");
};

}  // namespace dispatchdbg
