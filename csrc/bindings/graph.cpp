// Building a graph, and running it.
#include "../graph.h"

#include <chrono>

#include "common.h"

namespace forerun::bindings {

namespace {

using SegmentTuple = std::tuple<Integers, int, Integers, Integers, int, int, int>;

// Lets Python's signal handlers run during a long pass, so that Ctrl-C stops it.
std::function<void()> signal_poll() {
  using Clock = std::chrono::steady_clock;
  return [last = Clock::now()]() mutable {
    if (Clock::now() - last < std::chrono::milliseconds(100)) return;
    nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    last = Clock::now();
  };
}

auto run(Graph& graph, std::vector<SegmentTuple> segments, const std::vector<Vector<const float>>& inputs,
         Integers stages, Integers taps, const std::optional<Vector<const bool>>& wanted, bool interruptible) {
  Call call{.stages = std::move(stages), .taps = std::move(taps)};
  for (auto& [pages, committed, parents, tokens, outputs, left_out, quantised_pages] : segments)
    call.segments.push_back(
        {std::move(pages), committed, std::move(parents), std::move(tokens), outputs, left_out, quantised_pages});
  for (const auto& input : inputs) call.inputs.push_back(span_of(input));
  if (wanted) call.wanted = span_of(*wanted);
  if (interruptible) call.poll = signal_poll();
  Results results;
  {
    const WithoutGil unlocked;
    results = graph.run(call);
  }
  const auto as_array = [](Floats2d& floats) -> std::optional<nb::ndarray<nb::numpy, float>> {
    if (floats.width == 0) return std::nullopt;
    return to_numpy(std::move(floats.values), {floats.rows, floats.width});
  };
  return std::tuple(as_array(results.logits), as_array(results.state), as_array(results.taps));
}

}  // namespace

void bind_graph(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation").value("silu", Activation::silu).value("gelu", Activation::gelu);
  nb::class_<Pool>(module, "Pool").def(nb::init<int>()).def_prop_ro("threads", &Pool::threads);
  nb::class_<Columns>(module, "Columns").def(nb::init<int, int, int>());
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<std::shared_ptr<Pool>, std::shared_ptr<KvStore>>(), "pool"_a, "store"_a.none())
      .def("buffer", &Graph::buffer)
      .def("rope", &Graph::rope)
      .def("stage", &Graph::stage)
      .def("input", &Graph::input)
      .def("embed", &Graph::embed)
      .def("linear", &Graph::linear)
      .def("copy", &Graph::copy)
      .def("add", &Graph::add)
      .def("times", &Graph::times)
      .def("scale", &Graph::scale)
      .def("add_bias", &Graph::add_bias)
      .def("rms_norm", &Graph::rms_norm)
      .def("glu", &Graph::glu)
      .def("silu", &Graph::silu)
      .def("gelu", &Graph::gelu)
      .def("apply_rope", &Graph::apply_rope)
      .def("write_kv", &Graph::write_kv)
      .def("attend", [](Graph& self, int layer, Columns queries, float scale, float cap, int window, bool causal,
                        Columns out) { self.attend(layer, queries, {scale, cap, window, causal}, out); })
      .def("keep_outputs", &Graph::keep_outputs)
      .def("output_state", &Graph::output_state)
      .def("output_logits", &Graph::output_logits)
      .def("run", run, "segments"_a, "inputs"_a = nb::tuple(), "stages"_a = Integers(), "taps"_a = Integers(),
           "wanted"_a = nb::none(), "interruptible"_a = false);
}

}  // namespace forerun::bindings
