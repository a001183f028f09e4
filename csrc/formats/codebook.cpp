#include "codebook.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "../require.h"

namespace forerun {

Codebook codebooks[kFormatCount];

namespace {

void fill_grid(const FormatTraits& format, const int8_t* values, size_t count, Codebook& out) {
  std::vector<int> levels;
  for (size_t at = 0; at < count; ++at) {
    const size_t code = std::find(levels.begin(), levels.end(), values[at]) - levels.begin();
    if (code == levels.size()) {
      require(code < 8 && std::abs(values[at]) <= format.largest_level, "the codebook's values do not fit its format");
      levels.push_back(values[at]);
      out.levels[code] = uint8_t(format.level_bias + values[at]);
      out.levels[code + 8] = uint8_t(format.level_bias - values[at]);
    }
    const size_t weight = at % format.grid_width;
    out.entries[at / format.grid_width] |= uint32_t(code) << (weight % 4 * 8 + weight / 4 * 4);
  }
}

}  // namespace

void set_codebook(Format format, const int8_t* values, size_t count) {
  require(count > 0 && count == codebook_size(format), "the codebook is not of its format's size");
  Codebook made{};
  if (traits(format).coding == Coding::grid)
    fill_grid(traits(format), values, count, made);
  else
    std::memcpy(made.levels, values, count);
  made.is_set = true;
  codebooks[int(format)] = made;
}

}  // namespace forerun
