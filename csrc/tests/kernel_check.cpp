// Runs every kernel on every instruction set of this processor, with no Python, so that it can be built with
// sanitizers or for another processor. It prints a digest of the results for each set; they must all be equal.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "../dispatch.h"
#include "../half.h"
#include "../program.h"
#include "../sampling.h"
#include "../suffix_index.h"
#include "../tape.h"

using namespace forerun;

namespace {

// None is a multiple of a panel, so padding is exercised everywhere. The MLP is longer than one stretch.
constexpr int kVocabulary = 75, kHidden = 40, kMlp = 530, kHeads = 4, kKvHeads = 2, kHeadDim = 36, kLayers = 2;

std::mt19937 generator;
uint64_t digest;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed on %s: %s\n", active_kernels().name, what);
  std::exit(1);
}

void absorb(const void* data, size_t size) {
  for (size_t at = 0; at < size; ++at) digest = (digest ^ ((const uint8_t*)data)[at]) * 0x100000001b3;
}

std::vector<float> random_floats(size_t count, float scale) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(generator() % 20001) - 10000) * 1e-4f * scale;
  return values;
}

Matrix random_matrix(Format format, int channels, int inputs) {
  Matrix matrix(std::make_shared<Arena>(Matrix::bytes_for(format, channels, inputs)), 0, format, channels, inputs,
                generator() % 2);
  const std::vector<float> values = random_floats(channels * inputs, 2 / std::sqrt(float(inputs)));
  matrix.pack(0, {(const uint8_t*)values.data(), values.size() * sizeof(float)}, Format::f32);
  return matrix;
}

struct Model {
  std::shared_ptr<KvStore> store;
  Program program;

  Model(Format format, int threads)
      : store(std::make_shared<KvStore>(
            KvShape{format == Format::f32 ? format : Format::f16, kLayers, kKvHeads, kHeadDim}, 5)),
        program(std::make_shared<Pool>(threads), store) {
    const int rotation = program.rotation(random_floats(kHeadDim / 2 - 3, 1), 1.1f);
    const int qkv_width = (kHeads + 2 * kKvHeads) * kHeadDim;
    const int residual = program.buffer(kHidden), normed = program.buffer(kHidden), qkv = program.buffer(qkv_width);
    const int attended = program.buffer(kHeads * kHeadDim);
    const int gate_up = program.buffer(2 * kMlp), gated = program.buffer(kMlp);
    program.embed(random_matrix(format, kVocabulary, kHidden), 2, residual);
    for (int layer = 0; layer < kLayers; ++layer) {
      program.stage();
      program.rms_norm(residual, random_floats(kHidden, 2), 1e-5f, normed);
      program.multiply({random_matrix(format, 64, kHidden), random_matrix(format, qkv_width - 64, kHidden)}, normed,
                       qkv);
      program.add_bias(random_floats(qkv_width, 1), qkv);
      program.norm_heads(qkv, random_floats(kHeads * kHeadDim, 2), 1e-5f);
      program.rotate(qkv, kHeads + kKvHeads, rotation);
      program.attend(qkv, layer, kHeads, 0.3f, layer * 2.f, layer * 21, attended);
      program.multiply({random_matrix(format, 2 * kMlp, kHeads * kHeadDim)}, attended, gate_up);
      program.gate(gate_up, Activation(layer), gated);
      program.multiply({random_matrix(format, kHidden, kMlp)}, gated, normed);
      program.add(normed, residual);
    }
    program.stage();
    program.keep_outputs({residual});
    program.head(random_matrix(format, kVocabulary, kHidden), residual, 9);
  }

  Logits chain(const std::vector<int32_t>& pages, const std::vector<int32_t>& text, int first, int count) {
    Segment segment{pages, first, std::vector<int32_t>(count), {&text[first], &text[first] + count}, count};
    std::iota(segment.parents.begin(), segment.parents.end(), -1);
    return program.run({segment}, {}, nullptr);
  }
};

bool same_rows(const Logits& a, size_t a_row, const Logits& b, size_t b_row, size_t rows = 1) {
  return std::memcmp(&a.values[a_row * a.width], &b.values[b_row * b.width], rows * a.width * sizeof(float)) == 0;
}

void check_passes(Format format) {
  const auto start = generator;
  Model alone(format, 1);
  generator = start;
  Model threaded(format, 3);
  std::vector<int32_t> text(93);
  for (int32_t& token : text) token = generator() % kVocabulary;
  const Logits whole = alone.chain({0, 1, 2}, text, 0, 93);
  for (size_t at = 0; at < whole.rows * whole.width; ++at) expect(std::isfinite(whole.values[at]), "finite logits");
  absorb(whole.values.get(), whole.rows * whole.width * sizeof(float));

  // Every tile height, in scattered pages.
  const std::vector<int32_t> pages = {4, 0, 3};
  int done = 0;
  for (int rows = 1; rows <= 13; done += rows++)
    expect(same_rows(threaded.chain(pages, text, done, rows), 0, whole, done, rows), "chunks equal the whole");

  // The true text hides among siblings, across a page boundary, beside another sequence.
  const Segment tree{pages, 61, {-1, 0, 0, 1, 2, 2, 5}, {text[61], 1, text[62], 2, 3, text[63], text[64]}, 7};
  const Logits both = threaded.program.run({{{1}, 0, {-1}, {text[0]}, 1}, tree}, {}, nullptr);
  expect(same_rows(both, 0, whole, 0) && same_rows(both, 3, whole, 62) && same_rows(both, 7, whole, 64),
         "a tree's rows equal the chain's");
  threaded.store->compact(pages, 61, {61, 63, 66, 67});
  expect(same_rows(threaded.chain(pages, text, 65, 1), 0, whole, 65), "a committed path continues");

  bool wanted[kVocabulary] = {};
  wanted[70] = true;
  const Logits trimmed = threaded.program.run({{{1}, 0, {-1}, {text[0]}, 1}}, wanted, nullptr);
  expect(trimmed.values[70] == whole.values[70] && std::isinf(trimmed.values[0]), "a trimmed head");

  Segment rest{{0, 1, 2}, 90, {-1, 0, 1}, {&text[90], &text[90] + 3}, 0};
  const Logits early = alone.program.run({rest}, {}, nullptr, {{0, 1}, {}, {1}});
  rest.outputs = 2;
  const Logits late = alone.program.run({rest}, {}, nullptr, {{2, 3}, {early.states.get(), 3 * kHidden}, {3}});
  expect(same_rows(late, 0, whole, 91, 2), "a pass in two parts equals the whole");

  for (int page : {0, 1}) alone.store->coarsen(page);
  rest.coarse_pages = 2;
  rest.left_out = 64;
  const Logits coarse = alone.program.run({rest}, {}, nullptr);
  absorb(coarse.values.get(), coarse.rows * coarse.width * sizeof(float));
}

// Blocks of random bytes, small enough that every scale is finite, against the weights that they unpack to.
void check_gguf_blocks(Format format) {
  constexpr int inputs = 5 * kSuperblock * kBlock, rows = 14;
  Matrix matrix(std::make_shared<Arena>(Matrix::bytes_for(format, kVocabulary, inputs)), 0, format, kVocabulary, inputs,
                generator() % 2);
  std::vector<uint8_t> blocks(kVocabulary * gguf_row_bytes(format, inputs / kBlock));
  for (size_t at = 0; at < blocks.size(); ++at) blocks[at] = generator() & (at % 2 ? 0xbf : 0xff);
  matrix.pack(0, blocks, format);
  Program program(std::make_shared<Pool>(2), std::make_shared<KvStore>(KvShape{Format::f16, 1, 1, 2}, 1));
  const int buffer = program.buffer(inputs);
  program.embed(matrix, 1, buffer);
  program.keep_outputs({buffer});
  program.head(matrix, buffer, 0);
  const auto run = [&](int count) {
    return program.run({{{0}, 0, std::vector<int32_t>(count, -1), std::vector<int32_t>(count, 7), count}}, {}, nullptr);
  };
  const Logits alone = run(1);
  std::vector<float> weights(inputs);
  matrix.unpack(7, weights.data());
  const double square = std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.);
  expect(std::abs(alone.values[7] / square - 1) < 0.01, "a product of quantised blocks");
  absorb(alone.values.get(), kVocabulary * sizeof(float));
  for (int count = 2; count <= rows; ++count) expect(same_rows(run(count), count - 1, alone, 0), "tiles of any height");
}

void check_sampling() {
  for (size_t size : {1, 15, 33, 1000}) {
    std::vector<float> logits = random_floats(size, 9), law(size);
    softmax(logits, 0.7f, law.data());
    expect(std::abs(std::accumulate(law.begin(), law.end(), 0.) - 1) < 1e-5, "a law sums to one");
    active_kernels().take_logarithms(law.data(), int(size));
    absorb(law.data(), size * sizeof(float));
    const double total = log_sum_exp(logits, 1);
    absorb(&total, sizeof total);
    const std::vector<int32_t> best = top_k(logits, 20);
    absorb(best.data(), best.size() * sizeof(int32_t));
    truncate(logits, 3, {1, 500, 0.95, 0.01, 0.9});
    truncate(logits, 3, {0.8});
    active_kernels().add_noise(logits.data(), nullptr, int(size), 0x0123456789abcdef, 77, 0.7f);
    absorb(logits.data(), size * sizeof(float));
    logits[0] = NAN;
    logits[size / 2] = INFINITY;
    truncate(logits, 1, {0.9, 5, 0.5, 0.1, 0.5});
    top_k(logits, 3);
  }
  std::vector<float> extremes = {0.f, -0.f, 1e-8f, 3e-8f, -6e-5f, 65519.f, -1e9f, INFINITY, 1.00048828125f};
  extremes.resize(kBlock);
  uint16_t halves[kBlock];
  active_kernels().narrow(extremes.data(), kBlock, halves);
  absorb(halves, sizeof halves);
}

// The ring wraps many times.
void check_suffix_index() {
  SuffixIndex index(64);
  std::vector<int32_t> ending;
  for (int round = 0; round < 1000; ++round) {
    ending.push_back(int(generator() % 4) - (round % 50 == 0));
    index.append({ending.back()});
    for (const auto& [token, length, count] : index.followers(ending)) {
      expect(token >= 0 && length >= 1 && count >= 1, "a follower is a token");
      absorb(&length, sizeof length);
    }
  }
}

// Sizes that fill no block, a call that only stores, and a block whose rows see each other.
void check_tape() {
  constexpr int kInputs = 45, kChannels = 70, kHead = 6, kRows = 3;
  const auto store = std::make_shared<KvStore>(KvShape{Format::f16, 1, 1, kHead}, 1);
  Tape storing(std::make_shared<Pool>(2), store, {{1, 0.1f, 0.01f}, 1});
  Tape tape(std::make_shared<Pool>(2), store, {{1, 0.1f, 0.01f}, 1});
  std::vector<float> values(kChannels * kInputs);
  for (float& value : values) value = float(int(generator() % 201) - 100) / 100;
  const auto first = [&](size_t count) { return std::span<const float>(values.data(), count); };
  Matrix matrix(std::make_shared<Arena>(Matrix::bytes_for(Format::q8, kChannels, kInputs)), 0, Format::q8, kChannels,
                kInputs, true);
  matrix.pack(0, {(const uint8_t*)values.data(), values.size() * sizeof(float)}, Format::f32);

  storing.attend(storing.input(2 * kHead), 0, 0, {1, 0, 0}, false);
  storing.finish({});
  storing.run({{{0}, 0, {-1, 0, 1}, {0, 0, 0}, 0}}, {first(kRows * 2 * kHead)});

  const int normed = tape.rms_norm(tape.input(kInputs), {values.begin(), values.begin() + kInputs / 3}, 1e-6f);
  const int product = tape.add_bias(tape.multiply(matrix, normed), {values.begin(), values.begin() + kChannels});
  const int gated = tape.add(tape.times(tape.silu(product), product), tape.scale(product, 0.5f));
  const int qkv = tape.join({{gated, 1, 3 * kHead}, {normed, kInputs - kHead, kHead}});
  const int mixed = tape.keep_outputs(tape.attend(qkv, 0, 2, {1, 0, 5}, true));
  tape.finish({mixed, tape.gelu(mixed)});
  const std::vector<Rows> results = tape.run({{{0}, kRows, {-1, 0, 1}, {0, 0, 0}, 2}}, {first(kRows * kInputs)});
  expect(results[1].count == 2 && results[1].width == 2 * kHead, "a tape gives its outputs");
  absorb(results[0].values.get(), 4 * kHead * sizeof(float));  // the other has the system's erfc
}

// Arguments are changed at random. Each call must either run or throw.
void check_bad_arguments() {
  Model model(Format::q8, 2);
  const int32_t values[] = {INT32_MIN, -2, -1, 0, 1, 2, 4, 5, 31, 62, 64, kVocabulary, INT32_MAX};
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    Segment segment{{0, 1}, 30, {-1, 0, 0}, {1, 2, 3}, 2};
    std::vector<int32_t> kept = {30, 32};
    Route route{{0, 1, 3}, {}, {1}};
    int32_t* fields[] = {
        &segment.pages[1], &segment.committed, &segment.parents[2],   &segment.tokens[0], &segment.outputs, &kept[0],
        &kept[1],          &segment.left_out,  &segment.coarse_pages, &route.stages[1],   &route.taps[0]};
    const size_t field = generator() % std::size(fields);
    *fields[field] = values[generator() % std::size(values)];
    try {
      if (round % 2) model.program.run({segment}, {}, nullptr, route);
      model.store->compact(segment.pages, segment.committed, kept);
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  expect(refused > 100 && refused < 300, "bad arguments are refused");
}

}  // namespace

int main() {
  for (const std::string& name : instruction_sets()) {
    use_instruction_set(name);
    generator.seed(1);
    digest = 0;
    for (Format format : {Format::f32, Format::f16, Format::bf16, Format::q8, Format::q4}) check_passes(format);
    for (Format format : {Format::q8, Format::q4, Format::q5, Format::q4k, Format::q5k, Format::q6k})
      check_gguf_blocks(format);
    check_tape();
    check_sampling();
    check_suffix_index();
    check_bad_arguments();
    std::printf("%s %016llx\n", name.c_str(), (unsigned long long)digest);
  }
}
