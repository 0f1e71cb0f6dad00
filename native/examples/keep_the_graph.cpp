// What is loss.backward(retain_graph=True) in libtorch, and is it what this program needs?
//
// A student layer learns to match the output of a teacher layer, which is computed once, outside
// the loop. Every loss is then built on the teacher's one graph, which the first backward frees.
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <iostream>
#include <string>

namespace {

enum class Mend { kNone, kRetain, kDetach };

void train(const char *title, Mend mend) {
  std::cout << title << '\n';
  at::manual_seed(0);
  torch::nn::Linear student(5, 1), teacher(5, 1);
  torch::optim::Adam optimizer(student->parameters(), /*lr=*/0.05);
  const torch::Tensor x = torch::randn({32, 5});
  torch::Tensor target = teacher(x), loss;
  if (mend == Mend::kDetach) target = target.detach();  // The same numbers, with no graph.

  for (int step = 1; step <= 300; step++) {
    optimizer.zero_grad();
    loss = torch::mse_loss(student(x), target);
    try {
      // {} is an undefined tensor, which asks for the usual starting gradient of 1.
      loss.backward({}, /*retain_graph=*/mend == Mend::kRetain);
    } catch (const c10::Error &error) {
      const std::string &message = error.msg();
      std::cout << "  fails at step " << step << ": " << message.substr(0, message.find(" ("))
                << '\n';
      return;
    }
    optimizer.step();
  }

  std::cout << "  final loss: " << loss.item<double>() << '\n';
  if (const torch::Tensor leak = teacher->weight.grad(); leak.defined()) {
    std::cout << "  gradient in the teacher: " << leak.norm().item<double>() << '\n';
  } else {
    std::cout << "  gradient in the teacher: none\n";
  }
}

}  // namespace

int main() {
  train("loss.backward()", Mend::kNone);
  train("loss.backward({}, true)", Mend::kRetain);  // Hides the fault.
  train("target.detach()", Mend::kDetach);          // Mends it.
}
