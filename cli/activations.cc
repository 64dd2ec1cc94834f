#include "cli/activations.h"

#include <algorithm>
#include <cmath>

namespace farstep::cli {
namespace {

constexpr double kRuntime = 0x1p31;
constexpr double kFragmentation = 1.05;

// A config may hold any numbers, and sums of these must not overflow.
int64_t Bounded(double bytes) { return static_cast<int64_t>(std::min(bytes, 0x1p58)); }

}  // namespace

ModelShape ShapeOrGuess(const ModelSize& model) {
  if (model.shape) return *model.shape;
  // A layer has about 12 * hidden^2 parameters, and models are about 128 times as wide as deep.
  const auto parameters = static_cast<double>(model.parameters);
  const double layers = std::ceil(std::cbrt(parameters / (12 * 128 * 128)));
  const double hidden = std::ceil(std::sqrt(parameters / (12 * layers)));
  return {.layers = layers,
          .hidden = hidden,
          .vocabulary = std::min(128256.0, std::ceil(parameters / (4 * hidden))),
          .queries = hidden,
          .keys = hidden / 4,
          .feed_forward = 3.5 * hidden};
}

int64_t LargestTensorBytes(const Scenario& scenario) {
  const ModelShape shape = ShapeOrGuess(scenario.model);
  const int64_t known = scenario.model.largest_tensor;
  return (known > 0 ? known : Bounded(shape.vocabulary * shape.hidden)) * scenario.element_bytes();
}

int64_t LayerBytes(const Scenario& scenario) {
  return Bounded(static_cast<double>(scenario.model.parameters * scenario.element_bytes()) /
                 ShapeOrGuess(scenario.model).layers);
}

Activations EstimateActivations(const Scenario& scenario) {
  const ModelShape shape = ShapeOrGuess(scenario.model);
  const auto width = static_cast<double>(scenario.element_bytes());
  // For each token. A norm keeps its input in fp32, that normalized, and its result.
  const double norm = (4 + 2 * width) * shape.hidden;
  // Queries and the result; keys and values.
  const double attention = 2 * width * (shape.queries + shape.keys);
  // The gate, its activation, the other projection, and their product.
  const double feed_forward = 4 * width * shape.feed_forward;
  const double layer = 2 * norm + attention + feed_forward;
  const double kept = scenario.checkpointing ? width * shape.hidden : layer;
  // The loss keeps the log-probabilities in fp32.
  const double saved = shape.layers * kept + norm + 4 * shape.vocabulary;
  // The caller has the logits. Backward has two fp32 gradients of them at first, and later a
  // layer's gradients and, with checkpointing, its activations.
  const double passing =
      width * shape.vocabulary +
      std::max(8 * shape.vocabulary, feed_forward + (scenario.checkpointing ? layer : 0));
  const auto tokens = static_cast<double>(scenario.tokens);
  return {Bounded(tokens * saved), Bounded(tokens * (saved + passing))};
}

int64_t WithWorkingMemory(const Scenario& scenario, int64_t held) {
  const int64_t tensor = LargestTensorBytes(scenario);
  // Without the files, `held` has no room for the largest gradient.
  int64_t passing = scenario.model.largest_tensor > 0 ? 0 : tensor;
  // The embedding and the head stay gathered, as do two layers, and each has its gradient.
  if (scenario.shards() > 1) passing = 4 * (tensor + LayerBytes(scenario));
  const int64_t tensors = held + passing + EstimateActivations(scenario).peak;
  return Bounded(kFragmentation * static_cast<double>(tensors) + kRuntime);
}

}  // namespace farstep::cli
