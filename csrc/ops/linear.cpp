// Shares a matrix product among the threads by panels. The inner dimension is never split.
#include <algorithm>

#include "ops.h"

namespace forerun::ops {

void linear(Pass& pass, const Matrix& matrix, const Buffer& in, const Buffer& out, const std::vector<int32_t>* panels) {
  const int count = panels ? int(panels->size()) : matrix.panels();
  const Product product{.format = matrix.format(),
                        .weights = matrix.data(),
                        .scales = matrix.scales(),
                        .super_scales = matrix.super_scales(),
                        .flat = matrix.flat(),
                        .plane_stride = matrix.plane_stride(),
                        .block_stride = matrix.block_stride(),
                        .blocks = matrix.blocks(),
                        .panels = panels ? panels->data() : nullptr,
                        .panel_count = count,
                        .inputs = pass.pool.scratch.floats(size_t(pass.rows) * matrix.blocks() * kBlock),
                        .rows = pass.rows,
                        .out = out.data,
                        .out_stride = out.stride};
  pass.for_each_row([&](int row) { pass.kernels.stage_row(product, row, in.row(row), in.width); });
  // A prompt's inputs outgrow the second-level cache, so several panels share each reading of them.
  const int group = pass.rows <= 16 ? 1 : std::clamp(count / (4 * pass.pool.threads()), 1, 4);
  pass.pool.run(divide_up(count, group), [&](int task, int) {
    pass.kernels.multiply(product, task * group, std::min(count, (task + 1) * group));
  });
}

}  // namespace forerun::ops
