// One block of float weights against a tile's rows. float_packing.h lays the block out.
#pragma once

template <Format F>
FORERUN_INLINE Floats load_weights(const uint8_t* pair, int second, int channel) {
  if constexpr (F == Format::f32) return load<Floats>(pair + (second * kPanel + channel) * 4);
  if constexpr (F == Format::f16) return load_halves(pair + (second * kPanel + channel) * 2);
  const Words both = load<Words>(pair + channel * 4);
  return (Floats)(second ? upper_halves(both) : both << 16);
}

template <Format F, int Rows, int Vectors>
FORERUN_INLINE void add_float_block(Floats (&sums)[Rows][Vectors], Cursor cursor, int channel, const float* inputs) {
  constexpr int depth = kBlock / kPlanes;
  _Pragma("GCC unroll 1") for (int plane = 0; plane < kPlanes; ++plane, inputs += depth) {
    cursor.prefetch<kLinesPerSweep<F, Vectors>>(plane);
    FORERUN_UNROLL for (int k = 0; k < depth; ++k) {
      const uint8_t* pair = cursor.weights + plane * cursor.plane_stride + k / 2 * (slice_bytes(F) / 2);
      Floats w[Vectors];
      FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load_weights<F>(pair, k % 2, channel + v * kLanes);
      FORERUN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats x = splat(inputs[r * kBlock + k]);
        FORERUN_UNROLL for (int v = 0; v < Vectors; ++v) add_product(sums[r][v], w[v], x);
      }
    }
  }
}
