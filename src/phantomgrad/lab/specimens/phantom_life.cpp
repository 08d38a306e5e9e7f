// A phantomgrad specimen: the whole phantom term, backward included, as a PyTorch operator.
#include "phantom_life.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <float (*cell)(phantom_life::Board, int64_t, float)>
Tensor for_each_cell(const Tensor& weights, double lr) {
  TORCH_CHECK(weights.dim() == 2 && weights.scalar_type() == at::kFloat,
              "the board must be a float32 matrix");
  const Tensor dense = weights.contiguous();
  const phantom_life::Board board{dense.const_data_ptr<float>(), dense.size(0), dense.size(1)};
  Tensor result = at::empty_like(dense);
  float* out = result.mutable_data_ptr<float>();
  for (int64_t index = 0; index < dense.numel(); ++index) {
    out[index] = cell(board, index, static_cast<float>(lr));
  }
  return result;
}

Tensor term_cpu(const Tensor& board, double lr) {
  return for_each_cell<phantom_life::term>(board, lr).sum();
}

Tensor gradient_cpu(const Tensor& board, double lr) {
  return for_each_cell<phantom_life::gradient>(board, lr);
}

// Going back through the dispatcher lets the CUDA specimen supply its own kernels.
Tensor dispatch(const char* name, const Tensor& board, double lr) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  return op.typed<Tensor(const Tensor&, double)>().call(board, lr);
}

}  // namespace

struct PhantomLife : torch::autograd::Function<PhantomLife> {
  static Tensor forward(AutogradContext* context, const Tensor& board, double lr) {
    context->save_for_backward({board});
    context->saved_data["lr"] = lr;
    return dispatch("phantomgrad_specimen::life_term", board, lr);
  }

  static variable_list backward(AutogradContext* context, variable_list incoming) {
    const Tensor board = context->get_saved_variables()[0];
    const double lr = context->saved_data["lr"].toDouble();
    return {dispatch("phantomgrad_specimen::life_gradient", board, lr).mul(incoming[0]), Tensor()};
  }
};

TORCH_LIBRARY(phantomgrad_specimen, library) {
  library.def("life_term(Tensor board, float lr) -> Tensor");
  library.def("life_gradient(Tensor board, float lr) -> Tensor");
}

TORCH_LIBRARY_IMPL(phantomgrad_specimen, CPU, library) {
  library.impl("life_term", term_cpu);
  library.impl("life_gradient", gradient_cpu);
}

TORCH_LIBRARY_IMPL(phantomgrad_specimen, Autograd, library) {
  library.impl("life_term",
               [](const Tensor& board, double lr) { return PhantomLife::apply(board, lr); });
}
