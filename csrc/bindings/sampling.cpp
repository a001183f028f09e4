// Functions on one row of logits.
#include "../sampling.h"

#include <cmath>

#include "../dispatch.h"
#include "common.h"

namespace forerun::bindings {

void bind_sampling(nb::module_& module) {
  module.def("top_k", [](const Vector<const float>& values, int count) { return top_k(span_of(values), count); });
  module.def("log_sum_exp", [](const Vector<const float>& values, float temperature) {
    return log_sum_exp(span_of(values), temperature);
  });
  module.def("softmax", [](const Vector<const float>& values, float temperature) {
    std::unique_ptr<float[]> probabilities(new float[values.size()]);
    softmax(span_of(values), temperature, probabilities.get());
    return to_numpy(std::move(probabilities), {values.size()});
  });
  module.def("likeliest", [](const Vector<const float>& logits, int count) {
    const std::vector<int32_t> tokens = top_k(span_of(logits), count);
    const double total = log_sum_exp(span_of(logits), 1);
    std::vector<double> chances;
    for (int32_t token : tokens) chances.push_back(std::exp(logits(token) - total));
    return std::isfinite(total) ? std::tuple(tokens, chances) : std::tuple(Integers(), std::vector<double>());
  });
  module.def("noise_at", [](const std::vector<uint32_t>& tokens, uint64_t key, uint32_t position) {
    std::vector<float> noise(tokens.size());
    active_kernels().add_noise(noise.data(), tokens.data(), int(tokens.size()), key, position, 1);
    return noise;
  });
  // These write in place, so a converted copy would lose the result.
  module.def(
      "take_logarithms",
      [](const Vector<float>& values) {
        active_kernels().take_logarithms(span_of(values).data(),
                                         checked_size(values.size(), "too few or too many values"));
      },
      "values"_a.noconvert());
  module.def(
      "truncate",
      [](const Vector<float>& logits, float temperature, double top_h, int top_k, double top_p, double min_p,
         double typical_p) { truncate(span_of(logits), temperature, {top_h, top_k, top_p, min_p, typical_p}); },
      "logits"_a.noconvert(), "temperature"_a, "top_h"_a, "top_k"_a, "top_p"_a, "min_p"_a, "typical_p"_a);
  module.def(
      "add_noise",
      [](const Vector<float>& values, uint64_t key, uint32_t position, float scale,
         const std::optional<Vector<const uint32_t>>& tokens) {
        require(!tokens || tokens->size() == values.size(), "the tokens do not match their values");
        active_kernels().add_noise(span_of(values).data(), tokens ? span_of(*tokens).data() : nullptr,
                                   checked_size(values.size(), "too few or too many logits"), key, position, scale);
      },
      "values"_a.noconvert(), "key"_a, "position"_a, "scale"_a, "tokens"_a = nb::none());
}

}  // namespace forerun::bindings
