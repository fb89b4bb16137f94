// The torch operators. They are boxed, and this is the only file that includes torch's headers:
// both keep the build short.
#include <ATen/TensorIterator.h>
#include <ATen/core/jit_type.h>
#include <ATen/core/stack.h>
#include <torch/library.h>

#include "adam.h"
#include "cpu.h"
#include "cuda.h"
#include "staging.h"

namespace diffadam {
namespace {

using Stack = torch::jit::Stack;
using List = c10::ArrayRef<c10::IValue>;

// Reads an operator's arguments in order.
class Arguments {
 public:
  Arguments(Stack* stack, size_t count) : stack_(*stack), first_(stack->size() - count), at_(first_) {}
  const c10::IValue& next() { return stack_[at_++]; }
  void drop() { stack_.erase(stack_.begin() + first_, stack_.end()); }
  void finish(c10::IValue result) {
    drop();
    stack_.push_back(std::move(result));
  }

 private:
  Stack& stack_;
  size_t first_, at_;
};

// The arguments that end both `update` and `derivative`. Each of the four scalars (lr, its tangent,
// the gradient scale and the overflow flag) is a number, unless a tensor on the device overrides it.
#define DIFFADAM_SETTINGS                                                                  \
  "float[] scalars, Tensor?[] device_scalars, float beta1, float beta2, float eps, "       \
  "float eps_root, float weight_decay, bool decoupled, bool maximize, int image, int stream"
constexpr size_t kSettingsCount = 11;

Scalar<double> scalar_from(const c10::IValue& number, const c10::IValue& override, at::Device device) {
  if (override.isNone()) return {nullptr, number.toDouble(), false};
  const at::Tensor& tensor = override.toTensor();
  const bool is_double = tensor.scalar_type() == at::kDouble;
  TORCH_CHECK(tensor.numel() == 1 && tensor.device() == device &&
                  (is_double || tensor.scalar_type() == at::kFloat),
              "diffadam expected one float32 or float64 number on ", device, ".");
  return {tensor.data_ptr(), 0, is_double};
}

Settings<double> settings_from(Arguments& arguments, at::Device device) {
  TORCH_CHECK(device.is_cpu() || device.is_cuda(), "diffadam has no kernels for ", device, ".");
  const List numbers = arguments.next().toListRef(), overrides = arguments.next().toListRef();
  const auto scalar = [&](size_t i) { return scalar_from(numbers.at(i), overrides.at(i), device); };
  const double beta1 = arguments.next().toDouble(), beta2 = arguments.next().toDouble();
  const double eps = arguments.next().toDouble(), eps_root = arguments.next().toDouble();
  const double decay = arguments.next().toDouble();
  const bool decoupled = arguments.next().toBool(), maximize = arguments.next().toBool();
  return {{beta1, beta2, 1 - beta1, 1 - beta2, eps, eps_root, decoupled ? 0 : decay,
           decoupled ? decay : 0, maximize ? -1.0 : 1.0},
          scalar(0), scalar(1), scalar(2), scalar(3)};
}

cuda::Queue queue_from(Arguments& arguments) {
  return {arguments.next().toInt(), arguments.next().toInt()};
}

at::Tensor doubles(int64_t count, at::Device device) {
  return at::empty({count}, at::TensorOptions().dtype(at::kDouble).device(device));
}

// at::parallel_for is inline OpenMP, and would tie us to a runtime whose name differs from one torch
// build to the next. TensorIterator runs the same loop from inside torch's own library.
at::Tensor run_on_cpu(const Work& work, bool wants_lr) {
  const cpu::Tasks tasks(work, wants_lr);
  const at::Tensor partials = doubles(tasks.count(), at::kCPU);
  double* const first = static_cast<double*>(partials.data_ptr());
  const auto loop = [&](char** data, const int64_t*, int64_t count, int64_t) {
    double* const partial = reinterpret_cast<double*>(data[0]);
    for (int64_t i = 0; i < count; ++i) partial[i] = tasks.run(partial + i - first);
  };
  at::TensorIteratorConfig config;
  config.add_output(partials).add_input(partials).build().for_each(loop, /*grain_size=*/1);
  return partials;
}

// Returns numbers whose sum is the learning rate's gradient, if that is wanted.
at::Tensor run(const Work& work, at::Device device, cuda::Queue queue, bool wants_lr) {
  if (device.is_cpu()) return run_on_cpu(work, wants_lr);
  int64_t device_steps = 0;
  for (const Row& row : work.rows) device_steps += row.device_step != nullptr;
  const at::Tensor partials = wants_lr ? doubles(cuda::count_blocks(work), device) : at::Tensor();
  const at::Tensor corrections = device_steps ? doubles(2 * device_steps, device) : at::Tensor();
  cuda::run(work, queue, wants_lr ? static_cast<double*>(partials.data_ptr()) : nullptr,
            device_steps ? static_cast<Correction<double>*>(corrections.data_ptr()) : nullptr);
  return partials;
}

float* step_address(const at::Tensor& step, at::Device device) {
  TORCH_CHECK(step.numel() == 1 && step.scalar_type() == at::kFloat &&
                  (step.device().is_cpu() || step.device() == device),
              "diffadam: a parameter's step must be one float32 number, on the CPU or on ", device, ".");
  return static_cast<float*>(step.data_ptr());
}

// One step, in place. An empty list of maxima turns amsgrad off; `unscaled` is empty or `grads`.
void update(const c10::OperatorHandle&, Stack* stack) {
  constexpr Slots slots = slots_of(kUpdate);
  constexpr const char* kNames[] = {"the parameter", "the gradient",   "exp_avg",
                                    "exp_avg_sq",    "max_exp_avg_sq", "the gradient"};
  Arguments arguments(stack, slots.count + 1 + kSettingsCount);
  List lists[slots.count];
  for (List& list : lists) list = arguments.next().toListRef();
  const List steps = arguments.next().toListRef();
  const at::Device device = lists[0].at(0).toTensor().device();
  Work work{kUpdate, settings_from(arguments, device), {}};
  const cuda::Queue queue = queue_from(arguments);
  if (device.is_cpu() && read(work.settings.found_inf) != 0) return arguments.drop();

  // Everything is checked before anything changes.
  Staging staging;
  std::vector<float*> host_steps;
  work.rows.reserve(lists[0].size());
  for (size_t i = 0; i < lists[0].size(); ++i) {
    const Template like(lists[0][i].toTensor(), device);
    Row row = like.row();
    for (int slot = 0; slot < slots.count; ++slot) {
      if (slot >= 4 && lists[slot].empty()) continue;
      const at::Tensor& tensor = lists[slot].at(i).toTensor();
      row.data[slot] = staging.address(like, tensor, slots, slot, kNames[slot]);
      if (has(slots.writes, slot)) tensor.unsafeGetTensorImpl()->bump_version();
    }
    const at::Tensor& step = steps.at(i).toTensor();
    float* const address = step_address(step, device);
    if (step.device().is_cpu()) host_steps.push_back(address);
    else row.device_step = address;
    work.rows.push_back(row);
  }

  const Hyper<double>& hyper = work.settings.hyper;
  auto host_step = host_steps.begin();
  for (Row& row : work.rows) {
    if (!row.device_step) row.correction = correction_at(hyper.beta1, hyper.beta2, **host_step++ += 1);
  }
  run(work, device, queue, false);
  staging.write_back();
  arguments.drop();
}

// The out-of-place step (order 0), its backward (1), or that one's backward (2). `operands` holds the
// read slots after the parameters, and the result the written slots, one whole list after another.
// `wanted` picks results; its last item, and the result's, stand for the learning rate.
void derivative(const c10::OperatorHandle&, Stack* stack) {
  constexpr const char* kNames[] = {"the parameter", "the gradient", "exp_avg", "exp_avg_sq"};
  Arguments arguments(stack, 5 + kSettingsCount);
  const List params = arguments.next().toListRef(), operands = arguments.next().toListRef();
  const List wanted = arguments.next().toListRef();
  const int64_t order = arguments.next().toInt(), step = arguments.next().toInt();
  TORCH_CHECK(0 <= order && order <= 2, "diffadam has no derivative of order ", order, ".");
  const at::Device device = params.at(0).toTensor().device();
  Work work{Pass(kForward + order), settings_from(arguments, device), {}};
  const cuda::Queue queue = queue_from(arguments);

  const Slots slots = slots_of(work.pass);
  const size_t count = params.size(), inputs = __builtin_popcount(slots.reads);
  TORCH_CHECK(operands.size() == (inputs - 1) * count &&
                  wanted.size() == (slots.count - inputs) * count + 1,
              "diffadam: the lists' lengths do not agree.");
  const bool wants_lr = order > 0 && wanted.back().toBool();
  const Hyper<double>& hyper = work.settings.hyper;
  const bool reads_params = work.pass != kBackward || hyper.coupled_decay != 0 ||
                            (hyper.decoupled_decay != 0 && wants_lr);
  const Correction<double> correction = correction_at(hyper.beta1, hyper.beta2, step);

  Staging staging;
  c10::impl::GenericList results(c10::OptionalType::ofTensor());
  results.resize(wanted.size(), c10::IValue());
  work.rows.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Template like(params[i].toTensor(), device);
    Row row = like.row();
    row.correction = correction;
    bool is_used = wants_lr;
    for (int slot = inputs; slot < slots.count; ++slot) {
      const size_t at = (slot - inputs) * count + i;
      if (!wanted[at].toBool()) continue;
      at::Tensor result = like.allocate(has(slots.moments, slot));
      row.data[slot] = result.data_ptr();
      results.set(at, std::move(result));
      is_used = true;
    }
    if (!is_used) continue;
    for (size_t slot = reads_params ? 0 : 1; slot < inputs; ++slot) {
      const c10::IValue& operand = slot == 0 ? params[i] : operands[(slot - 1) * count + i];
      if (operand.isNone()) continue;
      row.data[slot] = staging.address(like, operand.toTensor(), slots, slot,
                                       slot < 4 ? kNames[slot] : "a cotangent");
    }
    work.rows.push_back(row);
  }
  const at::Tensor partials = run(work, device, queue, wants_lr);
  if (wants_lr) results.set(wanted.size() - 1, partials);
  arguments.finish(std::move(results));
}

void load_image(const c10::OperatorHandle&, Stack* stack) {
  Arguments arguments(stack, 2);
  const int64_t device = arguments.next().toInt();
  arguments.finish(cuda::load_image(device, arguments.next().toStringRef()));
}

void is_capturing(const c10::OperatorHandle&, Stack* stack) {
  Arguments arguments(stack, 2);
  arguments.finish(cuda::is_capturing(queue_from(arguments)));
}

void driver_version(const c10::OperatorHandle&, Stack* stack) {
  stack->emplace_back(int64_t{cuda::driver_version()});
}

void instruction_set(const c10::OperatorHandle&, Stack* stack) {
  stack->emplace_back(std::string(cpu::instruction_set()));
}

template <c10::KernelFunction::BoxedKernelFunction* Function>
void define(torch::Library& library, const std::string& name, const char* signature) {
  library.def((name + signature).c_str());
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                                             torch::CppFunction::makeFromBoxedFunction<Function>()));
  // Python owns the autograd nodes, and Staging resolves lazy conjugation and negation.
  for (const auto key : {c10::DispatchKey::Autograd, c10::DispatchKey::Conjugate,
                         c10::DispatchKey::Negative}) {
    library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

}  // namespace

TORCH_LIBRARY(_diffadam, library) {
  define<update>(library, "update",
                 "(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
                 "Tensor(c!)[] exp_avg_sqs, Tensor(d!)[] max_exp_avg_sqs, Tensor(e!)[] unscaled, "
                 "Tensor(f!)[] steps, " DIFFADAM_SETTINGS ") -> ()");
  define<derivative>(library, "derivative",
                     "(Tensor[] params, Tensor?[] operands, bool[] wanted, int order, int step, "
                     DIFFADAM_SETTINGS ") -> Tensor?[]");
  define<load_image>(library, "load_image", "(int device, str path) -> int");
  define<is_capturing>(library, "is_capturing", "(int image, int stream) -> bool");
  define<driver_version>(library, "driver_version", "() -> int");
  define<instruction_set>(library, "instruction_set", "() -> str");
}

}  // namespace diffadam
