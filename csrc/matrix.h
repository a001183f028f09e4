// A weight matrix packed in panels, within an arena.
#pragma once

#include <memory>
#include <span>

#include "arena.h"
#include "kernels.h"

namespace forerun {

struct BlockPlace;

class Matrix {
 public:
  Matrix(std::shared_ptr<Arena> arena, size_t offset, Format format, int channels, int inputs, bool flat);

  static size_t bytes_for(Format format, int channels, int inputs);

  // Converts whole rows of a checkpoint's tensor into the channels from `first_channel` on. Quantised rows are
  // GGUF's blocks, and must be in the matrix's own format. Returns the largest magnitude among the weights that
  // changed format, or 0 if none did.
  float pack(int first_channel, std::span<const uint8_t> rows, Format stored);
  // Writes the channel's weights, padded with zeros to whole blocks.
  void unpack(int channel, float* out) const;
  // A product with all of the matrix. The caller fills in the rows, the inputs and the outputs.
  Product product() const;

  const uint8_t* data() const { return data_; }
  const uint8_t* scales() const { return scales_; }
  const uint8_t* super_scales() const { return super_scales_; }
  bool flat() const { return flat_; }
  size_t plane_stride() const { return plane_stride_; }
  size_t block_stride() const { return block_stride_; }
  Format format() const { return format_; }
  int channels() const { return channels_; }
  int inputs() const { return inputs_; }
  int panels() const { return divide_up(channels_, kPanel); }
  int blocks() const { return divide_up(inputs_, kBlock); }

 private:
  BlockPlace place(int channel, int block) const;
  template <class Task>
  void for_each_block(int first_channel, size_t rows, const Task& task) const;

  std::shared_ptr<Arena> arena_;
  uint8_t *data_, *scales_, *super_scales_;
  size_t plane_stride_, block_stride_;
  Format format_;
  int channels_, inputs_;
  bool flat_;
};

}  // namespace forerun
