#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "dispatch.h"
#include "elementary.h"
#include "require.h"

namespace forerun {
namespace {

constexpr float kExcluded = -std::numeric_limits<float>::infinity();
// Top-H takes the entropy of this many tokens, as its authors and transformers do.
constexpr size_t kEntropyTokens = 100;
constexpr int kSpan = 8 * kBlock;

struct Candidate {
  float value;
  int32_t index;

  // Better comes first.
  bool operator<(const Candidate& other) const {
    return value > other.value || (value == other.value && index < other.index);
  }
};

int size_of(std::span<const float> values) { return checked_size(values.size(), "too few or too many logits"); }

float inverse_of(float temperature) {
  require(temperature >= 1e-30f && temperature <= 1e30f, "the temperature must be positive");
  return 1 / temperature;
}

// The best `count`, in no order.
std::vector<Candidate> best_candidates(std::span<const float> values, size_t count) {
  const int size = size_of(values);
  std::vector<float> peaks(divide_up(size, kSpan));
  for (int span = 0; span < int(peaks.size()); ++span)
    peaks[span] = active_kernels().maximum(&values[span * kSpan], std::min(kSpan, size - span * kSpan));
  // At least `count` values reach the peak of that rank, so most spans need no second look.
  float threshold = kExcluded;
  if (peaks.size() > count) {
    std::vector<float> ranked = peaks;
    std::nth_element(ranked.begin(), ranked.begin() + (count - 1), ranked.end(), std::greater());
    threshold = std::nextafter(ranked[count - 1], kExcluded);
  }
  std::vector<Candidate> best;
  const auto shrink = [&] {
    std::nth_element(best.begin(), best.begin() + (count - 1), best.end());
    best.resize(count);
    threshold = best.back().value;
  };
  for (int first = 0; first < size; first += kBlock) {
    if (peaks[first / kSpan] <= threshold) continue;
    const int end = std::min(size, first + kBlock);
    int above = 0;  // counted without a branch, so that most blocks are skipped at vector speed
    for (int at = first; at < end; ++at) above += values[at] > threshold;
    if (above == 0) continue;
    for (int at = first; at < end; ++at)
      if (values[at] > threshold) best.push_back({values[at], at});
    if (best.size() >= 2 * count) shrink();
  }
  if (best.size() > count) shrink();
  return best;
}

void keep_only(std::span<float> logits, const std::vector<Candidate>& kept) {
  std::fill(logits.begin(), logits.end(), kExcluded);
  for (const Candidate& candidate : kept) logits[candidate.index] = candidate.value;
}

// Cuts the candidates to the fewest best whose terms add up to `mass`, by halving, with no sort.
void keep_mass(std::vector<Candidate>& candidates, const std::vector<float>& terms, double mass) {
  // Masses are integers, so their sum does not depend on the order that selection leaves them in.
  double wanted = mass * 0x1p32;
  auto low = candidates.begin(), high = candidates.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    int64_t better = 0;
    for (auto it = low; it != middle; ++it) better += int64_t(terms[it->index] * 0x1p32f);
    if (better >= wanted) {
      high = middle;
    } else {
      wanted -= better;
      low = middle;
    }
  }
  candidates.erase(high, candidates.end());
}

std::vector<Candidate> nucleus(std::span<const float> logits, float peak, float scale, double top_p) {
  std::vector<float> terms(logits.size());
  const float total = active_kernels().sum_exp(logits.data(), size_of(logits), peak, scale, terms.data());
  // All the terms below this together are too light to be needed.
  const float lightest = float((1 - top_p) * total / logits.size());
  std::vector<Candidate> candidates;
  for (size_t at = 0; at < logits.size(); ++at)
    if (terms[at] > 0 && terms[at] >= std::min(lightest, 1.f)) candidates.push_back({logits[at], int32_t(at)});
  keep_mass(candidates, terms, top_p * total);
  return candidates;
}

// The best tokens whose terms of the entropy add up to no more than `share` of it.
std::vector<Candidate> within_entropy(std::span<const float> logits, float peak, float scale, double share) {
  std::vector<Candidate> best = best_candidates(logits, kEntropyTokens);
  if (best.empty()) return best;
  std::sort(best.begin(), best.end());
  std::vector<float> values, terms(best.size());
  for (const Candidate& candidate : best) values.push_back(candidate.value);
  const double total = active_kernels().sum_exp(values.data(), size_of(values), peak, scale, terms.data());
  std::vector<double> sums;
  double entropy = 0;
  for (size_t at = 0; at < best.size(); ++at)
    sums.push_back(entropy += terms[at] / total * (natural_log(total) + (double(peak) - values[at]) * scale));
  size_t kept = 1;
  while (kept < best.size() && sums[kept] <= share * entropy) ++kept;
  best.resize(kept);
  return best;
}

// Keeps the tokens whose surprise is nearest the entropy, which is to say whose logit is nearest the mean logit.
void keep_typical(std::span<float> logits, float peak, float scale, double mass) {
  std::vector<float> terms(logits.size());
  const float total = active_kernels().sum_exp(logits.data(), size_of(logits), peak, scale, terms.data());
  double below_peak = 0;
  for (size_t at = 0; at < logits.size(); ++at)
    if (terms[at] > 0) below_peak += terms[at] * (double(peak) - logits[at]);
  const double mean = peak - below_peak / total;
  if (!std::isfinite(mean)) return;
  const auto nearness = [&](float logit) { return -float(std::abs(logit - mean)); };
  std::vector<Candidate> candidates;
  for (size_t at = 0; at < logits.size(); ++at)
    if (terms[at] > 0) candidates.push_back({nearness(logits[at]), int32_t(at)});
  keep_mass(candidates, terms, mass * total);
  if (candidates.empty()) return;
  const float furthest = std::max_element(candidates.begin(), candidates.end())->value;
  for (float& logit : logits) logit = nearness(logit) >= furthest ? logit : kExcluded;
}

}  // namespace

std::vector<int32_t> top_k(std::span<const float> values, int count) {
  std::vector<Candidate> best = best_candidates(values, checked_size(count, "k is out of range"));
  std::sort(best.begin(), best.end());
  std::vector<int32_t> indices;
  for (const Candidate& candidate : best) indices.push_back(candidate.index);
  return indices;
}

double log_sum_exp(std::span<const float> values, float temperature) {
  const Kernels& kernels = active_kernels();
  const float scale = inverse_of(temperature), peak = kernels.maximum(values.data(), size_of(values));
  return double(peak) * scale + natural_log(kernels.sum_exp(values.data(), size_of(values), peak, scale, nullptr));
}

void softmax(std::span<const float> values, float temperature, float* probabilities) {
  const Kernels& kernels = active_kernels();
  const int size = size_of(values);
  const float peak = kernels.maximum(values.data(), size);
  const float total = kernels.sum_exp(values.data(), size, peak, inverse_of(temperature), probabilities);
  for (int at = 0; at < size; ++at) probabilities[at] /= total;
}

void truncate(std::span<float> logits, float temperature, const Cuts& cuts) {
  const auto [top_h, top_k, top_p, min_p, typical_p] = cuts;
  for (double share : {top_h, top_p, min_p, typical_p}) require(share >= 0 && share <= 1, "a cut is out of range");
  require(top_k >= 0, "a cut is out of range");
  const float scale = inverse_of(temperature), peak = active_kernels().maximum(logits.data(), size_of(logits));
  if (top_h < 1) keep_only(logits, within_entropy(logits, peak, scale, top_h));
  if (top_k > 0 && size_t(top_k) < logits.size()) keep_only(logits, best_candidates(logits, top_k));
  if (top_p < 1) keep_only(logits, nucleus(logits, peak, scale, top_p));
  if (min_p > 0) {
    const float lowest = float(peak + temperature * natural_log(min_p));
    for (float& logit : logits) logit = logit < lowest ? kExcluded : logit;
  }
  if (typical_p < 1) keep_typical(logits, peak, scale, typical_p);
}

}  // namespace forerun
