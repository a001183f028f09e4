#include "arena.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <new>

#include "require.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

namespace forerun {
namespace {

constexpr size_t kHugePage = 2 << 20;

uint8_t* next_huge_page(void* address) {
  return (uint8_t*)address + (kHugePage - uintptr_t(address) % kHugePage) % kHugePage;
}

}  // namespace

Arena::Arena(size_t size) : size_(size) {
  require(size < size_t{1} << 46, "the arena is too large");
  mapping_ = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = next_huge_page(mapping_);
#ifdef MADV_HUGEPAGE
  madvise(data_, size, MADV_HUGEPAGE);
#endif
  ASAN_POISON_MEMORY_REGION(mapping_, size + kHugePage);
  ASAN_UNPOISON_MEMORY_REGION(data_, size);
}

Arena::Arena(int descriptor, size_t size) : size_(size), is_read_only_(true) {
  struct stat file;
  require(fstat(descriptor, &file) == 0 && size > 0 && size <= size_t(file.st_size), "the file is too short");
  // Addresses are reserved first, so that the file can start on a huge page.
  mapping_ = mmap(nullptr, size + kHugePage, PROT_READ, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = next_huge_page(mapping_);
  if (mmap(data_, size, PROT_READ, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
    munmap(mapping_, size + kHugePage);
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  madvise(data_, size, MADV_HUGEPAGE);
#endif
}

void Arena::advise_sparse_reads(size_t offset, size_t size) const {
  require(offset <= size_ && size <= size_ - offset, "the range is outside the arena");
  // Only whole huge pages, so that the neighbours keep theirs.
  uint8_t* const start = next_huge_page(data_ + offset);
  uint8_t* const end = data_ + (offset + size) / kHugePage * kHugePage;
  if (start >= end) return;
#ifdef MADV_NOHUGEPAGE
  madvise(start, end - start, MADV_NOHUGEPAGE);
#endif
  madvise(start, end - start, MADV_RANDOM);
}

Arena::~Arena() {
  ASAN_UNPOISON_MEMORY_REGION(mapping_, size_ + kHugePage);
  munmap(mapping_, size_ + kHugePage);
}

}  // namespace forerun
