// What a rank needs beside its weights and gradients. The formulas are those of Transformers' Llama
// with fused attention, and only an estimate for any other model.

#ifndef FARSTEP_CLI_ACTIVATIONS_H_
#define FARSTEP_CLI_ACTIVATIONS_H_

#include <cstdint>

#include "cli/estimate.h"

namespace farstep::cli {

// Without a config, that of a usual language model of this size.
ModelShape ShapeOrGuess(const ModelSize& model);

int64_t LargestTensorBytes(const Scenario& scenario);
// One of the repeated layers' weights.
int64_t LayerBytes(const Scenario& scenario);

// In bytes, for one micro-batch on one rank.
struct Activations {
  int64_t saved = 0;  // By autograd, at the end of the forward pass.
  int64_t peak = 0;
};
Activations EstimateActivations(const Scenario& scenario);

// Adds to what a rank holds where its model is: the activations, the layers that FSDP2 has
// gathered, and a guess at what PyTorch, CUDA and NCCL take.
int64_t WithWorkingMemory(const Scenario& scenario, int64_t held);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_ACTIVATIONS_H_
