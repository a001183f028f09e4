#include "suffix_index.h"

#include <algorithm>
#include <bit>

#include "require.h"

namespace forerun {
namespace {

// The bound on a search's time. A longer match further back in the same chain is missed.
constexpr int kMostVisits = 32;

uint64_t mix(uint64_t hash, int32_t token) { return (hash + uint32_t(token) + 1) * 0x9e3779b97f4a7c15; }

}  // namespace

SuffixIndex::SuffixIndex(int capacity)
    : mask_(std::bit_ceil(std::max(64u, unsigned(checked_size(capacity, "the capacity is out of range")))) - 1),
      text_(mask_ + 1),
      latest_((mask_ + 1) * kLevels),
      steps_((mask_ + 1) * kLevels) {}

void SuffixIndex::append(const std::vector<int32_t>& tokens) {
  for (int32_t token : tokens) {
    uint64_t hash = 0;
    for (int level = 0, length = 0; level < kLevels && size_ >= 1 << level && token >= 0; ++level) {
      while (length < 1 << level) hash = mix(hash, at(size_ - ++length));
      int64_t& latest = latest_[(hash >> 32 & mask_) * kLevels + level];
      steps_[(size_ & mask_) * kLevels + level] = uint32_t(std::min(size_ - latest, mask_ + 1));
      latest = size_;
    }
    text_[size_++ & mask_] = token;
  }
}

int SuffixIndex::match_length(const std::vector<int32_t>& ending, int64_t position) const {
  const int most = int(std::min<int64_t>({kLongest, int64_t(ending.size()), position - oldest()}));
  int length = 0;
  while (length < most && at(position - 1 - length) == ending[ending.size() - 1 - length]) ++length;
  return length;
}

std::vector<std::tuple<int32_t, int, int>> SuffixIndex::followers(const std::vector<int32_t>& ending) const {
  uint64_t hashes[kLevels], hash = 0;
  int levels = 0;
  for (size_t length = 0; levels < kLevels && ending.size() >= size_t{1} << levels; hashes[levels++] = hash)
    while (length < size_t{1} << levels) hash = mix(hash, ending[ending.size() - ++length]);

  std::vector<std::tuple<int32_t, int, int>> found;
  for (int level = levels - 1; level >= 0; --level) {
    int64_t position = latest_[(hashes[level] >> 32 & mask_) * kLevels + level];
    for (int visit = 0; visit < kMostVisits && position > oldest(); ++visit) {
      const int length = match_length(ending, position);
      // A longer match was the business of the level above.
      if (length >= 1 << level && (level == kLevels - 1 || length < 2 << level)) {
        const auto is_same = [&](const auto& entry) { return std::get<0>(entry) == at(position); };
        const auto entry = std::find_if(found.begin(), found.end(), is_same);
        if (entry == found.end())
          found.emplace_back(at(position), length, 1);
        else if (length > std::get<1>(*entry))
          *entry = {at(position), length, 1};
        else
          std::get<2>(*entry) += length == std::get<1>(*entry);
      }
      position -= steps_[(position & mask_) * kLevels + level];
    }
  }
  return found;
}

std::vector<int32_t> SuffixIndex::tokens() const {
  std::vector<int32_t> held;
  for (int64_t position = oldest(); position < size_; ++position) held.push_back(at(position));
  return held;
}

}  // namespace forerun
