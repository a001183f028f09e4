// Shares attention among the threads, by KV heads and by tiles of queries. The context is never split.
#include <algorithm>
#include <cmath>

#include "ops.h"

namespace forerun::ops {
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

// Each row sees as far as the last row of its sequence does.
std::vector<Row> without_causal_mask(std::vector<Row> rows) {
  for (size_t at = rows.size(); at-- > 0;) {
    require(rows[at].branch.empty(), "only the nodes of a chain can see each other");
    if (at + 1 < rows.size() && rows[at + 1].pages == rows[at].pages) rows[at].prefix = rows[at + 1].prefix;
  }
  return rows;
}

void check_window(const std::vector<Row>& rows, int window) {
  for (const Row& row : rows) {
    const int first_seen = window ? std::max(0, row.prefix + int(row.branch.size()) - window) : 0;
    require(first_seen / kPageSlots >= row.window->first_page, "a window reaches further back than its pages");
  }
}

void attend_rows(Pass& pass, const std::vector<Row>& rows, int layer, const Buffer& queries, const Scoring& scoring,
                 const ScoreTerms& terms, const Buffer& out) {
  const KvStore& store = *pass.store;
  const KvLayer shape = store.shape().layers[layer];
  if (shape.group) check_window(rows, scoring.window);
  const int dim = shape.head_dim, group = queries.width / dim / shape.heads;
  const int bias_size = terms.bias.width / (shape.heads * group);
  const KvScales scales = store.scales(layer);
  const std::vector<QueryRun> runs = query_runs(rows, group, pass.kernels.tile_rows);
  const size_t room =
      size_t(pass.kernels.tile_rows) * (round_up(pass.batch.most_slots, kPageSlots) + 2 * round_up(dim, kBlock));
  float* scratch = pass.pool.scratch.floats(room * pass.pool.threads());
  pass.pool.run(shape.heads * int(runs.size()), [&](int task, int thread) {
    const int head = task / int(runs.size());
    const QueryRun run = runs[task % runs.size()];
    Query tile[kMostTileRows];
    for (int i = 0; i < run.count; ++i) {
      const int row = (run.first + i) / group, query_head = head * group + (run.first + i) % group;
      tile[i] = {.values = queries.row(row) + query_head * dim,
                 .out = out.row(row) + query_head * dim,
                 .prefix = rows[row].prefix,
                 .branch = rows[row].branch.data(),
                 .branch_size = int(rows[row].branch.size()),
                 .sink = terms.sinks.data ? terms.sinks.row(row)[query_head] : -INFINITY,
                 .bias = bias_size ? terms.bias.row(row) + query_head * bias_size : nullptr,
                 .bias_size = bias_size};
    }
    const Row& first = rows[run.first / group];
    pass.kernels.attend({.format = store.shape().format,
                         .head = store.head(layer, head),
                         .page_bytes = store.page_bytes(),
                         .pages = first.table(shape.group),
                         .head_dim = dim,
                         .scale = scoring.scale / scales.keys,
                         .cap = scoring.cap,
                         .window = scoring.window,
                         .queries = tile,
                         .count = run.count,
                         .scratch = scratch + room * thread,
                         .quantised_head = first.quantised_pages ? store.quantised_head(layer, head) : nullptr,
                         .quantised_page_blocks = store.page_blocks(),
                         .quantised_pages = first.quantised_pages});
    if (scales.values == 1) return;
    for (int i = 0; i < run.count; ++i)
      for (int at = 0; at < dim; ++at) tile[i].out[at] /= scales.values;
  });
}

}  // namespace

void write_kv(Pass& pass, int layer, const Buffer& keys, const Buffer& values) {
  const KvLayer shape = pass.store->shape().layers[layer];
  pass.pool.run(shape.heads, [&](int head, int) {
    const int column = head * shape.head_dim;
    for (int index = 0; index < pass.rows; ++index) {
      const Row& row = pass.batch.rows[index];
      pass.store->write(pass.kernels, row.table(shape.group), row.slot, layer, head, keys.row(index) + column,
                        values.row(index) + column);
    }
  });
}

void attend(Pass& pass, int layer, const Buffer& queries, const Scoring& scoring, const ScoreTerms& terms,
            const Buffer& out) {
  if (scoring.causal)
    attend_rows(pass, pass.batch.rows, layer, queries, scoring, terms, out);
  else
    attend_rows(pass, without_causal_mask(pass.batch.rows), layer, queries, scoring, terms, out);
}

}  // namespace forerun::ops
