// What every part uses: the lock, keys and caches, text templates, and the way into Python.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <bit>
#include <charconv>
#include <cmath>
#include <mutex>
#include <span>
#include <system_error>
#include <thread>

#include "constants.h"  // written by compiler.py, from the Python modules that own the values
#include "launch.h"     // in devices/cuda

// Their headers would make the build a third longer.
namespace torch::jit {
py::object toPyObject(c10::IValue value);
namespace tracer {
struct TracingState;
const std::shared_ptr<TracingState>& getTracingState();
void setTracingState(std::shared_ptr<TracingState> state);
}  // namespace tracer
}  // namespace torch::jit

namespace dispatchdbg {

using Word = int64_t;

// Guards all state that threads share. Backward threads do not hold the GIL, so that cannot.
// Nothing may wait for the GIL, run an op or drop a PythonRef while it holds this.
// An op takes it several times, briefly, so it spins: releasing a std::mutex costs as much as taking it.
inline class SpinLock {
 public:
  void lock() {
    for (int tries = 0; is_held_.exchange(true, std::memory_order_acquire); tries++)
      tries < 100 ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held_ = false;
} state_mutex;

struct Locked : std::lock_guard<SpinLock> {
  Locked() : lock_guard(state_mutex) {}
};

struct Counter {
  std::atomic<Word> next = 0;
  Word take(Word count = 1) { return next.fetch_add(count); }
};

// Tells objects apart in a key. An address would not, since it is used again.
inline Counter serial_numbers;

struct Words : c10::SmallVector<Word, 32> {
  void add(auto... words) { (push_back(Word(words)), ...); }
  Words& restart(auto... words) { return clear(), add(words...), *this; }
};

// A 128-bit hash of some words, which stands for them. Keeping the words would cost each op several cache misses.
class Key {
 public:
  explicit Key(auto... words) { add(words...); }
  bool operator==(const Key&) const = default;
  struct Hash {
    size_t operator()(const Key& key) const { return key.low_; }
  };

  Key& add(auto... words) { return (mix(u64(words)), ...), *this; }
  Key& extend(std::span<const Word> words) {
    for (Word word : words) mix(word);
    return *this;
  }
  Key& add_bytes(const void* start, size_t length) {
    for (size_t at = 0; at < length; at += 8) {
      u64 word = 0;
      std::memcpy(&word, static_cast<const char*>(start) + at, std::min<size_t>(8, length - at));
      mix(word);
    }
    return *this;
  }

 private:
  // A Feistel round, so keys that differ stay different for as long as the same words follow.
  void mix(u64 word) {
    auto product = static_cast<unsigned __int128>(low_ ^ word) * 0x9E3779B97F4A7C15;
    high_ = std::exchange(low_, high_ + (u64(product) ^ u64(product >> 64))) ^ word;
  }
  u64 low_ = 0x243F6A8885A308D3, high_ = 0x13198A2E03707344;
};

// Answers, by the key of the question. `weight` is about the hundreds of bytes that an answer takes.
template <class Value>
class Cache {
 public:
  std::shared_ptr<Value> get(const Key& key, auto ask, size_t weight = 4) {
    if (Locked locked; true)
      if (auto found = values_.find(key); found != values_.end()) return found->second;
    std::shared_ptr<Value> value = ask();
    if ((weight_ += weight) > kMostWeight) clear();  // recursion and dynamic shapes make keys without end
    Locked locked;
    return values_.emplace(key, value).first->second;
  }

  void clear() {
    Table dropped;  // after the lock is released
    Locked locked;
    values_.swap(dropped);
    weight_ = 0;
  }

 private:
  using Table = ska::flat_hash_map<Key, std::shared_ptr<Value>, Key::Hash>;
  static constexpr size_t kMostWeight = 1 << 19;
  Table values_;
  std::atomic<size_t> weight_ = 0;
};

// As Python's repr writes it.
inline void append_float(std::string& text, double value) {
  char digits[40];
  bool is_fixed = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
  auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
  std::string_view written(digits, std::to_chars(digits, std::end(digits), value, format).ptr);
  text += written;
  if (is_fixed && written.find('.') == written.npos) text += ".0";
}

// JSON with holes, which Python wrote. Each INTEGER_HOLE or FLOAT_HOLE takes the next word.
inline std::string fill(std::string_view pattern, std::span<const Word> words) {
  std::string text;
  text.reserve(pattern.size() + 8 * words.size());
  size_t used = 0;
  for (char letter : pattern) {
    if (letter != INTEGER_HOLE && letter != FLOAT_HOLE) text += letter;
    else if (used == words.size()) throw std::logic_error("a plan has more holes than its call has numbers");
    else if (letter == INTEGER_HOLE) text += std::to_string(words[used++]);
    else append_float(text, std::bit_cast<double>(words[used++]));
  }
  if (used != words.size()) throw std::logic_error("a plan has fewer holes than its call has numbers");
  return text;
}

// A Python object that a thread without the GIL may drop.
class PythonRef {
 public:
  explicit PythonRef(py::object object) : object_(object.release()) {}
  PythonRef(const PythonRef&) = delete;
  ~PythonRef() {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    object_.dec_ref();
  }
  py::handle get() const { return object_; }

 private:
  py::handle object_;
};

class TorchFunctionGuard {
 public:
  explicit TorchFunctionGuard(at::impl::TorchFunctionDisabledState state) { Tls::set_disabled_state(state); }
  ~TorchFunctionGuard() { Tls::set_disabled_state(outer); }
  const at::impl::TorchFunctionDisabledState outer = Tls::get_disabled_state();

 private:
  using Tls = at::impl::PythonTorchFunctionTLS;
};

class TracerGuard {
 public:
  explicit TracerGuard(std::shared_ptr<torch::jit::tracer::TracingState> state) {
    if (state != outer) torch::jit::tracer::setTracingState(state);
  }
  ~TracerGuard() {
    if (torch::jit::tracer::getTracingState() != outer) torch::jit::tracer::setTracingState(outer);
  }
  const std::shared_ptr<torch::jit::tracer::TracingState> outer = torch::jit::tracer::getTracingState();
};

// Holds the GIL, and hides the recorder's own torch calls from the program's modes and from `torch.jit.trace`.
struct InPython {
  py::gil_scoped_acquire gil;
  c10::impl::ExcludeDispatchKeyGuard no_dispatch_modes{c10::python_ks};
  TorchFunctionGuard no_function_modes{at::impl::ALL_DISABLED};
  TracerGuard no_tracer{nullptr};
};

// The exception that Python would see in place of this one. Needs the GIL.
inline py::object as_python_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const py::error_already_set& raised) {  // it can be restored only once, and that is for the program
    return raised.value();
  } catch (const std::system_error& failure) {
    return py::handle(PyExc_OSError)(failure.code().value(), failure.code().message());
  } catch (const std::exception&) {
    torch::translate_exception_to_python(error);
    return py::error_already_set().value();
  }
}

}  // namespace dispatchdbg
