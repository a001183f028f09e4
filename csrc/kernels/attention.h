// Attention for a tile of queries. Sums run in position order, wherever the tree put a token's slot.
#pragma once

class TileAttention {
 public:
  explicit TileAttention(const Attention& job)
      : job_(job),
        kernel_(tile_kernel(job.format, job.count)),
        blocks_(divide_up(job.head_dim, kBlock)),
        block_bytes_(block_bytes(job.format)),
        run_(size_t(job.count) * kBlock),
        queries_(job.scratch),
        mixed_(queries_ + blocks_ * run_),
        scores_(mixed_ + blocks_ * run_) {}

  void run() {
    int shared = job_.queries[0].prefix, slots = 0;
    for (int q = 0; q < job_.count; ++q) {
      const Query& query = job_.queries[q];
      shared = smaller(shared, query.prefix);
      slots = larger(slots, query.branch_size ? query.branch[query.branch_size - 1] + 1 : query.prefix);
      stage(q);
    }
    // Pages that every window has left would only add zeros.
    first_page_ = shared / kPageSlots;
    for (int q = 0; q < job_.count; ++q) first_page_ = smaller(first_page_, first_seen(q) / kPageSlots);
    score(divide_up(slots, kPageSlots));
    float totals[kFloatTileRows];
    for (int q = 0; q < job_.count; ++q) totals[q] = soften(q);
    const int shared_pages = shared / kPageSlots;
    mix_pages(shared_pages);
    for (int q = 0; q < job_.count; ++q) {
      if (job_.format == Format::f16)
        finish<Format::f16>(q, shared_pages * kPageSlots, totals[q]);
      else
        finish<Format::f32>(q, shared_pages * kPageSlots, totals[q]);
    }
  }

 private:
  const uint8_t* keys(int page) const { return job_.head + job_.pages[page] * job_.page_bytes; }
  const uint8_t* values(int page) const { return keys(page) + blocks_ * block_bytes_; }
  int first_seen(int q) const {
    return job_.window ? larger(0, job_.queries[q].prefix + job_.queries[q].branch_size - job_.window) : 0;
  }
  float& score_at(int q, int slot) const { return scores_[slot / kPageSlots * run_ + q * kBlock + slot % kPageSlots]; }

  // In the cache a block's slices lie side by side.
  void multiply(const uint8_t* panel, const float* inputs, int blocks, float* out, bool resume, const uint8_t* next) {
    kernel_({panel, block_bytes_ / kPlanes, block_bytes_, nullptr, nullptr, 0, inputs, blocks, out, kBlock, resume,
             uintptr_t(next), block_bytes_ / kPlanes, true, false});
  }

  // Widens a block into the first-level cache, where the float32 kernel reads it. The page's keys come first.
  void multiply_quantised(int page, int block, const float* inputs, float* out, bool resume) {
    const auto at = [&](int page) {
      return job_.quantised_head + job_.pages[page] * job_.quantised_page_blocks + block;
    };
    const QuantisedKvBlock& source = *at(page);
    const char* next = (const char*)at(smaller(page + 2, job_.quantised_pages - 1));
    for (size_t line = 0; line < sizeof source; line += kLine) __builtin_prefetch(next + line);
    alignas(kLine) float steps[kBlock], lows[kBlock], wide[kBlock][kPanel];
    FORERUN_UNROLL for (int lane = 0; lane < kBlock; lane += kLanes) {
      store(steps + lane, load_halves((const uint8_t*)(source.steps + lane)));
      store(lows + lane, load_halves((const uint8_t*)(source.lows + lane)));
    }
    for (int group = 0; group < kBlock / 8; ++group) {
      FORERUN_UNROLL for (int nibble = 0; nibble < 8; ++nibble) {
        const int row = 8 * group + nibble;
        FORERUN_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
          const Words levels = load<Words>(source.levels[group] + lane) >> 4 * nibble & 15;
          store(wide[row] + lane, fma(to_floats((Ints)levels), splat(steps[row]), splat(lows[row])));
        }
      }
    }
    constexpr size_t slice = slice_bytes(Format::f32);
    tile_kernel(Format::f32, job_.count)({(const uint8_t*)wide, slice, sizeof wide, nullptr, nullptr, 0, inputs, 1, out,
                                          kBlock, resume, uintptr_t(wide), slice, true, false});
  }

  void stage(int q) {
    for (int block = 0; block < blocks_; ++block) {
      FORERUN_UNROLL for (int lane = 0; lane < kBlock; lane += kLanes) {
        const int at = block * kBlock + lane, left = job_.head_dim - at;
        store(queries_ + block * run_ + q * kBlock + lane,
              left > 0 ? load_some(job_.queries[q].values + at, left, 0.f) : Floats{});
      }
    }
  }

  void score(int pages) {
    for (int page = first_page_; page < pages; ++page) {
      const uint8_t* next = page + 1 < pages ? keys(page + 1) : values(first_page_);
      if (page >= job_.quantised_pages) multiply(keys(page), queries_, blocks_, scores_ + page * run_, false, next);
      for (int block = 0; page < job_.quantised_pages && block < blocks_; ++block)
        multiply_quantised(page, block, queries_ + block * run_, scores_ + page * run_, block > 0);
      if (job_.cap) soft_cap(scores_ + page * run_, int(run_), job_.scale, job_.cap);
    }
  }

  // Moves the branch's scores to their positions, and turns scores into weights that sum to the result.
  float soften(int q) {
    const Query& query = job_.queries[q];
    for (int i = 0; i < query.branch_size; ++i) score_at(q, query.prefix + i) = score_at(q, query.branch[i]);
    const int seen = query.prefix + query.branch_size, padded = round_up(seen, kPageSlots);
    for (int position = seen; position < padded; ++position) score_at(q, position) = -kInfinity;
    const int first = first_page_ * kPageSlots, count = padded - first;
    for (int position = first; position < first_seen(q); ++position) score_at(q, position) = -kInfinity;
    const float scale = job_.cap ? 1 : job_.scale;
    const int biased = smaller(query.bias_size, seen - first_seen(q));
    for (int distance = 0; distance < biased; ++distance)
      score_at(q, seen - 1 - distance) += query.bias[distance] / scale;
    float* scores = &score_at(q, first);
    const float highest = strided_maximum(scores, count, run_);
    if (query.sink == -kInfinity) return strided_sum_exp(scores, count, run_, highest, scale, scores);
    const float sink = query.sink / scale, shift = larger(highest, sink);
    return strided_sum_exp(scores, count, run_, shift, scale, scores) + exponential(splat((sink - shift) * scale))[0];
  }

  void mix_pages(int pages) {
    const int last_page = (job_.queries[0].prefix - 1) / kPageSlots;
    for (int page = first_page_; page < pages; ++page) {
      const uint8_t* next = values(smaller(page + 1, last_page));
      for (int block = 0; block < blocks_; ++block) {
        if (page < job_.quantised_pages)
          multiply_quantised(page, blocks_ + block, scores_ + page * run_, mixed_ + block * run_, page > first_page_);
        else
          multiply(values(page) + block * block_bytes_, scores_ + page * run_, 1, mixed_ + block * run_,
                   page > first_page_, next + block * block_bytes_);
      }
    }
  }

  // Adds the positions that the tile's queries do not all see.
  template <Format F>
  void finish(int q, int first, float total) {
    const Query& query = job_.queries[q];
    for (int block = 0; block < blocks_; ++block) {
      Floats sums[kPanelVectors];
      FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[v] =
            first > first_page_ * kPageSlots ? load<Floats>(mixed_ + block * run_ + q * kBlock + v * kLanes) : Floats{};
      }
      for (int position = first; position < query.prefix + query.branch_size; ++position) {
        const unsigned slot = position < query.prefix ? position : query.branch[position - query.prefix];
        const uint8_t* row =
            values(slot / kPageSlots) + block * block_bytes(F) + slot % kPageSlots * (block_bytes(F) / kPageSlots);
        const Floats weight = splat(score_at(q, position));
        FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[v] = fma(load_weights<F>(row, 0, v * kLanes), weight, sums[v]);
        }
      }
      FORERUN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const int at = block * kBlock + v * kLanes;
        if (at < job_.head_dim) store_some(query.out + at, job_.head_dim - at, sums[v] / total);
      }
    }
  }

  const Attention& job_;
  const TileKernel kernel_;
  const int blocks_;
  const size_t block_bytes_;
  const size_t run_;  // floats in one block of all the queries
  float* const queries_;
  float* const mixed_;
  float* const scores_;  // [page][query][32 slots]
  int first_page_ = 0;
};

static void attend(const Attention& attention) { TileAttention(attention).run(); }
