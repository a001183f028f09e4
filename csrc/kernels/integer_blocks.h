// One block of quantised weights against a tile's rows: an exact integer sum, then one multiply-add for each scale.
// integer_packing.h lays the block out.
#pragma once

// Four bytes of each channel.
template <Format F>
FORERUN_INLINE Words stored_group(const Cursor& cursor, int group, int channel) {
  const size_t at = channel * 4;
  if constexpr (!fits_planes(F)) return load<Words>(cursor.weights + group * kGroupBytes + at);
  constexpr int planes = bits_of(F) == 8 ? 1 : 2;
  const size_t plane = group * planes + (planes > 1 ? at / slice_bytes(F) : 0);
  return load<Words>(cursor.weights + plane * cursor.plane_stride + at % slice_bytes(F));
}

// The levels that meet inputs 4 * group and the three after it.
template <Format F>
FORERUN_INLINE Ints levels_of(const Cursor& cursor, int group, int channel) {
  if constexpr (bits_of(F) == 8) return ByteDot::prepare((Ints)stored_group<F>(cursor, group, channel));
  Words levels = (stored_group<F>(cursor, group % 4, channel) >> group / 4 * 4) & 0x0f0f0f0fu;
  if constexpr (bits_of(F) > 4) {
    constexpr int extra = bits_of(F) - 4;
    const int at = group * extra % 8;
    const Words tops = stored_group<F>(cursor, 4 + group * extra / 8, channel);
    levels |= (at > 4 ? tops >> (at - 4) : tops << (4 - at)) & (extra == 1 ? 0x10101010u : 0x30303030u);
  }
  return (Ints)levels;
}

template <Format F, class Dot, int Rows, int Vectors>
FORERUN_INLINE void add_integer_block(Floats (&sums)[Rows][Vectors], const Cursor& cursor, const uint8_t* block_scales,
                                      const uint8_t* super_scales, int channel, const ByteBlock* inputs) {
  constexpr int parts = has_half_scales(F) ? 2 : 1, steps = kPlanes / parts;
  __builtin_prefetch((const void*)(uintptr_t(block_scales) + 16 * kScaleBytes), 0, 2);
  FORERUN_UNROLL for (int part = 0; part < parts; ++part) {
    Ints dots[Rows][Vectors];
    FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
      FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = Dot::begin(inputs[r].offsets[part]);
    }
    FORERUN_UNROLL for (int step = part * steps; step < (part + 1) * steps; ++step) {
      cursor.prefetch<kLinesPerSweep<F, Vectors>>(step);
      // The two nibbles of a byte come together, unless they have different scales.
      const int group = bits_of(F) == 8 || parts > 1 ? step : step / 2 + step % 2 * 4;
      Ints w[Vectors];
      FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) w[v] = levels_of<F>(cursor, group, channel + v * kLanes);
      FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints x = splat(load<int32_t>(inputs[r].values + 4 * group));
        FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = Dot::add(dots[r][v], w[v], x);
      }
    }
    FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) {
      const int at = (channel + v * kLanes) * 2;
      Floats scales = load_halves((has_superblocks(F) ? super_scales : block_scales) + at), minimums{};
      if constexpr (has_superblocks(F)) {
        const Words pair = load_shorts(block_scales + at);
        scales *= to_floats((Ints)(pair << (part ? 16 : 24)) >> 24);
        if constexpr (has_minimum(F))
          minimums = load_halves(super_scales + kScaleBytes + at) * to_floats((Ints)(pair >> 8));
      }
      FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats dot = to_floats(Dot::end(dots[r][v], inputs[r].offsets[part]));
        sums[r][v] = fma(dot, scales * inputs[r].scale, sums[r][v]);
        if constexpr (has_minimum(F)) sums[r][v] = fma(minimums, splat(inputs[r].minus_sum), sums[r][v]);
      }
    }
  }
}
