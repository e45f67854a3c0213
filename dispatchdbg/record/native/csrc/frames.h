// The calling thread's Python stack, as a key. All that depends on Python's version is here.
//
// torch releases the GIL before it dispatches, and taking it again would make each op wait for other threads.
// A thread may read its own frames without it, since they cannot change until the op returns.
#pragma once

#include "support.h"

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

namespace dispatchdbg {

struct Frame {
  const void *instruction, *code;
  PyObject* const* locals;
};

#if PY_VERSION_HEX >= 0x030E0000
inline PyObject* untagged(const void* reference) { return reinterpret_cast<PyObject*>(Word(reference) & ~3); }
inline Frame read(const _PyInterpreterFrame& frame) {
  auto* locals = reinterpret_cast<PyObject* const*>(frame.localsplus);
  return {frame.instr_ptr, untagged(reinterpret_cast<void*>(frame.f_executable.bits)), locals};
}
#else
inline PyObject* untagged(PyObject* reference) { return reference; }
#if PY_VERSION_HEX >= 0x030D0000
inline Frame read(const _PyInterpreterFrame& frame) { return {frame.instr_ptr, frame.f_executable, frame.localsplus}; }
#else
inline Frame read(const _PyInterpreterFrame& frame) { return {frame.prev_instr, frame.f_code, frame.localsplus}; }
#endif
#endif

inline const _PyInterpreterFrame* innermost_frame() {
  PyThreadState* thread = PyGILState_GetThisThreadState();
#if PY_VERSION_HEX >= 0x030D0000
  return thread ? thread->current_frame : nullptr;
#else
  return thread ? thread->cframe->current_frame : nullptr;
#endif
}

// An instruction's address names its code too, since `Sites` keeps each code object that it has met alive.
// A frame of `module_call` adds its module, which is its first local.
inline void add_stack(Key& key, const void* module_call) {
  for (auto* at = innermost_frame(); at; at = at->previous) {
    Frame frame = read(*at);
    key.add(frame.instruction);
    if (frame.code != module_call) continue;
    PyObject* module = untagged(frame.locals[0]);
    if (PyCell_Check(module)) module = PyCell_GET(module);
    key.add(module, Py_TYPE(module));
  }
}

}  // namespace dispatchdbg
