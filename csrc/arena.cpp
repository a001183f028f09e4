#include "arena.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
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

// Only these are ever changed, so that a range's neighbours keep theirs.
std::span<uint8_t> Arena::whole_huge_pages(size_t offset, size_t size) const {
  require(is_read_only_, "the arena is not a mapped file");
  require(offset <= size_ && size <= size_ - offset, "the range is outside the arena");
  uint8_t* const start = next_huge_page(data_ + offset);
  return {start, std::max(start, data_ + (offset + size) / kHugePage * kHugePage)};
}

void Arena::advise_sparse_reads(size_t offset, size_t size) const {
  const std::span pages = whole_huge_pages(offset, size);
#ifdef MADV_NOHUGEPAGE
  madvise(pages.data(), pages.size(), MADV_NOHUGEPAGE);
#endif
  madvise(pages.data(), pages.size(), MADV_RANDOM);
}

void Arena::copy_to_huge_pages(size_t offset, size_t size) const {
  [[maybe_unused]] const std::span pages = whole_huge_pages(offset, size);
#ifdef __linux__
  constexpr size_t kPiece = 16 * kHugePage;  // so that little is held twice
  for (size_t first = 0; first < pages.size(); first += kPiece) {
    const size_t bytes = std::min(kPiece, pages.size() - first);
    uint8_t* const spare =
        (uint8_t*)mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (spare == MAP_FAILED) return;
    uint8_t* const copy = next_huge_page(spare);
    // The ends go first: once the copy has moved, its addresses may be given to another thread.
    munmap(spare, copy - spare);
    munmap(copy + bytes, kHugePage - (copy - spare));
    madvise(copy, bytes, MADV_HUGEPAGE);
    std::memcpy(copy, &pages[first], bytes);
    mprotect(copy, bytes, PROT_READ);
    if (mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, &pages[first]) == MAP_FAILED) {
      munmap(copy, bytes);
      return;
    }
  }
#endif
}

Arena::~Arena() {
  ASAN_UNPOISON_MEMORY_REGION(mapping_, size_ + kHugePage);
  munmap(mapping_, size_ + kHugePage);
}

}  // namespace forerun
