// Zeroed memory or a mapped file, on huge pages where the system gives them. It costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace forerun {

class Arena {
 public:
  explicit Arena(size_t size);
  // The first `size` bytes of a file, read-only. The descriptor may be closed afterwards.
  Arena(int descriptor, size_t size);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  bool is_read_only() const { return is_read_only_; }
  // Touching a page of this range then reads just that page of the file, and nothing around it.
  void advise_sparse_reads(size_t offset, size_t size) const;
  // Replaces this range of a mapped file by a copy on huge pages, while other threads read on. It does nothing outside
  // Linux, and stops where the system refuses.
  void copy_to_huge_pages(size_t offset, size_t size) const;

 private:
  std::span<uint8_t> whole_huge_pages(size_t offset, size_t size) const;

  void* mapping_;
  uint8_t* data_;
  size_t size_;
  bool is_read_only_ = false;
};

// Memory that is kept from pass to pass, and grows when it must.
class Scratch {
 public:
  float* floats(size_t count) {
    if (!arena_ || arena_->size() < count * sizeof(float)) {
      arena_.reset();
      arena_ = std::make_unique<Arena>(2 * count * sizeof(float));
    }
    return (float*)arena_->data();
  }

 private:
  std::unique_ptr<Arena> arena_;
};

}  // namespace forerun
