// The module forerun._core. Its Python signatures are in src/forerun/_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <chrono>
#include <cmath>

#include "dispatch.h"
#include "program.h"
#include "require.h"
#include "sampling.h"
#include "suffix_index.h"
#include "tape.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace forerun;

namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Integers = std::vector<int32_t>;
using Work = std::vector<std::tuple<Integers, int, Integers, Integers, int, int, int>>;

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // At exit Python unwinds a daemon thread from here, which would abort the process. It waits for the end instead.
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

using Unlocked = nb::call_guard<WithoutGil>;

template <class T>
std::span<T> span_of(const Vector<T>& array) {
  require(uintptr_t(array.data()) % alignof(T) == 0, "the array is not aligned");
  return {array.data(), array.size()};
}

nb::ndarray<nb::numpy, float> to_numpy(std::unique_ptr<float[]> values, std::initializer_list<size_t> shape) {
  nb::capsule owner(values.get(), [](void* data) noexcept { delete[] (float*)data; });
  return {values.release(), shape, owner};
}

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

std::vector<Segment> segments_of(Work work) {
  std::vector<Segment> segments;
  for (auto& [pages, committed, parents, tokens, outputs, left_out, coarse_pages] : work)
    segments.push_back(
        {std::move(pages), committed, std::move(parents), std::move(tokens), outputs, left_out, coarse_pages});
  return segments;
}

auto run_tape(Tape& tape, Work work, const std::vector<Vector<const float>>& inputs) {
  const std::vector<Segment> segments = segments_of(std::move(work));
  std::vector<std::span<const float>> spans;
  for (const auto& input : inputs) spans.push_back(span_of(input));
  std::vector<Rows> results;
  {
    const WithoutGil unlocked;
    results = tape.run(segments, spans);
  }
  std::vector<nb::ndarray<nb::numpy, float>> arrays;
  for (Rows& rows : results) arrays.push_back(to_numpy(std::move(rows.values), {rows.count, rows.width}));
  return arrays;
}

auto run_program(Program& program, Work work, const std::optional<Vector<const bool>>& wanted, bool interruptible,
                 Integers stages, const std::optional<Vector<const float>>& states, Integers taps) {
  const std::vector<Segment> segments = segments_of(std::move(work));
  size_t rows = 0;
  for (const Segment& segment : segments) rows += segment.tokens.size();
  const Route route{std::move(stages), states ? span_of(*states) : std::span<const float>(), std::move(taps)};
  Logits logits;
  {
    const WithoutGil unlocked;
    logits = program.run(segments, wanted ? span_of(*wanted) : std::span<const bool>(),
                         interruptible ? signal_poll() : nullptr, route);
  }
  std::optional<nb::ndarray<nb::numpy, float>> tapped;
  if (logits.states)
    tapped = to_numpy(std::move(logits.states), {route.taps.size(), rows, size_t(program.state_width())});
  return std::tuple(to_numpy(std::move(logits.values), {logits.rows, logits.width}), tapped);
}

void bind_storage(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("q8", Format::q8)
      .value("q4", Format::q4)
      .value("q5", Format::q5)
      .value("q4k", Format::q4k)
      .value("q5k", Format::q5k)
      .value("q6k", Format::q6k);
  nb::enum_<Activation>(module, "Activation").value("silu", Activation::silu).value("gelu", Activation::gelu);

  nb::class_<Arena>(module, "Arena")
      .def(nb::init<size_t>())
      .def(
          "bytes", [](Arena& arena) { return nb::ndarray<nb::numpy, uint8_t>(arena.data(), {arena.size()}); },
          nb::rv_policy::reference_internal);

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::shared_ptr<Arena>, size_t, Format, int, int, bool>(), "arena"_a, "offset"_a, "format"_a,
           "channels"_a, "inputs"_a, "flat"_a = true)
      .def_static("bytes_for", &Matrix::bytes_for)
      .def(
          "pack",
          [](Matrix& matrix, int first, const Vector<const uint8_t>& rows, Format stored) {
            return matrix.pack(first, span_of(rows), stored);
          },
          Unlocked())
      .def("unpack", [](const Matrix& matrix, int channel) {
        std::unique_ptr<float[]> values(new float[matrix.blocks() * kBlock]);
        matrix.unpack(channel, values.get());
        return to_numpy(std::move(values), {size_t(matrix.inputs())});
      });

  nb::class_<KvShape>(module, "KvShape")
      .def(nb::init<Format, int, int, int>())
      .def("page_bytes", &KvShape::page_bytes)
      .def("coarse_page_bytes", &KvShape::coarse_page_bytes);
  nb::class_<KvStore>(module, "KvStore")
      .def(nb::init<KvShape, int>())
      .def("set_scales", &KvStore::set_scales)
      .def("compact", &KvStore::compact)
      .def("copy_page", &KvStore::copy_page)
      .def("coarsen", &KvStore::coarsen, Unlocked());
}

void bind_program(nb::module_& module) {
  nb::class_<Pool>(module, "Pool").def(nb::init<int>()).def_prop_ro("threads", &Pool::threads);
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Pool>, std::shared_ptr<KvStore>>())
      .def("stage", &Program::stage)
      .def("buffer", &Program::buffer)
      .def("embed", &Program::embed)
      .def("rms_norm", &Program::rms_norm)
      .def("multiply", &Program::multiply)
      .def("add", &Program::add)
      .def("add_bias", &Program::add_bias)
      .def("norm_heads", &Program::norm_heads)
      .def("gate", &Program::gate)
      .def("rotation", &Program::rotation)
      .def("rotate", &Program::rotate)
      .def("attend", &Program::attend)
      .def("keep_outputs", &Program::keep_outputs)
      .def("head", &Program::head)
      .def("run", run_program, "segments"_a, "wanted"_a = nb::none(), "interruptible"_a = false,
           "stages"_a = Integers(), "states"_a = nb::none(), "taps"_a = Integers());
}

void bind_tape(nb::module_& module) {
  nb::class_<Tape>(module, "Tape")
      .def("__init__",
           [](Tape* self, std::shared_ptr<Pool> pool, std::shared_ptr<KvStore> store, std::vector<float> frequencies,
              float scale) { new (self) Tape(std::move(pool), std::move(store), {std::move(frequencies), scale}); })
      .def("width", &Tape::width)
      .def("input", &Tape::input)
      .def("multiply", &Tape::multiply)
      .def("rms_norm", &Tape::rms_norm)
      .def("add_bias", &Tape::add_bias)
      .def("add", &Tape::add)
      .def("times", &Tape::times)
      .def("scale", &Tape::scale)
      .def("silu", &Tape::silu)
      .def("gelu", &Tape::gelu)
      .def("join", &Tape::join)
      .def("attend", [](Tape& self, int qkv, int layer, int heads, float scale, int window,
                        bool mutual) { return self.attend(qkv, layer, heads, {scale, 0, window}, mutual); })
      .def("keep_outputs", &Tape::keep_outputs)
      .def("finish", &Tape::finish)
      .def("run", run_tape);
}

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

void bind_suffix_index(nb::module_& module) {
  nb::class_<SuffixIndex>(module, "SuffixIndex")
      .def(nb::init<int>())
      .def("append", &SuffixIndex::append)
      .def("followers", &SuffixIndex::followers)
      .def("appended", &SuffixIndex::appended)
      .def("tokens", &SuffixIndex::tokens);
  module.attr("LONGEST_MATCH") = SuffixIndex::kLongest;
}

void bind_machine(nb::module_& module) {
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return active_kernels().name; });
  module.def("use_instruction_set", use_instruction_set);
  module.def(
      "read_memory",
      [](Pool& pool, const Arena& arena, int streams, bool prefetch) {
        require(streams >= 1 && streams <= 64, "streams must be between 1 and 64");
        const size_t share = arena.size() / pool.threads() / kLine * kLine;
        const std::lock_guard lock(pool.turn);
        pool.run(pool.threads(), [&](int part, int) {
          active_kernels().read_memory(arena.data() + part * share, share, streams, prefetch);
        });
      },
      Unlocked());
  module.def(
      "multiply_adds",
      [](Pool& pool, int rounds) {
        checked_size(rounds, "rounds is out of range");
        std::vector<double> done(pool.threads());
        const std::lock_guard lock(pool.turn);
        pool.run(pool.threads(), [&](int part, int) { done[part] = active_kernels().multiply_adds(rounds); });
        return done[0] * pool.threads();
      },
      Unlocked());
}

}  // namespace

NB_MODULE(_core, module) {
  // An engine that is still alive when the interpreter exits is no fault.
  nb::set_leak_warnings(false);
  module.attr("PANEL") = kPanel;
  module.attr("PAGE_SLOTS") = kPageSlots;
  bind_storage(module);
  bind_program(module);
  bind_tape(module);
  bind_sampling(module);
  bind_suffix_index(module);
  bind_machine(module);
}
