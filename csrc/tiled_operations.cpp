// Shares products and attention among the threads. The inner dimension is never split.
#include <algorithm>

#include "pass.h"

namespace forerun {

void multiply(Pass& pass, const Matrix& matrix, const Buffer& in, const Buffer& out,
              const std::vector<int32_t>* panels) {
  const int count = panels ? int(panels->size()) : matrix.panels();
  const Product product{matrix.format(),
                        matrix.data(),
                        matrix.scales(),
                        matrix.super_scales(),
                        matrix.flat(),
                        matrix.plane_stride(),
                        matrix.block_stride(),
                        matrix.blocks(),
                        panels ? panels->data() : nullptr,
                        count,
                        pass.scratch.floats(size_t(pass.rows) * matrix.blocks() * kBlock),
                        pass.rows,
                        out.data,
                        out.stride};
  pass.for_each_row([&](int row) { pass.kernels.stage_row(product, row, in.row(row)); });
  // A prompt's inputs outgrow the second-level cache, so several panels share each reading of them.
  const int group = pass.rows <= 16 ? 1 : std::clamp(count / (4 * pass.pool.threads()), 1, 4);
  pass.pool.run(divide_up(count, group), [&](int task, int) {
    pass.kernels.multiply(product, task * group, std::min(count, (task + 1) * group));
  });
}

namespace {

// A run of (row, query head within the group) pairs from one sequence.
struct QueryRun {
  int first, count;
};

std::vector<QueryRun> query_runs(const std::vector<Row>& rows, int group, int most) {
  std::vector<QueryRun> runs;
  for (size_t first = 0, end = 0; first < rows.size(); first = end) {
    while (end < rows.size() && rows[end].pages == rows[first].pages) ++end;
    int next = int(first) * group, left = int(end - first) * group;
    for (int tiles = divide_up(left, most); tiles > 0; --tiles) {
      runs.push_back({next, left / tiles});
      next += runs.back().count;
      left -= runs.back().count;
    }
  }
  return runs;
}

}  // namespace

void attend(Pass& pass, const Buffer& qkv, int layer, int heads, const Scoring& scoring, const Buffer& out) {
  const KvShape& shape = pass.store.shape();
  const std::vector<Row>& rows = pass.batch.rows;
  const int group = heads / shape.heads, dim = shape.head_dim;
  const KvScales scales = pass.store.scales(layer);

  // New keys and values go through the cache too, so that a row sees them as every later pass will.
  pass.pool.run(shape.heads, [&](int head, int) {
    for (int row = 0; row < pass.rows; ++row) {
      const float* key = qkv.row(row) + (heads + head) * dim;
      pass.store.write(pass.kernels, rows[row].pages, rows[row].slot, layer, head, key, key + shape.heads * dim);
    }
  });

  const std::vector<QueryRun> runs = query_runs(rows, group, pass.kernels.tile_rows);
  const size_t room =
      size_t(pass.kernels.tile_rows) * (round_up(pass.batch.most_slots, kPageSlots) + 2 * round_up(dim, kBlock));
  float* scratch = pass.scratch.floats(room * pass.pool.threads());
  pass.pool.run(shape.heads * int(runs.size()), [&](int task, int thread) {
    const int head = task / int(runs.size());
    const QueryRun run = runs[task % runs.size()];
    Query queries[kMostTileRows];
    for (int i = 0; i < run.count; ++i) {
      const int row = (run.first + i) / group, column = (head * group + (run.first + i) % group) * dim;
      queries[i] = {qkv.row(row) + column, out.row(row) + column, rows[row].prefix, rows[row].branch.data(),
                    int(rows[row].branch.size())};
    }
    const Row& first = rows[run.first / group];
    pass.kernels.attend({shape.format, pass.store.head(layer, head), pass.store.page_bytes(), first.pages, dim,
                         scoring.scale / scales.keys, scoring.cap, scoring.window, queries, run.count,
                         scratch + room * thread, first.coarse_pages ? pass.store.coarse_head(layer, head) : nullptr,
                         shape.page_blocks(), first.coarse_pages});
    if (scales.values == 1) return;
    for (int i = 0; i < run.count; ++i)
      for (int at = 0; at < dim; ++at) queries[i].out[at] /= scales.values;
  });
}

}  // namespace forerun
