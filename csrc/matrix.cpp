#include "matrix.h"

#include <algorithm>

#include "kernels/float_packing.h"
#include "kernels/integer_packing.h"
#include "require.h"

namespace forerun {
namespace {

size_t count_blocks(int channels, int inputs) {
  const size_t panels = divide_up(checked_size(channels, "a matrix has too few or too many channels"), kPanel);
  return panels * divide_up(checked_size(inputs, "a matrix has too few or too many inputs"), kBlock);
}

// Nine lines past a whole number of pages, so that the planes fall in different cache sets.
size_t stride_for(Format format, size_t blocks) {
  return (blocks * slice_bytes(format) + 4095) / 4096 * 4096 + 9 * kLine;
}

template <Format F>
using Packing = std::conditional_t<is_quantised(F), IntegerPacking<F>, FloatPacking<F>>;

constexpr bool can_be_made_from_floats(Format format) { return !is_quantised(format) || traits(format).quantise; }

void read_floats(Format stored, const uint8_t* row, int block, int count, float* values) {
  with_format(stored, [&]<Format F>() {
    if constexpr (!is_quantised(F)) {
      typename FloatPacking<F>::Element elements[kBlock];
      FloatPacking<F>::read(row, block, count, elements);
      FloatPacking<F>::widen(elements, values);
    }
  });
}

}  // namespace

size_t Matrix::bytes_for(Format format, int channels, int inputs) {
  const size_t blocks = count_blocks(channels, inputs);
  require(!has_superblocks(format) || inputs % (kSuperblock * kBlock) == 0, "the inputs are not whole superblocks");
  const size_t scales = (is_quantised(format) ? blocks : 0) + (has_superblocks(format) ? blocks / kSuperblock * 2 : 0);
  return kPlanes * stride_for(format, blocks) + scales * kScaleBytes;
}

Matrix::Matrix(std::shared_ptr<Arena> arena, size_t offset, Format format, int channels, int inputs, bool flat)
    : arena_(std::move(arena)),
      format_(format),
      channels_(channels),
      inputs_(inputs),
      flat_(flat || !fits_planes(format)) {
  require(arena_ && offset <= arena_->size() && bytes_for(format, channels, inputs) <= arena_->size() - offset,
          "the matrix does not fit its arena");
  data_ = arena_->data() + offset;
  const size_t stride = stride_for(format, count_blocks(channels, inputs));
  scales_ = data_ + kPlanes * stride;
  super_scales_ = has_superblocks(format) ? scales_ + count_blocks(channels, inputs) * kScaleBytes : nullptr;
  plane_stride_ = flat_ ? slice_bytes(format) : stride;
  block_stride_ = flat_ ? block_bytes(format) : slice_bytes(format);
}

BlockPlace Matrix::place(int channel, int block) const {
  const size_t index = size_t(channel / kPanel) * blocks() + block;
  return {.weights = data_ + index * block_stride_,
          .plane_stride = plane_stride_,
          .scales = is_quantised(format_) ? scales_ + index * kScaleBytes : nullptr,
          .super_scales = super_scales_ ? super_scales_ + index / kSuperblock * 2 * kScaleBytes : nullptr,
          .lane = size_t(channel % kPanel)};
}

// A panel's block at a time, so that the scattered writes stay in the first-level cache.
template <class Task>
void Matrix::for_each_block(int first_channel, size_t rows, const Task& task) const {
  for (size_t first = 0; first < rows; first += kPanel) {
    for (int block = 0; block < blocks(); ++block) {
      const int count = std::min(kBlock, inputs_ - block * kBlock);
      for (size_t row = first; row < std::min(rows, first + kPanel); ++row)
        task(row, block, count, place(first_channel + int(row), block));
    }
  }
}

float Matrix::pack(int first_channel, std::span<const uint8_t> rows, Format stored) {
  require(is_quantised(stored) ? stored == format_ && inputs_ % kBlock == 0 : can_be_made_from_floats(format_),
          "the rows cannot be converted to this format");
  const size_t row_bytes = stored_bytes(stored, inputs_), row_count = rows.size() / row_bytes;
  require(rows.size() % row_bytes == 0, "the data is not whole rows");
  require(first_channel >= 0 && first_channel + row_count <= size_t(channels_), "the rows do not fit the matrix");
  float largest = 0;
  with_format(format_, [&]<Format F>() {
    if (stored == F) {
      for_each_block(first_channel, row_count, [&](size_t row, int block, int count, const BlockPlace& place) {
        Packing<F>::pack_stored(rows.data() + row * row_bytes, block, count, place);
      });
    } else if constexpr (can_be_made_from_floats(F)) {
      for_each_block(first_channel, row_count, [&](size_t row, int block, int count, const BlockPlace& place) {
        float values[kBlock];
        read_floats(stored, rows.data() + row * row_bytes, block, count, values);
        largest = std::max(largest, largest_magnitude(values, kBlock));
        Packing<F>::pack_floats(values, place);
      });
    }
  });
  return largest;
}

void Matrix::unpack(int channel, float* out) const {
  require(channel >= 0 && channel < channels_, "the channel is outside the matrix");
  with_format(format_, [&]<Format F>() {
    for (int block = 0; block < blocks(); ++block) Packing<F>::unpack(place(channel, block), out + block * kBlock);
  });
}

}  // namespace forerun
