// Attention over the groups of tokens that an index ranks highest, as in Qwen4.
#pragma once

#include "ops.h"

namespace forerun {

// A text is cut into groups of equal size from its start. A group's score is the sum, over the index's query heads, of
// the positive part of query * key. A row sees its best groups, and the tokens after its last whole group.
struct SparseIndex {
  int layer;       // of the KV cache. It has one head, and a group's key is that of its last token.
  int group_size;  // in tokens
  int top_k;       // groups; of those with equal scores, the earliest
};

namespace ops {

// As `rope_table`, but for the position `lag` tokens before each row, such as the first of its group.
std::vector<float> lagged_rope_table(Pass& pass, const Rope& rope, int lag);

void attend_sparse(Pass& pass, int layer, const Buffer& queries, float scale, const SparseIndex& index,
                   const Buffer& index_queries, const Buffer& out);

}  // namespace ops
}  // namespace forerun
