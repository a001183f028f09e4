// The pages that hold keys and values. Python decides which sequence has which.
#pragma once

#include <memory>
#include <vector>

#include "arena.h"
#include "kernels.h"

namespace forerun {

struct KvShape {
  Format format;
  int layers, heads, head_dim;

  int blocks() const { return divide_up(head_dim, kBlock); }
  // One head of one layer in one page: keys as [dimension][slot], then values as [block][slot][32 dimensions].
  size_t head_bytes() const { return 2 * blocks() * block_bytes(format); }
  size_t page_bytes() const;
  size_t page_blocks() const { return size_t(layers) * heads * 2 * blocks(); }
  size_t coarse_page_bytes() const { return page_blocks() * sizeof(CoarseBlock); }
};

// A layer's keys and values are stored times these, to bring them into float16's range. Powers of two lose no bits.
struct KvScales {
  float keys = 1, values = 1;
};

class KvStore {
 public:
  KvStore(const KvShape& shape, int pages);

  const KvShape& shape() const { return shape_; }
  size_t page_bytes() const { return page_bytes_; }
  uint8_t* head(int layer, int head) const {
    return arena_.data() + (size_t(layer) * shape_.heads + head) * shape_.head_bytes();
  }

  const KvScales& scales(int layer) const { return scales_[layer]; }
  // Call it before anything is written to the layer.
  void set_scales(int layer, float keys, float values);

  bool has_coarse_pages() const { return bool(coarse_); }
  CoarseBlock* coarse_head(int layer, int head) const {
    return (CoarseBlock*)coarse_->data() + (size_t(layer) * shape_.heads + head) * 2 * shape_.blocks();
  }

  // Throws unless the table names real pages, and enough of them for this many slots.
  void check_table(const std::vector<int32_t>& table, size_t slots) const;
  // A key or value that the format cannot hold makes NaN of every query that sees its slot, and of no other.
  void write(const Kernels& kernels, const int32_t* table, int slot, int layer, int head, const float* key,
             const float* value);
  // Moves `sources`, which must rise, to the slots from `first` on.
  void compact(const std::vector<int32_t>& table, int first, const std::vector<int32_t>& sources);
  void copy_page(int from, int to);
  // Makes the 4-bit copy of a full page, which does not follow later changes to it.
  void coarsen(int page);

 private:
  template <class Element>
  Element* page_of(const int32_t* table, int slot, int layer, int head) const;
  template <class Element>
  void write_block(Element* page, int slot, int block, const Element* key, const Element* value);
  template <class Element>
  void copy_slot(const int32_t* table, int from, int to);

  const KvShape shape_;
  const int pages_;
  const size_t page_bytes_;
  Arena arena_;
  std::vector<KvScales> scales_;
  std::unique_ptr<Arena> coarse_;
};

}  // namespace forerun
