// Compiled once for each instruction set. Nothing here may use the standard library's inline code: the linker
// could hand a copy with wide instructions to a processor that lacks them.
#include "kernels.h"

#include "formats/codebook.h"
#include "formats/levels.h"
#include FORERUN_SIMD_HEADER

namespace forerun::FORERUN_ISA {

// clang-format off
#include "kernels/math.h"
#include "kernels/cursor.h"
#include "kernels/float_blocks.h"
#include "kernels/packed_block.h"
#include "kernels/unpacked_block.h"
#include "kernels/integer_blocks.h"
#include "kernels/tile.h"
#include "kernels/staging.h"
#include "kernels/product.h"
#include "kernels/attention.h"
#include "kernels/functions.h"
#include "kernels/scan.h"
#include "kernels/noise.h"
#include "kernels/probes.h"
// clang-format on

static_assert(kFloatTileRows <= kMostTileRows);

extern const Kernels kernels = {FORERUN_ISA_NAME, kFloatTileRows, stage_row,     multiply,        dequantise, attend,
                                narrow,           gate,           soft_cap,      take_logarithms, maximum,    sum_exp,
                                add_noise,        read_memory,    multiply_adds, apply,           scan_step};

}  // namespace forerun::FORERUN_ISA
