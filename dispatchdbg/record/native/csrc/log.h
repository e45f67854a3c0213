// The writing end of one segment's log. store/journal.py defines the records, and `Log` there is this one's twin.
#pragma once

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "support.h"

namespace dispatchdbg {

// A row of one of a log's tables. Each segment is read alone, so each defines it again.
struct Entry {
  std::string text;        // JSON
  Word log = -1, id = -1;  // the latest log to define it, and its id there
};

// Each method needs the lock.
class Log {
 public:
  explicit Log(std::string folder) : folder_(std::move(folder)), values_(open_file("values", O_WRONLY | O_APPEND)) {
    grow(0);
  }
  ~Log() { close(); }

  Word log_bytes = 0;
  Word value_bytes = 0;                              // of the values that were stored from here
  ska::flat_hash_map<Key, Entry, Key::Hash> values;  // the entries of those values' events

  void put(std::string_view record) { std::memcpy(reserve(record.size()), record.data(), record.size()); }

  // The closing head goes in last, so a record that was cut short by death lacks it.
  void write(Word kind, std::string_view payload) {
    size_t words = (payload.size() + 7) / 8 + 2;
    Word* record = reserve(8 * words);
    Word head = words << 8 | kind;
    std::memset(record + words - 2, ' ', 8);
    record[0] = head;
    std::memcpy(record + 1, payload.data(), payload.size());
    std::atomic_ref(record[words - 1]).store(head, std::memory_order_release);
  }

  void write(Word kind, std::span<const Word> words) {
    write(kind, std::string_view(reinterpret_cast<const char*>(words.data()), words.size_bytes()));
  }

  // `entry` is JSON. Gives its id.
  Word define(Word table, std::string_view entry) {
    write(RECORD_DEFINE, "[" + std::to_string(table) + "," + std::string(entry) + "]");
    return sizes_.at(table)++;
  }

  Word id_of(Word table, Entry& entry) {
    if (entry.log != serial_) entry.id = define(table, entry.text), entry.log = serial_;
    return entry.id;
  }

  void amend(Word event, std::string_view fields) {
    write(RECORD_AMEND, "[" + std::to_string(event) + ",{" + std::string(fields) + "}]");
  }

  // Python appends to the same file, so a piece must go in with one call.
  void append_value(Word index, const void* data, Word length) {
    Word head[] = {index, 0, length};
    iovec parts[] = {{head, sizeof head}, {const_cast<void*>(data), size_t(length)}};
    check_written(writev(values_, parts, 2), sizeof head + length);
    value_bytes += length;
  }

  void close() {
    if (start_) munmap(start_, size_);
    if (values_ >= 0) ::close(values_);
    start_ = nullptr, size_ = used_ = 0, values_ = -1;
  }

 private:
  static void fail(int error) { throw std::system_error(error, std::generic_category()); }

  static void check_written(ssize_t written, size_t wanted) {
    if (written != ssize_t(wanted)) fail(written < 0 ? errno : ENOSPC);
  }

  int open_file(const std::string& name, int flags) const {
    int file = open((folder_ + "/" + name).c_str(), flags | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0) fail(errno);
    return file;
  }

  Word* reserve(size_t length) {
    if (used_ + length > size_) grow(length);
    return reinterpret_cast<Word*>(start_ + std::exchange(used_, used_ + length));
  }

  void grow(size_t least) {
    if (values_ < 0) fail(EBADF);
    size_t size = (least / LOG_BYTES + 1) * LOG_BYTES;
    int file = open_file("log-" + std::to_string(1'000'000 + files_).substr(1), O_RDWR | O_TRUNC);
    auto closing = c10::make_scope_exit([file] { ::close(file); });
    // Real blocks, not a hole: a full disk must fail here, and not later as a SIGBUS.
    static char zeros[LOG_BYTES];
    for (size_t at = 0; at < size; at += LOG_BYTES) check_written(::write(file, zeros, LOG_BYTES), LOG_BYTES);
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) fail(errno);
#ifdef MADV_POPULATE_WRITE
    madvise(mapped, size, MADV_POPULATE_WRITE);  // one call in place of a fault for each page
#endif
    if (start_) munmap(start_, size_);
    start_ = static_cast<char*>(mapped), size_ = size, used_ = 0;
    files_++, log_bytes += size;
  }

  std::string folder_;
  int values_;
  int files_ = 0;
  char* start_ = nullptr;  // of the newest file
  size_t size_ = 0, used_ = 0;
  std::array<Word, TABLES> sizes_{};
  Word serial_ = serial_numbers.take();
};

}  // namespace dispatchdbg
