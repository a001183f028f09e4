#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "half.h"
#include "quantise.h"
#include "require.h"

namespace forerun {
namespace {

size_t element_bytes(Format format) { return block_bytes(format) / (kPanel * kBlock); }

size_t count_blocks(int channels, int inputs) {
  const size_t panels = divide_up(checked_size(channels, "a matrix has too few or too many channels"), kPanel);
  return panels * divide_up(checked_size(inputs, "a matrix has too few or too many inputs"), kBlock);
}

// Nine lines past a whole number of pages, so that the planes fall in different cache sets.
size_t stride_for(Format format, size_t blocks) {
  return (blocks * slice_bytes(format) + 4095) / 4096 * 4096 + 9 * kLine;
}

// A panel interleaves its channels' strips four bytes at a time, or two for f16.
template <Format F, bool Scatter>
void interleave(uint8_t* block, size_t plane_stride, size_t lane, uint8_t* strip) {
  constexpr size_t unit = F == Format::f16 ? 2 : 4, slice = slice_bytes(F);
  uint8_t* first = block + lane * unit / slice * plane_stride + lane * unit % slice;
  for (size_t at = 0; at < block_bytes(F) / kPanel; at += unit) {
    uint8_t* packed = first + at * kPanel / slice * plane_stride + at * kPanel % slice;
    std::memcpy(Scatter ? packed : strip + at, Scatter ? strip + at : packed, unit);
  }
}

}  // namespace

// One channel's part of a block: its values in input order, in the block's own format.
struct Matrix::Strip {
  union {
    float floats[kBlock];
    uint16_t shorts[kBlock];
    int8_t bytes[kBlock];
  };
  uint16_t scale;
  uint16_t super_scales[2];
};

template <bool Scatter>
void Matrix::move_strip(int channel, int block, Strip& strip) const {
  const size_t index = size_t(channel / kPanel) * blocks() + block, lane = channel % kPanel;
  uint8_t *first = data_ + index * block_stride(), *bytes = (uint8_t*)&strip;
  switch (format_) {
    case Format::f32: return interleave<Format::f32, Scatter>(first, plane_stride_, lane, bytes);
    case Format::f16: return interleave<Format::f16, Scatter>(first, plane_stride_, lane, bytes);
    case Format::bf16: return interleave<Format::bf16, Scatter>(first, plane_stride_, lane, bytes);
    case Format::q8: interleave<Format::q8, Scatter>(first, plane_stride_, lane, bytes); break;
    case Format::q4:
    case Format::q4k: interleave<Format::q4, Scatter>(first, plane_stride_, lane, bytes); break;
    case Format::q5:
    case Format::q5k: interleave<Format::q5, Scatter>(first, plane_stride_, lane, bytes); break;
    case Format::q6k: interleave<Format::q6k, Scatter>(first, plane_stride_, lane, bytes);
  }
  const auto move = [&](uint8_t* packed, uint16_t* own) {
    std::memcpy(Scatter ? (void*)(packed + 2 * lane) : own, Scatter ? (void*)own : packed + 2 * lane, 2);
  };
  move(scales_ + index * kScaleBytes, &strip.scale);
  for (int which = 0; which < 2 && has_superblocks(format_); ++which)
    move(super_scales_ + (index / kSuperblock * 2 + which) * kScaleBytes, &strip.super_scales[which]);
}

void Matrix::decode(Format format, const Strip& strip, float* out) {
  switch (format) {
    case Format::f32: std::copy_n(strip.floats, kBlock, out); break;
    case Format::f16: std::transform(strip.shorts, strip.shorts + kBlock, out, from_f16); break;
    case Format::bf16: std::transform(strip.shorts, strip.shorts + kBlock, out, from_bf16); break;
    case Format::q8:
      for (int i = 0; i < kBlock; ++i) out[i] = strip.bytes[i] * from_f16(strip.scale);
      break;
    default:
      for (int i = 0, extra = bits_of(format) - 4; i < kBlock; ++i) {
        const int bit = i / 4 * extra,
                  top = uint8_t(strip.bytes[16 + bit / 8 * 4 + i % 4]) >> bit % 8 & ((1 << extra) - 1);
        const int level = ((strip.bytes[i % 16] >> i / 16 * 4 & 15) | top << 4) - level_bias(format);
        const int8_t factor = int8_t(strip.scale >> (format == Format::q6k ? i / 16 * 8 : 0));
        out[i] = level * (has_superblocks(format) ? from_f16(strip.super_scales[0]) * factor : from_f16(strip.scale));
        if (level_bias(format) == 0) out[i] -= from_f16(strip.super_scales[1]) * (strip.scale >> 8);
      }
  }
}

void Matrix::arrange(Format format, const Levels& levels, Strip& strip) {
  strip.scale = levels.scale;
  std::copy_n(levels.super_scales, 2, strip.super_scales);
  if (format == Format::q8) return void(std::memcpy(strip.bytes, levels.values, kBlock));
  uint32_t groups[8], packed[6] = {};
  std::memcpy(groups, levels.values, kBlock);
  for (int group = 0, extra = bits_of(format) - 4; group < 8; ++group) {
    packed[group % 4] |= (groups[group] & 0x0f0f0f0f) << group / 4 * 4;
    packed[4 + group * extra / 8] |= (groups[group] >> 4 & 0x03030303) << group * extra % 8;
  }
  std::memcpy(strip.bytes, packed, sizeof packed);
}

void Matrix::encode(Format format, const float* values, Strip& strip) {
  switch (format) {
    case Format::f32: std::copy_n(values, kBlock, strip.floats); break;
    case Format::f16: std::transform(values, values + kBlock, strip.shorts, to_f16); break;
    case Format::bf16: std::transform(values, values + kBlock, strip.shorts, to_bf16); break;
    case Format::q8: strip.scale = quantise_q8(values, strip.bytes); break;
    default: strip.scale = quantise_q4(values, strip.bytes);
  }
}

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
}

float Matrix::pack(int first_channel, std::span<const uint8_t> rows, Format stored) {
  require(is_quantised(stored) ? stored == format_ && inputs_ % kBlock == 0 : format_ <= Format::q4,
          "the rows cannot be converted to this format");
  const size_t element = element_bytes(stored);
  const size_t row_bytes = is_quantised(stored) ? gguf_row_bytes(stored, blocks()) : inputs_ * element,
               count = rows.size() / row_bytes;
  require(rows.size() % row_bytes == 0, "the data is not whole rows");
  require(first_channel >= 0 && first_channel + count <= size_t(channels_), "the rows do not fit the matrix");
  float largest = 0;
  // Block by block, so that the scattered writes stay in the first-level cache.
  for (size_t first = 0; first < count; first += kPanel) {
    for (int block = 0; block < blocks(); ++block) {
      const size_t present = std::min(kBlock, inputs_ - block * kBlock) * element;
      for (size_t row = first; row < std::min(count, first + kPanel); ++row) {
        Strip strip;
        const uint8_t* source = rows.data() + row * row_bytes + block * kBlock * element;
        if (is_quantised(stored)) {
          arrange(stored, read_gguf_block(stored, rows.data() + row * row_bytes, block), strip);
        } else if (present == sizeof strip.shorts && element == 2) {
          std::memcpy(strip.shorts, source, sizeof strip.shorts);  // the usual case, at a fixed size for speed
        } else {
          strip = {};
          std::memcpy(&strip, source, present);
        }
        if (stored != format_) {
          float values[kBlock];
          decode(stored, strip, values);
          largest = std::max(largest, largest_magnitude(values, kBlock));
          encode(format_, values, strip);
        }
        move_strip<true>(first_channel + int(row), block, strip);
      }
    }
  }
  return largest;
}

void Matrix::unpack(int channel, float* out) const {
  require(channel >= 0 && channel < channels_, "the channel is outside the matrix");
  for (int block = 0; block < blocks(); ++block) {
    Strip strip{};
    move_strip<false>(channel, block, strip);
    decode(format_, strip, out + block * kBlock);
  }
}

}  // namespace forerun
