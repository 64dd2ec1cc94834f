// Fits a linear model by least squares, with the optimizer's state on Farstep's servers.
//
//   farstep serve --listen 127.0.0.1:7070 &
//   train 127.0.0.1:7070 [HOST:PORT ...]

#include <cstdio>
#include <iostream>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "farstep/job.h"

namespace {

constexpr int kFeatures = 64;
constexpr int kBatch = 128;
constexpr int kSteps = 300;

struct Model {
  float Predict(const std::vector<float>& input) const {
    return std::inner_product(weight.begin(), weight.end(), input.begin(), bias);
  }

  std::vector<float> weight = std::vector<float>(kFeatures);
  float bias = 0;
};

std::vector<float> RandomVector(std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<float> values(kFeatures);
  for (float& value : values) value = normal(random);
  return values;
}

// Returns the mean squared error on a new batch, and leaves its gradient in `gradient`.
double Backward(const Model& model, const Model& truth, std::mt19937& random, Model& gradient) {
  gradient = {};
  double loss = 0;
  for (int sample = 0; sample < kBatch; ++sample) {
    const std::vector<float> input = RandomVector(random);
    const float error = model.Predict(input) - truth.Predict(input);
    loss += error * error / kBatch;
    for (int i = 0; i < kFeatures; ++i) gradient.weight[i] += 2 * error * input[i] / kBatch;
    gradient.bias += 2 * error / kBatch;
  }
  return loss;
}

absl::Status Train(const std::vector<std::string>& servers) {
  const auto opened = farstep::Job::Open({.servers = servers});
  if (!opened.ok()) return opened.status();
  farstep::Job& job = **opened;

  const auto ids =
      job.Add({{.name = "weight", .shape = {kFeatures}, .dtype = farstep::Dtype::kFp32},
               {.name = "bias", .shape = {}, .dtype = farstep::Dtype::kFp32}});
  if (!ids.ok()) return ids.status();

  std::mt19937 random(1);
  const Model truth{.weight = RandomVector(random), .bias = 2};
  Model model;
  for (int step = 0; step <= kSteps; ++step) {
    Model gradient;
    const double loss = Backward(model, truth, random, gradient);
    const std::vector<farstep::Parameter> parameters = {
        {.tensor = (*ids)[0], .weight = model.weight.data(), .gradient = gradient.weight.data()},
        {.tensor = (*ids)[1], .weight = &model.bias, .gradient = &gradient.bias}};
    const farstep::AdamOptions adam{.lr = 0.1 * (kSteps - step) / kSteps, .weight_decay = 0};
    const auto result = job.Step(parameters, {.groups = {adam}, .max_grad_norm = 10});
    if (!result.ok()) return result.status();
    if (step % 50 == 0) {
      std::printf("step %3d  loss %9.6f  gradient norm %9.6f\n", step, loss, result->grad_norm);
    }
  }
  return job.Close(/*remove=*/false);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: train HOST:PORT [HOST:PORT ...]\n";
    return 2;
  }
  const absl::Status status = Train({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
